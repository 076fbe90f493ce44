"""The benchmark's fusions compute what its torch functions do, at small sizes."""

import dataclasses

import pytest
import torch

from bench import sweep
from bench import workloads as w
from bench.checking import check
from bench.fusions import define

_SMALL = {
    w.bias_gelu: w.rows(6, 40, 1, 1),
    w.swiglu: w.rows(6, 40, 2),
    w.swiglu_backward: w.rows(6, 40, 3),
    w.adamw: lambda r: w.optimizer_state(r, 100),
    w.scale_shift_relu: w.rows(7, 35, 1, 2),
    w.row_sum: w.rows(6, 136, 1),
    w.column_sum: w.rows(70, 24, 1),
    w.squared_norm: w.rows(20, 72, 1),
    w.bias_gelu_backward: w.rows(20, 40, 2, 1),
    w.layer_norm: w.rows(6, 96, 1, 2),
    w.add_rms_norm: w.rows(6, 96, 2, 1),
    w.softmax: w.rows(6, 72, 1),
    w.masked_softmax: lambda r: [r(2, 3, 4, 40), r(2, 1, 1, 40)],
    w.cross_entropy: w.logits_and_labels(6, 101),
    w.layer_norm_backward: w.norm_gradient(20, 48, True),
    w.rms_norm_backward: w.norm_gradient(20, 48, False),
    w.instance_norm_backward: lambda r: w.volume(r, 4),
    w.batch_norm_relu: w.image(3, 8, 4, 4, layout=torch.channels_last),
    w.group_norm_silu: w.image(2, 64, 4, 4),
    w.rope: lambda r: [r(2, 5, 4, 16), r(2, 5, 2, 16), r(5, 16), r(5, 16)],
    w.qkv_cat: lambda r: [r(1, 2, g, 5, 8) for g in (4, 1, 1)],
    w.laplacian: lambda r: [r(9, 12, dtype=w.F32)],
    w.transpose_add: w.rows(40, 40, 2),
    w.to_channels_last: lambda r: [r(2, 16, 3, 4, dtype=w.F32)],
    w.dropout_add_layer_norm: w.rows(4, 256, 2, 2),
    w.embedding_rms_norm: w.lookup(6, 11, 48),
    w.cross_entropy_backward: w.loss_gradient(6, 101),
}
_WORKLOADS = {
    workload.function.__name__: dataclasses.replace(workload, make=_SMALL[workload.function])
    for workload in w.WORKLOADS
}


@pytest.mark.parametrize("name", _WORKLOADS)
def test_fusion_matches_function(name):
    workload = _WORKLOADS[name]
    torch.manual_seed(0)
    inputs = workload.inputs("cpu")
    fd = define(workload, inputs)
    check(workload, inputs, lambda inputs: fd.execute(inputs, device="sim"))

    check(workload, inputs, define(workload, inputs, dynamic=True).evaluate)


@pytest.mark.parametrize("name", ["softmax", "cross_entropy_backward", "dropout_add_layer_norm"])
def test_check_refuses_results_a_tenth_too_large(name):
    workload = _WORKLOADS[name]
    inputs = workload.inputs("cpu")
    check(workload, inputs, lambda inputs: [workload.function(*inputs)])
    with pytest.raises(AssertionError, match="elements are wrong"):
        check(workload, inputs, lambda inputs: [workload.function(*inputs) * 1.1])


@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_sweep_is_defined_from_meta_tensors(family):
    case = next(sweep.cases(family, "f32"))
    inputs = case.inputs("meta")
    assert inputs[0].dtype is torch.float32
    assert "add_output" in repr(define(case, inputs))
