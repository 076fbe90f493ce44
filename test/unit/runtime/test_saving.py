"""`Program.save` and `load`: the same answers, no compiler, and clear refusals."""

import copy
import ctypes
import os
import pickle
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import launch_programs as programs
from support.cases import CASES
from support.extensions import own_functions  # noqa: F401
from support.saving import forbid_compiling, rewritten, with_manifest

import fusermlir
from fusermlir import DataType, FusionDefinition, FusionError, load
from fusermlir.backend_nvptx import driver
from fusermlir.scalars.functions import FUNCTIONS

# Format 1, for sm_80. It is never written again: files like it must open for ever.
KEPT = Path(__file__).parent / "saved" / "lookup-1.fuser"
X = np.arange(5, dtype=np.float32)


@pytest.fixture
def negate(tmp_path):
    load(programs.NEGATE).save(path := tmp_path / "negate.fuser")
    return path


@pytest.mark.parametrize("case", CASES[::4], ids=lambda case: case.__name__)
def test_a_loaded_program_gives_the_same_bits(case, device, tmp_path, monkeypatch):
    with FusionDefinition() as fd:
        inputs, _ = case(fd, DataType, np.random.default_rng(0))[0]
    program = fd.compile(inputs)
    program.save(tmp_path / "case")
    cubins = [k.cubin for k in program.kernels]
    given = copy.deepcopy(inputs) if case.in_place else inputs
    expected = program.execute(given, device=device)
    forbid_compiling(monkeypatch)
    loaded = load(str(tmp_path / "case"))
    np.testing.assert_equal(loaded.execute(inputs, device=device), expected)
    assert loaded.ir("gpu") == program.ir("gpu")
    assert [k.cubin for k in loaded.kernels] == cubins


def _lookup_inputs(rows):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((50, 64), np.float32), rng.integers(0, 50, rows), 0.5]


@pytest.mark.parametrize("rows", [2048, 1032])
def test_the_kept_file_opens(rows, device, monkeypatch):
    forbid_compiling(monkeypatch)
    table, ids, scale = inputs = _lookup_inputs(rows)
    (sums,) = load(KEPT).execute(inputs, device=device)
    np.testing.assert_allclose(sums, (table[ids] * scale).sum(0, np.float64), atol=1e-3)
    ids[7] = 50
    with pytest.raises(FusionError, match=r"out of range.*lookup.py:\d"):
        load(KEPT).execute(inputs, device=device)


def test_the_kept_binaries_get_their_arguments_in_order(fake):
    """The order is read off the IR, so a new rule for it would break every older file."""
    table, ids, scale = _lookup_inputs(2048)
    seen = []

    def kernel(arguments):
        if not seen:
            seen.append(arguments.value(0, ctypes.c_float))
            seen.append(arguments.array(1, 2048, ctype=ctypes.c_int64).tolist())
            seen.append(arguments.array(2, 64).tolist())
            seen.extend(map(arguments.value, (4, 5, 6)))

    fake.kernels["lookup_reduction"] = kernel
    load(KEPT).execute([table, ids, scale])
    assert seen == [scale, ids.tolist(), table[0].tolist(), 128, 32, 2048]


def test_a_gpu_runs_the_binaries_of_the_file(negate, fake, monkeypatch):
    cubin = load(programs.NEGATE).kernels[0].cubin
    forbid_compiling(monkeypatch)
    assert load(negate).execute([X])[0].tolist() == (-X).tolist()
    assert fake.loaded == [cubin]


def test_a_later_gpu_gets_the_ptx(negate, fake):
    fake.figures["COMPUTE_CAPABILITY_MAJOR"] = 10
    assert load(negate).execute([X])[0].tolist() == (-X).tolist()
    assert fake.loaded == [load(negate).kernels[0].ptx.encode() + b"\0"]


def test_a_driver_older_than_the_ptx_gets_a_version_that_it_knows(negate, fake):
    def load_data(image):
        if not re.search(rb"(?m)^\.version 8\.0$", image) and b".entry empty" not in image:
            return fake.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None
        return fake.CUresult.CUDA_SUCCESS, *fake._cuModuleLoadData(image)

    fake.figures["COMPUTE_CAPABILITY_MAJOR"] = 10
    fake.cuModuleLoadData = load_data
    rewritten(negate, "code/0.ptx", lambda ptx: re.sub(rb"\.version \S+", b".version 9.9", ptx))
    with mock.patch.object(driver, "major_versions", lambda: (12, 12)):
        assert load(negate).execute([X])[0].tolist() == (-X).tolist()
    assert len(fake.loaded) == 1


