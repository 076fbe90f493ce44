"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import fusermlir

ROOT = Path(fusermlir.__file__).parent
# Each may import only from the rows above its own.
LAYERS = [
    {"errors", "forking"},
    {"index", "scalars"},
    {"dialects"},
    {"analysis", "backend_nvptx", "simulator", "upstream"},
    {"passes"},
    {"pipeline"},
    {"catalog", "report"},
    {"settings"},
    {"runtime"},
    {"frontend"},
    {"opt", "pytorch_utils", "torch"},
    {"fuzz"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "fusermlir":
                    yield rest.partition(".")[0]


def test_imports_point_one_way():
    upward = [
        f"{path.relative_to(ROOT)} imports {other or 'the package'}"
        for path in ROOT.rglob("*.py")
        if (own := path.relative_to(ROOT).parts[0].removesuffix(".py")) not in ("__init__", "demo")
        for other in imported(path)
        if other != own and DEPTH.get(other, len(LAYERS)) >= DEPTH[own]
    ]
    assert upward == []
