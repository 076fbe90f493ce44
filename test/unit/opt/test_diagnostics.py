"""`--verify-diagnostics` must be able to fail."""

import pytest
from support.fuser_opt import fuser_opt

GOOD = "%y = ftensor.reshape %x : f32[32]"
BAD = "%y = ftensor.reshape %x : f32[33]"


def check(save, body, *options):
    text = f"fuser.program p sizes (n = 5) {{\n%x = ftensor.input 0 : f32[4, 8]\n{body}\n}}"
    return fuser_opt(save(text), "--verify-diagnostics", *options)


@pytest.mark.parametrize(
    "body",
    [
        GOOD,
        BAD + " // expected-error {{cannot reshape}}",
        "// expected-error @+2 {{cannot reshape}}\n\n" + BAD,
        "// expected-error@below {{cannot reshape}}\n// a remark\n" + BAD,
        BAD + "\n// expected-error @-1 {{cannot reshape}}",
        BAD + "\n\n// expected-error @above {{cannot reshape}}",
        "ftensor.output %z // expected-error {{%z is not defined}}",
    ],
)
def test_met(save, body):
    assert check(save, body)[::2] == (0, "")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (BAD, ":3:1: unexpected error: ftensor.reshape"),
        (GOOD + " // expected-error {{cannot reshape}}", "which did not come"),
        (BAD + " // expected-error {{something else}}", "which did not come"),
        ("// expected-error @+2 {{cannot reshape}}\n" + BAD, "on line 5, which did not come"),
        ("// expected-error @+1 {{33}}\n" + BAD + " // expected-error {{32}}", "did not come"),
        (GOOD + " // expected-error cannot reshape", "write this as"),
    ],
)
def test_unmet(save, body, complaint):
    status, _, err = check(save, body)
    assert status == 1 and complaint in err


def test_a_pass_error_has_the_line_of_its_op(save):
    ops = "%y = ftensor.reshape %x : f32[n]\nftensor.output %y"
    options = ("-p", "concretize-broadcasts")
    assert check(save, "// expected-error @+1 {{cannot reshape}}\n" + ops, *options).status == 0
    assert check(save, "// expected-error @+2 {{cannot reshape}}\n" + ops, *options).status == 1
    assert ":3:1: unexpected error:" in check(save, ops, *options).error()
