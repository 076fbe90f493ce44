"""Random `floop` programs that are all index arithmetic, guards and registers.

Threads never meet. Each folds what it loads into a hash, but for some values that are left dead.
"""

import random
from itertools import count

import numpy as np


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count()
        self.lines = []
        self.used = []

    def value(self, text, dtype="i32"):
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"{name} = {text} : {dtype}")
        return name

    def index(self, names, depth=2):
        """It may be negative. Parts come again, so that there is something to share."""
        choice = self.random.choice
        again = [text for text, needs in self.used if needs <= {*names}]
        if again and self.random.random() < 0.25:
            return choice(again)
        if not depth:
            return choice([*names, *names, "n", "1"])
        a, b = self.index(names, depth - 1), self.index(names, depth - 1)
        divisor = choice(["2", "3", "4", "32", "n"])
        forms = [f"({a}*{choice([1, 2, 4, 32])} + {b})", f"({a} - {b})", f"({a} + {b} + 3)"]
        text = choice([*forms, f"({a} div {divisor})", f"({a} mod {divisor})", f"min({a}, {b})"])
        self.used.append((text, {*names}))
        return text

    def condition(self, names):
        """Often one that the ranges decide, or that only a thread at the edge fails."""
        choice = self.random.choice
        edges = [f"t*4 + {names[-1]} < n", f"t + {names[-1]} >= 2", "t < 40", "t >= 40", "b < 3"]
        free = f"{self.index(names)} {choice(['<', '>=', '==', 'ne'])} {self.index(names, 1)}"
        return choice([*edges, edges[0], edges[0], free, free, free, free])

    def guard(self, names):
        conditions = [self.condition(names) for _ in range(self.random.choice([1, 1, 2]))]
        return f"({', '.join(conditions)})"

    def maybe_guard(self, names):
        return f" if {self.guard(names)}" if self.random.random() < 0.5 else ""

    def absorb(self, value):
        if self.random.random() < 0.85:
            scaled = self.value(f"fuser.apply mul({self.value('floop.load %hash[]')}, %three)")
            summed = self.value(f"fuser.apply add({scaled}, {value})")
            masked = self.value(f"fuser.apply bitwise_and({summed}, %mask)")
            self.lines.append(f"floop.store {masked} to %hash[]")

    def slot(self, names):
        steps = [name for name in names if name.startswith("k")]
        slots = ["%one[]", "%one[]", "%two[0]", "%two[1]", *(f"%two[{k} mod 2]" for k in steps)]
        return self.random.choice(slots)

    def statement(self, names):
        kind = self.random.randrange(8)
        if kind < 2:
            at = f"{self.index(names)} mod 3, {self.index(names)} mod n"
            self.absorb(self.value(f"floop.load %x[{at}]{self.maybe_guard(names)}"))
        elif kind == 2:  # only its guard keeps it in bounds
            at = self.index(names)
            self.absorb(self.value(f"floop.load %x[b, {at}] if ({at} >= 0, {at} < n)"))
        elif kind == 3:
            self.absorb(self.value(f"fuser.index {self.index(names)}"))
        elif kind == 4:
            test = self.value(f"fuser.test {self.guard(names)}", "bool")
            self.absorb(self.value(f"fuser.apply where({test}, %three, %mask)"))
        elif kind == 5:
            self.absorb(self.value(f"floop.load {self.slot(names)}{self.maybe_guard(names)}"))
        else:
            place = self.slot(names) if kind == 6 else f"%y[b, t, {self.index(names)} mod 4]"
            value = self.value("floop.load %hash[]")
            self.lines.append(f"floop.store {value} to {place}{self.maybe_guard(names)}")

    def body(self, names, depth):
        for _ in range(self.random.randint(2, 4)):
            roll = self.random.random()
            if depth and roll < 0.3:
                kinds = ["4 lanes", "4 lanes", "2 unroll", "1 unroll", "0 serial", "m serial"]
                step = f"k{next(self.numbers)}"
                self.lines.append(f"floop.for {step} < {self.random.choice(kinds)} {{")
                self.body([*names, step], depth - 1)
                self.lines.append("}")
            elif depth and roll < 0.42:
                self.lines.append(f"floop.if {self.guard(names)} {{")
                self.body(names, depth - 1)
                if self.random.random() < 0.5:
                    self.lines.append("} else {")
                    self.body(names, depth - 1)
                self.lines.append("}")
            elif roll > 0.9:
                name = f"e{next(self.numbers)}"
                self.lines.append(f"floop.let {name} = {self.index(names)}")
                names = [name, *names]
            else:
                self.statement(names)


def random_index_nest(seed, m, n):
    """The text of a program, and its inputs. Only the example sizes depend on `m` and `n`."""
    writer = _Writer(seed)
    writer.body(["b", "t"], 2)
    text = f"""
    fuser.program nest sizes (m = {m}, n = {n}) assume (m >= 0, m < 5, n >= 1, n < 200) {{
      %x = fuser.input 0 : i32[3, n] global
      %y = fuser.input 1 : i32[3, 40, 4] global
      %steps = fuser.input 2 : i32[m] global
      %out = fuser.alloc : i32[3, 40] global
      floop.kernel nest {{
        floop.for b < 3 grid.x {{ floop.for t < 40 block.x {{
          %three = fuser.constant 3 : i32
          %mask = fuser.constant 1048575 : i32
          %hash = floop.alloc : i32[] register
          %one = floop.alloc : i32[] register
          %two = floop.alloc : i32[2] register
          floop.store %three to %hash[]
          floop.store %mask to %one[]
          floop.store %three to %two[0]
          floop.store %mask to %two[1]
          {chr(10).join(writer.lines)}
          %result = floop.load %hash[] : i32
          floop.store %result to %out[b, t]
        }} }}
      }}
      fuser.return (%out, %y)
    }}"""
    numbers = np.random.default_rng(seed)
    shapes = (3, n), (3, 40, 4), (m,)
    return text, [numbers.integers(0, 1000, shape, np.int32) for shape in shapes]
