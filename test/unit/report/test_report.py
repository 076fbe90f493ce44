import re
from html.parser import HTMLParser

import numpy as np
import pytest
from support.fuser_opt import ROW_SUM, fuser_opt

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.report import listings
from fusermlir.runtime import load
from fusermlir.runtime.specialise import compilation

SCALE = """
fuser.program scale sizes (m = 4096) {
  %x = fuser.input 0 : f32[m] global
  %factor = fuser.input 1 : f32[m] global strides [0]
  %y = fuser.alloc : f32[m] global
  fgpu.kernel scale launch (grid.x = m div 512, block.x = 128) by hand because "it is <b>small" cut "it comes first" {
    %lanes = fgpu.alloc : f32[4] register
    %tile = fgpu.alloc at 0 : f32[512] shared
    fgpu.copy %x[bx*512 + tx*4] to %lanes[0] width 4
    %f = fgpu.load %factor[0] : f32 loc("<script>alert(1)</script>.py":3:1)
    fgpu.store %f to %lanes[0] loc("SECRETS":1:1)
    fgpu.copy %lanes[0] to %y[bx*512 + tx*4] width 4
  }
  fuser.return (%y)
}
"""  # noqa: E501


class Page(HTMLParser):
    """Each element as (tag, attributes, text), once it is known that all are closed in order."""

    def __init__(self, path):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self._open

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs), []))
        if tag not in ("meta", "input"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        for _, _, text in self._open:
            text.append(data)

    def nodes(self):
        """Each node of the graph as the first word of its label, and its colour."""
        return [(text.split()[0], found["class"].split()[1]) for found, text in self.find("g")]

    def find(self, tag, kind=""):
        return [
            (attributes, "".join(text))
            for name, attributes, text in self.elements
            if name == tag and kind in attributes.get("class", "")
        ]


@pytest.fixture(scope="module")
def mlp():
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1, 64], contiguity=[True, True], dtype=DataType.Float)
        w = fd.define_tensor(shape=[64, 64], contiguity=[True, True], dtype=DataType.Float)
        hidden = fd.ops.tanh(x)  # </pre><img src=x>
        fd.add_output(fd.ops.sum(fd.ops.matmul(hidden, w), dims=[1]))
    return fd.compile([np.zeros((32, 64), np.float32), np.zeros((64, 64), np.float32)])


def test_the_table():
    program = load(SCALE)
    assert [re.split(r"  +", line.strip()) for line in str(program).splitlines()] == [
        ["scale: 1 kernel for sm_90, with m = 4096"],
        ["kernel", "scheduler", "grid", "block", "loads", "stores", "registers", "shared", "moved"],
        [
            *("scale", "hand", "8", "128", "16,4 B", "16 B"),
            *(str(program.kernels[0].registers), "2 KiB", "32 KiB"),
        ],
        ["why: it is <b>small"],
        ["cut: it comes first"],
    ]


def test_the_table_says_why_it_lacks_registers(monkeypatch):
    def missing(*arguments, **options):
        raise FusionError("NVRTC could not be loaded")

    monkeypatch.setattr(compilation.Compilation, "_build", missing)
    assert "not assembled: NVRTC could not be loaded" in str(load(SCALE))


def test_the_table_has_library_calls_in_order(mlp):
    title, _, *rows = [line for line in str(mlp).splitlines() if line[0] != " "]
    assert "2 kernels and 1 library call" in title
    assert [row.split()[0] for row in rows] == [mlp.kernels[0].name, "matmul", mlp.kernels[1].name]


def test_the_page(mlp, tmp_path):
    mlp.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")

    nodes = {text.split(" :")[0]: attributes for attributes, text in page.find("g", "node")}
    assert nodes["tanh"]["class"] == "node k0" and nodes["reduce sum"]["class"] == "node k1"
    assert [found["class"] for found, _ in page.find("section")] == ["panel k0", "panel k1"]

    line = nodes["tanh"]["data-line"]
    tied = [text for found, text in page.find("div", "row") if found.get("data-line") == line]
    assert "hidden = fd.ops.tanh(x)  # </pre><img src=x>" in tied[0]
    assert any("tanh" in text for text in tied[1:])

    for (_, text), kernel in zip(page.find("section"), mlp.kernels, strict=True):
        assert all(line in text for line in kernel.cuda.splitlines())
        assert "floop.kernel" in text and "fiter.kernel" in text
    passes = [text for _, text in page.find("code")]
    assert passes[-len(mlp.passes) - 1 :] == ["input", *(step.name for step in mlp.passes)]
    assert page.find("div", "added") and page.find("div", "removed")

    for _, attributes, _ in page.elements:
        assert "src" not in attributes and attributes.get("href", "#").startswith("#")


