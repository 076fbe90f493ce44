"""An update in place never reaches a read that should see the old value."""

import pytest
from support.built import checked, floats, part, rotated

from fusermlir import FusionError
from fusermlir.passes.iter_domain import protect_inputs

# Each gives the new value of `x` first, and says whether that must wait in a workspace.
UPDATES = {
    "own element": (lambda ops, x, y: x * 2.0 + y, False),
    "normalised": (lambda ops, x, y: ops.softmax(x + y), False),
    "never read": (lambda ops, x, y: -y, False),
    "also returned": (lambda ops, x, y: (x + y, x, x * y), False),
    "also summed": (lambda ops, x, y: (x + y, ops.sum(x, [0])), False),
    "transposed": (lambda ops, x, y: ops.permute(x, [1, 0]) + y, True),
    "only transposed": (lambda ops, x, y: ops.permute(x, [1, 0]), True),
    "shifted": (lambda ops, x, y: x + ops.pad(x, [1, -1]), True),
    "rotated": (lambda ops, x, y: x * y + rotated(ops, x), True),
    "first row broadcast": (lambda ops, x, y: x - part(ops, x, 0, 0, 1), True),
    "read elsewhere": (lambda ops, x, y: (-y, y + ops.permute(x, [1, 0])), True),
    "read by a product": (lambda ops, x, y: (-y, ops.matmul(y * 2.0, x)), True),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("side", [6, 96])
def test_an_update_of_an_input_that_is_also_read(name, side, device):
    fusion, waits = UPDATES[name]
    x, y = floats(side, side), floats(side, side, coarse=True)
    program = checked(fusion, x, y, into=0, device=device)
    assert waits or "%updated" not in program.ir("iter")


def test_a_statistic_is_updated_by_the_thread_that_reads_it(device):
    def fusion(ops, running, x):
        return running * 0.5 + ops.mean(x, [1]), x - ops.mean(x, [1], keepdim=True)

    program = checked(fusion, floats(5), floats(5, 256), into=0, device=device)
    assert [kernel.scheduler for kernel in program.kernels] == ["persistent"]


def test_a_counter_that_every_block_reads(device):
    checked(lambda ops, n, x: (n + 1.0, x * n), floats(1), floats(5000), into=0, device=device)


def test_without_the_workspace_the_race_is_found(monkeypatch):
    monkeypatch.setattr(protect_inputs, "_keep_in_place", lambda *_: True)
    with pytest.raises(FusionError, match="one block writes an element of %in0 that another reads"):
        checked(UPDATES["shifted"][0], floats(96, 96), floats(96, 96), into=0)
