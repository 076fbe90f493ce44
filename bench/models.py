"""Times training steps of whole models in bfloat16, with random weights, under each compiler.

Each model and compiler gets a process of its own, with empty caches. Needs transformers and timm.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.measuring import OURS, cell, torch_backend
from bench.timing import empty_caches, wall_time

_COMPILERS = ("eager", OURS, "library", "inductor")  # "library" is ours, with no tensor cores
_LLAMA, _GPT2 = (f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2"))
_IMPORTS = {
    "llama": [_LLAMA],
    "gpt2": [_GPT2],
    "t5": ["transformers.models.t5.modeling_t5"],
    "gemma2": ["transformers.models.gemma2.modeling_gemma2"],
    "bert": ["transformers.models.bert.modeling_bert"],
    "optimizer": [_GPT2],
    **{name: ["timm"] for name in ("resnet50", "resnet50_nchw", "vit", "swin")},
    "inductor": ["torch._inductor.compile_fx"],  # as ours is, before the first step's clock starts
}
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


def bert(compile: Compile) -> Training:
    """Masked language modelling on a padded batch, under autocast."""
    from transformers import BertConfig, BertForMaskedLM

    with torch.device("cuda"):
        model = BertForMaskedLM(BertConfig(num_hidden_layers=4)).train()
        ids = torch.randint(model.config.vocab_size, (32, 512))
        mask = torch.arange(512) < torch.randint(256, 513, (32, 1))
        labels = torch.where(mask & (torch.rand(32, 512) < 0.15), ids, -100)
    compiled = torch.autocast("cuda", torch.bfloat16)(compile(model))
    return _training(model, lambda: compiled(ids, attention_mask=mask, labels=labels).loss)


def t5(compile: Compile) -> Training:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(num_layers=2, num_decoder_layers=2, decoder_start_token_id=0, use_cache=False)
    with torch.device("cuda"):
        return _language_model(T5ForConditionalGeneration(config), compile, 32, 512)


def gemma2(compile: Compile) -> Training:
    """Its attention is written out, for the sake of a soft cap."""
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    config = Gemma2Config(**sizes, vocab_size=32000, use_cache=False, attn_implementation="eager")
    with torch.device("cuda"):
        return _language_model(Gemma2ForCausalLM(config), compile, 2, 2048)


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


def _classifier(name: str, compile: Compile, batch: int, autocast: bool) -> Training:
    """Without autocast it is in bfloat16, and channels last."""
    import timm

    model, images = timm.create_model(name).cuda(), torch.randn(batch, 3, 224, 224, device="cuda")
    if not autocast:
        model, images = (
            x.to(dtype=torch.bfloat16, memory_format=torch.channels_last) for x in (model, images)
        )
    labels, compiled = torch.randint(1000, (batch,), device="cuda"), compile(model)

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return F.cross_entropy(compiled(images).float(), labels)

    return _training(model, loss)


def vit(compile: Compile) -> Training:
    return _classifier("vit_small_patch16_224", compile, 128, autocast=True)


def swin(compile: Compile) -> Training:
    return _classifier("swin_tiny_patch4_window7_224", compile, 64, autocast=False)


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


def cross_entropy(compile: Compile) -> Training:
    """The loss and its gradient alone, for GPT-2's vocabulary."""
    logits = torch.randn(8192, 50257, device="cuda", dtype=torch.bfloat16)
    model = torch.nn.ParameterList([logits])
    labels = torch.randint(50257, (8192,), device="cuda")
    compiled = compile(lambda x, labels: F.cross_entropy(x.float(), labels))
    return _training(model, lambda: compiled(model[0], labels))


_ALL = (llama, gpt2, bert, t5, gemma2, resnet50, resnet50_nchw, vit, swin, cross_entropy, optimizer)
MODELS = {f.__name__: f for f in _ALL}


def import_for(model: str, compiler: str) -> None:
    for module in ("torch._dynamo", *_IMPORTS.get(model, ()), *_IMPORTS.get(compiler, ())):
        __import__(module)


