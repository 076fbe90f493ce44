"""`--verify-diagnostics` must be able to fail."""

import re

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
        BAD + " // expected-error-re {{[4, 8] ({{[0-9]{2}}} elements)}}",
        "ftensor.output %z // expected-error {{%z is not defined}}",
    ],
)
def test_met(save, body):
    assert check(save, body)[::2] == (0, "")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (BAD, ":3:1: error: unexpected error: ftensor.reshape"),
        (GOOD + " // expected-error {{cannot reshape}}", "was not produced"),
        (BAD + " // expected-error {{something else}}", "was not produced"),
        ("// expected-error @+2 {{cannot reshape}}\n" + BAD, "was not produced on line 5"),
        ("// expected-error @+1 {{33}}\n" + BAD + " // expected-error {{32}}", "was not produced"),
        (BAD + " // expected-error-re {{of {{[a-z]{30}}}}}", "was not produced"),
        (BAD + " // expected-error-re {{of {{[}}}}", "invalid regex"),
        (BAD + " // expected-warning {{cannot reshape}}", "unexpected error"),
        (GOOD + " // expected-warning {{mind}}", 'expected warning "mind" was not produced'),
        (GOOD + " // expected-note {{see}}", 'expected note "see" was not produced'),
        (GOOD + " // expected-remark {{why}}", 'expected remark "why" was not produced'),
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
    assert ":3:1: error: unexpected error:" in check(save, ops, *options).error()


def test_only_expected_lets_other_errors_pass(save):
    assert check(save, BAD, "--verify-diagnostics=only-expected")[::2] == (0, "")


KERNEL = """fuser.program p {
  %x = fuser.input 0 : f32[64] global
  COMMENT
  fiter.kernel twice {
    %i = fiter.axis 64
    %all = fiter.nest (%i)
    %v = fiter.load %x[i] in %all
    fiter.store %v to %x[i] in %all
  }
  fuser.return (%x)
}"""


def schedule(save, comment, *options):
    return fuser_opt(save(KERNEL.replace("COMMENT", comment)), "--schedule-pointwise", *options)


def test_remarks_are_printed_on_request(save):
    assert schedule(save, "").err == ""
    status, out, err = schedule(save, "", "--remarks")
    assert status == 0 and "by pointwise" in out
    assert re.fullmatch(r"(.*in.mlir:4:3: remark: .+\n)+", err) and ": pointwise: " in err


def test_remarks_come_once_however_often_a_run_compiles(save):
    options = ("-p", "fuser-pipeline", "--remarks")
    assert fuser_opt(save(), *options, "--run").err == fuser_opt(save(), *options).err != ""


@pytest.mark.parametrize("remarks", [(), ("--remarks",)])
def test_an_expected_remark_must_come(save, remarks):
    options = ("--verify-diagnostics", *remarks)
    assert schedule(save, "// expected-remark @below {{pointwise}}", *options)[::2] == (0, "")
    for wrong in ("@below {{persistent}}", "@above {{pointwise}}"):
        status, _, err = schedule(save, f"// expected-remark {wrong}", *options)
        assert status == 1 and "was not produced" in err


def test_an_unexpected_remark_is_an_error_only_under_remarks(save):
    assert schedule(save, "", "--verify-diagnostics")[::2] == (0, "")
    status, _, err = schedule(save, "", "--verify-diagnostics", "--remarks")
    assert status == 1 and ":4:3: error: unexpected remark: " in err
