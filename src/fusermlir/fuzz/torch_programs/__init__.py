"""A fuzzer of the torch backend: random programs, compiled, against eager torch.

Run it with `python -m fusermlir.fuzz.torch_programs`. The script that it saves for a failure uses
`Operand` and `check`, which serve for any function of tensors.
"""

from fusermlir.fuzz.torch_programs.comparison import check as check
from fusermlir.fuzz.torch_programs.operands import Operand as Operand
