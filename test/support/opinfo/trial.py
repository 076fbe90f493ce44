"""Runs a batch of one op's cases as one compiled function, and says whose fault a difference is."""

import contextlib
import functools
import random
import warnings
from dataclasses import replace

import torch
from support.opinfo.campaign import IN_EAGER, RUNNING, TRACING, Outcome, Verdict
from support.opinfo.cases import cases_of, map_leaves, tensors_in
from support.opinfo.comparing import Difference, differences, reconciled
from support.opinfo.known import reason_for

from fusermlir.torch import backend, reports

# Batches take turns with these: whether sizes and numbers are symbolic, and the default dtype.
_SETTINGS = [
    (False, torch.float32),
    (False, torch.float32),
    (True, torch.float32),
    (False, torch.float64),
    (False, torch.float32),
    (False, torch.bfloat16),
]


def _call_all(functions, arguments):
    return [f(*args, **kwargs) for f, (args, kwargs) in zip(functions, arguments, strict=True)]


def _weights(y):
    """The same in any dtype, and never zero."""
    values = (torch.arange(y.numel(), device=y.device) * 7 % 12 - 5.5) / 4
    if y.is_complex():
        values = torch.complex(values.float(), 1 / values.float())
    return values.view(y.shape).to(y.dtype)


def _run(cases, call=_call_all, **copying):
    """Each case's outputs, gradients and inputs afterwards."""
    arguments = [case.fresh(**copying) for case in cases]
    outputs = call([case.function for case in cases], arguments)
    tracked = [y for y in tensors_in(outputs) if y.requires_grad]
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    if tracked and leaves:
        found = torch.autograd.grad(
            tracked, leaves, list(map(_weights, tracked)), allow_unused=True
        )
    else:
        found = [None] * len(leaves)
    gradients = {
        id(x): torch.zeros_like(x) if gradient is None else gradient
        for x, gradient in zip(leaves, found, strict=True)
    }
    return [
        {
            "output": output,
            "gradient": [gradients[id(x)] for x in tensors_in(given) if x.requires_grad],
            "input": tensors_in(given),
        }
        for given, output in zip(arguments, outputs, strict=True)
    ]


def _attempt(action):
    try:
        return action()
    except Exception as error:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # raises if the context is ruined, which ends this process
        return error


def _random_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def _would_assert(case):
    """What the CPU's kernel refuses, the GPU's asserts, and that ruins the context."""
    args, kwargs = case.fresh(gradients=False, change=torch.Tensor.cpu)
    error = _attempt(lambda: case.function(*args, **kwargs))
    return isinstance(error, Exception) and "not implemented" not in str(error)


class _Reference:
    """A case with what eager makes of it. `expected` is an exception if eager refuses it."""

    def __init__(self, case, device):
        self.device, before = device, _random_state(device)
        self.case, self.expected = case, _attempt(lambda: _run([case])[0])
        if isinstance(self.expected, Exception):  # perhaps there is no derivative
            self.case = replace(case, arguments=case.fresh(gradients=False))
            self.expected = _attempt(lambda: _run([self.case])[0])
        self._has_values = "empty" not in case.op and torch.equal(before, _random_state(device))

    @functools.cached_property
    def _precise(self):
        def widen(x):
            return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x

        def widen_dtype(dtype):
            return torch.float64 if dtype.is_floating_point else dtype

        arguments = map_leaves(torch.dtype, widen_dtype, self.case.arguments)
        case = replace(self.case, arguments=arguments)
        with _default_dtype(torch.float64):  # which is what integers become
            result = _attempt(lambda: _run([case], change=widen)[0])
        return None if isinstance(result, Exception) else result

    def differences(self, found):
        if isinstance(found, Exception):
            text = " ".join(str(found).split())[:300]
            return [Difference("call", "error", f"{type(found).__name__}: {text}")]
        return list(differences(found, self.expected, lambda: self._precise, self._has_values))

    def unlike_either_device(self, found):
        """The parts and kinds of the differences that eager's CPU kernel does not share."""

        def compare():
            on_host = _run([self.case], change=torch.Tensor.cpu)[0]
            expected = reconciled(found, self.expected, on_host)
            return {each[:2] for each in differences(found, expected, lambda: self._precise)}

        return _attempt(compare)


def _compiled(cases, compiler, dynamic):
    """Each case's results or error. If a batch fails, its cases run one by one."""
    torch.compiler.reset()
    call = torch.compile(_call_all, backend=compiler, fullgraph=True, dynamic=dynamic)
    results = _attempt(lambda: _run(cases, call))
    if not isinstance(results, Exception):
        return results
    if len(cases) == 1:
        return [results]
    return [_compiled([case], compiler, dynamic)[0] for case in cases]


def _judged(reference, found, dynamic):
    case, left = reference.case, reference.differences(found)
    if not left:
        return "passed", ""
    first = left[0]
    reasons = [reason_for(case, difference, reference.device) for difference in left]
    left = [difference for difference, reason in zip(left, reasons, strict=True) if not reason]
    if not left:
        return "known", f"{first} [{reasons[0]}]"
    controls = {
        "eager differs from itself": lambda: _attempt(lambda: _run([case])[0]),
        "so does aot_eager": lambda: _compiled([case], "aot_eager", dynamic)[0],
    }
    for reason, control in controls.items():
        first, shared = left[0], {theirs[:2] for theirs in reference.differences(control())}
        left = [difference for difference in left if difference[:2] not in shared]
        if not left:
            return "torch's", f"{first} [{reason}]"
    special = all(each.kind in ("zero's sign", "non-finite value") for each in left)
    if special and reference.device == "cuda":
        unshared = reference.unlike_either_device(found)
        if isinstance(unshared, set) and not unshared & {each[:2] for each in left}:
            return "torch's", f"{left[0]} [so does eager on the CPU]"
    return "ours", "; ".join(map(str, left[:2]))


@contextlib.contextmanager
def _default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _setting_of(batch, seed):
    """Ops are out of step, so that even a short run has every setting."""
    shift = random.Random(f"{seed} {batch.op}").randrange(len(_SETTINGS))
    return _SETTINGS[(batch.round + shift) % len(_SETTINGS) if batch.round else 0]


def run_batch(batch, device, seed, announce):
    """`announce` is told of each stage, in case the process dies or hangs."""

    @functools.wraps(backend)
    def ours(module, examples):
        traced = backend(module, examples)
        return lambda *arguments: announce(RUNNING) or traced(*arguments)

    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "fusermlir leaves a region to torch")
    dynamic, default = _setting_of(batch, seed)
    setting = " dynamic" * dynamic + f" default {default}" * (default is not torch.float32)
    announce(IN_EAGER)
    cases = list(cases_of(batch.op, batch.numbers, device, seed, batch.all_ours))
    if device == "cuda":
        cases = [c for c in cases if c.variant not in ("special", "mixed") or not _would_assert(c)]
    with _default_dtype(default):
        references = [_Reference(case, device) for case in cases]
        references = [each for each in references if not isinstance(each.expected, Exception)]
        announce(TRACING)
        reports(clear=True)
        cases = [reference.case for reference in references]
        results = _compiled(cases, ours, dynamic) if cases else []
        graphs, verdicts = reports(clear=True), []
        for reference, found in zip(references, results, strict=True):
            whose, detail = _judged(reference, found, dynamic)
            verdicts.append(Verdict(whose, f"{reference.case}{setting}: {detail}"))
    left = any(graph.unfused for graph in graphs if graph.kind != "backward")
    return Outcome(verdicts, any(graph.regions for graph in graphs), not left)
