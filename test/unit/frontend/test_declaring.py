import numpy as np
import pytest

from fusermlir import FusionDefinition


def test_a_definition_that_fails_leaves_no_half_behind():
    class Flaky(FusionDefinition):
        fails = True

        def definition(self):
            x = self.define_tensor([-1])
            self.add_output(x + 1)
            if self.fails:
                raise KeyError("halfway")
            self.add_output(x * 3)

    fd, ones = Flaky(), np.ones(2, np.float32)
    for _ in range(2):
        with pytest.raises(KeyError, match="halfway"):
            fd.execute([ones], device="sim")
    fd.fails = False
    np.testing.assert_array_equal(fd.execute([ones], device="sim"), [[2, 2], [3, 3]])


def test_from_pytorch_takes_only_torch_tensors():
    with FusionDefinition() as fd, pytest.raises(TypeError, match=r"torch tensor, got .*ndarray"):
        fd.from_pytorch(np.ones(3))


def test_contiguity_flags_are_checked():
    with FusionDefinition() as fd, pytest.raises(TypeError, match="True, False or None"):
        fd.define_tensor([-1, -1], contiguity=["a", 3])