def _measure(model: str, compiler: str, arguments: argparse.Namespace) -> Iterator[dict]:
    """In stages that each give some figures: imports, the first step, later steps, a profile."""

    def compile(function: Callable) -> Callable:
        if compiler == "eager":
            return function
        if compiler == "library":
            options = dict.fromkeys(("products", "attention"), compiler)
            options["cuda_graphs"] = arguments.mode != "default"
            return torch.compile(function, backend=backend, options=options)
        return torch.compile(function, backend=backend, mode=arguments.mode)

    import_for(model, compiler)
    backend = None if compiler == "eager" else torch_backend(compiler)
    yield {}

    torch.manual_seed(0)
    training, losses = MODELS[model](compile), []
    first = wall_time(lambda: losses.append(training.step()))
    samples = [_sample(x) for x in training.results()]
    torch.cuda.empty_cache()
    yield {"first_step_s": first, "loss": losses[0].item(), "samples": samples}

    for _ in range(3):
        training.step()
    torch.cuda.reset_peak_memory_stats()
    times, queued = [], []
    for _ in range(arguments.steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        training.step()
        queued.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    yield {
        "step_ms": statistics.median(times) * 1e3,
        "host_ms": statistics.median(queued) * 1e3,
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }

    yield {"kernels": kernels_of(training.step)} if arguments.profile else {}


def _sample(x: Tensor) -> np.ndarray:
    return x.flatten()[:: max(x.numel() // _SAMPLES, 1) | 1].float().cpu().numpy()


def kernels_of(step: Callable[[], Tensor]) -> list[tuple[str, float]]:
    """The name and the microseconds of each launch of a step, in order.

    A kernel that is launched early waits for the one before it, and that time is not its own.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_time(step)
    events = [e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    events = [e for e in events if not e.is_user_annotation]
    kernels, busy_until = [], 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        kernels.append((event.name[:120], round(max(end - start, 0), 2)))
        busy_until = max(busy_until, end)
    return kernels


def _serve(parent: Connection, model: str, compiler: str, arguments: argparse.Namespace) -> None:
    try:
        with empty_caches():
            for figures in _measure(model, compiler, arguments):
                parent.send(figures)
                parent.recv()
    except EOFError:
        pass
    except Exception:
        parent.send({"failure": traceback.format_exc()})


class _Child:
    """A process that takes one stage of `_measure` at a time, and rests between them."""

    def __init__(self, model: str, compiler: str, arguments: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, model, compiler, arguments))
        self._process.start()
        theirs.close()
        self._patience = arguments.timeout
        self.figures: dict = {}

    def begin(self) -> None:
        if "failure" not in self.figures:
            self._pipe.send(None)

    def wait(self) -> None:
        if "failure" in self.figures:
            return
        try:
            answered = self._pipe.poll(self._patience)
            self.figures |= self._pipe.recv() if answered else {"failure": "it took too long"}
        except (EOFError, OSError):
            self.figures["failure"] = "its process died"
        if "failure" in self.figures:
            self.end()

    def advance(self) -> None:
        self.begin()
        self.wait()

    def end(self) -> None:
        self._pipe.close()
        self._process.join(timeout=0.5)
        self._process.kill()
        self._process.join()


def _compare(found: dict, expected: list[np.ndarray] | None) -> None:
    """Adds the error of all the samples together, and which tensor's is the largest."""
    samples = found.pop("samples", None)
    if samples is None or expected is None or samples is expected:
        return
    errors = [np.linalg.norm(a - b) for a, b in zip(samples, expected, strict=True)]
    found["error"] = float(np.linalg.norm(errors) / np.linalg.norm(np.concatenate(expected)))
    found["worst_tensor"] = int(np.argmax(errors))


def _print_row(model: str, compiler: str, found: dict) -> None:
    times = ("step_ms", "host_ms", "first_step_s", "peak_gb")
    line = "".join(cell(found.get(name), ".2f", 9) for name in times)
    line += cell(found.get("loss"), ".4f", 12) + cell(found.get("error"), ".1e", 9)
    if "failure" in found:
        line += "  FAILED: " + found["failure"].strip()[-600:]
    print(f"{model:15}{compiler:9}{line}", flush=True)


def _print_kernels(title: str, kernels: list[tuple[str, float]], count: int) -> None:
    times, launches = Counter[str](), Counter[str]()
    for name, micros in kernels:
        generated = name.startswith(("fused", "triton"))
        for key in (name, "all kernels", *["generated kernels"] * generated):
            times[key] += micros
            launches[key] += 1
    print(f"{title}:")
    for name, micros in times.most_common(count + 2):
        print(f"{micros:10.0f} µs {launches[name]:5}x  {name[:70]}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--compilers", default=",".join(_COMPILERS), help="default: %(default)s")
    parser.add_argument("--mode", default="default", choices=("default", "reduce-overhead"))
    parser.add_argument("--steps", type=int, default=10, help="to time; default: %(default)s")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for any one stage")
    parser.add_argument(
        "--overlap",
        action="store_true",
        help="compile all the models at once: quicker, but first steps compete for the machine",
    )
    parser.add_argument(
        "--profile", nargs="?", type=int, const=25, default=0, metavar="N", help="top N kernels"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    arguments.models = arguments.models or list(MODELS)
    arguments.compilers = arguments.compilers.split(",")
    for given, choices in ((arguments.models, MODELS), (arguments.compilers, _COMPILERS)):
        for name in given:
            if name not in choices:
                parser.error(f"unknown name {name!r}; choose from {', '.join(choices)}")
    arguments.compilers = [name for name in _COMPILERS if name in arguments.compilers]
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    return arguments


def _run(children: dict[tuple[str, str], _Child], arguments: argparse.Namespace) -> dict:
    rows: dict[str, dict] = {model: {} for model in arguments.models}
    expected = {}
    for child in children.values():
        child.wait()
    for compiler in arguments.compilers:
        batch = {model: children[model, compiler] for model in arguments.models}
        together = arguments.overlap and compiler != "eager"
        for stage in (_Child.begin, _Child.wait) if together else ():
            for child in batch.values():
                stage(child)
        for model, child in batch.items():
            for _ in range(2 if together else 3):
                child.advance()
            child.end()
            found = rows[model][compiler] = child.figures
            if compiler == "eager":
                expected[model] = found.get("samples")
            _compare(found, expected.get(model))
            _print_row(model, compiler, found)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows))
    return rows


def main() -> int:
    arguments = _arguments()
    print("host: the time to queue a step. error: of sampled gradients, relative to eager's.")
    print(f"{'model':15}{'compiler':10} step ms  host ms  first s  peak GB        loss    error")
    # All start now, so that their imports overlap.
    pairs = [(model, compiler) for model in arguments.models for compiler in arguments.compilers]
    children = {pair: _Child(*pair, arguments) for pair in pairs}
    try:
        rows = _run(children, arguments)
    finally:
        for child in children.values():
            child.end()
    for model, compiler in pairs:
        if compiler != "eager" and (kernels := rows[model][compiler].get("kernels")):
            _print_kernels(f"{model} under {compiler}", kernels, arguments.profile)
    return int(any("failure" in found for row in rows.values() for found in row.values()))


if __name__ == "__main__":
    sys.exit(main())