def test_a_merge_kernel_has_its_own_node_colour_and_schedule(tmp_path):
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([4096, 4096]), fd.define_tensor([1, 8])
        total = fd.ops.sum(x, dims=[0, 1], keepdim=True)
        fd.add_output(fd.ops.tanh(fd.ops.matmul(total, w)))
    program = fd.compile([np.empty((4096, 4096), np.float32), np.empty((1, 8), np.float32)])
    program.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    sections, nodes = page.find("section"), page.nodes()
    assert [found["class"] for found, _ in sections] == ["panel k0", "panel k1", "panel k2"]
    start = nodes.index(("reduce", "k0"))
    assert nodes[start + 1 : start + 3] == [("partial", "memory"), ("merge", "k1")]
    assert ("matmul", "call") in nodes and ("tanh", "k2") in nodes
    for (_, text), kernel in zip(sections, program.kernels, strict=True):
        assert re.findall(r"f(?:loop|iter)\.kernel (\w+)", text) == [kernel.name] * 2
    assert ["tanh" in text for _, text in sections] == [False, False, True]


def reported(ir, tmp_path):
    load(ir).report(tmp_path / "report.html")
    return Page(tmp_path / "report.html")


def test_the_ops_of_a_cut_segment_have_the_colour_of_the_kernel_that_computes_them(tmp_path):
    ir = """fuser.program normalise { %x = ftensor.input 0 : f32[4096, 4096]
      %e = ftensor.map abs(%x) : f32[4096, 4096]
      %sum = ftensor.reduce sum(%e) axes [0, 1] : f32[] %root = ftensor.map sqrt(%sum) : f32[]
      %y = ftensor.map div(%x, %root) : f32[4096, 4096] ftensor.output %y }"""
    assert [node for node in reported(ir, tmp_path).nodes() if node[1] != "memory"] == [
        *[("abs", "k0"), ("reduce", "k0"), ("merge", "k1"), ("sqrt", "k1"), ("div", "k2")]
    ]


def test_the_kernel_that_copies_an_update_back_is_drawn(tmp_path):
    with FusionDefinition() as fd:
        x = fd.define_tensor([64, 64])
        fd.add_output(fd.ops.neg(fd.ops.permute(x, [1, 0])), alias_input=x)
    fd.compile([np.empty((64, 64), np.float32)]).report(tmp_path / "report.html")
    nodes = Page(tmp_path / "report.html").nodes()
    assert nodes[-4:-1] == [("neg", "k0"), ("workspace", "memory"), ("copy", "k1")]


def test_no_colour_is_used_twice(tmp_path):
    with FusionDefinition() as fd:
        x = fd.define_tensor([64])
        for _ in range(10):
            x = fd.ops.segment_set(fd.ops.exp(x))
        fd.add_output(x)
    fd.compile([np.empty(64, np.float32)]).report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    colours = dict(re.findall(r"\.(k\d+) \{ --hue: (.*?);", page.find("style")[0][1]))
    drawn = [colour for label, colour in page.nodes() if label == "exp"]
    assert len({colours[colour] for colour in drawn}) == 10


def test_packed_kernels_share_a_colour_and_show_all_their_schedules(tmp_path):
    with FusionDefinition() as fd:
        for size in (1000, 2000, 3000):
            fd.add_output(fd.ops.exp(fd.define_tensor([size])))
    fd.compile([np.empty(n, np.float32) for n in (1000, 2000, 3000)]).report(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    ((_, text),) = page.find("section")
    assert sorted(re.findall(r"fiter\.axis (\d+)", text)) == ["1000", "2000", "3000"]
    assert [found["class"] for found, text in page.find("g") if "exp" in text] == ["node k0"] * 3


def test_text_stays_text_and_only_programs_are_quoted(tmp_path):
    (tmp_path / "keys").write_text("hunter2\n")
    load(SCALE.replace("SECRETS", str(tmp_path / "keys"))).report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    ((_, body),) = page.find("body")
    assert len(page.find("script")) == 1
    assert "it is <b>small" in body and "hunter2" not in body


def test_fuser_opt_finishes_the_pipeline_for_its_report(tmp_path):
    (tmp_path / "in.mlir").write_text(ROW_SUM)
    printed = fuser_opt(tmp_path / "in.mlir", "--report", tmp_path / "r.html").output()
    ((_, kernel),) = Page(tmp_path / "r.html").find("section")
    assert "ftensor.reduce" in printed
    assert "__global__" in kernel and "%squares = ftensor.map mul(%x, %x)" in kernel
    assert (
        "cannot write the report" in fuser_opt(tmp_path / "in.mlir", "--report", tmp_path).error()
    )


def test_renumbered_values_are_no_change():
    diff = listings.compare("%0 = a\n%1 = b\n%2 = c(%1)\n", "%0 = b\n%1 = c(%0)\n")
    assert (diff.added, diff.removed) == (0, 1)
