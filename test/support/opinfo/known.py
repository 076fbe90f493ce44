"""Differences from eager that are no fault of ours, though `aot_eager` does not show them."""

import re
from typing import NamedTuple


class Known(NamedTuple):
    ops: str  # names, apart
    difference: str  # a pattern for the start of `<part> <kind>`
    reason: str
    case: str = ""  # a pattern to find in the case's description
    devices: str = "cpu cuda"


_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update nn.functional.batch_norm
    nn.functional.batch_norm.without_cudnn nn.functional.instance_norm
"""

KNOWN = [
    Known(
        "__rmod__",
        r"output value: #0 0(.0)?, not (-1|255|4294967295)(.0)? ",
        "on a GPU eager's remainder of an integer by zero is undefined",
        r"\(u?int",
    ),
    Known(
        "_batch_norm_with_update",
        r"output value: #[12] ",
        "for some layouts eager rounds its float32 statistics to 16 bits",
        r"\(b?float16.*(permuted|gaps)",
    ),
    Known(
        "grid_sampler_3d nn.functional.grid_sample",
        r"gradient zero's sign: #1 ",
        "in three dimensions the CPU's kernel works out its places in 16 bits",
        r"\(b?float16\[(\d+, ){4}\d+\]",
    ),
    Known(
        "grid_sampler_2d nn.functional.grid_sample",
        r"gradient zero's sign: #1 ",
        "the CPU's kernel masks the slope of a clipped place, where the GPU's multiplies it by 0",
        r"\((b?float\d+)\[(\d+, ){3}\d+\].*(reflection|, 2, (True|False)\))",
        "cpu",
    ),
    Known(
        "grid_sampler_2d nn.functional.grid_sample",
        r"gradient zero's sign: #1 ",
        "the GPU's kernel works out a clipped place's slope in 16 bits; ours has float64's sign",
        r"\(bfloat16\[(\d+, ){3}\d+\]",
        "cuda",
    ),
    Known(
        "neg",
        r"\w+ zero's sign: #0 -0.0, not 0.0",
        "the CPU's vector loop subtracts a complex number from 0",
        r"\(complex",
    ),
    Known(
        "sgn abs linalg.vector_norm norm.inf nn.functional.l1_loss"
        " nn.functional.triplet_margin_loss",
        r"\w+ zero's sign",
        "the CPU's vector and scalar loops for a complex `sgn` or `neg` disagree with each other",
        r"\(complex.*special",
        "cpu",
    ),
    Known(
        "cos",
        r"gradient zero's sign",
        "the CPU's vector loop negates the sine by subtracting it from 0",
        r"\(complex.*special",
        "cpu",
    ),
    Known(
        "sin cos sinh cosh",
        r"output (zero's sign|non-finite value: #0 -?inf, not -?inf)",
        "C leaves open the sign of a zero or an infinite part whose other part is NaN",
        r"\(complex.*special",
        "cpu",
    ),
    Known(
        "exp",
        r"\w+ zero's sign",
        "C leaves open the signs of the zeros that are exp(-inf + inf j)",
        r"\(complex.*special",
        "cpu",
    ),
    Known(
        "pow __rpow__ float_power",
        r"output zero's sign",
        "C leaves open the signs of the zeros that are exp(-inf + nan j), a power of 0",
        r"\(complex.*(special|mixed)",
        "cpu",
    ),
    Known(
        "softmax masked.softmax masked.softmin nn.functional.softmin _softmax_backward_data",
        r"(gradient|output) zero's sign",
        "the CPU's gradient is y * (g - sum), and the GPU's y * g - y * sum",
        devices="cpu",
    ),
    Known(
        "nn.functional.cross_entropy",
        r"gradient zero's sign: #0 -0.0, not 0.0",
        "the CPU's sum of a row starts from its first element, and the GPU's from +0",
        "special",
        "cpu",
    ),
    Known(
        _BATCH_NORMS,
        r"input non-finite value: #1 nan, not -?inf",
        "the CPU's mean is a sum, and the GPU's a running mean, which turns an infinity into NaN",
        "special",
        "cpu",
    ),
    Known(
        _BATCH_NORMS,
        r"(output non-finite value: #1|input non-finite value: #[13]) nan, not -?inf",
        "a running mean turns an infinity into NaN unless it comes last, and our order is another",
        "special",
        "cuda",
    ),
    Known(
        _BATCH_NORMS,
        r"(output|gradient) zero's sign: #0",
        "cuDNN and the CPU scale before they subtract the mean, and torch's own GPU kernel after",
        "special",
    ),
    Known(
        "logcumsumexp",
        r"gradient zero's sign",
        "C leaves open the signs of the zeros that are exp(-inf - inf j)",
        r"\(complex.*special",
    ),
    Known(
        "prod cumprod masked.prod masked.cumprod linalg.vander",
        r"\w+ zero's sign",
        "the sign of a complex product's zero part depends on the order of the factors",
        r"\(complex",
    ),
    Known(
        "prod cumprod linalg.vander",
        r"\w+ non-finite value: #0 (nan, not -?inf|\S+, not nan)",
        "whether a complex product's infinite part meets a zero depends on their order and first 1",
        r"\(complex.*special",
    ),
    Known(
        "reciprocal __rdiv__",
        r"\w+ zero's sign",
        "we divide 1 by a complex number, where the CPU and the GPU each take a short cut",
        r"\(complex.*special",
    ),
    Known(
        "log1p",
        r"output (zero's sign|non-finite value: #0 inf, not nan)",
        "the CPU's kernel multiplies by z / ((z + 1) - 1), which the GPU's does not",
        r"\(complex.*special",
        "cpu",
    ),
    Known(
        "native_group_norm nn.functional.group_norm",
        r"output (zero's sign: #0|non-finite value: #0 -?inf, not nan)",
        "eager scales before it subtracts the mean, so a scale of infinity gives inf - inf",
        "special",
    ),
    Known(
        "native_layer_norm nn.functional.layer_norm",
        r"gradient (zero's sign: #0|non-finite value: #0 -?inf, not nan)",
        "the CPU's kernel multiplies out the differences that the GPU's takes first",
        "special",
        "cpu",
    ),
    Known(
        "logit",
        r"gradient non-finite value: #0 nan, not -?0.0",
        "the CPU's vector loop takes NaN for clamped, and its scalar loop and the GPU do not",
        "special",
        "cpu",
    ),
    Known(
        " ".join(f"nn.functional.max_pool{dims}d" for dims in (1, 2, 3)),
        r"output zero's sign: #0 0.0, not -0.0",
        "as in `maximum`, +0 is the greater zero, where eager keeps a window's first",
    ),
    Known(
        "amax amin index_reduce.amax index_reduce.amin scatter_reduce.amax scatter_reduce.amin"
        " max.reduction_no_dim min.reduction_no_dim",
        r"output zero's sign",
        "+0 is the greater zero, where eager keeps whichever its threads meet first",
    ),
    Known(
        "native_group_norm native_layer_norm std_mean var_mean",
        r"output non-finite value: #1 -?inf, not nan",
        "eager's running mean turns an infinity into NaN, unless it comes last",
    ),
    Known(
        "sort topk",
        r"(output value: #1 |output zero's sign|gradient value)",
        "among equals we take the first, and eager any, unless it is asked to be stable",
        r"^(?!.*stable=True).*(\((b?float16|u?int|bool)|special)",
    ),
    Known(
        "nn.functional.normalize",
        r"gradient zero's sign",
        "over one element its terms cancel, and what float32 leaves of them rounds to either zero",
        r"\(float16\[1, .*dim=0",
    ),
    Known(
        "argsort",
        r"output value",
        "among equals we take the first, and on a GPU eager any, unless it is asked to be stable",
        r"^(?!.*stable=True).*special",
        "cuda",
    ),
    Known(
        "msort quantile nanquantile",
        r"(output zero's sign|gradient value)",
        "it promises no order among equals, and on a GPU eager's is not stable",
        "special",
    ),
    Known(
        "nn.functional.hardsigmoid nn.functional.hardswish",
        r"\w+ value",
        "on a GPU eager multiplies float64 by a sixth that it rounded to float32",
        r"\(float64",
    ),
]


def reason_for(case, difference, device):
    for known in KNOWN:
        fits = re.match(known.difference, str(difference)) and re.search(known.case, str(case))
        if fits and case.op in known.ops.split() and device in known.devices:
            return known.reason
    return None
