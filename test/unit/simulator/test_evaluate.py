import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.kernels import program

from fusermlir.errors import FusionError
from fusermlir.simulator import evaluate

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(12, dtype=np.float32).reshape(3, 4)
INF, NAN = np.inf, np.nan


def outputs(body, x=X, *more, results="y", library=None, **sizes):
    returns = " ".join(f"ftensor.output %{name}" for name in results.split())
    text = f"""
        fuser.program p sizes (m = 2, n = 2, k = 2) {{
          %x = ftensor.input 0 : f32[m, n]
          %zero = ftensor.constant 0.0 : f32[]
          %one = ftensor.constant 1.0 : f32[]
          {body}
          {returns}
        }}"""
    x = np.asarray(x, np.float32)
    return evaluate(program(text), [x, *more], {"m": x.shape[0], "n": x.shape[1], **sizes}, library)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("map add(%x, %one) : f32[m, n]", X + 1),
        ("map gt(%x, %one) : bool[m, n]", X > 1),
        ("map cast(%x) : i8[m, n]", X.astype(np.int8)),
        ("index d0*10 + d1 + m : i64[2, 2]", np.array([[3, 4], [13, 14]])),
        ("constant 1.001 : bf16[2]", np.full(2, 0x3F80, np.uint16)),
        ("broadcast %x axes [0, 2] : f32[m, 2, n]", np.stack([X, X], 1)),
        ("reshape %x : f32[n, m]", X.reshape(4, 3)),
        ("permute %x axes [1, 0] : f32[n, m]", X.T),
        ("slice %x start [2, 1] step [-1, 2] : f32[m, 2]", X[::-1, 1::2]),
        ("slice %x start [9, 0] step [1, 1] : f32[0, n]", X[:0]),
        ("pad %x before [1, -1] fill %zero : f32[m, n]", np.pad(X[:2, 1:], ((1, 0), (0, 1)))),
        ("pad %x before [5, -9] fill %one : f32[m, n]", np.ones_like(X)),
        ("cat (%x, %x) axis 1 : f32[m, n*2]", np.hstack([X, X])),
        ("reduce sum(%x) axes [0, 1] : f32[]", X.sum()),
        ("reduce prod(%x) axes [0] : f32[n]", X.prod(0)),
        ("scan sum(%x) axes [1] : f32[m, n]", X.cumsum(1)),
        ("cut %x", X),
    ],
)
def test_ops(op, expected):
    assert_array_equal(outputs(f"%y = ftensor.{op}")[0], expected, strict=True)


def test_an_extent_that_arrives_as_one_stretches():
    body = (
        "%w = ftensor.input 1 : f32[k, n]  %y = ftensor.map mul(%x, %w) : f32[broadcast(m, k), n]"
    )
    assert_array_equal(outputs(body, X, X[1:2], k=1)[0], X * X[1])
    with pytest.raises(FusionError, match=r"mul: cannot stretch extent 3 to 2.*model.py:9"):
        outputs(body + ' loc("model.py":9:1)', X, X[:2], k=2)


@pytest.mark.parametrize(
    ("op", "complaint"),
    [
        ("reshape %x : f32[m, m]", r"reshape: cannot reshape \[3, 4\] \(12 elements\) to \[3, 3\]"),
        ("squeeze %x axes [0] : f32[n]", "axis 0 has extent 3, not 1"),
        ("pad %x before [0, 0] fill %one : f32[m - 4, n]", "negative extent -1"),
        ("constant 1.0 : f32[m - n]", "negative extent"),
        ("library matmul(%x, %x) : f32[m, n]", "no library"),
    ],
)
def test_refusals(op, complaint):
    with pytest.raises(FusionError, match=complaint):
        outputs(f"%y = ftensor.{op}")


def test_sums_are_formed_in_double():
    assert outputs("%y = ftensor.reduce sum(%x) axes [0] : f32[n]", [[1e8], [1], [-1e8]])[0] == 1


