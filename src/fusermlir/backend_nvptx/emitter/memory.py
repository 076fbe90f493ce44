"""The accesses that C cannot spell. Each kind that a kernel makes becomes one small function.

They are PTX, so that a wide access is one instruction and a guarded load is a predicate: behind a
branch it would hold up the loads that follow it.
"""

from typing import NamedTuple

from fusermlir.backend_nvptx.emitter.elements import c_type, from_bits, to_bits
from fusermlir.dialects.hardware import CacheHint, Space
from fusermlir.scalars.cuda_helpers import device_function
from fusermlir.scalars.dtypes import DType

_HINTS = {
    CacheHint.NONE: "",
    CacheHint.STREAM: ".L1::no_allocate",
    CacheHint.LAST_USE: ".cs",
    CacheHint.AHEAD: ".L1::no_allocate",
}
_SHARED_ADDRESS = '"r"((u32)__cvta_generic_to_shared(address))'

# The assembler would unpack a row once and hold it as f32 across a reduction, in twice the
# registers (softmax_131072: 98, not 60). So each `site` spells the unpacking its own way.
_UNPACKING = {
    DType.BF16: """
float x;
u32 select = (at % 2 ? 0x3244 : 0x1044) + site % 4 + site / 4 % 4 * 16;
if (site) asm volatile("prmt.b32 %0, %1, 0, %2;" : "=f"(x) : "r"(r[at / 2]), "r"(select));
else if (at % 2) asm volatile("and.b32 %0, %1, 0xffff0000;" : "=f"(x) : "r"(r[at / 2]));
else asm volatile("shl.b32 %0, %1, 16;" : "=f"(x) : "r"(r[at / 2]));
return x;
""",
    DType.F16: """
float x;
u32 word = r[at / 2], select = (at % 2 ? 0x32 : 0x10) + site % 8 * 0x1100;
if (site) asm volatile("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(select));
unsigned short bits = site ? word : word >> at % 2 * 16;
asm volatile("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
return x;
""",
}
# Spelled so, the assembler converts both halves of a word in one instruction.
_PACKING = """
unsigned short halves[] = {(unsigned short)r[at / 2], (unsigned short)(r[at / 2] >> 16)};
asm("cvt.rn.DTYPE.f32 %0, %1;" : "=h"(halves[at % 2]) : "f"(value));
r[at / 2] = halves[0] | (u32)halves[1] << 16;
"""


