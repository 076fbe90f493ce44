"""A random program while it is written: a chain of lines that each give `x` a new value."""

import math
from collections.abc import Sequence
from random import Random

import torch

from bench.listings import Input, vocabulary
from bench.timing import stored_bytes

SHORT = (2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32)
_POWERS = (64, 64, 128, 128, 256, 512, 1024, 2048, 4096, 8192, 32768)
_ROUND = (40, 48, 56, 80, 96, 112, 160, 192, 224, 320, 384, 640, 768, 1000, 1280, 3072, 5120)
_ODD = (33, 49, 65, 77, 127, 197, 255, 257, 513, 577, 999, 1023, 1025, 3001, 4099, 50257)


class Unsuitable(Exception):
    """A step does not apply to the value at hand. It is raised before the step writes a line."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


def random_shape(random: Random, elements: int) -> list[int]:
    """One axis, usually the first, takes up what the others leave."""
    rank = random.choices((1, 2, 3, 4, 5), (1, 5, 5, 7, 2))[0]
    sizes: list[int] = []
    for others in range(rank - 1, 0, -1):
        room = elements // math.prod(sizes) // 2**others
        pool = random.choices((SHORT, _POWERS, _ROUND, _ODD), (3, 3, 2, 2))[0]
        fitting = [n for n in pool if n <= room] or [n for n in SHORT if n <= room] or [2]
        sizes.append(random.choice(fitting))
    random.shuffle(sizes)
    rest = max(elements // math.prod(sizes), 2)
    power = 1 << rest.bit_length() - 1
    rest = random.choice((rest, power, power, rest - rest % max(power // 8, 1)))
    sizes.insert(0 if random.random() < 0.7 else random.randrange(rank), rest)
    return sizes


def _strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis], step = step, step * sizes[axis]
    return strides


class Program:
    """Each line runs on meta tensors as it is written, which gives the shapes."""

    def __init__(self, random: Random, elements: int) -> None:
        self.random, self.elements = random, elements
        self.dtype = random.choices((torch.bfloat16, torch.float16, torch.float32), (5, 2, 4))[0]
        # Whether it computes in float32 from narrow inputs, as norms and losses are written.
        self.widens = self.dtype.itemsize == 2 and random.random() < 0.35
        self.inputs: dict[str, Input] = {}
        self.lines: list[str] = []
        self.outputs: list[str] = []
        self.largest = 0  # of the values, in elements
        self.is_view = True  # `x` may share memory with an input or an output
        self.is_rearranged = False  # by a permutation, which costs nothing until it is stored
        self.is_flat = False  # neighbours may be nearly equal, so their differences are noise
        self.is_wild = False  # some elements may be far over 1, so their exponentials are noise
        self._channels_last = random.random() < 0.4
        self._values = vocabulary()

    @property
    def shape(self) -> list[int]:
        return list(self._values["x"].shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def computes_in(self) -> torch.dtype:
        return torch.float32 if self.widens else self.dtype

    @property
    def moved_bytes(self) -> int:
        return sum(stored_bytes(self._values[name]) for name in (*self.inputs, *self.outputs))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *choices):
        require(choices)
        return self.random.choice(choices)

    def axis(self, fits=lambda size: size > 1) -> int:
        """The last is the likeliest, as in real code."""
        axes = [axis for axis, size in enumerate(self.shape) if fits(size)]
        return self.pick(*axes, *axes[-1:])

    def axes(self) -> list[int]:
        """Some, but not all unless there is only one."""
        if self.rank < 3 or self.chance(0.55):
            return [self.axis()]
        return sorted(self.random.sample(range(self.rank), self.random.randrange(2, self.rank)))

    def let(self, targets: str, expression: str) -> None:
        self.lines.append(f"{targets} = {expression}")
        exec(self.lines[-1], self._values)
        self.largest = max(self.largest, self.numel if "x" in self._values else 0)

    def compute(self, expression: str) -> None:
        self.let("x", expression)
        self.is_view = False

    def view(self, expression: str) -> None:
        self.let("x", expression)

    def rearrange(self, expression: str) -> None:
        self.view(expression)
        self.is_rearranged = True

    def output(self, expression: str) -> None:
        self.outputs.append(f"out{len(self.outputs)}")
        self.let(self.outputs[-1], expression)

    def declare(self, stem: str, made: Input) -> str:
        name = f"{stem}{len(self.inputs)}"
        self.inputs[name], self._values[name] = made, made.make("meta")
        return name

    def operand(self, sizes: Sequence[int] | None = None) -> str:
        """A new input, by default as large as `x`, in the dtype that `x` has."""
        name = self.declare("a", self.laid_out(self.dtype, sizes or self.shape))
        return f"{name}.float()" if self.widens else name

    def broadcast(self, axes: Sequence[int]) -> str:
        """A new input that varies only along these axes of `x`."""
        sizes = [size if axis in axes else 1 for axis, size in enumerate(self.shape)]
        return self.declare("w", Input(self.dtype, sizes[min(axes) :]))

    def laid_out(self, dtype: torch.dtype, sizes: Sequence[int], **values) -> Input:
        rank, whole, offset = len(sizes), list(sizes), 0
        order = list(range(rank))
        if self._channels_last and rank > 3:
            order.append(order.pop(1))
        if rank > 1 and self.chance(0.12):
            other = self.random.randrange(rank - 1)
            order[other], order[-1] = order[-1], order[other]
        elif self.chance(0.12):
            # Gaps between short pieces would be read too, and the floor does not count them.
            at = next(at for at in reversed(range(rank)) if at == 0 or sizes[order[at]] >= 32)
            axis = order[at]
            gap = self.pick(1, 2, 8, sizes[axis]) if at else 1
            whole[axis] += gap
            offset = self.pick(0, gap) * _strides(whole, order)[axis]
        strides = _strides(whole, order)
        plain = strides == _strides(sizes, range(rank))
        return Input(dtype, list(sizes), None if plain else strides, offset, **values)
