"""CUDA definitions that the spellings in `functions` use. A kernel gets only those it mentions."""

from fusermlir.scalars.dtypes import DType


def device_function(signature: str, body: str, template: str = "") -> str:
    """A definition with `body`, whose lines are not yet indented."""
    head = f"template <{template}>\n" if template else ""
    lines = "".join(f"  {line}\n" for line in body.strip().split("\n"))
    return f"{head}__device__ __forceinline__ {signature} {{\n{lines}}}"


def _float_instruction(name: str, instruction: str, *operands: str) -> str:
    """`operands` are expressions of `a` and, if there are two, `b`."""
    parameters = ", ".join(f"float {name}" for name in "ab"[: len(operands)])
    slots = ", ".join(f"%{slot}" for slot in range(len(operands) + 1))
    inputs = ", ".join(f'"f"({operand})' for operand in operands)
    body = f'float r;\nasm("{instruction} {slots};" : "=f"(r) : {inputs});\nreturn r;'
    return device_function(f"float {name}({parameters})", body)


def _extrema(name: str) -> dict[str, str]:
    double = f"return a != a ? a : b != b ? b : f{name}(a, b);"
    return {
        f"{name}_nanf": _float_instruction(f"{name}_nanf", f"{name}.NaN.f32", "a", "b"),
        f"{name}_nan": device_function(f"double {name}_nan(double a, double b)", double),
        f"{name}_int": _integer_extremum(name),
        f"atomic_{name}_nan": "\n".join(_atomic_extremum(name, *types) for types in _WORDS),
    }


_WORDS = (("float", "int", "u32"), ("double", "i64", "u64"))


def _atomic_extremum(name: str, real: str, signed: str, unsigned: str) -> str:
    """Positive floats are ordered as signed integers, and negative ones backwards as unsigned.

    A NaN is written as the bits that nothing beats, also over one that was just displaced.
    """
    own, other = ("Max", "Min") if name == "max" else ("Min", "Max")
    nan = f"({signed})(~({unsigned})0 >> 1)" if name == "max" else "-1"
    body = (
        f"union {{ {real} number; {signed} bits; }} given{{x}}, old;\n"
        f"if (x != x) old.number = x;\n"
        f"else if (given.bits >= 0) old.bits = atomic{own}(({signed}*)at, given.bits);\n"
        f"else old.bits = atomic{other}(({unsigned}*)at, ({unsigned})given.bits);\n"
        f"if (old.number != old.number) atomicExch(({unsigned}*)at, ({unsigned}){nan});"
    )
    return device_function(f"void atomic_{name}_nan({real}* at, {real} x)", body)


def _atomic_product(number: str, word: str) -> str:
    body = (
        f"union {{ {number} number; {word} bits; }} seen{{*(volatile {number}*)at}}, next;\n"
        f"{word} expected;\n"
        "do {\n"
        "  expected = seen.bits;\n"
        f"  next.number = {'seen.number' if number in ('float', 'double') else 'seen.bits'} * x;\n"
        f"  seen.bits = atomicCAS(({word}*)at, expected, next.bits);\n"
        "} while (seen.bits != expected);"
    )
    return device_function(f"void atomic_mul({number}* at, {number} x)", body)


def _integer_extremum(name: str) -> str:
    """For sm_90, ptxas 13.0 drops a negation from `min(min(-a, -b), -c)`. A bias hides it."""
    ptx = (
        "{ .reg .u32 s, t; xor.b32 s, %1, 0x80000000; xor.b32 t, %2, 0x80000000; "
        f"{name}.u32 s, s, t; xor.b32 %0, s, 0x80000000; }}"
    )
    body = (
        f"if (sizeof(T) == 8) return {name}(a, b);\nint r;\n"
        f'asm("{ptx}"\n    : "=r"(r) : "r"((int)a), "r"((int)b));\nreturn r;'
    )
    return _generic(f"{name}_int", body)


def _generic(name: str, body: str) -> str:
    return device_function(f"T {name}(T a, T b)", body, "class T")


_TYPES = {
    "i8": "signed char",
    "u8": "unsigned char",
    "i16": "short",
    "u32": "unsigned",
    "i64": "long long",
    "u64": "unsigned long long",
    **{
        t.text: "unsigned short" if t.itemsize == 2 else "unsigned char"
        for t in DType
        if t.is_narrow
    },
}

