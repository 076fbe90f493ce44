"""A harvested region is a program that does the region's work, and that can be checked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench import harvested
from bench.checking import as_list
from bench.harvest import store
from bench.harvest.gathering import Harvest
from bench.measuring import OURS, Measurement
from bench.timing import stored_bytes
from fusermlir.torch import backend, reports

BF16 = torch.bfloat16


def text_model():
    table, norm = nn.Embedding(1000, 32, dtype=BF16), nn.LayerNorm(32, dtype=BF16)
    layers = [nn.Linear(32, 32, dtype=BF16) for _ in range(3)]
    ids = torch.zeros(4, 6, dtype=torch.int64)

    def step():
        x = F.dropout(norm(table(ids)), 0.25)
        for layer in layers:
            x = F.gelu(layer(x))
        return x.float().sum()

    return step


def image_model():
    stem = [nn.Conv2d(3, 8, 3, padding=1, dtype=BF16), nn.BatchNorm2d(8, dtype=BF16), nn.ReLU()]
    model = nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 1, dtype=BF16))
    images = torch.empty(2, 3, 8, 8, dtype=BF16)
    return lambda: model(images).float().sum()


@pytest.fixture(scope="module")
def regions():
    harvest = Harvest()
    for name, model in (("text", text_model), ("image", image_model), ("twin", text_model)):
        harvest.add(name, model)
    return harvest.regions


def having(regions, op):
    return [region for region in regions if f"{op}(" in region.text]


def test_regions_that_repeat_are_kept_once(regions):
    assert len(having(regions, "aten.gelu.default")) == 2  # the last of three has the sum too
    assert {tuple(region.models) for region in regions} == {("text", "twin"), ("image",)}
    assert {region.name.rstrip("0123456789") for region in regions} == {
        f"{model}_{direction}" for model in ("text", "image") for direction in "fb"
    }


def test_a_lookup_gets_valid_indices_and_reads_only_their_rows(regions):
    (lookup,) = having(regions, "aten.embedding.default")
    assert "i64([4, 6], below=1000)" in lookup.text
    assert lookup.read_bytes == 24 * 8 + 24 * 32 * 2 + 2 * 32 * 2


def test_results_have_the_layout_that_the_backend_chose(regions):
    workload = harvested.workload_from(regions[[x.name for x in regions].index("image_f0")])
    images = [x for x in workload.function(*workload.inputs("meta")) if x.shape == (2, 3, 8, 8)]
    assert [x.stride() for x in images] == [(192, 1, 24, 3)]


@pytest.mark.parametrize(
    "op",
    [
        "aten.native_dropout.default",
        "aten.native_dropout_backward.default",
        "max_pool_with_offsets",
        "max_pool_backward_from_offsets",
    ],
)
def test_a_region_passes_the_check_only_when_it_is_right(regions, op):
    workload = harvested.workload_from(*having(regions, op))
    torch.manual_seed(0)
    inputs = workload.inputs("cpu")
    options = {"simulate": True}
    compiled = torch.compile(workload.function, backend=backend, dynamic=False, options=options)
    reports(clear=True)
    results = as_list(compiled(*inputs))
    assert [(len(report.regions), report.unfused) for report in reports()] == [(1, ())]
    harvested.check(workload, inputs, lambda _: results)
    for number in (n for n, x in enumerate(results) if x.is_floating_point()):
        spoiled = [x * 1.2 if n == number else x for n, x in enumerate(results)]
        with pytest.raises(AssertionError, match=f"output {number} is off"):
            harvested.check(workload, inputs, lambda _, spoiled=spoiled: spoiled)


def test_the_stored_regions_come_from_twenty_models_and_run():
    stored = store.load()
    assert len({model for region in stored for model in region.models}) >= 20
    for region in stored[::12]:
        workload = harvested.named(region.name)
        inputs = workload.inputs("meta")
        assert region.read_bytes <= sum(map(stored_bytes, inputs)), region.name
        assert region.written_bytes == sum(map(stored_bytes, workload.function(*inputs)))


def test_a_sample_repeats_and_a_model_selects_its_regions():
    assert harvested.names([], 9, seed=1) == harvested.names([], None, seed=1)[:9]
    assert harvested.names([], 9, seed=1) != harvested.names([], 9, seed=2)
    assert harvested.names(["bert_b1"], None, seed=0) == ["bert_b1"]
    chosen = harvested.names(["llama"], None, seed=0)
    assert chosen and all("llama" in harvested.source(name).partition("\n")[0] for name in chosen)


def test_summary_weighs_long_regions_by_time():
    times = {"short": (10, 1, 1), "fast": (100, 100, 90), "slow": (300, 200, 110)}
    rows = {
        name: {OURS: Measurement(ours, floor / ours), "inductor": Measurement(its, floor / its)}
        for name, (ours, its, floor) in times.items()
    }
    assert harvested.summary(rows) == [
        "2 of 3 regions take us over 20 µs. Of those:",
        "  fusermlir: 50.0% of copy, weighted by time (2 in 0.4 ms)",
        "  inductor: 66.7% of copy, weighted by time (2 in 0.3 ms); we are 10% behind on 1",
    ]
