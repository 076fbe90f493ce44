"""Tensor programs for tests of the tensor passes: parsed from text, or drawn at random."""

import random

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import tensor
from fusermlir.dialects.host import programs
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.text import parse_module, verify_module
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, ZERO, broadcast_extent, const, maximum, minimum, product, var
from fusermlir.scalars.dtypes import DType


def program_from(body, sizes=""):
    declared = f"sizes ({sizes})" if sizes else ""
    return next(programs(parse_module(f"fuser.program test {declared} {{\n{body}\n}}")))


def transformed(program, *passes):
    """A verified copy of `program` after `passes`."""
    copy = program.clone()
    module = ModuleOp([copy])
    for each in passes:
        each.run(copy)
        verify_module(module)
    return copy


def operations(program):
    """The function, combiner or else name of each op."""
    return [
        (op.properties.get("function") or op.properties.get("combiner")).data
        if {"function", "combiner"} & op.properties.keys()
        else op.name.removeprefix("ftensor.")
        for op in program.block.ops
    ]


def inputs_of(program):
    return [op for op in program.block.ops if isinstance(op, tensor.InputOp)]


def arguments_for(program, sizes, rng):
    """Small multiples of 1/4, whose sums are exact, and zeros and -1 for indices."""
    arguments = []
    for op in inputs_of(program):
        shape = [n.evaluate(sizes) for n in shape_of(op.result)]
        if op.equals is not None:
            arguments.append(op.equals.data.evaluate(sizes))
        elif dtype_of(op.result) is DType.I64:
            arguments.append(rng.integers(-1, 1, shape))
        else:
            strides = op.buffer_type().data.strides
            stored = [min(n, 1) if s is ZERO else n for n, s in zip(shape, strides, strict=True)]
            arguments.append(np.broadcast_to(rng.integers(-8, 9, stored) / np.float32(4), shape))
            arguments[-1] = arguments[-1].astype(np.float32)
    return arguments


def accepts(specialised, generic, sizes):
    """Whether the runtime would reuse `specialised` for a call of `generic` with `sizes`."""

    def figures(program):
        return [
            expr.evaluate(sizes)
            for op in inputs_of(program)
            for expr in (*shape_of(op.result), *([op.equals.data] if op.equals else []))
        ]

    assumed = all(condition.evaluate(sizes) for condition in specialised.assumed.data)
    return assumed and figures(specialised) == figures(generic)


