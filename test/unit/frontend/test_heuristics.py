"""Choosing an automatic scheduler and its parameters, and nvFuser's other ways to run a fusion."""

import copy

import numpy as np
import pytest

from fusermlir import (
    FusionDefinition,
    FusionError,
    KernelExecutor,
    LruFusionCache,
    ParallelType,
    SchedulerType,
    schedule,
)

X = np.random.default_rng(0).standard_normal((128, 256), np.float32)
LARGE = np.empty((4096, 4096), np.float32)


def fusion(build):
    with FusionDefinition() as fd:
        made = build(fd.ops, fd.define_tensor([-1, -1]))
        for output in made if isinstance(made, tuple) else (made,):
            fd.add_output(output)
    return fd


def transposed(ops, x):
    return ops.stride_order(x, [0, 1])


COMPATIBLE = {
    "pointwise": lambda ops, x: ops.exp(x),
    "pointwise resize": lambda ops, x: ops.pad(x, [1, 1]),
    "pointwise transpose": transposed,
    "reduction": lambda ops, x: ops.sum(x, [1]),
    "inner_persistent": lambda ops, x: x - ops.sum(x, [1], True),
    "outer_persistent": lambda ops, x: x - ops.sum(x, [0], True),
    "inner_outer_persistent": lambda ops, x: (x - ops.sum(x, [1], True), ops.sum(x, [0])),
    "no_op expr_eval": lambda ops, x: ops.permute(x, [1, 0]),
    "expr_eval": lambda ops, x: ops.matmul(x, ops.permute(x, [1, 0])),
    "": lambda ops, x: -ops.segment_set(-x),
}


@pytest.mark.parametrize("names", COMPATIBLE)
def test_each_compatible_scheduler_runs_the_fusion(names, device):
    fd = fusion(COMPATIBLE[names])
    found = schedule.find_compatible_schedulers(fd.fusion, [X])
    assert [kind.name for kind in found] == names.split()
    for kind in found:
        params = schedule.compute_heuristics(fd.fusion, kind, [X])
        fd.manual_validate([X], heuristic_params=params, device=device)


def test_a_refusal_gives_its_reason():
    fd, kind = fusion(lambda ops, x: ops.sum(x, [1])), SchedulerType.pointwise
    assert schedule.can_schedule(fd.fusion, SchedulerType.reduction, [X]) == (True, "")
    allowed, reason = schedule.can_schedule(fd.fusion, kind, [X])
    assert not allowed and "no reduction or scan" in reason
    with pytest.raises(FusionError, match="no reduction or scan"):
        schedule.schedule(fd.fusion, kind, [X])
    assert "2 kernels" in schedule.can_schedule(fusion(COMPATIBLE[""]).fusion, kind, [X])[1]
    with pytest.raises(FusionError, match="must have rank 2"):
        schedule.can_schedule(fd.fusion, kind, [X[0]])


def test_unchanged_parameters_give_the_automatic_code_and_changed_ones_are_followed(device):
    fd, kind = fusion(lambda ops, x: ops.exp(x)), SchedulerType.pointwise
    params = schedule.compute_heuristics(fd.fusion, kind, [LARGE])
    automatic = fd.compile([LARGE])
    assert (params.vectorization_factor, params.threads_per_block) == (
        4,
        automatic.kernels[0].block[0],
    )
    assert fd._manual(params).compile([LARGE]).cuda == automatic.cuda
    params.vectorization_factor, params.unroll_factor_inner, params.threads_per_block = 2, 8, 64
    (kernel,) = fd._manual(params).compile([LARGE]).kernels
    assert kernel.block == (64, 1, 1) and kernel.grid == (LARGE.size // (2 * 8 * 64), 1, 1)
    assert schedule.schedule(fd.fusion, kind, params) is params
    for definition in (fd, copy.deepcopy(fd)):
        definition.manual_validate([X], device=device)
        assert "__launch_bounds__(64)" in definition.fusion.print_kernel()


def test_wrong_parameters_are_named():
    fd = fusion(transposed)
    params = schedule.compute_heuristics(fd.fusion, SchedulerType.transpose, [X])
    with pytest.raises(AttributeError, match="no_such_factor"):
        params.no_such_factor = 2
    with pytest.raises(FusionError, match="these parameters are for"):
        schedule.schedule(fd.fusion, SchedulerType.pointwise, params)
    with pytest.raises(FusionError, match="transpose scheduler does not apply"):
        fd.manual_execute([X[:4, :4]], params)
    for factor, complaint in ((0, "positive integer"), (3, "power of two"), (2, "no choice of")):
        params.vectorization_factor = factor
        with pytest.raises(FusionError, match=complaint):
            fd.manual_execute([X], params)


def row_sums():
    fd = fusion(lambda ops, x: ops.sum(x, [1]))
    (total,) = fd.fusion.outputs()
    total.axis(0).parallelize(ParallelType.grid_x)
    total.axis(1).parallelize(ParallelType.block_x)
    fd.sched.inline_most()
    return fd


def test_a_kernel_executor_runs_the_hand_schedule(device):
    fd, ke = row_sums(), KernelExecutor()
    assert "__launch_bounds__(32)" in fd.fusion.print_kernel()
    assert not ke.is_compiled() and not hasattr(fd, "ke")
    with pytest.raises(FusionError, match="call compile first"):
        ke.run([X])
    ke.compile(fd.fusion, [X])
    assert ke.is_compiled() and not ke.is_programmatic_dependent_launch_enabled()
    (sums,) = fd.manual_validate([X], device=device)
    for executor in (ke, fd.ke):
        np.testing.assert_array_equal(executor.run([X], device=device)[0], sums)
    assert "__launch_bounds__(256)" in fd.fusion.print_kernel()
    params = schedule.compute_heuristics(fd.fusion, SchedulerType.reduction, [X])
    with pytest.raises(FusionError, match="not scheduled by hand"):
        fd.manual_execute([X], params)


def test_a_merge_kernel_is_launched_early():
    fd, ke = fusion(lambda ops, x: ops.sum(x, [0, 1])), KernelExecutor()
    schedule.schedule(fd.fusion, SchedulerType.reduction, [LARGE])
    ke.compile(fd.fusion, [LARGE])
    program = fd.compile([LARGE])
    assert len(program.kernels) == 2
    assert ke.is_programmatic_dependent_launch_enabled() == program.target.overlaps_launches


def test_a_cached_function_shares_code_between_equal_definitions(device):
    @LruFusionCache(max_fusions=2)
    def scaled(factor):
        return fusion(lambda ops, x: x * factor)

    first, other, again = map(scaled, (2.0, 3.0, 2.0))
    assert first._executor is again._executor is not other._executor
    np.testing.assert_array_equal(again.execute([X], device=device)[0], X * 2)
    assert scaled.num_fusions() == 2 and "Cache Hits: 1" in scaled.stats()