_FLOATS = {
    "INFINITY": "#define INFINITY __int_as_float(0x7f800000)",
    "NAN": "#define NAN __int_as_float(0x7fc00000)",
    "atomic_mul": "\n".join(_atomic_product(n, word) for *pair, word in _WORDS for n in pair),
    **_extrema("max"),
    **_extrema("min"),
    "exp_approx": _float_instruction("exp_approx", "ex2.approx.f32", "a * 1.44269504f"),
    "exp_flush": _float_instruction("exp_flush", "ex2.approx.ftz.f32", "a * 1.44269504f"),
    "exp2_flush": _float_instruction("exp2_flush", "ex2.approx.ftz.f32", "a"),
    "div_approx": _float_instruction("div_approx", "div.full.f32", "a", "b"),
    # A quarter of the divisor has a normal reciprocal, so nothing needs scaling.
    "logistic_approx": device_function(
        "float logistic_approx(float a, float x)",
        "float r, quarter = fmaf(exp_flush(x), 0.25f, 0.25f);\n"
        'asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(quarter));\n'
        "return a * 0.25f * r;",
    ),
    # The library's two have branches. Near 0 these cancel, and a short series is better.
    "tanh_approx": device_function(
        "float tanh_approx(float x)",
        "float r, divisor = 1.0f + exp_flush(x + x);\n"
        'asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(divisor));\n'
        "float near = x * fmaf(x * x, -0.33333334f, 1.0f), far = fmaf(r, -2.0f, 1.0f);\n"
        "return fabsf(x) < 0.0625f ? near : far;",
    ),
    "log1p_approx": device_function(
        "float log1p_approx(float x)",
        "float far, slope = fmaf(fmaf(fmaf(x, -0.25f, 0.33333334f), x, -0.5f), x, 1.0f);\n"
        'asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(far) : "f"(1.0f + x));\n'
        "return fabsf(x) < 0.0625f ? x * slope : far * 0.69314718f;",
    ),
    "select": device_function(
        "float select(bool test, float a, float b)",
        'asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %1, %2, p; }"\n'
        '    : "=f"(a) : "f"(a), "f"(b), "r"((u32)test));\n'
        "return a;",
    ),
    "masked_xor": device_function(
        "int masked_xor(int x, int mask, int y)",
        'asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(x) : "r"(x), "r"(mask), "r"(y));\nreturn x;',
    ),
    "join_bytes": device_function(
        "int join_bytes(u8 a, u8 b, u8 c, u8 d)", "return a | b << 8 | c << 16 | (u32)d << 24;"
    ),
    # A byte becomes the last bits of 2^23. The instruction for it runs at an eighth of the rate.
    "u8_to_f32": device_function(
        "float u8_to_f32(u8 a)", "return __uint_as_float(0x4b000000u | a) - 8388608.0f;"
    ),
    "i8_to_f32": device_function(
        "float i8_to_f32(u8 a)", "return __uint_as_float(0x4b000080u ^ a) - 8388736.0f;"
    ),
    "float_rem": _generic(
        "float_rem", "T r = fmod(a, b);\nreturn r != 0 && (r < 0) != (b < 0) ? r + b : r;"
    ),
}

_MINUS_ONE = "((T)-1 < 0 && b == (T)-1)"  # the divisor by which a quotient can overflow
_IN_RANGE = "(u64)b < 8 * sizeof(T)"

_INT_POW = """
if (b < 0) return a == 1 || a == (T)-1 ? (b & 1 ? a : 1) : 0;
u64 result = 1;
for (u64 square = a; b; b >>= 1, square *= square)
  if (b & 1) result *= square;
return (T)result;
"""

# Products are taken in halves: with a u64 product, the compiler does all the rounds in 64 bits.
_PHILOX = """
u32 k0 = seed, k1 = seed >> 32, c0 = counter, c1 = counter >> 32, c2 = stream, c3 = stream >> 32;
#pragma unroll
for (int i = 0; i < 10; ++i, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
  u32 p0 = c0 * 0xD2511F53u, p1 = __umulhi(c0, 0xD2511F53u);
  u32 q0 = c2 * 0xCD9E8D57u, q1 = __umulhi(c2, 0xCD9E8D57u);
  c0 = q1 ^ c1 ^ k0, c1 = q0, c2 = p1 ^ c3 ^ k1, c3 = p0;
}
u32 even = lane & 2 ? c2 : c0, odd = lane & 2 ? c3 : c1;
return lane & 1 ? odd : even;
"""

