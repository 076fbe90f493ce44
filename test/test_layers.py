"""Imports point one way, as docs/architecture.md says.

One inside a function counts, and so does one that is only for the type checker.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fusermlir

ROOT = Path(fusermlir.__file__).parent
# Each may import only from the rows above its own.
LAYERS = [
    {"errors", "forking", "graphs"},
    {"scalars"},
    {"index"},
    {"dialects"},
    {"analysis", "backend_nvptx", "simulator", "upstream"},
    {"passes"},
    {"pipeline"},
    {"catalog", "report"},
    {"settings"},
    {"runtime"},
    {"frontend"},
    {"opt", "pytorch_utils", "schedule", "torch"},
    {"fuzz"},
    {"fusermlir"},
    {"demo"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imported(path):
    """Ruff refuses relative imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if (module := name if name in MODULES else name.rpartition(".")[0]) in MODULES:
                    yield module


@pytest.fixture(scope="module")
def imports():
    return {name: set(imported(path)) - {name} for name, path in MODULES.items()}


def layer(module):
    return module.partition(".")[2].partition(".")[0] or "fusermlir"


def test_imports_point_one_way(imports):
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if layer(other) != layer(module) and DEPTH[layer(other)] >= DEPTH[layer(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