class Transfer(NamedTuple):
    """A load or store of `width` elements of `dtype`.

    One element travels by value. More lie from `at` in the array `r`: as values of the widened
    type or, if `packed`, as their bits side by side in 32-bit words.
    """

    loads: bool
    dtype: DType
    space: Space
    width: int = 1
    packed: bool = False
    guarded: bool = False
    read_only: bool = False  # nothing writes this memory while the kernel runs
    hint: CacheHint = CacheHint.NONE
    remote: bool = False  # a store to the shared memory of block `peer`
    adds: bool = False  # atomically, in place of a store

    @property
    def name(self) -> str:
        parts = [
            "load" if self.loads else "add" if self.adds else "store",
            f"{self.dtype}x{self.width}" if self.width > 1 else self.dtype.text,
            "as_f32" * (self.width > 1 and self.dtype.is_narrow and not self.packed),
            "peer" if self.remote else "shared" * (self.space is Space.SHARED),
            "nc" * self.read_only,
            self.hint.value * (self.hint is not CacheHint.NONE),
            "if" * self.guarded,
        ]
        return "_".join(filter(None, parts))

    @property
    def _bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def _word_bytes(self) -> int:
        return max(self.dtype.itemsize, 4)

    @property
    def _per_word(self) -> int:
        return self._word_bytes // self.dtype.itemsize

    @property
    def _words(self) -> list[str]:
        return [f"w{i}" for i in range(max(self._bytes // self._word_bytes, 1))]

    def definition(self) -> str:
        value, word = c_type(self.dtype.widened), f"u{8 * self._word_bytes}"
        address = f"{'const ' * self.loads}{c_type(self.dtype)}* address"
        registers = f"{'const ' * (not self.loads)}{'u32' if self.packed else value}* r, int at"
        if self.loads:
            parameters = [address] if self.width == 1 else [registers, address]
            words = [w + " = 0" * self.guarded for w in self._words]
            body = [f"{word} {', '.join(words)};", self._statement(), *self._unpack()]
        else:
            parameters = [address, f"{value} value" if self.width == 1 else registers]
            body = [f"{word} {w} = {self._pack(i)};" for i, w in enumerate(self._words)]
            body.append(self._statement())
        parameters += ["u32 peer"] * self.remote + ["bool valid"] * self.guarded
        result = value if self.loads and self.width == 1 else "void"
        return device_function(f"{result} {self.name}({', '.join(parameters)})", "\n".join(body))

    def _opcode(self) -> str:
        count, hint = len(self._words), _HINTS[self.hint]
        if self.adds:
            return f"red.global.add.v{count}.f32"
        space = "shared::cluster" if self.remote else self.space.value
        cache = ".nc" * self.read_only
        cache = hint + cache if self.hint is CacheHint.LAST_USE else cache + hint
        cache += ".L2::256B" * (self.loads and self.hint is CacheHint.AHEAD)
        shape = f".v{count}" * (count > 1) + f".u{8 * self._bytes // count}"
        return f"{'ld' if self.loads else 'st'}.{space}{cache}{shape}"

    def _statement(self) -> str:
        count = len(self._words)
        access = ("+" if self.guarded else "=") * self.loads + ("r", "l")[self._word_bytes == 8]
        words = [f'"{access}"({word})' for word in self._words]
        words = [f'"f"(__uint_as_float({word}))' for word in self._words] if self.adds else words
        inputs = [_SHARED_ADDRESS if self.space is Space.SHARED else '"l"(address)']
        data = ", ".join(f"%{slot}" for slot in range(count))
        data = f"{{{data}}}" if count > 1 else data
        address, setup = f"[%{count}]", ""
        if self.remote:
            setup += f".reg .u32 a; mapa.shared::cluster.u32 a, %{count}, %{count + 1}; "
            address = "[a]"
            inputs.append('"r"(peer)')
        if self.guarded:
            setup += f".reg .pred p; setp.ne.u32 p, %{count + len(inputs)}, 0; @p "
            inputs.append('"r"((u32)valid)')
        ptx = f"{self._opcode()} " + (
            f"{data}, {address};" if self.loads else f"{address}, {data};"
        )
        ptx = f"{{ {setup}{ptx} }}" if setup else ptx
        lists = [words, inputs] if self.loads else [[], words + inputs]
        lists += [['"memory"']] * (not self.read_only)
        operands = " ".join(f": {', '.join(part)}".rstrip() for part in lists)
        # Volatile even when read-only: a load then stays as early as the IR put it.
        return f'asm volatile("{ptx}"\n    {operands});'

    def _packed_word(self, number: int) -> str:
        return f"r[at / {self._per_word}{f' + {number}' if number else ''}]"

    def _unpack(self) -> list[str]:
        if self.width == 1:
            value = from_bits("w0", self.dtype)
            has_no_zero = self.guarded and self.dtype is DType.F8E8M0
            return [f"return valid ? {value} : 0.0f;" if has_no_zero else f"return {value};"]
        if self.packed and self._bytes < 4:
            word = self._packed_word(0)
            return [f"{word} = __byte_perm({word}, w0, at % 4 ? 0x5410 : 0x3254);"]
        if self.packed:
            return [f"{self._packed_word(i)} = {word};" for i, word in enumerate(self._words)]
        lines = []
        for lane in range(self.width):
            number, place = divmod(lane, self._per_word)
            bits = f"w{number}" + f" >> {place * 8 * self.dtype.itemsize}" * (place > 0)
            lines.append(f"{_lane(lane)} = {from_bits(bits, self.dtype)};")
        return lines

    def _pack(self, number: int) -> str:
        if self.width == 1:
            return to_bits("value", self.dtype)
        if self.packed:
            return self._packed_word(number) + " >> at % 4 * 8" * (self._bytes < 4)
        first = number * self._per_word
        lanes = [_lane(lane) for lane in range(first, min(first + self._per_word, self.width))]
        if self.dtype in (DType.F16, DType.BF16):
            return f"pack_{self.dtype}({lanes[0]}, {lanes[1]})"
        return " | ".join(
            to_bits(lane, self.dtype) + f" << {place * 8 * self.dtype.itemsize}" * (place > 0)
            for place, lane in enumerate(lanes)
        )


def _lane(lane: int) -> str:
    return f"r[at + {lane}]" if lane else "r[at]"


class AsyncCopy(NamedTuple):
    """`size` bytes from global to shared memory. Only a copy of 16 can bypass L1."""

    size: int

    @property
    def name(self) -> str:
        return f"async_copy_{self.size}"

    def definition(self) -> str:
        ptx = f"cp.async.{'cg' if self.size == 16 else 'ca'}.shared.global [%0], [%1], {self.size};"
        body = f'asm volatile("{ptx}"\n    : : {_SHARED_ADDRESS}, "l"(source) : "memory");'
        return device_function(f"void {self.name}(void* address, const void* source)", body)


class Move(NamedTuple):
    """`width` elements from registers to registers; `shifted`, from any offset in twice as many."""

    dtype: DType
    width: int
    packed: bool
    shifted: bool = False

    @property
    def name(self) -> str:
        return f"{'shift' if self.shifted else 'move'}_{self.dtype}x{self.width}"

    def _shift(self, per_word: int) -> list[str]:
        """Selects words by one bit of the offset after another, as registers cannot be indexed."""
        count = self.width // per_word
        lines, names = [], [f"s[{i}]" for i in range(2 * count)]
        for step in (count >> k for k in range(1, count.bit_length())):
            chosen = [f"w{step}{i}" for i in range(count + step)]
            lines += [
                f"u32 {w} = from & {step * per_word} ? {names[i + step]} : {names[i]};"
                for i, w in enumerate(chosen)
            ]
            names = chosen
        bits = f"from % {per_word} * {32 // per_word}"
        return lines + [
            f"r[to / {per_word} + {i}] = __funnelshift_r({names[i]}, {names[i + 1]}, {bits});"
            for i in range(count)
        ]

    def definition(self) -> str:
        word, per_word = (
            ("u32", 4 // self.dtype.itemsize) if self.packed else (c_type(self.dtype), 1)
        )
        to, start = ("to", "from") if per_word == 1 else (f"to / {per_word}", f"from / {per_word}")
        lines = [f"r[{to} + {i}] = s[{start} + {i}];" for i in range(self.width // per_word)]
        half_word = "(from % 4 ? 0x76 : 0x54) * (to % 4 ? 256 : 1) + (to % 4 ? 0x10 : 0x3200)"
        lines = lines or [f"r[{to}] = __byte_perm(r[{to}], s[{start}], {half_word});"]
        lines = self._shift(per_word) if self.shifted else lines
        signature = f"void {self.name}({word}* r, int to, const {word}* s, int from)"
        return device_function(signature, "\n".join(lines))


class PackedElement(NamedTuple):
    """A read or write of one element of packed registers. Unrolling makes `at` a constant."""

    loads: bool
    dtype: DType

    @property
    def name(self) -> str:
        return f"{'get' if self.loads else 'set'}_{self.dtype}"

    def definition(self) -> str:
        value, bits = c_type(self.dtype.widened), 8 * self.dtype.itemsize
        word, shift = f"r[at / {32 // bits}]", f"at % {32 // bits} * {bits}"
        if self.loads:
            body = f"return {from_bits(f'{word} >> {shift}', self.dtype)};"
            body = _UNPACKING.get(self.dtype, body)
            return device_function(f"{value} {self.name}(const u32* r, int at, int site = 0)", body)
        kept = f"{word} & ~({(1 << bits) - 1:#x}u << {shift})"
        body = f"{word} = ({kept}) | {to_bits('value', self.dtype)} << {shift};"
        if self.dtype in _UNPACKING:
            body = _PACKING.replace("DTYPE", self.dtype.text)
        return device_function(f"void {self.name}(u32* r, int at, {value} value)", body)
