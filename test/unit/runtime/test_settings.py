"""Settings reach the passes from every entry point, and keep their code apart."""

import sys

import numpy as np
import pytest
from support import launch_programs as programs
from xdsl.passes import ModulePass

from fusermlir import FusionCache, FusionDefinition, FusionError, LRUCache, ParallelType, catalog
from fusermlir.dialects.tensor import MapOp
from fusermlir.dialects.text import parse_module
from fusermlir.passes.tensor.segment import Segment
from fusermlir.pipeline import default_passes
from fusermlir.runtime import Executor, load

X = np.array([-4, 9], np.float32)


class Replace(ModulePass):
    """It is no dataclass, so all its instances compare equal."""

    name = "replace-neg"

    def __init__(self, function="abs"):
        self.function = function

    def apply(self, ctx, op):
        for each in op.walk():
            if isinstance(each, MapOp) and each.function.data == "neg":
                each.set(function=self.function)


def negation(**settings):
    with FusionDefinition(**settings) as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    return fd


def by_hand(**settings):
    fd = negation(**settings)
    fd.sched.parallelize(fd.sched.tensors()[-1], 0, ParallelType.grid_x)
    return fd


def generic(*passes, **settings):
    return Executor(parse_module(programs.GENERIC), *passes, **settings)


ENTRIES = {
    "definition": negation,
    "compile": lambda **settings: negation().compile([X], **settings),
    "by_hand": by_hand,
    "compile_by_hand": lambda **settings: by_hand().compile([X], **settings),
    "load": lambda **settings: load(programs.GENERIC, **settings),
    "executor": generic,
    "executor_compile": lambda **settings: generic().compile([X], **settings),
}


@pytest.fixture(params=ENTRIES)
def run(request):
    return lambda **given: ENTRIES[request.param](**given).execute([X], device="sim")[0].tolist()


@pytest.mark.parametrize("form", ["list", "iterator", "function", "string"])
def test_each_form_of_passes_reaches_the_result(run, form, monkeypatch):
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {Replace.name: lambda: Replace})
    passes = {
        "list": [Replace(), *default_passes()],
        "iterator": iter([Replace(), *default_passes()]),
        "function": lambda passes: [Replace(), *passes],
        "string": "replace-neg,fuser-pipeline",
    }[form]
    assert run(passes=passes, tune=True) == [4, 9]
    assert run() == [4, -9]


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ("no-such-pass", "unknown pass 'no-such-pass'"),
        ("segment{", "cannot read .* 'segment{'"),
        ("segment{colour=1}", "bad option for segment"),
        (["no-such-pass"], "item 0 is the str 'no-such-pass'"),
        ([Segment(), 42], "item 1 is the int 42"),
        (42, "got the int 42"),
        (False, "got the bool False"),
        (Segment, r"got the class Segment: write Segment\(\)"),
        ([Segment], "item 0 is the class Segment"),
        (Segment(), "must be a list .* got the Segment"),
        ({Segment()}, "got the set"),
        (lambda passes: passes.reverse(), "<lambda> .* must return a list .* got the NoneType"),
        (lambda passes: [passes], "must return a list of passes, but item 0 is the list"),
        (lambda: [], "failed on the default passes: TypeError"),
        ([], "stopped short of the gpu level, at the tensor level, as there are none"),
        ("remove-empty", "stopped short .* after remove-empty"),
        (lambda passes: passes[:-1], "stopped short .* at the loop level"),
    ],
)
def test_wrong_passes_are_a_fusion_error_that_names_them(run, passes, cause):
    with pytest.raises(FusionError, match=cause) as caught:
        run(passes=passes)
    assert "compiler bug" not in str(caught.value)


def test_other_settings_are_checked(run):
    for wrong in (1, "yes"):
        with pytest.raises(FusionError, match=f"tune must be False or True, got .*{wrong}"):
            run(tune=wrong)
    with pytest.raises(TypeError, match="unknown setting 'pases'; choose from passes"):
        run(pases=[])


def test_compile_replaces_the_definitions_settings_for_one_program():
    fd = negation(passes=lambda passes: [Replace(), *passes])
    assert fd.compile([X], passes=default_passes()).execute([X], device="sim")[0][1] == -9
    assert fd.compile([X], tune=True).execute([X], device="sim")[0][1] == 9
    assert fd.execute([X], device="sim")[0][1] == 9


def test_the_whole_pipeline_in_a_string_keeps_levels_and_hand_schedules():
    assert "fiter." in negation(passes="fuser-pipeline").compile([X]).ir("iter")
    assert by_hand(passes="fuser-pipeline").compile([X]).cuda == by_hand().compile([X]).cuda


def test_a_function_gets_the_passes_of_the_level_that_is_loaded():
    seen = []
    load(load(programs.GENERIC).ir("loop"), lambda passes: seen.extend(passes) or passes)
    assert seen == default_passes("loop")


def test_a_list_that_is_changed_later_changes_nothing():
    passes = default_passes()
    fd = negation(passes=passes)
    passes.insert(0, Replace())
    assert fd.execute([X], device="sim")[0].tolist() == [4, -9]


def test_shared_caches_keep_settings_apart(monkeypatch):
    monkeypatch.setattr(FusionCache, "current", None)
    everyones, own = FusionCache.get(), LRUCache()
    for function, wanted in (("neg", [4, -9]), ("abs", [4, 9]), ("sign", [-1, 1])):
        fd = negation(passes=[Replace(function), *default_passes()])
        assert fd.execute([X], device="sim")[0].tolist() == wanted
        assert own.cache_compile(fd.fusion).execute([X], device="sim")[0].tolist() == wanted
    for settings in ({}, {"tune": True}, {"tune": False}):
        assert negation(**settings).execute([X], device="sim")[0].tolist() == [4, -9]
    assert everyones.num_fusions() == 5


def test_the_disk_cache_keeps_settings_apart(fake, lowerings, nvrtc_runs):
    for tune in (False, True, False, True):
        assert generic(tune=tune).execute([X])[0].tolist() == [4, -9]
    assert len(lowerings) == 2


def test_default_settings_import_no_pass(monkeypatch):
    monkeypatch.setitem(sys.modules, "fusermlir.pipeline", None)
    assert generic(tune=True).evaluate([X])[0].tolist() == [4, -9]
