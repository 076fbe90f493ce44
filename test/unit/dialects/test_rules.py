import ast
import sys
from pathlib import Path

import pytest
from support.lit_files import chunks

import fusermlir.dialects
from fusermlir.dialects.base import Op
from fusermlir.dialects.text import InvalidIR, parse_module


def test_every_verifier_rule_has_a_failing_lit_test(monkeypatch):
    broken = set()
    expect = Op.expect

    def recording(op, holds, complaint):
        if not holds:
            caller = sys._getframe(1)
            broken.add((Path(caller.f_code.co_filename), caller.f_lineno))
        expect(op, holds, complaint)

    monkeypatch.setattr(Op, "expect", recording)
    for chunk in chunks("dialects/invalid_*.mlir"):
        with pytest.raises(InvalidIR):
            parse_module(chunk.text)

    rules = [
        (path, node.lineno)
        for path in sorted(Path(fusermlir.dialects.__file__).parent.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "expect"
    ]
    assert len(rules) > 50
    assert [f"{path.name}:{line}" for path, line in rules if (path, line) not in broken] == []
