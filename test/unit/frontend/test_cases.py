import numpy as np
import pytest
from support.cases import CASES

from fusermlir import DataType, FusionDefinition


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(case, device):
    with FusionDefinition() as fd:
        calls = case(fd, DataType, np.random.default_rng(0))
    for inputs, expected in calls:
        if case.kernels is not None:
            assert len(fd.compile(inputs).kernels) <= case.kernels
        outputs = fd.execute(inputs, device=device)
        for found, wanted in zip(outputs, expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, case.tolerance, case.tolerance)
            else:
                np.testing.assert_array_equal(found, wanted)
        if case.in_place:
            np.testing.assert_array_equal(inputs[0], expected[-1])
