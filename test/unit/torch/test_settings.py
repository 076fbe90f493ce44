"""Settings given as torch.compile's options."""

import pytest
import torch
from support.torch_backend import compiled, torch_device
from xdsl.passes import ModulePass

from fusermlir.dialects.tensor import MapOp
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.torch.options import Options


class ReplaceSin(ModulePass):
    name = "replace-sin"

    def __init__(self, function):
        self.function = function

    def apply(self, ctx, op):
        for each in op.walk():
            if isinstance(each, MapOp) and each.function.data == "sin":
                each.set(function=self.function)


def test_a_users_pass_reaches_both_graphs_and_no_other_compile(device):
    x = torch.linspace(-1, 1, 8, device=torch_device(device), requires_grad=True)
    for name in ("sin", "tanh", "exp", "sin"):
        options = {"passes": lambda passes, name=name: [ReplaceSin(name), *passes]}
        y = compiled(lambda x: x.sin() + x.cos(), options=options)(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        replaced = getattr(x, name)()
        torch.testing.assert_close((y, gradient), (replaced + x.cos(), x.cos() - replaced))


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        (7, "got the int 7"),
        ("no-such-pass", "unknown pass 'no-such-pass'"),
        ("remove-empty", "stopped short of the gpu level"),
        ("insert-syncs,fuser-pipeline", "insert-syncs works on the loop level"),
    ],
)
def test_wrong_passes_are_an_error_and_not_a_region_left_to_torch(passes, cause):
    with pytest.raises(Exception, match=f"SettingError: .*{cause}"):
        compiled(torch.sin, options={"passes": passes})(torch.ones(3))


def test_modes_and_options_give_the_same_settings():
    tuned = Options.of(None, {"tune": True}).settings
    assert tuned == Options.of("max-autotune", None).settings != Options.of(None, None).settings


def test_regions_are_bound_on_the_simulator_too(device, monkeypatch):
    monkeypatch.delattr(Dispatcher, "_admit")
    x = torch.arange(4.0, device=torch_device(device))
    assert compiled(lambda x: x * 2 + 1)(x).tolist() == [1, 3, 5, 7]
