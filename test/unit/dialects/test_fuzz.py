"""Damaged lit files are refused with a position, or are valid and survive printing."""

import os
import random
import re

import pytest
from support.lit_files import chunks

from fusermlir.dialects.text import InvalidIR, make_context, parse_module, print_module

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "250"))
TOKEN = re.compile(r'"[^"\n]*"|[%#!]?[\w.]+|\s+|.')
ODD = ["0", "-1", "1", "99999999999999999999", "1.5", "nan", "true", '""', '"\\FF"', "é", "\0", "²"]
ODD += ["[]", "()", "{}", "%0", "^bb0", "loc(", "div 0", "pow2(m)", "*", "<", "#x", "!x", "\n"]


def shape(token):
    return "0" if token[0].isdigit() else "a" if token[0].isalpha() else token[0]


def mutate(text, rng):
    tokens = TOKEN.findall(text)
    words = [index for index, token in enumerate(tokens) if not token.isspace()]
    at = rng.choice(words)
    choice = rng.random()
    if choice < 0.55:  # a token of the same sort mostly parses, and so reaches the verifiers
        tokens[at] = rng.choice([t for t in tokens if shape(t) == shape(tokens[at])])
    elif choice < 0.7:
        tokens[at] = rng.choice(ODD)
    elif choice < 0.8:
        del tokens[at : at + rng.choice([1, 2, 3, len(tokens)])]
    else:
        lines = text.split("\n")
        line = rng.choice(lines) if choice < 0.9 else lines.pop(rng.randrange(len(lines)))
        lines.insert(rng.randrange(len(lines) + 1), line)
        return "\n".join(lines)
    return "".join(tokens)


@pytest.mark.parametrize("form", ["custom", "generic", "any"])
def test_mutated_lit_files(form):
    pattern = "**/*.mlir" if form == "any" else "dialects/roundtrip_*.mlir"
    seeds = [re.sub(r"(?m)^\s*//.*\n", "", chunk.text) for chunk in chunks(pattern)]
    if form == "generic":
        seeds = [print_module(parse_module(seed), generic=True) for seed in seeds]
    rng, context, accepted = random.Random(form), make_context(), 0
    for _ in range(ROUNDS):
        text = mutate(rng.choice(seeds), rng)
        try:
            module = parse_module(text, "fuzz.mlir", context=context)
        except InvalidIR as error:
            # The parser keeps an exception that it did not foresee as the cause.
            assert error.__cause__ is None, f"{error}\n{text}"
            assert re.fullmatch(r"fuzz\.mlir:\d+:\d+: error: .+", str(error)), f"{error}\n{text}"
        else:
            accepted += 1
            printed = print_module(module)
            assert print_module(parse_module(printed, context=context)) == printed, text
    assert 0 < accepted < ROUNDS
