import os
import subprocess
import sys

import numpy as np
import pytest
from support import launch_programs as programs

from fusermlir.dialects.text import parse_module
from fusermlir.runtime import Executor, load
from fusermlir.runtime.cache import binaries, disk, versions
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.runtime.cache.plans import Fingerprint, StoredPlans

X = np.arange(3000, dtype=np.float32)


def generic(passes=None):
    return Executor(parse_module(programs.GENERIC), passes)


def in_a_new_process(count, passes=None):
    binaries._built = BoundedCache(8)  # the fixture restores it
    assert generic(passes).execute([X[:count]])[0].tolist() == (-X[:count]).tolist()


def files():
    root = os.environ["FUSERMLIR_CACHE_DIR"]
    return [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]


def test_only_a_broken_assumption_or_a_new_layout_compiles(lowerings):
    executor = generic()
    for x in (X[:5], X[:999], X[:1000], X[:7], X, X[:8:2], X[:30:3], X[1:6], X[:5]):
        assert executor.execute([x], device="sim")[0].tolist() == (-x).tolist()
    assert lowerings == [{"m": 5}, {"m": 1000}, {"m": 4, "p0": 2}, {"m": 5}]


def test_a_program_shows_the_sizes_of_its_own_call(lowerings, nvrtc_runs):
    executor = generic()
    small, large = (executor.compile([X[:n]], target="sm_80").kernels[0] for n in (5, 900))
    assert (small.grid, large.grid, large.block) == ((1, 1, 1), (8, 1, 1), (128, 1, 1))
    assert (len(lowerings), nvrtc_runs) == (1, [])
    assert small.cubin == large.cubin
    assert small.registers > 0
    assert nvrtc_runs == [small.cuda]


def test_the_disk_cache_spares_passes_and_nvrtc(fake, lowerings, nvrtc_runs):
    for count in (5, 900, 2000, 7, 3000):
        in_a_new_process(count)
    assert (lowerings, len(nvrtc_runs)) == ([{"m": 5}, {"m": 2000}], 1)


def test_a_restored_program_still_has_its_ir(fake, lowerings, nvrtc_runs):
    in_a_new_process(5)
    executor = generic()
    executor.execute([X[:9]])
    program = executor.compile([X[:9]])
    assert len(lowerings) == 1
    assert "sizes (m = 5) assume (m < 1000)" in program.ir("gpu")


def test_what_is_in_the_key(fake, lowerings, nvrtc_runs, monkeypatch):
    in_a_new_process(5)
    in_a_new_process(5, [programs.LowerGeneric(lowerings)])
    assert (len(lowerings), len(nvrtc_runs)) == (2, 1)
    monkeypatch.setattr(versions, "nvrtc", lambda: "newer")
    in_a_new_process(5)
    assert (len(lowerings), len(nvrtc_runs)) == (3, 2)
    monkeypatch.setattr(versions, "compiler", lambda: "newer")
    in_a_new_process(5)
    assert (len(lowerings), len(nvrtc_runs)) == (4, 3)


def test_fingerprints_tell_ops_from_lines():
    first, moved, changed = (
        Fingerprint.of(parse_module(text))
        for text in (
            programs.GENERIC,
            "\n" + programs.GENERIC,
            programs.GENERIC.replace("neg", "abs"),
        )
    )
    assert moved.ops == first.ops != changed.ops
    assert moved.lines != first.lines == changed.lines


@pytest.mark.parametrize("text", [programs.THRICE, programs.VIEWS, programs.CHECKED])
def test_plans_survive_json(text, nvrtc_runs):
    plan, key = load(text)._compilation.plan, disk.digest(text)
    StoredPlans(key, "here").store(plan, ("cuda",), {"m": 5}, ())
    assert [entry.plan for entry in StoredPlans(key, "here").entries()] == [plan]
    cites_lines = text is programs.CHECKED
    assert len(list(StoredPlans(key, "elsewhere").entries())) == (not cites_lines)


@pytest.mark.parametrize("damage", ["truncate", "flip", "swap", "nonsense"])
def test_damage_costs_a_recompile(damage, fake, lowerings, nvrtc_runs):
    in_a_new_process(5)
    contents = {path: np.fromfile(path, np.uint8) for path in files()}
    assert len(contents) == 2
    for (path, data), other in zip(contents.items(), reversed(contents.values()), strict=True):
        if damage == "nonsense":
            disk.write(os.path.basename(path), b'["Entry", ["os.system"]]')
        else:
            flipped = data ^ (np.arange(data.size) == data.size - 9)
            {"truncate": data[:-9], "flip": flipped, "swap": other}[damage].tofile(path)
    for _ in range(2):
        in_a_new_process(5)
    assert len(lowerings) == len(nvrtc_runs) == 2


def test_a_folder_that_cannot_be_made_is_no_error(fake, lowerings, nvrtc_runs, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    in_a_new_process(5)


def test_the_size_cap_holds_and_spares_strangers(nvrtc_runs, monkeypatch):
    monkeypatch.setenv("FUSERMLIR_CACHE_MB", "0.25")
    disk.write(disk.digest(0), b"")
    stranger = os.path.join(os.path.dirname(files()[0]), "notes.txt")
    open(stranger, "w").close()
    for number in range(600):
        disk.write(disk.digest(number), bytes(1000))
    assert 2**17 < sum(map(os.path.getsize, files())) <= 2**18
    assert os.path.exists(stranger)


def test_racing_processes_never_see_a_partial_entry(nvrtc_runs):
    script = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
key = cache["digest"]("raced")
for _ in range(100):
    cache["write"](key, sys.argv[2].encode() * 50_000)
    assert len(cache["read"](key)) == 50_000
"""
    command = [sys.executable, "-S", "-c", script, disk.__file__]
    racers = [subprocess.Popen([*command, str(number)]) for number in range(8)]
    assert [racer.wait() for racer in racers] == [0] * 8
    assert len(files()) == 1


def test_a_bounded_cache_forgets_the_oldest():
    cache = BoundedCache(2)
    for number in range(3):
        cache.put(number, str(number))
    assert [cache.get(number) for number in range(3)] == [None, "1", "2"]
