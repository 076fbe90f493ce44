"""Times decoding, a second process's first step and loading a file, and watches memory.

Each job and compiler gets a process, with empty caches. All prepare at once, and are then timed one
by one. Needs transformers and timm.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.measuring import OURS, torch_backend
from bench.models import MODELS, import_for, kernels_of
from bench.timing import empty_caches, wall_time

_CACHE_LENGTH, _PROMPT, _BURST = 1024, 128, 100
_SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}

Stages = Iterator[dict]  # the figures of a job's preparation, and then those of its timing


def _llama(**changes: int) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(**sizes | changes, use_cache=False)).bfloat16().eval()


class _Int8Linear(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        levels = weight.float() / self.scale[:, None]
        self.register_buffer("weight", levels.round().clamp(-127, 127).to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class _Decoder:
    def __init__(self, model: torch.nn.Module, forward: Callable, batch: int) -> None:
        from transformers import StaticCache

        self._model, self._forward = model, forward
        self._cache = StaticCache(model.config, _CACHE_LENGTH)
        torch.manual_seed(0)
        self._ids = torch.randint(model.config.vocab_size, (batch, _PROMPT), device="cuda")
        self._last = self._ids[:, -1:].clone()
        self.restart()

    def restart(self) -> None:
        self._cache.reset()
        self._model(self._ids, past_key_values=self._cache, use_cache=True, logits_to_keep=1)

    def steps(self, count: int) -> Tensor:
        for _ in range(count):
            result = self._forward(self._last, past_key_values=self._cache, use_cache=True)
        return result.logits


def decode(compiler: str, batch: int, int8: bool = False) -> Stages:
    torch.set_grad_enabled(False)
    model = _llama()
    for module in list(model.modules()) if int8 else ():
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(module, name, _Int8Linear(child.weight))
    expected = _Decoder(model, model, batch).steps(5).float()
    forward = torch.compile(model, backend=torch_backend(compiler), mode="reduce-overhead")
    decoder = _Decoder(model, forward, batch)
    yield {"error": ((decoder.steps(5) - expected).norm() / expected.norm()).item()}
    times = [wall_time(partial(decoder.steps, _BURST)) for _ in range(3)]
    yield {"step_ms": statistics.median(times) / _BURST * 1e3}
    kernels = kernels_of(partial(decoder.steps, 1))
    yield {"launches": len(kernels), "kernels": kernels}


def _in_a_process(function: Callable, *arguments: object) -> multiprocessing.Process:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    return process


def _join(process: multiprocessing.Process) -> None:
    process.join()
    if process.exitcode:
        raise RuntimeError("the process before it failed")


def _training(compiler: str, model: str) -> Callable[[], Tensor]:
    import_for(model, compiler)
    torch.manual_seed(0)
    return MODELS[model](partial(torch.compile, backend=torch_backend(compiler))).step


def _first_step(compiler: str, model: str) -> None:
    wall_time(_training(compiler, model))


def restart(compiler: str, model: str) -> Stages:
    first, step = _in_a_process(_first_step, compiler, model), _training(compiler, model)
    _join(first)
    yield {}
    yield {"first_step_s": wall_time(step)}


def train(compiler: str, model: str) -> Stages:
    step = _training(compiler, model)
    wall_time(lambda: [step() for _ in range(3)])
    yield {}
    yield {"step_ms": statistics.median(wall_time(step) for _ in range(15)) * 1e3}


def _export(path: str) -> None:
    from fusermlir.torch import export

    model, ids = _llama(vocab_size=32000), torch.arange(_PROMPT, device="cuda")[None]
    export(model, (ids,), path)
    torch.save(model(ids).logits.detach(), f"{path}.expected")


def exported(_: str) -> Stages:
    from fusermlir.torch.saved import loading

    os.makedirs(folder := os.environ["FUSERMLIR_CACHE_DIR"], exist_ok=True)
    _join(_in_a_process(_export, path := os.path.join(folder, "llama.fuser")))
    ids, figures, read = torch.arange(_PROMPT, device="cuda")[None], {}, loading.read_weights
    yield {}

    def timed(name: str, function: Callable, argument: object) -> object:
        results = []
        figures[name] = wall_time(lambda: results.append(function(argument)))
        return results[0]

    with patch.object(loading, "read_weights", partial(timed, "weights_s", read)):
        model = timed("load_s", loading.load, path)
    figures["load_s"] -= figures["weights_s"]
    found, expected = timed("first_call_s", model, ids)["logits"], torch.load(f"{path}.expected")
    yield figures | {"error": ((found - expected).float().norm() / expected.float().norm()).item()}


def _megabytes() -> list[float]:
    """Reserved on the GPU, and resident on the host."""
    torch.cuda.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return [torch.cuda.memory_reserved() / 1e6, pages * os.sysconf("SC_PAGE_SIZE") / 1e6]


def memory(compiler: str, trains: bool) -> Stages:
    """On a small model under CUDA graphs: after a quarter of the steps, and after all."""
    torch.set_grad_enabled(trains)
    model, seen = _llama(**_SMALL, num_attention_heads=4, num_key_value_heads=2), []
    forward = torch.compile(model, backend=torch_backend(compiler), mode="reduce-overhead")
    decoder = None if trains else _Decoder(model, forward, 1)
    for step in range(200 if trains else 20):
        if decoder:
            decoder.restart()
            decoder.steps(500)
        else:
            model.zero_grad()
            ids = torch.randint(_SMALL["vocab_size"], (4, 64 + 24 * (step * 3 % 8)), device="cuda")
            forward(ids, labels=ids).loss.backward()
        seen.append(_megabytes())
    yield {"gpu_and_host_mb": [seen[len(seen) // 4], seen[-1]]}


JOBS: dict[str, Callable[[str], Stages]] = {
    "decode_1": partial(decode, batch=1),
    "decode_16": partial(decode, batch=16),
    "decode_int8": partial(decode, batch=1, int8=True),
    **{f"train_{name}": partial(train, model=name) for name in ("vit", "swin")},
    **{f"restart_{name}": partial(restart, model=name) for name in ("llama", "gpt2", "resnet50")},
    "exported": exported,
    "memory_decoding": partial(memory, trains=False),
    "memory_training": partial(memory, trains=True),
}


def _serve(parent: Connection, job: str, compiler: str) -> None:
    try:
        with empty_caches():
            for figures in JOBS[job](compiler):
                parent.send(figures)
                parent.recv()
        parent.send(None)
    except EOFError:
        pass
    except Exception:
        parent.send({"failure": traceback.format_exc()})


class Child:
    """A process that takes one stage of a job at a time."""

    def __init__(self, job: str, compiler: str) -> None:
        self.job, self.compiler, self.figures, self.is_done = job, compiler, {}, False
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = _in_a_process(_serve, theirs, job, compiler)
        theirs.close()

    def receive(self) -> None:
        try:
            figures = self.pipe.recv()
        except EOFError:
            figures = {"failure": "its process died"}
        self.figures |= figures or {}
        self.is_done = figures is None or "failure" in figures

    def __str__(self) -> str:
        shown = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in self._brief)
        return f"{self.job:18}{self.compiler:10}{', '.join(shown)}"

    @property
    def _brief(self) -> list[tuple[str, object]]:
        return [pair for pair in self.figures.items() if pair[0] != "kernels"]


def await_stage(children: list[Child], seconds: float) -> None:
    pending, deadline = {child.pipe: child for child in children}, time.monotonic() + seconds
    while pending and (ready := wait(list(pending), max(deadline - time.monotonic(), 0))):
        for pipe in ready:
            pending.pop(pipe).receive()
    for child in pending.values():
        child.figures["failure"], child.is_done = "it took too long", True
        child.process.kill()


def advance(children: list[Child], seconds: float) -> None:
    children = [child for child in children if not child.is_done]
    for child in children:
        child.pipe.send(None)
    await_stage(children, seconds)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS, metavar="job", help=", ".join(JOBS))
    parser.add_argument("--compilers", default=f"{OURS},inductor", help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for any one stage")
    parser.add_argument("--json", type=Path, metavar="FILE", help="with each decode's kernels")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    pairs = [(job, name) for job in arguments.jobs for name in arguments.compilers.split(",")]
    children = [Child(job, name) for job, name in pairs if job != "exported" or name == OURS]
    try:
        await_stage(children, arguments.timeout)
        for child in children:
            while not child.is_done:
                advance([child], arguments.timeout)
            print(child, flush=True)
    finally:
        for child in children:
            child.process.kill()
    if arguments.json:
        arguments.json.write_text(json.dumps([[c.job, c.compiler, c.figures] for c in children]))
    return int(any("failure" in child.figures for child in children))


if __name__ == "__main__":
    sys.exit(main())
