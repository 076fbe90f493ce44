"""Times training steps of whole models in bfloat16, with random weights, under each compiler.

Each model and compiler gets a process of its own, with empty caches. Needs transformers and timm.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.measuring import OURS, cell, torch_backend
from bench.timing import empty_caches, wall_time

_COMPILERS = ("eager", "inductor", OURS)
_STEPS = 10
_SAMPLES = 4096  # elements kept of each gradient

Compile = Callable[[Callable], Callable]


class Training(NamedTuple):
    step: Callable[[], Tensor]  # gives the loss
    results: Callable[[], list[Tensor]]  # what the first step must get right


def _training(model: torch.nn.Module, loss: Callable[[], Tensor]) -> Training:
    def step() -> Tensor:
        model.zero_grad(set_to_none=True)
        value = loss()
        value.backward()
        return value.detach()

    return Training(step, lambda: [p.grad for p in model.parameters()])


def _language_model(model: torch.nn.Module, compile: Compile, batch: int, length: int) -> Training:
    ids = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
    compiled = compile(model.bfloat16().train())
    return _training(model, lambda: compiled(input_ids=ids, labels=ids).loss)


def llama(compile: Compile) -> Training:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    return _language_model(model, compile, 4, 2048)


def _gpt2_small() -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(
            GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
        )


def gpt2(compile: Compile) -> Training:
    return _language_model(_gpt2_small(), compile, 16, 1024)


def resnet50(compile: Compile, layout: torch.memory_format = torch.channels_last) -> Training:
    import timm

    model = timm.create_model("resnet50").to("cuda", torch.bfloat16, memory_format=layout)
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # timm's zeros would leave most gradients zero
            torch.nn.init.constant_(weight, 0.1)
    images = torch.randn(128, 3, 224, 224, device="cuda").to(torch.bfloat16, memory_format=layout)
    labels, compiled = torch.randint(1000, (128,), device="cuda"), compile(model)
    return _training(model, lambda: F.cross_entropy(compiled(images).float(), labels))


def resnet50_nchw(compile: Compile) -> Training:
    return resnet50(compile, torch.contiguous_format)


def optimizer(compile: Compile) -> Training:
    """Gradient clipping and AdamW, on GPT-2's parameters in float32."""
    weights = list(_gpt2_small().parameters())
    before = [weight.detach().cpu() for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    adamw = torch.optim.AdamW(weights, lr=1e-3, foreach=True)

    def step() -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        adamw.step()
        return norm

    return Training(
        compile(step),
        lambda: [w.detach().cpu() - old for w, old in zip(weights, before, strict=True)],
    )


MODELS = {f.__name__: f for f in (llama, gpt2, resnet50, resnet50_nchw, optimizer)}


def _measure(model: str, compiler: str, arguments: argparse.Namespace) -> dict:
    def compile(function: Callable) -> Callable:
        if compiler == "eager":
            return function
        return torch.compile(function, backend=torch_backend(compiler), mode=arguments.mode)

    torch.manual_seed(0)
    training, losses = MODELS[model](compile), []
    first = wall_time(lambda: losses.append(training.step()))
    samples = [x.flatten()[:: max(x.numel() // _SAMPLES, 1) | 1] for x in training.results()]
    figures = {"loss": losses[0].item(), "samples": torch.cat(samples).float().cpu()}
    del samples
    for _ in range(3):
        training.step()
    torch.cuda.reset_peak_memory_stats()
    times, queued = [], []
    for _ in range(_STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        training.step()
        queued.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    figures |= {
        "step_ms": statistics.median(times) * 1e3,
        "host_ms": statistics.median(queued) * 1e3,
        "first_step_s": first,
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }
    if arguments.profile:
        _profile(training.step, f"{model} under {compiler}", arguments.profile)
    return figures


def _profile(step: Callable[[], Tensor], title: str, count: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_time(step)
    kernels = [e for e in profile.key_averages() if e.self_device_time_total]
    kernels.sort(key=lambda event: -event.self_device_time_total)
    generated = [e for e in kernels if e.key.startswith(("fused", "triton"))]
    print(f"{title}:")
    for what, events in (("all kernels", kernels), ("generated kernels", generated)):
        total = sum(event.self_device_time_total for event in events)
        print(f"{total:10.0f} µs {sum(event.count for event in events):5}x  {what}")
    for event in kernels[:count]:
        print(f"{event.self_device_time_total:10.0f} µs {event.count:5}x  {event.key[:90]}")


def _in_child(model: str, compiler: str, arguments: argparse.Namespace) -> dict | None:
    with tempfile.TemporaryDirectory() as folder, empty_caches():
        path = Path(folder, "figures.pt")
        command = [sys.executable, "-m", "bench.models", model, f"--compilers={compiler}"]
        command += [f"--child={path}", f"--mode={arguments.mode}", f"--profile={arguments.profile}"]
        child = subprocess.run(command, cwd=Path(__file__).parents[1])
        return None if child.returncode else torch.load(path)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--compilers", default=",".join(_COMPILERS), help="default: %(default)s")
    parser.add_argument("--mode", default="default", choices=("default", "reduce-overhead"))
    parser.add_argument(
        "--profile", nargs="?", type=int, const=25, default=0, metavar="N", help="top N kernels"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.compilers = arguments.compilers.split(",")
    for given, choices in ((arguments.models, MODELS), (arguments.compilers, _COMPILERS)):
        for name in given:
            if name not in choices:
                parser.error(f"unknown name {name!r}; choose from {', '.join(choices)}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    return arguments


def main() -> int:
    arguments = _arguments()
    if arguments.child:
        figures = _measure(arguments.models[0], arguments.compilers[0], arguments)
        torch.save(figures, arguments.child)
        return 0
    print("host: the time to queue a step. error: of sampled gradients, relative to eager's.")
    print(f"{'model':15}{'compiler':10} step ms  host ms  first s  peak GB        loss    error")
    rows: dict[str, dict] = {}
    for model in arguments.models or MODELS:
        expected, row = None, rows.setdefault(model, {})
        for compiler in sorted(arguments.compilers, key=_COMPILERS.index):
            found = row[compiler] = _in_child(model, compiler, arguments)
            if found is None:
                print(f"{model:15}{compiler:10} FAILED", flush=True)
                continue
            samples = found.pop("samples")
            if compiler == "eager":
                expected = samples
            elif expected is not None:
                found["error"] = ((samples - expected).norm() / expected.norm()).item()
            times = ("step_ms", "host_ms", "first_step_s", "peak_gb")
            line = "".join(cell(found[name], ".2f", 9) for name in times)
            line += cell(found["loss"], ".4f", 12) + cell(found.get("error"), ".1e", 9)
            print(f"{model:15}{compiler:9}{line}", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1))
    return int(any(found is None for row in rows.values() for found in row.values()))


if __name__ == "__main__":
    sys.exit(main())