@pytest.mark.parametrize(("combiner", "identity"), [("sum", 0), ("prod", 1), ("max", -INF)])
def test_no_elements_give_the_identity(combiner, identity):
    [result] = outputs(f"%y = ftensor.reduce {combiner}(%x) axes [1] : f32[m]", X[:, :0])
    assert_array_equal(result, [identity] * 3)


def test_welford_is_centred():
    body = "%a, %b, %c = ftensor.reduce welford(%x, %zero, %one) axes [1] : f32[m], f32[m], f32[m]"
    assert_array_equal(outputs(body, X[:1] + 1e6, results="a b c"), [[1e6 + 1.5], [5], [4]])


def test_softmax_of_a_masked_row():
    body = "%a, %b = ftensor.reduce softmax(%x, %one) axes [1] : f32[m], f32[m]"
    peak, total = outputs(body, [[-INF, -INF], [200, 199]], results="a b")
    assert_array_equal(peak, [-INF, 200])
    assert_allclose(total, [0, 1 + np.exp(-1)])


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [("reduce", "m", [1, 1]), ("scan", "m, n", [[0, 1, 1], [0, 1, 1]])],
)
def test_argmax_takes_nan_and_then_the_first(op, shape, expected):
    body = f"""
        %i = ftensor.index d1 : i64[m, n]
        %best, %y = ftensor.{op} argmax(%x, %i) axes [1] : f32[{shape}], i64[{shape}]"""
    assert_array_equal(outputs(body, [[1, 7, 7], [9, NAN, NAN]])[0], expected)


INDICES = "%i = ftensor.input 1 : i64[m]"
GATHER = f"{INDICES} %y = ftensor.gather %x axes [0, -1] indices (%i) : f32[m]"
SCATTER = """
    %i = ftensor.input 1 : i64[m]
    %rows = ftensor.broadcast %i axes [0] : i64[m, 1]
    %base = ftensor.constant 1.0 : f32[4, n]
    %y = ftensor.scatter %x into %base axes [-1, 1] indices (%rows) {} : f32[4, n]"""


def test_gather_and_scatter():
    ones = np.ones(4)
    assert_array_equal(outputs(GATHER, X, np.array([3, -4, 1]))[0], [3, 4, 9])
    [written] = outputs(SCATTER.format(""), X, np.array([-1, 0, 1]))
    assert_array_equal(written, [X[1], X[2], ones, X[0]])
    [added] = outputs(SCATTER.format("accumulate"), X, np.array([2, 0, 2]))
    assert_array_equal(added, [X[1] + 1, ones, X[0] + X[2] + 1, ones])


@pytest.mark.parametrize("body", [GATHER, SCATTER.format("")], ids=["gather", "scatter"])
@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range(body, index):
    with pytest.raises(FusionError, match=f"index {index} is out of range"):
        outputs(body, X, np.array([0, index, 0]))


def test_complex_numbers_and_their_parts():
    body = """
        %z = ftensor.reinterpret %x : c64[m]
        %square = ftensor.map mul(%z, %z) : c64[m]
        %y = ftensor.reinterpret %square : f32[m, 2]"""
    assert_array_equal(outputs(body, [[1, 2], [0, 1]])[0], [[-3, 4], [-1, 0]])


def test_an_update_is_seen_by_no_op():
    x = X.copy()
    body = "%n = ftensor.map neg(%x) : f32[m, n]  ftensor.update %x with %n"
    assert_array_equal(outputs(body, x, results="x")[0], X)
    assert_array_equal(x, -X)


def test_an_output_has_the_order_asked_for():
    [result] = outputs("ftensor.output %x order [1, 0]", results="")
    assert_array_equal(result, X)
    assert result.strides == (4, 12)


def test_values_are_freed_after_their_last_use():
    made = []

    def library(name, options, arrays, *_):
        assert all(reference() is None for reference in made[:-1])
        result = arrays[0] + 1
        made.append(weakref.ref(result))
        return [result]

    chain = zip("xabc", "abcy", strict=True)
    body = " ".join(f"%{b} = ftensor.library next(%{a}) : f32[m, n]" for a, b in chain)
    assert_array_equal(outputs(body, library=library)[0], X + 4)
