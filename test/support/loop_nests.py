"""Random `floop` programs without barriers, whose threads talk through shared and global memory.

No statement has two threads write one element, and no block touches another's, so each program has
one meaning. Every value that is loaded ends up in the result.
"""

import random
from itertools import count

import numpy as np


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count()
        self.lines = []
        self.threads = self.random.choice([32, 64])
        self.columns = self.threads * 4
        self.buffers = []
        self.recent = []

    def emit(self, *lines):
        self.lines += lines

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def value(self, text, dtype="i32"):
        name = self.name("%v")
        self.emit(f"{name} = {text} : {dtype}")
        return name

    def own_column(self, steps):
        """Another for each thread, below the number of threads."""
        step, threads = self.random.choice(steps or ["1"]), self.threads
        shuffled = [f"{threads - 1} - t", f"(t + {step}) mod {threads}", "xor(t, 5)"]
        return self.random.choice(["t", "t", "t", *shuffled])

    def place(self, steps, *, writes, wide=False):
        """An element, and the conditions on the access."""
        reusable = [p for p, needs in self.recent if needs <= {*steps}]
        if reusable and not wide and self.random.random() < 0.5:
            return self.random.choice(reusable[-2:]), []
        step, column = self.random.choice(steps or ["1"]), self.own_column(steps)
        row = self.random.choice(["0", "0", "1", f"{step} mod 2", f"({step} + 1) mod 2"])
        columns = [f"({column})*4"]
        if not wide:
            columns += [
                column,
                column,
                f"({column})*4 + {step}",
                f"{step}*{self.threads} + {column}",
            ]
        buffer = self.random.choice(self.buffers)
        if not wide and self.random.random() < 0.2:
            column, first = self.random.choice([(step, "t == 3"), ("t div 8", "t mod 8 == 0")])
            return f"{buffer}{row}, {column}]", [first] if writes else []
        text = f"{buffer}{row}, {self.random.choice(columns)}]"
        if not wide:
            self.recent.append((text, {s for s in steps if s in text}))
        return text, []

    def condition(self, steps):
        step = self.random.choice(steps or ["b"])
        return self.random.choice(["t < 11", "t mod 2 == 0", "b >= 1", f"{step} >= 1", "t < n"])

    def guard(self, steps, conditions):
        if self.random.random() < 0.2:
            conditions = [*conditions, self.condition(steps)]
        return f" if ({', '.join(conditions)})" if conditions else ""

    def absorb(self, value):
        old = self.value("floop.load %hash[0]")
        scaled = self.value(f"fuser.apply mul({old}, %three)")
        summed = self.value(f"fuser.apply add({scaled}, {value})")
        self.emit(
            f"floop.store {self.value(f'fuser.apply bitwise_and({summed}, %mask)')} to %hash[0]"
        )

    def load(self, steps):
        place, conditions = self.place(steps, writes=False)
        self.absorb(self.value(f"floop.load {place}{self.guard(steps, conditions)}"))

    def store(self, steps):
        place, conditions = self.place(steps, writes=True)
        value = self.value("floop.load %hash[0]")
        self.emit(f"floop.store {value} to {place}{self.guard(steps, conditions)}")

    def fetch(self, steps):
        self.absorb(
            self.value(f"floop.load %x[b, {self.own_column(steps)}]{self.guard(steps, [])}")
        )

    def gather(self, steps):
        label = self.value(f"fuser.apply bitwise_and({self.value('floop.load %hash[0]')}, %three)")
        variable, buffer = self.name("j"), self.random.choice(self.buffers)
        self.emit(f"floop.bind {variable} = {label} below 4")
        self.absorb(self.value(f"floop.load {buffer}0, {variable}]"))

    def copy(self, steps):
        lanes = self.name("%lanes")
        source, target = (self.place(steps, writes=False, wide=True)[0] for _ in range(2))
        self.emit(
            f"{lanes} = floop.alloc : i32[4] register",
            f"floop.copy {source} to {lanes}[0] width 4{self.guard(steps, [])}",
        )
        self.absorb(self.value(f"floop.load {lanes}[{self.random.randrange(4)}]"))
        if self.random.random() < 0.5:
            self.emit(f"floop.copy {lanes}[0] to {target} width 4{self.guard(steps, [])}")

    def collective(self):
        total = self.name("%total")
        self.emit(f"{total} = floop.alloc : i32[1] register")
        self.emit(f"floop.store {self.value('floop.load %hash[0]')} to {total}[0]")
        self.emit(f"floop.reduce sum({total}) over [block.x]")
        self.absorb(self.value(f"floop.load {total}[0]"))

    def open_loop(self, steps):
        step = f"k{len(steps)}"
        kind = self.random.choice(["2 unroll", "3 serial", "m serial", "1 serial"])
        self.emit(f"floop.for {step} < {kind} {{")
        return [*steps, step]

    def body(self, steps, depth, together=True):
        for _ in range(self.random.randint(1, 4)):
            roll = self.random.random()
            if depth and roll < 0.2:
                self.body(self.open_loop(steps), depth - 1, together)
                self.emit("}")
            elif depth and roll < 0.35:
                conditions = [self.condition(steps) for _ in range(self.random.choice([1, 1, 2]))]
                self.emit(f"floop.if ({', '.join(conditions)}) {{")
                self.body(steps, depth - 1, False)
                if self.random.random() < 0.5:
                    self.emit("} else {")
                    self.body(steps, depth - 1, False)
                self.emit("}")
            elif together and roll > 0.95:
                self.collective()
            else:
                kinds = [*[self.load, self.store] * 4, self.fetch, self.gather, self.copy]
                self.random.choice(kinds)(steps)

    def phase(self):
        """A fresh shared buffer, and a few loops over the threads."""
        shared = self.name("%shared")
        self.buffers, self.recent = [f"{shared}[", f"{shared}[", "%y[b, "], []
        self.emit(
            f"{shared} = floop.alloc : i32[2, {self.columns}] shared",
            f"floop.for t < {self.threads} block.x {{",
            "floop.for i < 8 unroll {",
            f"floop.let column = (i div 2)*{self.threads} + t",
        )
        self.emit(
            f"floop.store {self.value('fuser.index column + i')} to {shared}[i mod 2, column]"
        )
        self.emit("}", "}")
        steps = self.open_loop([]) if self.random.random() < 0.4 else []
        for _ in range(self.random.randint(1, 2)):
            extent = self.random.choice([self.threads, self.threads, 20, "n"])
            self.emit(f"floop.for t < {extent} block.x {{")
            self.body(steps, 2)
            self.emit("}")
            if self.random.random() < 0.2:
                source, target = self.random.choices(self.buffers, k=2)
                self.emit(f"floop.store {self.value(f'floop.load {source}0, 1]')} to {target}1, 2]")
        self.emit(*("}" for _ in steps))