class RandomProgram:
    """A generic program as a frontend would make it, valid for its example sizes."""

    def __init__(self, seed, length=12):
        self.rng = random.Random(seed)
        self.program = program_from("%end = ftensor.constant 0 : i64[]")
        self.build = Builder(end := self.program.block.last_op)
        self.sizes = {}
        self.values = [self.input([self.extent() for _ in range(self.rng.randint(1, 3))])]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(length):
            source = self.rng.choice(self.values[-2:])
            if (made := self.rng.choice(steps)(source, shape_of(source))) is not None:
                self.values.append(made)
        for value in (self.values[-1], self.rng.choice(self.values)):
            self.build.insert(tensor.OutputOp.make([value]))
        self.program.block.erase_op(end)
        self.program.set(sizes=tuple((name, const(n)) for name, n in self.sizes.items()))

    def extent(self):
        return self.rng.choices([0, 1, 2, 3, 4, 6], [1, 6, 6, 5, 5, 3])[0]

    def size(self, value):
        """A number, or a new symbol with that value."""
        if self.rng.random() < 0.35:
            return const(value)
        self.sizes[name := f"n{len(self.sizes)}"] = value
        return var(name)

    def scalar(self, value):
        size = self.size(value)
        if size.terms:
            self.argument((), DType.I64, scalar=True, equals=size)
        return size

    def argument(self, shape, dtype, **properties):
        position = len(inputs_of(self.program))
        return self.build.make(tensor.InputOp, (), shape, dtype, position=position, **properties)

    def input(self, extents, dtype=DType.F32):
        shape = [self.size(n) for n in extents]
        strides = None
        if dtype is DType.F32 and self.rng.random() < 0.3:
            strides = tuple(self.rng.choice([ZERO, ONE]) for _ in shape)
        return self.argument(shape, dtype, strides=strides)

    def numbers(self, shape):
        return [n.evaluate(self.sizes) for n in shape]

    def some_axes(self, rank):
        return [axis for axis in range(rank) if self.rng.random() < 0.5]

    def add_unary(self, x, shape):
        return self.build(self.rng.choice(["neg", "abs", "relu"]), x)

    def add_constant(self, x, shape):
        function, element = self.rng.choice(
            [("mul", 1), ("add", 0.0), ("add", -0.0), ("div", 2), ("sub", 0.0), ("maximum", 1)]
        )
        return self.build(function, x, self.build.full(element, DType.F32, shape))

    def add_casts(self, x, shape):
        dtype = self.rng.choice([DType.F64, DType.BF16, DType.I32, DType.BOOL])
        return self.build.cast(self.build.cast(x, dtype), DType.F32)

    def add_binary(self, x, shape):
        extents = self.numbers(shape)
        alike = [v for v in self.values if self.numbers(shape_of(v)) == extents]
        other = self.rng.choice(alike)
        if self.rng.random() < 0.6:
            other = self.input(
                [self.rng.choice([1, self.extent() if n == 1 else n]) for n in extents]
            )
        joint = map(broadcast_extent, shape, shape_of(other))
        function = self.rng.choice(["add", "sub", "minimum"])
        return self.build.make(tensor.MapOp, [x, other], joint, function=function)

    def add_reduction(self, x, shape):
        axes = self.some_axes(len(shape))
        combiner = self.rng.choice(["sum", "sum", "max"])
        if 0 in self.numbers(shape):
            combiner = "sum"
        (result,) = self.build.reduce(combiner, [x], axes)
        if self.rng.random() < 0.5:
            return result
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        keepdim = tuple(ONE if axis in axes else n for axis, n in enumerate(shape))
        return self.build.broadcast(result, kept, keepdim)

    def add_scan(self, x, shape):
        if shape:
            axes = (self.rng.randrange(len(shape)),)
            return self.build.make(tensor.ScanOp, [x], shape, combiner="sum", axes=axes)

    def add_broadcast(self, x, shape):
        if len(shape) < 4:
            new = [self.scalar(self.extent()) if n is ONE else n for n in shape]
            new.insert(place := self.rng.randint(0, len(shape)), self.scalar(self.extent()))
            return self.build.broadcast(x, [a for a in range(len(new)) if a != place], tuple(new))

    def add_squeeze(self, x, shape):
        extents = self.numbers(shape)
        return self.build.squeeze(x, [a for a in self.some_axes(len(shape)) if extents[a] == 1])

    def add_permute(self, x, shape):
        axes = tuple(self.rng.sample(range(len(shape)), len(shape)))
        return self.build.make(tensor.PermuteOp, [x], (shape[a] for a in axes), axes=axes)

    def add_reshape(self, x, shape):
        count = product(shape)
        factor = self.rng.choice([f for f in (1, 2, 3, 4) if count.evaluate(self.sizes) % f == 0])
        first = self.scalar(factor)
        rest = self.rng.choice([count // first, self.scalar(count.evaluate(self.sizes) // factor)])
        return self.build.make(tensor.ReshapeOp, [x], self.rng.sample([first, rest], 2))

    def add_slice(self, x, shape):
        start, steps, extents = [], [], []
        for n in shape:
            step = self.rng.choice([1, 1, 2])
            first = minimum(self.scalar(self.rng.choice([0, 0, 0, 1])), n)
            end = minimum(self.scalar(self.rng.choice([3, 9, 9])), n)
            count = (maximum(end - first, 0) + step - 1) // step
            backwards = self.rng.random() < 0.2
            start.append(first + (count - 1) * step if backwards else first)
            steps.append(const(-step if backwards else step))
            extents.append(count)
        return self.build.slice(x, start, tuple(extents), tuple(steps))

    def add_pad(self, x, shape):
        before = tuple(self.scalar(self.rng.randint(-min(n, 1), 1)) for n in self.numbers(shape))
        new = (
            n + b + self.scalar(self.rng.choice([0, 0, 1]))
            for n, b in zip(shape, before, strict=True)
        )
        return self.build.make(tensor.PadOp, [x, self.build.constant(3, x)], new, before=before)

    def add_cat(self, x, shape):
        if not shape:
            return None
        axis, extents = self.rng.randrange(len(shape)), self.numbers(shape)

        def along(length):
            return (*shape[:axis], length, *shape[axis + 1 :])

        if self.rng.random() < 0.5:
            cut = shape[axis] // 2
            later = [cut if a == axis else ZERO for a in range(len(shape))]
            head = self.build.slice(x, [ZERO] * len(shape), along(cut))
            pieces = self.rng.sample(
                [head, self.build.slice(x, later, along(shape[axis] - cut))], 2
            )
        else:
            pieces = [x, self.input([*extents[:axis], self.extent(), *extents[axis + 1 :]])]
        length = sum(shape_of(piece)[axis] for piece in pieces)
        return self.build.make(tensor.CatOp, pieces, along(length), axis=axis)

    def add_indexing(self, x, shape):
        extents = self.numbers(shape)
        if not shape or not extents[axis := self.rng.randrange(len(shape))]:
            return None
        extents[axis] = 1
        indices = self.input(extents, DType.I64)
        axes = tuple(-1 if a == axis else a for a in range(len(shape)))
        if self.rng.random() < 0.4:
            return self.build.make(tensor.GatherOp, [x, indices], shape_of(indices), axes=axes)
        dtype, _ = tensor_of(x)
        operands = [self.argument(shape_of(indices), dtype), x, indices]
        accumulate = self.rng.random() < 0.5
        return self.build.make(tensor.ScatterOp, operands, shape, axes=axes, accumulate=accumulate)
