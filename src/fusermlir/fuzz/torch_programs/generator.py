"""Draws a program line by line, and runs it in eager torch after each to see that it is valid."""

import random
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fusermlir.fuzz.torch_programs.eager_modes import Defined, Undefined
from fusermlir.fuzz.torch_programs.observation import Model, observe
from fusermlir.fuzz.torch_programs.operands import Kind, Operand, make_arguments
from fusermlir.fuzz.torch_programs.program import Program
from fusermlir.fuzz.torch_programs.statements import ATTENTION, FAMILIES, PRODUCTS, WORDS

Shapes = list[tuple[int, ...]]  # of one tensor, in each call

_MOST_ELEMENTS, _MOST_IN_PRODUCTS = 2000, 40_000
_MATRIX_EXTENTS = (4, 8, 20, 36, 40, 48, 64, 64, 72, 128)
_KEY_COUNTS = (16, 21, 64, 72, 130, 256, 270)
_ATTEMPTS = 12  # at one line
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, NameError, AssertionError, Undefined)
_FLOATS = (*[torch.float32] * 6, torch.float64, torch.bfloat16, torch.float16)
_OTHERS = (torch.int64, torch.int32, torch.bool)
_SLICES = (":", ":", "1:", ":-1", "::2", "1:3", "0", "-1")


def generate(seed: int, *, products: bool = False, attention: bool = False) -> Program:
    """It may begin with a matrix product or attention. All its products are then generated."""
    rng, openings = random.Random(seed), ATTENTION if attention else PRODUCTS * products
    while True:
        program = _Draft(rng, openings).finished()
        if program.lines and is_valid(program):
            return program


def is_valid(program: Program) -> bool:
    """Whether eager torch runs it, backward pass included, and its results are defined."""
    if not program.inputs or values_of(program) is None:
        return False
    model = Model(program.function())
    try:
        with warnings.catch_warnings(action="ignore"):
            seen = [observe(model, model, call, "cpu") for call in program.calls]
    except _REFUSALS:
        return False
    return all(x.isfinite().all() for each in seen for x in each.tensors.values())


def values_of(program: Program) -> dict[str, list[Tensor]] | None:
    """Each input and value in each call, or None if the forward pass is not valid."""
    names = (*(name for name, _ in program.inputs), *program.values)
    function, found = replace(program, outputs=names).function(), []
    try:
        for call in program.calls:
            tensors = make_arguments(call, "cpu").tensors
            with warnings.catch_warnings(action="ignore"), Defined():
                found.append(function(*tensors))
    except _REFUSALS:
        return None
    most = _MOST_ELEMENTS if program.products == "auto" else _MOST_IN_PRODUCTS
    if any(x.numel() > most for call in found for x in call):
        return None
    return {name: [call[at] for call in found] for at, name in enumerate(names)}


class _Draft:
    def __init__(self, rng: random.Random, openings: list[str]) -> None:
        self.rng, self._openings = rng, openings
        self._calls = rng.choice((1, 1, 1, 2))
        self._trains = rng.random() < 0.55
        self._dtype = rng.choice(_FLOATS)
        dynamic = rng.random() < (0.4 if self._calls > 1 else 0.06)
        self.program = Program(dynamic=dynamic or None, as_if_large=rng.random() < 0.5)
        rank, varies = rng.choice((1, 2, 2, 3, 3, 4, 4, 4)), rng.random() < 0.5
        first = tuple(rng.choice((1, 2, 2, 3, 3, 4, 4, 5, 6)) for _ in range(rank))
        if openings:
            self._dtype = rng.choice((torch.bfloat16, torch.float16))
            self.program = replace(self.program, products="generate")
            first = (*first[: rng.random() < 0.3], *rng.choices(_MATRIX_EXTENTS, k=2))
        later = tuple(n + 2 * rng.randrange(2) * varies for n in first)
        self.new_input([first, later][: self._calls], self._dtype)
        self.values = values_of(self.program) or {}

    def finished(self) -> Program:
        products = self.program.products != "auto"
        families, weights = zip(*FAMILIES, *[(PRODUCTS, 3)] * products, strict=True)
        for _ in range(_ATTEMPTS * products):
            if self.values and self._add(self.rng.choice(self._openings)):
                break
        for _ in range(self.rng.randint(2, 7)):
            (family,) = self.rng.choices(families, weights)
            for _ in range(_ATTEMPTS):
                if self.values and self._add(self.rng.choice(family)):
                    break
        # Mostly those that nothing reads, so that no line is in vain.
        names, text = list(self.values), " ".join(self.program.lines)
        unread = [name for name in self.program.values if text.count(name) == 1]
        outputs = dict.fromkeys([*unread, *(name for name in names if self.rng.random() < 0.15)])
        return replace(self.program, outputs=tuple(outputs)).without_unused_inputs()

    def _add(self, template: str) -> bool:
        before = self.program
        line = template.format_map(_Blanks(self))
        self.program = replace(self.program, lines=(*self.program.lines, line))
        values = values_of(self.program)
        if values is None:
            self.program = before
        self.values = values or self.values
        return values is not None

    def new_input(self, shapes: Shapes, dtype: torch.dtype, kind: Kind | None = None) -> str:
        rng, inputs, rank = self.rng, self.program.inputs, len(shapes[0])
        kinds: list[Kind] = ["plain", "plain", "buffer"]
        if self._trains and dtype.is_floating_point:
            kinds += ["learned", "learned", "parameter", "computed", "computed"] * (
                2 - bool(inputs)
            )
        operand = Operand(len(inputs), shapes[0], dtype, kind or rng.choice(kinds))
        alike = [
            x[0] for _, x in inputs if x[0].dtype is dtype and x[0].kind in ("plain", "computed")
        ]
        if alike and not kind and rng.random() < 0.15:
            other = rng.choice(alike)
            operand = replace(operand, storage=other.storage, kind=other.kind)
        if rank == 4 and rng.random() < 0.4:
            operand = replace(operand, order=(0, 2, 3, 1))
        elif rank > 1 and rng.random() < 0.35:
            operand = replace(operand, order=tuple(rng.sample(range(rank), rank)))
        if rank and rng.random() < 0.06:
            operand = replace(operand, expanded=rng.randrange(rank))
        operand = replace(operand, gap=rng.choice((1, 3)) if rng.random() < 0.12 else 0)
        moves = rng.random() < 0.25
        operands = (replace(operand, shape=x, offset=rng.randrange(6) * moves) for x in shapes)
        name = f"x{len(inputs)}"
        self.program = replace(self.program, inputs=(*inputs, (name, tuple(operands))))
        return name

    def other_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self.rng.random() < 0.85 else self.rng.choice((*_FLOATS, *_OTHERS))