def random_nest(seed):
    """The text of a program, and its inputs."""
    writer = _Writer(seed)
    threads, columns = writer.threads, writer.columns
    m, n = writer.random.randrange(4), writer.random.randint(1, 32)
    writer.emit(
        f"fuser.program nest sizes (m = {m}, n = {n}) assume (m >= 0, m < 4, n >= 1, n < 33) {{",
        f"%x = fuser.input 0 : i32[2, {threads}] global",
        f"%y = fuser.input 1 : i32[2, 2, {columns}] global",
        f"%out = fuser.alloc : i32[2, {threads}] global",
        "floop.kernel nest {",
        "floop.for b < 2 grid.x {",
        "%three = fuser.constant 3 : i32",
        "%mask = fuser.constant 1048575 : i32",
        "%hash = floop.alloc : i32[1] register",
        "floop.store %three to %hash[0]",
    )
    for _ in range(writer.random.randint(1, 2)):
        writer.phase()
    writer.emit(f"floop.for t < {threads} block.x {{")
    writer.absorb(writer.value("floop.load %y[b, 0, t]"))
    writer.emit(f"floop.store {writer.value('floop.load %hash[0]')} to %out[b, t]")
    writer.emit("}", "}", "}", "fuser.return (%out, %y)", "}")
    numbers = np.random.default_rng(seed)
    shapes = [(2, threads), (2, 2, columns)]
    return "\n".join(writer.lines), [numbers.integers(0, 1000, s, np.int32) for s in shapes]
