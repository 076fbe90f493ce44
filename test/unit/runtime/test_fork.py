"""A process forks while another of its threads compiles. Each case is a process of its own."""

import gc
import subprocess
import sys
import threading
from textwrap import dedent

import pytest

from fusermlir.forking import collector_paused

PRELUDE = """
import faulthandler, gc, os, sys, threading
import numpy as np
from xdsl.passes import ModulePass
from fusermlir import FusionCache, FusionDefinition

X = np.arange(12, dtype=np.float32).reshape(3, 4)
reached, resume, parent = threading.Event(), threading.Event(), os.getpid()

def pause():
    if os.getpid() == parent and not resume.is_set():
        reached.set()
        resume.wait()

def two_kernels(**settings):
    with FusionDefinition(**settings) as fd:
        fd.add_output(fd.ops.sum(fd.ops.segment_set(fd.define_tensor([-1, -1]) * 2), [1]))
    return fd

def use(fd):
    assert fd.execute([X], device="sim")[0].tolist() == [12, 44, 76]
    assert all(kernel.cubin for kernel in fd.compile([X]).kernels)

def fork_during(fd):
    thread = threading.Thread(target=use, args=[fd])
    thread.start()
    assert reached.wait(100)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(100, exit=True)
        assert gc.isenabled()
        use(fd)
        use(two_kernels())
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    resume.set()
    thread.join()
    assert gc.isenabled()
    use(fd)
"""

CASES = {
    "a pass": """
        class Pause(ModulePass):
            name = "pause"
            def apply(self, ctx, op):
                pause()

        FusionCache.get()
        fork_during(two_kernels(passes=lambda passes: [Pause(), *passes]))
    """,
    "an import": """
        class Finder:
            @staticmethod
            def find_spec(name, path, target):
                if name == "fusermlir.passes.loop.unswitch":
                    sys.settrace(lambda frame, *_: pause() if is_its_body(frame) else None)

        def is_its_body(frame):
            return frame.f_globals.get("__name__") == "fusermlir.passes.loop.unswitch"

        sys.meta_path.insert(0, Finder)
        fork_during(two_kernels())
    """,
    "the thread pool": """
        from fusermlir.runtime.cache import binaries

        compile_cuda = binaries.compile_cuda
        binaries.compile_cuda = lambda *args, **kwargs: pause() or compile_cuda(*args, **kwargs)
        fork_during(two_kernels())
    """,
    "NVRTC": """
        from cuda.bindings import nvrtc

        compile_program, inside = nvrtc.nvrtcCompileProgram, []

        def watched(*arguments):
            inside.append(None)
            reached.set()
            try:
                return compile_program(*arguments)
            finally:
                inside.pop()

        nvrtc.nvrtcCompileProgram = watched
        os.register_at_fork(after_in_child=lambda: inside and os._exit(3))
        fork_during(two_kernels())
    """,
}


@pytest.mark.parametrize("place", CASES)
def test_the_child_runs_a_fusion_that_another_thread_was_compiling(place, monkeypatch):
    monkeypatch.setenv("FUSERMLIR_CACHE_MB", "0")
    monkeypatch.setenv("FUSERMLIR_CACHE_DIR", "/dev/null")
    script = PRELUDE + dedent(CASES[place])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()


def test_compiles_that_overlap_leave_the_collector_as_it_was():
    def compile_beside():
        with collector_paused():
            assert not gc.isenabled()

    with collector_paused():
        thread = threading.Thread(target=compile_beside)
        thread.start()
        thread.join()
        assert not gc.isenabled()
    assert gc.isenabled()
    gc.disable()
    try:
        compile_beside()
        assert not gc.isenabled()
    finally:
        gc.enable()
