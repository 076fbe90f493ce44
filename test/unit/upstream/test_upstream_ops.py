"""Each family of upstream ops, on the simulator against NumPy."""

import functools
import subprocess
import sys

import numpy as np
import pytest

from fusermlir import FusionError, load

_ELEMENTS = {"float32": "f32", "float16": "f16", "int8": "i8", "int32": "i32", "bool": "i1"}


def type_of(array):
    return f"tensor<{''.join(f'{n}x' for n in array.shape)}{_ELEMENTS[array.dtype.name]}>"


def check(body, wanted, *inputs):
    """`body` makes `%r : $R` from `%a : $A`, `%b : $B` and `%c : $C`."""
    types = dict(zip("ABC", map(type_of, inputs), strict=False))
    arguments = ", ".join(f"%{letter.lower()}: ${letter}" for letter in types)
    text = f"func.func @f({arguments}) -> $R {{\n%e = tensor.empty() : $R\n{body}\nreturn %r : $R}}"
    for letter, type in {**types, "R": type_of(wanted)}.items():
        text = text.replace(f"${letter}", type)
    (result,) = load(text).execute(list(inputs), device="sim")
    tolerance = {"float32": 1e-5, "float16": 2e-3}.get(wanted.dtype.name, 0)
    np.testing.assert_allclose(result, wanted, tolerance, tolerance, strict=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X, Y = normal(2, 4, 6)
SPECIAL = np.float32([np.nan, -np.inf, -2.5, -0.5, 0, 0.5, 1.5, 2.5])
LEFT, RIGHT = (each.copy() for each in np.meshgrid(SPECIAL, SPECIAL))
M, N = (each.copy() for each in np.meshgrid(np.int8([-127, -7, 0, 6, 127]), np.int8([-3, 1, 2, 7])))
UM, UN = M.view(np.uint8), N.view(np.uint8)

# fmt: off
UNARY = {
    "exp": np.exp, "log": np.log, "abs": np.abs, "ceil": np.ceil, "floor": np.floor,
    "negf": np.negative, "reciprocal": np.reciprocal, "sqrt": np.sqrt, "square": np.square,
    "rsqrt": lambda x: x**-0.5, "tanh": np.tanh, "round": lambda x: np.floor(x + 0.5),
}
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum,
    "min": np.minimum, "powf": np.power,
}
ON_BYTES = {
    "addi": M + N, "muli": M * N, "divsi": np.trunc(M / N), "remsi": np.fmod(M, N),
    "floordivsi": M // N, "ceildivsi": np.ceil(M / N), "divui": UM // UN, "remui": UM % UN,
    "maxui": np.maximum(UM, UN), "minsi": np.minimum(M, N), "xori": M ^ N,
}
UNORDERED = np.isnan(LEFT) | np.isnan(RIGHT)
COMPARED = {
    "oeq": LEFT == RIGHT, "olt": LEFT < RIGHT, "one": (LEFT != RIGHT) & ~UNORDERED,
    "ueq": (LEFT == RIGHT) | UNORDERED, "uge": ~(LEFT < RIGHT), "une": LEFT != RIGHT,
    "ord": ~UNORDERED, "uno": UNORDERED,
}
# fmt: on


@pytest.mark.parametrize("name", UNARY)
def test_named_unary(name):
    x = np.float32([0.5, 1.25, 2.5, 7])
    check(f"%r = linalg.{name} ins(%a : $A) outs(%e : $R) -> $R", UNARY[name](x), x)


@pytest.mark.parametrize("name", BINARY)
def test_named_binary(name):
    body = f"%r = linalg.{name} ins(%a, %b : $A, $B) outs(%e : $R) -> $R"
    check(body, BINARY[name](abs(X), Y), abs(X), Y)


@pytest.mark.parametrize("name", ON_BYTES)
def test_the_op_gives_integers_their_sign(name):
    check(f"%r = arith.{name} %a, %b : $A", ON_BYTES[name].astype(np.int8), M, N)


@pytest.mark.parametrize("predicate", COMPARED)
def test_comparisons_with_nan(predicate):
    check(f"%r = arith.cmpf {predicate}, %a, %b : $A", COMPARED[predicate], LEFT, RIGHT)


def generic(maps, kinds, operands, region):
    listed = ", ".join(f"affine_map<(i, j) -> ({each})>" for each in maps)
    traits = f"{{indexing_maps = [{listed}], iterator_types = {kinds}}}"
    return f"linalg.generic {traits} {operands} {region}"