class _Blanks(dict[str, str]):
    """Fills in a template. A blank that comes twice is filled alike."""

    def __init__(self, draft: _Draft) -> None:
        self._draft, self._rng = draft, draft.rng
        names = list(draft.values)
        x = self._rng.choice(names[-2:] if self._rng.random() < 0.5 else names)
        self._shapes: Shapes = [tuple(value.shape) for value in draft.values[x]]
        self._dtype, self._rank = draft.values[x][0].dtype, len(self._shapes[0])
        d, e = self._rng.sample(range(max(self._rank, 2)), 2)
        d = min(d, max(self._rank - 1, 0))
        super().__init__(x=x, d=str(d), e=str(e), colons=":, " * d)
        self["v"] = f"v{len(draft.program.lines)}"
        self["unique"] = f"torch.arange({x}.shape[{d}] - 1, -1, -2, device={x}.device)"

    def __missing__(self, blank: str) -> str:
        self[blank] = (
            self._rng.choice(WORDS[blank].split()) if blank in WORDS else self._fill(blank)
        )
        return self[blank]

    def _fill(self, blank: str) -> str:
        rng, dtype = self._rng, self._dtype
        if blank == "slices":
            return ", ".join(rng.choices(_SLICES, k=rng.randint(1, max(self._rank, 1))))
        if blank == "any":
            index = self._draft.new_input([(4,)] * len(self._shapes), torch.int64, "plain")
            return f"({index} % {self['x']}.shape[{self['d']}])"
        if blank == "weight":
            self._features = rng.choice(_MATRIX_EXTENTS)
        if blank in ("weight", "twin", "bias"):
            shapes = [(self._features, *x[-1:])[: 1 + (blank != "bias")] for x in self._shapes]
            return self._draft.new_input(shapes, dtype)
        if blank in ("keys", "values", "pairs", "hidden", "apart"):
            return self._of_attention(blank)
        if blank in ("old", "older"):
            return self._draft.new_input([x[1:2] for x in self._shapes], dtype, "buffer")
        if blank in ("same", "row", "channel"):
            part = {"same": slice(None), "row": slice(-1, None), "channel": slice(1, 2)}[blank]
            return self._tensor([x[part] for x in self._shapes], dtype, tuple.__eq__)
        first = rng.choice((0, 0, 0, rng.randint(0, self._rank)))
        kept = [rng.random() < 0.85 for _ in range(self._rank)]
        kept += [True] * max(map(len, self._shapes))  # `squeeze` may leave a later call more axes
        shapes = [tuple(x[a] if kept[a] else 1 for a in range(first, len(x))) for x in self._shapes]
        dtype = torch.bool if blank == "mask" else self._draft.other_dtype(dtype)
        return self._tensor(shapes, dtype, _broadcasts_to)

    def _of_attention(self, blank: str) -> str:
        rng, x = self._rng, self["x"]
        if blank == "apart":
            keys, queries = (
                f"torch.arange({each}.shape[-2], device={x}.device)" for each in (self["keys"], x)
            )
            return f"({keys} - {queries}[:, None])"
        if blank == "keys":
            count = rng.choice(_KEY_COUNTS)
            self._counts = [count, count + rng.choice((0, 5))]
        first = rng.choice((0, 0, max(self._rank - 2, 0)))  # or the batch shares it
        width, by_query = rng.choice((None, None, *_MATRIX_EXTENTS[:5])), rng.random() < 0.7
        shapes: Shapes = []
        for shape, count in zip(self._shapes, self._counts, strict=False):
            rows, depth = (1, 1, *shape)[-2:]
            last = {"keys": (count, depth), "values": (count, width or depth)}
            shapes.append((*shape[first:-2], *last.get(blank, (rows if by_query else 1, count))))
        return self._draft.new_input(shapes, torch.bool if blank == "hidden" else self._dtype)

    def _tensor(
        self,
        shapes: Shapes,
        dtype: torch.dtype,
        fits: Callable[[tuple[int, ...], tuple[int, ...]], bool],
    ) -> str:
        found = [
            name
            for name, values in self._draft.values.items()
            if values[0].dtype is dtype
            and all(fits(tuple(x.shape), shape) for x, shape in zip(values, shapes, strict=True))
        ]
        if found and self._rng.random() < 0.5:
            return self._rng.choice(found)
        return self._draft.new_input(shapes, dtype)


def _broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(n in (1, m) for n, m in pairs)
