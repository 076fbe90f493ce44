"""`python -m fusermlir.demo`: compiles a layer norm, shows its kernel, runs it and checks it."""

from __future__ import annotations

import numpy as np

from fusermlir import DataType, FusionDefinition, FusionError

_ROWS, _WIDTH, _EPSILON = 512, 1024, 1e-5
_TOLERANCE = 1e-5


def _layer_norm() -> FusionDefinition:
    with FusionDefinition(name="layer_norm") as fd:
        x = fd.define_tensor(shape=[-1, _WIDTH], contiguity=[True, True], dtype=DataType.Float)
        weight = fd.define_tensor(shape=[_WIDTH], contiguity=[True], dtype=DataType.Float)
        bias = fd.define_tensor(shape=[_WIDTH], contiguity=[True], dtype=DataType.Float)
        variance, mean = fd.ops.var_mean(x, dims=[1], correction=0, keepdim=True)
        normalized = (x - mean) * fd.ops.rsqrt(variance + _EPSILON)
        fd.add_output(normalized * weight + bias)
    return fd


def _main() -> int:
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(s, np.float32) for s in ((_ROWS, _WIDTH), _WIDTH, _WIDTH)]
    fd = _layer_norm()

    program = fd.compile(inputs)
    for kernel in program.kernels:
        print(kernel.cuda)
    print(program, end="\n\n", flush=True)

    # NumPy arrays go to the GPU if there is one. Otherwise the simulator runs, and says so.
    (result,) = fd.execute(inputs)
    x, weight, bias = (array.astype(np.float64) for array in inputs)
    centred = x - x.mean(axis=1, keepdims=True)
    expected = centred / np.sqrt(x.var(axis=1, keepdims=True) + _EPSILON) * weight + bias
    error = np.abs(result - expected).max()
    right = error <= _TOLERANCE
    verdict = "matches" if right else "DOES NOT match"
    print(f"Layer norm of {_ROWS} x {_WIDTH} {verdict} NumPy's float64: largest error {error:.1e}")
    return 0 if right else 1


if __name__ == "__main__":
    try:
        raise SystemExit(_main())
    except FusionError as failure:
        raise SystemExit(f"error: {failure}") from None