ALONG_ROWS = '["parallel", "reduction"]'
SMALL = np.int32([[1, -2, 3], [4, 5, -6]])
HALF = X.astype(np.float16)
MASK = np.arange(40) % 3 == 0
OVERLAID = X.copy()
OVERLAID[1:3, ::2] = Y[:2, :3]

CASES = {
    "maximumf": ("%r = arith.maximumf %a, %b : $A", np.maximum(LEFT, RIGHT), LEFT, RIGHT),
    "maxnumf": ("%r = arith.maxnumf %a, %b : $A", np.fmax(LEFT, RIGHT), LEFT, RIGHT),
    "roundeven": ("%r = math.roundeven %a : $A", np.round(SPECIAL), SPECIAL),
    "extui": ("%r = arith.extui %a : $A to $R", UM.astype(np.int32), M),
    "trunci": ("%r = arith.trunci %a : $A to $R", M % 2 == 1, M),
    "sitofp_of_a_bit": ("%r = arith.sitofp %a : $A to $R", -np.float32(MASK), MASK),
    "unsigned_comparison": ("%r = arith.cmpi ult, %a, %b : $A", UM < UN, M, N),
    "halves": ("%r = arith.mulf %a, %a fastmath<fast> : $A", HALF * HALF, HALF),
    "map": ("%r = linalg.map { arith.subf } ins(%a, %b : $A, $B) outs(%e : $R)", X - Y, X, Y),
    "map_with_a_region": (
        """%r = linalg.map ins(%a : $A) outs(%e : $R) (%x: f32) {
          %y = math.sin %x : f32
          linalg.yield %y : f32 }""",
        *(np.sin(X), X),
    ),
    "reduce_from_its_output": (
        "%r = linalg.reduce { arith.addf } ins(%a : $A) outs(%b : $B) dimensions = [0]",
        *(X.sum(0) + Y[0], X, Y[0]),
    ),
    "reduce_integers": (
        "%r = linalg.reduce { arith.muli } ins(%a : $A) outs(%b : $B) dimensions = [1]",
        *(np.int32([-12, -360]), SMALL, np.int32([2, 3])),
    ),
    "broadcast": (
        "%r = linalg.broadcast ins(%a : $A) outs(%e : $R) dimensions = [1]",
        *(np.stack([X] * 3, 1), X),
    ),
    "transpose": (
        "%r = linalg.transpose ins(%a : $A) outs(%e : $R) permutation = [1, 2, 0]",
        *(normal(2, 3, 4).transpose(1, 2, 0), normal(2, 3, 4)),
    ),
    "fill": (
        "%k = arith.constant 0xFF800000 : f32\n%r = linalg.fill ins(%k : f32) outs(%a : $A) -> $R",
        *(np.full_like(X, -np.inf), X),
    ),
    "matmul_adds_to_its_output": (
        "%r = linalg.matmul ins(%a, %b : $A, $B) outs(%c : $C) -> $R",
        *(X @ Y.T + X[:, :4], X, Y.T, X[:, :4]),
    ),
    "matmul_of_integers": (
        "%r = linalg.matmul_transpose_b ins(%a, %b : $A, $B) outs(%c : $C) -> $R",
        *(np.int32(M) @ np.int32(N).T, M, N, np.zeros((4, 4), np.int32)),
    ),
    "matvec": (
        "%r = linalg.matvec ins(%a, %b : $A, $B) outs(%c : $C) -> $R",
        *(X @ Y[0] + Y[:, 0], X, Y[0], Y[:, 0]),
    ),
    "softmax": (
        "%r = linalg.softmax dimension(0) ins(%a : $A) outs(%e : $R) -> $R",
        *(np.exp(X) / np.exp(X).sum(0), X),
    ),
    "window": (
        "%r = "
        + generic(
            ["2 * i + j", "j", "i"],
            ALONG_ROWS,
            "ins(%a, %b : $A, $B) outs(%c : $C)",
            """{ ^bb0(%x: f32, %w: f32, %sum: f32):
              %next = math.fma %x, %w, %sum : f32
              linalg.yield %next : f32 } -> $R""",
        ),
        *(np.correlate(normal(9), Y[0, :3])[::2] + X[:, 0], normal(9), Y[0, :3], X[:, 0]),
    ),
    "insert_slice": (
        "%r = tensor.insert_slice %a into %b[1, 0] [2, 3] [1, 2] : $A into $B",
        *(OVERLAID, Y[:2, :3], X),
    ),
    "extract_slice": (
        "%r = tensor.extract_slice %a[2, 1] [1, 3] [1, 2] : $A to $R",
        *(X[2, 1::2], X),
    ),
    "collapse_and_expand": (
        """%flat = tensor.collapse_shape %a [[0, 1]] : $A into tensor<24xf32>
        %r = tensor.expand_shape %flat [[0, 1]] output_shape [8, 3] : tensor<24xf32> into $R""",
        *(X.reshape(8, 3), X),
    ),
    "generate": (
        """%r = tensor.generate { ^bb0(%i: index):
          %x = tensor.extract %a[%i, %i] : $A
          tensor.yield %x : f32 } : $R""",
        *(X.diagonal(), X),
    ),
    "small_constant": (
        f"%k = arith.constant dense<{SMALL.tolist()}> : $A\n%r = arith.muli %a, %k : $A",
        *(SMALL * SMALL, SMALL),
    ),
    **{
        f"mask_of_{name}": (
            f'%k = arith.constant dense<"0x{data.tobytes().hex()}"> : $A'
            " %r = arith.xori %a, %k : $A",
            *(MASK ^ MASK[::-1] ^ True, ~MASK[::-1]),
        )
        for name, data in (("bytes", MASK), ("bits", np.packbits(MASK, bitorder="little")))
    },
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(*CASES[name])


@pytest.mark.parametrize("predicate", ["ogt", "oge", "olt", "ugt", "ule"])
def test_a_search_meets_ties_and_nan_as_the_loop_in_order_would(predicate):
    rows = np.random.default_rng(0).choice(np.float32([np.nan, 0, 1, 1, 2, 2]), (24, 5))
    relation = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}

    def step(best, new):
        unordered = predicate[0] == "u" and np.isnan(new[1] + best[1])
        return new if unordered or relation[predicate[1:]](new[1], best[1]) else best

    wanted = np.int32([functools.reduce(step, enumerate(row), (-1, 1))[0] for row in rows])
    region = f"""{{ ^bb0(%x: f32, %best: f32, %at: i32):
      %j = linalg.index 1 : index
      %here = arith.index_cast %j : index to i32
      %wins = arith.cmpf {predicate}, %x, %best : f32
      %value = arith.select %wins, %x, %best : f32
      %place = arith.select %wins, %here, %at : i32
      linalg.yield %value, %place : f32, i32 }} -> ($B, $C)"""
    search = generic(["i, j", "i", "i"], ALONG_ROWS, "ins(%a : $A) outs(%b, %c : $B, $C)", region)
    check(f"%v, %r = {search}", wanted, rows, np.ones(24, np.float32), np.full(24, -1, np.int32))


