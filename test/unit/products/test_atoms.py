"""Each row of the table of atoms. The simulator reads it too, so only a GPU can fault it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusermlir.backend_nvptx import compile_cuda, driver
from fusermlir.dialects.atoms import ATOMS
from fusermlir.dialects.target import DEFAULT_TARGET, target_named
from fusermlir.runtime import load
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import encode, storage

TEXT = """
fuser.program product {{
  %a = ftensor.input 0 : {atom.a}[{rows}, 1, {depth}]
  %b = ftensor.input 1 : {atom.b}[1, {columns}, {depth}]
  %c = ftensor.contract sum(%a, %b) axes [2] rough : {atom.sums}[{rows}, {columns}]
  ftensor.output %c
}}
"""
OF_WARPS = [name for name, atom in ATOMS.items() if not atom.reads_tiles]


def compiled(atom, rows, columns, depth, target):
    if not atom.runs_on(target):
        pytest.skip(f"{target.name} has no {atom.name}")
    passes = f"choose-atoms{{portable={str(not atom.reads_tiles).lower()}}},fuser-pipeline"
    text = TEXT.format(atom=atom, rows=rows, columns=columns, depth=depth)
    return load(text, passes, target=target)


def multiplied(atom, a, b, device):
    target = DEFAULT_TARGET if device == "sim" else driver.target_of(0)
    program = compiled(atom, len(a), *b.shape, target)
    assert f"fuser.mma {atom.instruction}." in program.ir("gpu")
    stored = (
        encode(x.astype(storage(dtype.widened))[at], dtype)
        for x, dtype, at in ((a, atom.a, np.s_[:, None]), (b, atom.b, None))
    )
    return program.execute_stored(list(stored), device=device)[0]


def whole_numbers(dtype, shape, seed):
    """Any byte, or floats so small that every order of adding their products is exact."""
    limits = (-4, 4) if dtype.kind is Kind.FLOAT else (-128, 127) if dtype is DType.I8 else (0, 255)
    return np.random.default_rng(seed).integers(*limits, shape, endpoint=True)


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        *((name, 48, 56) for name in ATOMS),
        *((name, 12, 40) for name in OF_WARPS),
        *((name, 40, 12) for name in OF_WARPS if ATOMS[name].a is not ATOMS[name].b),
    ],
)
def test_an_atom_gives_the_plain_product(device, name, rows, columns):
    atom = ATOMS[name]
    depth = 5 * atom.depth  # more than one step, and not whole steps
    a, b = whole_numbers(atom.a, (rows, depth), 0), whole_numbers(atom.b, (columns, depth), 1)
    assert_array_equal(multiplied(atom, a, b, device), a @ b.T)


@pytest.mark.parametrize("name", ["wgmma.tf32", "mma.tf32"])
def test_tf32_truncates_its_operands(device, name):
    a = np.full((40, 8), 1 + 2**-10 + 2**-11 + 2**-12)
    assert_array_equal(multiplied(ATOMS[name], a, np.ones((40, 8)), device), 8 * (1 + 2**-10))


@pytest.mark.parametrize(
    ("name", "arch"),
    [("mma.bf16", 80), ("mma.e4m3", 89), ("wgmma.f16", 90), ("mma.s8", 100), ("mma.tf32", 120)],
)
def test_each_architecture_assembles_its_atoms_at_full_speed(name, arch):
    program = compiled(ATOMS[name], 4096, 4096, 1024, target_named(f"sm_{arch}"))
    (kernel,) = program.kernels
    binary = compile_cuda(kernel.cuda, arch)
    assert "Performance Loss" not in binary.log
    assert not binary.stack_bytes