_INTEGERS = {
    "trunc_div": _generic("trunc_div", f"return b == 0 ? 0 : {_MINUS_ONE} ? 0 - (u64)a : a / b;"),
    "trunc_mod": _generic("trunc_mod", f"return b == 0 || {_MINUS_ONE} ? 0 : a % b;"),
    "floor_rem": _generic(
        "floor_rem", "T r = trunc_mod(a, b);\nreturn r != 0 && (r < 0) != (b < 0) ? r + b : r;"
    ),
    "int_pow": _generic("int_pow", _INT_POW),
    "shift_left": _generic("shift_left", f"return {_IN_RANGE} ? (u64)a << b : 0;"),
    # ptxas 13.0 may compute `(-a >> b) + c` as `-(a >> b) + c`. Shifting the complement hides it.
    "complement": device_function(
        "T complement(T a)",
        'if (sizeof(T) == 8) return ~a;\nint r;\nasm("not.b32 %0, %1;" : "=r"(r) : "r"((int)a));\n'
        "return r;",
        "class T",
    ),
    "shift_right": _generic(
        "shift_right",
        f"if (!({_IN_RANGE})) return a < 0 ? (T)-1 : 0;\n"
        "return (T)-1 < 0 ? ~(complement(a) >> b) : a >> b;",
    ),
    "shift_right_logical": _generic(
        "shift_right_logical",
        "u64 ones = ~0ull >> (64 - 8 * sizeof(T));\n"
        f"return {_IN_RANGE} ? ((u64)complement(a) & ones) >> b ^ ones >> b : 0;",
    ),
    "magnitude": device_function("u64 magnitude(T a)", "return a < 0 ? 0 - (u64)a : a;", "class T"),
    "gcd": _generic("gcd", "while (b) {\n  T r = a % b;\n  a = b, b = r;\n}\nreturn a;"),
    # Inlined and free of branches, so that calls which differ only in the lane share their rounds.
    "philox": device_function("i64 philox(u64 seed, u64 stream, u64 counter, u32 lane)", _PHILOX),
}

# Each narrow float's decoder, which ignores the higher bits, and its encoder.
_E4M3_DECODER = """
u32 size = bits & 0x7f;
return size == 0x7f ? NAN : __uint_as_float((bits & 0x80) << 24 | size << 20) * 0x1p120f;
"""
_E4M3_ENCODER = """
#if __CUDA_ARCH__ >= 890
unsigned short pair;
asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
return pair;
#else
return x != x ? 0x7f : round_to_byte<3, 7>(x, 448.0f);
#endif
"""
_ROUND_TO_BYTE = """
float size = fminf(fabsf(x), limit);
u32 bits = __float_as_uint(size), dropped = 23 - FRACTION;
u32 normal = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
u32 code = bits >> 23 > 127 - BIAS ? normal - ((127 - BIAS) << FRACTION)
                                   : __float2uint_rn(size * (1 << (BIAS - 1 + FRACTION)));
return code | (__float_as_uint(x) >> 24 & 0x80);
"""
_CODECS = {
    DType.BF16: ("return __uint_as_float(bits << 16);", "return pack_bf16(x, 0.0f);"),
    DType.F16: (
        'float x;\nasm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));\nreturn x;',
        "return pack_f16(x, 0.0f);",
    ),
    DType.F8E4M3: (_E4M3_DECODER, _E4M3_ENCODER),
    DType.F8E5M2: (
        "return f16_to_f32(bits << 8);",
        "return x != x ? 0x7f : round_to_byte<2, 15>(x, 65536.0f);",
    ),
    DType.F8E8M0: (
        "u32 code = bits & 0xff;\n"
        "return code == 0xff ? NAN : __uint_as_float(code ? code << 23 : 0x400000);",
        "u32 size = __float_as_uint(x) & 0x7fffffff;\n"
        "return size <= 0x400000 ? 0 : min((size + 0x400000) >> 23, 255u);",
    ),
}


def _narrow_floats() -> dict[str, str]:
    helpers = {
        "round_to_byte": device_function(
            "u32 round_to_byte(float x, float limit)", _ROUND_TO_BYTE, "int FRACTION, int BIAS"
        )
    }
    for t, (decoder, encoder) in _CODECS.items():
        rounded = f"{t}_to_f32(f32_to_{t}(x))"
        if t is DType.BF16:
            rounded = "__uint_as_float(pack_bf16(0.0f, x))"
        helpers[f"{t}_to_f32"] = device_function(f"float {t}_to_f32(u32 bits)", decoder)
        helpers[f"f32_to_{t}"] = device_function(f"u32 f32_to_{t}(float x)", encoder)
        helpers[f"round_to_{t}"] = device_function(
            f"float round_to_{t}(float x)", f"return {rounded};"
        )
        if t.itemsize == 2:
            convert = f'asm("cvt.rn.{t}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));'
            helpers[f"fma_pairs_{t}"] = device_function(
                f"int fma_pairs_{t}(int a, int b, int c)",
                f'asm("fma.rn.{t}x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));\n'
                "return a;",
            )
            helpers[f"pack_{t}"] = device_function(
                f"u32 pack_{t}(float low, float high)", f"u32 pair;\n{convert}\nreturn pair;"
            )
    return helpers


HELPERS: dict[str, str] = {
    **{name: f"using {name} = {spelling};" for name, spelling in _TYPES.items()},
    **_FLOATS,
    **_INTEGERS,
    **_narrow_floats(),
}