SCALED = """
module attributes {torch.debug_module_name = "Scaled"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func private @times(%x: tensor<?xf32>, %k: f32) -> tensor<?xf32> {
    %y = linalg.map ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) (%v: f32) {
      %p = arith.mulf %v, %k : f32
      linalg.yield %p : f32
    }
    return %y : tensor<?xf32>
  }
  func.func @forward(%x: tensor<?xf32>, %k: f32, %n: index) -> (tensor<?xf32>, tensor<?xf32>) {
    %head = tensor.extract_slice %x[0] [%n] [1] : tensor<?xf32> to tensor<?xf32>
    %y = call @times(%head, %k) : (tensor<?xf32>, f32) -> tensor<?xf32>
    return %y, %x : tensor<?xf32>, tensor<?xf32>
  }
}"""


@pytest.mark.parametrize("passes", [None, "cse,fuser-pipeline"])
def test_calls_scalars_and_a_result_that_is_an_argument(passes):
    program, x = load(SCALED, passes), normal(9)
    for count in (0, 1, 7):
        scaled, same = program.execute([x, 0.5, count], device="sim")
        assert scaled.tolist() == (x[:count] / 2).tolist()
        assert same.tolist() == x.tolist() and not np.shares_memory(same, x)
    with pytest.raises(FusionError, match="element 9 is outside axis 0"):
        program.execute([x, 0.5, 10], device="sim")


def test_load_takes_text_or_a_path(tmp_path):
    with pytest.raises(FusionError, match=r"cannot read .*none\.mlir"):
        load(tmp_path / "none.mlir")
    with pytest.raises(FusionError, match="pass Path"):
        load("model.mlir")
    with pytest.raises(FusionError, match="got int"):
        load(3)


def test_whoever_has_no_upstream_mlir_does_not_import_it():
    script = """import sys, fusermlir
fusermlir.load("fuser.program p { %x = ftensor.input 0 : f32[4] ftensor.output %x }").cuda
print(*sys.modules)"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, text=True
    )
    costly = ("fusermlir.upstream", "fusermlir.dialects.upstream.", "xdsl.dialects.linalg")
    assert [name for name in done.stdout.split() if name.startswith(costly)] == []
