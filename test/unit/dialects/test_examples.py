"""Each op's docstring has an example that parses, verifies and survives printing."""

import inspect
import re

import pytest
from support.lit_files import chunks

from fusermlir.dialects import DIALECTS
from fusermlir.dialects.text import parse_module, print_module

OPS = [op for dialect in DIALECTS if dialect.name != "builtin" for op in dialect.operations]

# What the examples take for granted. An op's own entry in SPECIAL comes first.
BUFFERS = {
    "x": "f32[m, n]",
    "y": "f32[m, n]",
    "a": "f32[m, n]",
    "b": "f32[n, 64]",
}
TENSORS = {
    **dict.fromkeys(("x", "y", "a", "b"), "f32[m, n]"),
    **dict.fromkeys(("zero", "one", "step", "next"), "f32[]"),
    "bias": "f32[1, n]",
    "logits": "f32[m, n]",
    "labels": "i64[m]",
    "rows": "f32[m, n]",
    "zeros": "f32[v, n]",
    "ids": "i64[m, 1]",
    "column": "f32[m, 1]",
    "z": "c64[m]",
}
SCALARS = {
    **dict.fromkeys(("v", "a", "b", "d", "e"), "0.0 : f32"),
    **dict.fromkeys(("label", "key"), "0 : i64"),
    "outside": "false : bool",
}
SPECIAL = {
    "ftensor.output": {"y": "f32[m, n, m, n]"},
    "ftensor.broadcast": {"bias": "f32[n]"},
    "floop.kernel": {"y": "f32[128]"},
    "fiter.kernel": {"x": "f32[128]", "y": "f32[128]"},
}
AXES = [
    "%row = fiter.axis m",
    "%col = fiter.axis n",
    "%chunk = fiter.axis 8",
    "%lane = fiter.axis 8",
    "%block = fiter.axis 8",
    "%k = fiter.axis 8",
    "%t = fiter.axis 8",
    "%all = fiter.nest (%row, %col, %k, %v)",
    "%rows = fiter.nest (%row)",
    "%threads = fiter.nest (%t)",
]
SIZES = "sizes (m = 8, n = 8, k = 8, v = 8, w = 8, pitch = 64)"


def example_of(op):
    found = re.search(r"```mlir\n(.*?)\n```", inspect.cleandoc(op.__doc__ or ""), re.DOTALL)
    assert found, f"{op.name} has no example"
    return found[1]


def in_context(name, example):
    """A program around `example` that defines what it uses and does not define itself."""
    dialect, _, word = name.partition(".")
    heads = [line.partition(" = ")[0] for line in example.splitlines() if " = " in line]
    defined = {value for head in heads for value in re.findall(r"%(\w+)", head)}
    used = [
        value for value in dict.fromkeys(re.findall(r"%(\w+)", example)) if value not in defined
    ]
    special = SPECIAL.get(name, {})

    def buffers():
        known = BUFFERS | special
        return [f"%{v} = fuser.alloc : {known[v]} global" for v in used if v in known]

    def scalars(owner):
        return [f"%{v} = {owner}.constant {SCALARS[v]}" for v in used if v in SCALARS]

    sizes = SIZES
    if name == "fuser.program":
        return example
    if dialect == "fschedule":
        roots = ["%row = fiter.axis ?", "%col = fiter.axis ?"]
        handles = [f"%{v} = fschedule.match {v} (%row, %col)" for v in used if v in ("x", "total")]
        return "\n".join(["fuser.program example {} schedule {", *roots, *handles, example, "}"])
    if name in ("ftensor.read", "ftensor.write"):
        inner = ["%out = ftensor.read %y"] if word == "write" else []
        lines = [*buffers(), "ftensor.segment s roots (row = m, col = n) {", *inner, example, "}"]
    elif word in ("kernel", "segment", "input", "view", "call", "return") or name == "fuser.alloc":
        lines = [*buffers(), example]
    elif dialect == "ftensor":
        known = TENSORS | special
        lines = [f"%{v} = ftensor.input {n} : {known[v]}" for n, v in enumerate(used)] + [example]
    elif dialect == "fiter":
        sizes = "sizes (m = 8, n = 8)"
        axes = ["%v = fiter.axis 4", *AXES] if word in ("reduce", "scan", "sort") else AXES
        axes = [line for line in axes if line[1:].split()[0] not in defined]
        if word not in ("reduce", "scan", "sort"):
            axes = [line.replace(", %v", "") for line in axes]
        if word in ("axis", "nest"):
            axes = [line for line in axes if "nest" not in line]
        lines = [*buffers(), "fiter.kernel k {", *axes, *scalars("fiter"), example, "}"]
    else:
        sizes = "sizes (m = 8, n = 8)"
        level = "floop" if dialect == "fuser" else dialect
        inner = [f"%{v} = {level}.alloc : f32[4] register" for v in used if v in ("lanes", "total")]
        inner += [f"%keys = {level}.alloc : i32[4] register"] * ("keys" in used)
        inner += [f"%tile = {level}.alloc at 0 : f32[4, 128] shared"] * ("tile" in used)
        if level == "floop":
            inner += [f"floop.let {v} = 0" for v in "ij" if f" {v} = " not in example]
        host = buffers() if dialect != "fuser" or "%x" in example else []
        kernel = f"{level}.kernel k launch (grid.x = m, block.x = 128) {{"
        lines = [*host, kernel, *inner, *scalars("fuser"), example, "}"]
    return "\n".join([f"fuser.program example {sizes} {{", *lines, "}"])


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_example(op):
    example = example_of(op)
    module = parse_module(in_context(op.name, example))
    assert any(isinstance(found, op) for found in module.walk())
    printed = print_module(module)
    assert parse_module(printed).is_structurally_equivalent(module)


def test_the_round_trip_tests_have_every_op():
    modules = [parse_module(chunk.text) for chunk in chunks("dialects/roundtrip_*.mlir")]
    seen = {op.name for module in modules for op in module.walk()}
    assert [op.name for op in OPS if op.name not in seen] == []
