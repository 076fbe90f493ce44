"""A differential fuzzer: random fusions, compiled and run, against the tensor evaluator.

Run it with `python -m fusermlir.fuzz`. The script that it saves for a failure uses `Input` and
`check`, which serve for any fusion.
"""

from fusermlir.fuzz.comparison import Mismatch as Mismatch
from fusermlir.fuzz.comparison import check as check
from fusermlir.fuzz.inputs import Input as Input