def test_a_gpu_that_cannot_run_it_is_refused(negate, fake):
    fake.figures |= {"COMPUTE_CAPABILITY_MAJOR": 8, "CLUSTER_LAUNCH": 0}
    with pytest.raises(FusionError, match=r"compiled for sm_90, and GPU 0 \(sm_80\) is older"):
        load(negate).execute([X], device=0)
    fake.figures["COMPUTE_CAPABILITY_MAJOR"] = 10
    rewritten(negate, "code/0.ptx", lambda ptx: ptx.replace(b".target sm_90", b".target sm_90a"))
    with pytest.raises(FusionError, match=r"GPU 1 \(sm_100\) lacks some of its instructions"):
        load(negate).execute([X], device=1)
    assert not fake.loaded


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t, i, s: [t.astype(np.float64), i, s], "must have dtype float32"),
        (lambda t, i, s: [t[:, :32], i, s], "must have extent 64 on axis 1"),
        (lambda t, i, s: [np.asfortranarray(t), i, s], "must have stride 64 on axis 0"),
        (lambda t, i, s: [t, i[:3], s], "this program assumes .* = 3"),
        (lambda t, i, s: [t, i], "expected 3 inputs"),
    ],
)
def test_inputs_that_break_its_guards_are_refused(change, complaint):
    with pytest.raises(FusionError, match=complaint):
        load(KEPT).execute(change(*_lookup_inputs(2048)), device="sim")


def test_a_file_that_is_cut_short_is_refused(negate):
    whole = negate.read_bytes()
    for length in (0, 2, 40, len(whole) // 2, len(whole) - 1):
        negate.write_bytes(whole[:length])
        with pytest.raises(FusionError, match=r"negate\.fuser is cut short"):
            load(negate)


def test_no_damage_goes_unnoticed(negate):
    whole, original = negate.read_bytes(), load(negate)._compilation.saved
    refused = 0
    for at in (*range(0, len(whole), 13), *range(len(whole) - 120, len(whole))):
        negate.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            assert load(negate)._compilation.saved == original  # such as a date
        except FusionError as error:
            assert re.search("damaged|cut short", str(error))
            refused += 1
    assert refused > len(whole) // 13 * 0.8


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"version": 2}, "too new: it has format 2"),
        ({"kind": "model"}, "holds a model: open it with fusermlir.torch.load"),
        ({"kernels": []}, "damaged: not each kernel has one binary"),
        ({"kernels": 7}, "damaged"),
        ({"weights": 1}, "damaged"),
    ],
)
def test_a_manifest_that_we_cannot_follow(negate, fields, complaint):
    with pytest.raises(FusionError, match=complaint):
        load(with_manifest(negate, **fields))


def test_an_op_from_a_later_version_is_named(negate):
    rewritten(negate, "code/gpu.mlir", lambda text: text.replace(b"fgpu.load", b"fgpu.fetch"))
    with pytest.raises(FusionError, match=r"too new.*fgpu\.fetch is not registered"):
        load(negate)


def test_other_files_and_wishes_are_refused(negate, tmp_path):
    (tmp_path / "notes.fuser").write_text("no program")
    with pytest.raises(FusionError, match="was not saved by fusermlir"):
        load(tmp_path / "notes.fuser")
    with pytest.raises(FusionError, match=r"cannot read .*gone\.fuser: No such file"):
        load(str(tmp_path / "gone.fuser"))
    with pytest.raises(FusionError, match="takes no settings"):
        load(negate, tune=True)
    with pytest.raises(FusionError, match="compiled already, for sm_90"):
        load(negate, target="sm_80")


def test_a_failed_save_leaves_the_older_file(negate, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    before = negate.read_bytes()
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(FusionError, match=r"cannot write .*: No space left"):
        load(programs.THRICE).save(negate)
    assert negate.read_bytes() == before and os.listdir(negate.parent) == [negate.name]
    with pytest.raises(FusionError, match="no regular file"):
        load(negate).save(negate.parent)


def test_saving_again_and_pickling_change_nothing(negate, tmp_path):
    pickle.loads(pickle.dumps(load(negate))).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == negate.read_bytes()


def test_weights_travel_with_it(tmp_path, device):
    program = load(next(Path(__file__).parents[2].rglob("linear.mlir")))
    inputs = [np.ones((*program.sizes.values(), 12), np.float32)]
    program.save(tmp_path / "linear.fuser")
    found = load(tmp_path / "linear.fuser").execute(inputs, device=device)
    np.testing.assert_equal(found, program.execute(inputs, device=device))


def test_a_users_function_travels_with_it(tmp_path):
    bend = fusermlir.define_function("bend", numpy=lambda x: x * x, cuda="{0} * {0}")
    with FusionDefinition() as fd:
        fd.add_output(bend(fd.define_tensor([5])))
    fd.compile([X]).save(path := tmp_path / "bend.fuser")
    del FUNCTIONS["bend"]
    program = load(path)
    with pytest.raises(FusionError, match="without `numpy`, so it needs a GPU"):
        program.execute([X], device="sim")
    fusermlir.define_function("bend", numpy=lambda x: x * x, cuda="{0} * {0}")
    assert program.execute([X], device="sim")[0].tolist() == (X * X).tolist()
    del FUNCTIONS["bend"]
    fusermlir.define_function("bend", cuda="-{0}")
    with pytest.raises(FusionError, match="defines 'bend', but it is already defined"):
        load(path)
