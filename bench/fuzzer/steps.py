"""The pieces of a random program, each an idiom of real models or of scientific code.

Every step reads all of `x`, so that the floor is the bytes of the inputs and the outputs. Each is
continuous in `x`, so that rounding cannot flip a comparison, and keeps it near 1 in size.
"""

import math

import torch

from bench.fuzzer.program import SHORT, Program, random_shape, require
from bench.listings import Input

_LONGEST_NORM = 1 << 20
_LONGEST_SCAN = 8192  # but for a lone row: eager would take seconds


def start(p: Program) -> None:
    shape = random_shape(p.random, p.elements)
    kind = p.random.choices(("floats", "bytes", "rows"), (17, 2, 1))[0]
    if kind == "bytes":
        dtype, below = p.pick((torch.uint8, 256), (torch.int8, 128), (torch.int32, 128))
        packed = p.declare("q", p.laid_out(dtype, shape, below=below))
        scale = p.declare("scale", Input(p.dtype, p.pick([1], shape[-1:]), positive=True))
        dtype = "torch.float32" if p.widens else f"{scale}.dtype"
        p.compute(f"({packed}.to({dtype}) / {below // 4} - 2) * {scale}")
    elif kind == "rows" and len(shape) > 1:
        count = math.prod(shape[:-1])
        rows = p.pick(count, max(count // 16, 1), min(count, 512))
        ids = p.declare("ids", Input(torch.int64, shape[:-1], below=rows, distinct=True))
        table = p.declare("table", Input(p.dtype, [rows, shape[-1]]))
        p.compute(f"F.embedding({ids}, {table}){'.float()' * p.widens}")
    else:
        p.view(p.operand(shape))


def activation(p: Program) -> None:
    keeps_spread = ("F.relu(x)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)")
    others = ("F.leaky_relu(x, 0.1)", "F.hardswish(x)", "F.elu(x)", "x * 0.75", "x.abs()")
    bounded = ("x.tanh()", "x.clamp(-2, 2)", "x * torch.rsqrt(1 + x * x)", "x.abs().log1p()")
    offset = ("x.sigmoid()", "F.softplus(x)", "torch.exp(-0.5 * x * x)", "(x * x + 1).sqrt()")
    chosen = p.pick(*bounded) if p.is_wild else p.pick(*keeps_spread, *others, *bounded, *offset)
    p.compute(chosen)
    p.is_flat, p.is_wild = p.is_flat or chosen in offset, False


def combine(p: Program) -> None:
    forms = ("x + {}", "x - 0.5 * {}", "x * {}.sigmoid()", "torch.maximum(x, {})", "x * {}")
    form = p.pick(*forms[: 4 if p.is_wild else 5], "torch.lerp(x, {}, 0.25)")
    p.compute(form.format(p.operand()))
    p.is_flat = p.is_flat and form not in forms[:2]
    p.is_wild |= form == "x * {}"


def affine(p: Program) -> None:
    axes = p.axes()
    require(p.rank > 1)
    if p.is_wild or p.chance(0.5):
        p.compute(f"x + {p.broadcast(axes)}")
    else:
        p.compute(f"x * {p.broadcast(axes)} + {p.broadcast(p.pick(axes, axes, p.axes()))}")
    p.is_wild = True


def mask(p: Program) -> None:
    axes = p.pick(range(p.rank), p.axes())
    sizes = [size if axis in axes else 1 for axis, size in enumerate(p.shape)]
    require(math.prod(sizes) >= 16)
    if p.chance(0.7):
        kept = p.declare("mask", p.laid_out(torch.bool, sizes))
    else:
        kept = f"({p.declare('labels', p.laid_out(torch.int32, sizes, below=4))} > 0)"
    forms = ("x * {}", "x.masked_fill({}, -1.0)", "torch.where({}, x, 0.1 * x)")
    p.compute(p.pick(*forms).format(kept))


def triangle(p: Program) -> None:
    """What is masked is scaled and not dropped, or it would not have to be read."""
    require(p.rank > 1 and min(p.shape[-2:]) > 2)
    p.compute(f"x - 0.5 * x.{p.pick('tril', 'triu')}()")


def _reduced(p: Program, axes: list[int], keep: bool) -> str:
    count = math.prod(p.shape[axis] for axis in axes)
    over = f"({axes}{', keepdim=True' * keep})"
    forms = [f"x.square().mean{over}", f"x.amax{over}", f"x.abs().amax{over}"]
    if p.numel // count >= 64:  # a few sums might all cancel
        forms += [f"x.mean{over}", f"x.amin{over}"]
        if count <= 4096 or p.computes_in is not torch.float16:
            forms += [f"x.sum{over}"] * 3 + [f"torch.linalg.vector_norm(x, 2, {over[1:]}"]
            forms += [f"x.logsumexp{over}"] * (not p.is_wild)
        forms += [f"x.var{over}"] * (count > 7 and not p.is_flat)
    return p.pick(*forms)


def reduction(p: Program) -> None:
    axes = p.axes()
    p.compute(_reduced(p, axes, len(axes) == p.rank or p.chance(0.3)))
    p.is_flat = p.is_wild = True


def product_sum(p: Program) -> None:
    axis = p.axis(lambda size: 1 < size <= 8192)
    require(p.numel // p.shape[axis] >= 64 and not p.is_wild)
    other = p.operand() if p.chance(0.5) else p.broadcast([axis])
    p.compute(f"(x * {other}).sum({axis}) * {p.shape[axis] ** -0.5:.3g}")
    p.is_flat = p.is_wild = True


def side_reduction(p: Program) -> None:
    require(len(p.outputs) < 2)
    axes = list(range(p.rank)) if p.chance(0.15) else p.axes()
    p.output(_reduced(p, axes, False))


def side_output(p: Program) -> None:
    require(len(p.outputs) < 2 and not p.is_view)
    p.output(stored(p))
    p.is_view = True


def stored(p: Program) -> str:
    value = f"x.to({p.dtype})" if p.widens else "x"
    return f"{value}.contiguous()" if p.is_rearranged else value


def _norm_axes(p: Program) -> tuple[list[int], int]:
    axes = p.axes()
    count = math.prod(p.shape[axis] for axis in axes)
    require(1 < count <= _LONGEST_NORM)
    return axes, count


def norm(p: Program) -> None:
    """A large epsilon costs the same, and does not magnify the rounding of a short row."""
    require(not p.is_flat and not p.is_wild)
    axes, count = _norm_axes(p)
    over = f"{axes}, keepdim=True"
    if axes == [p.rank - 1] and count > 7 and p.chance(0.6):
        weight, bias = (p.broadcast(axes) + ".float()" * p.widens for _ in range(2))
        p.compute(f"F.layer_norm(x, [{count}], {weight}, {bias}, 0.5)")
    else:
        p.let("var, mean", f"torch.var_mean(x, {over}, correction=0)")
        # Without the bias, a sum over the same axes would be nothing but rounding.
        p.compute(f"(x - mean) * torch.rsqrt(var + 0.5) + {p.broadcast([p.axis()])}")
    p.is_wild = True


def rescale(p: Program) -> None:
    over = f"({_norm_axes(p)[0]}, keepdim=True)"
    require(not p.is_wild)
    root_mean_square = f"x * torch.rsqrt(x.square().mean{over} + 0.1)"
    largest, gate = f"x / (x.abs().amax{over} + 0.1)", f"x * x.mean{over}.sigmoid()"
    p.compute(p.pick(root_mean_square, root_mean_square, largest, gate))


def image_norm(p: Program) -> None:
    require(p.rank > 2 and not p.is_flat and not p.is_wild and p.shape[1] > 1)
    channels = p.shape[1]
    groups = p.pick(None, *(n for n in (1, 8, 32, channels) if channels % n == 0))
    require(p.numel // (p.shape[0] * groups if groups else channels) > 7 and channels <= 8192)
    made = Input(p.dtype, [channels])
    affine = ", ".join(p.declare("w", made) + ".float()" * p.widens for _ in range(2))
    batch_norm = f"F.batch_norm(x, None, None, {affine}, training=True, eps=0.5)"
    p.compute(f"F.group_norm(x, {groups}, {affine}, 0.5)" if groups else batch_norm)
    p.is_wild = True


def norm_gradient(p: Program) -> None:
    require(not p.is_flat and not p.is_wild)
    over = f"({_norm_axes(p)[0]}, keepdim=True)"
    p.let("y", f"{p.operand()}.tanh()")
    p.compute(f"x - y * (x * y).mean{over}" + p.pick("", f" - 0.5 * x.mean{over}"))


def softmax(p: Program) -> None:
    axis = p.axis(lambda size: 1 < size <= _LONGEST_NORM)
    scores = "x.clamp(-4, 4)" if p.is_wild else "x"
    underflows = p.dtype is torch.float16 and p.shape[axis] > 4096
    logarithm = underflows or p.chance(0.25)
    p.compute(f"{scores}.{'log_' * logarithm}softmax({axis})")
    p.is_flat, p.is_wild = True, logarithm


def block_scale(p: Program) -> None:
    block = p.pick(*(n for n in (4, 16, 32, 64, 128) if p.shape[-1] % n == 0 and p.shape[-1] > n))
    p.view(f"x.unflatten(-1, (-1, {block}))")
    p.let("scale", "x.abs().amax(-1, keepdim=True) + 0.5")
    p.compute("(x / scale).flatten(-2)")
    p.is_wild = False
    if len(p.outputs) < 2 and p.chance(0.6):
        p.output("scale")


def permute(p: Program) -> None:
    order = p.random.sample(range(p.rank), p.rank)
    require(order != sorted(order))
    p.rearrange(f"x.permute({order})")


def regroup(p: Program) -> None:
    """Splits an axis and moves a piece of it, as heads, patches and channel shuffles do."""
    axis = p.axis(lambda size: any(size % n == 0 and size > n for n in (*SHORT, 64, 128)))
    size = p.shape[axis]
    piece = p.pick(*(n for n in (*SHORT, 64, 128) if size % n == 0 and size > n))
    other = p.pick(*(n for n in range(p.rank + 1) if n != axis))
    split = f"x.unflatten({axis}, {p.pick((-1, piece), (piece, -1))}).transpose({axis}, {other})"
    merged = p.random.randrange(p.rank)
    p.rearrange(split + f".flatten({merged}, {merged + 1})" * (p.rank > 4 or p.chance(0.6)))


def pixel_shuffle(p: Program) -> None:
    require(p.rank in (3, 4))
    channels, height, width = p.shape[-3:]
    up = (f"F.pixel_shuffle(x, {n})" for n in (2, 3, 4) if channels % (n * n) == 0)
    down = (f"F.pixel_unshuffle(x, {n})" for n in (2, 3, 4) if height % n == width % n == 0)
    p.compute(p.pick(*up, *down))


def shift(p: Program) -> None:
    axes = p.axes()[:2]
    shifts = [p.pick(-3, -1, 1, p.shape[axis] // 2) for axis in axes]
    p.compute(p.pick(f"x.roll({shifts}, {axes})", f"x.roll({shifts}, {axes})", f"x.flip({axes})"))


def _as_batch(p: Program, space: int) -> None:
    """Torch's ops on pictures take a batch and channels, and then `space` axes."""
    require(p.rank == space + 2 and min(p.shape[2:]) >= 4)


def pad(p: Program) -> None:
    mode = p.pick("constant", "constant", "reflect", "replicate", "circular")
    count = p.random.randint(1, min(p.rank, 3)) if mode == "constant" else p.rank - 2
    if mode != "constant":
        require(count > 0 and max(p.shape[:2]) < 65536)  # eager's grid has no more
        _as_batch(p, count)
    widths = [p.pick(0, 1, 1, 2, 3) for _ in range(2 * count)]
    require(any(widths))
    p.compute(f"F.pad(x, {widths}, '{mode}')")


def join(p: Program) -> None:
    if p.rank < 5 and p.chance(0.35):
        other = p.operand() if p.chance(0.6) else "x.tanh()"
        p.compute(f"torch.stack([x, {other}], {p.pick(-1, p.random.randrange(p.rank))})")
        return
    axis, parts = p.axis(), ["x"]
    for _ in range(p.pick(1, 1, 2, 3)):
        sizes = p.shape
        sizes[axis] = p.pick(sizes[axis], sizes[axis] // 2, max(sizes[axis] // 4, 1), 1)
        parts.append(p.operand(sizes))
    p.random.shuffle(parts)
    p.compute(f"torch.cat([{', '.join(parts)}], {axis})")


def halves(p: Program) -> None:
    axis = p.axis(lambda size: size % 2 == 0)
    interleaved = p.chance(0.3)
    pairs = f"x.unflatten({axis}, (-1, 2)).unbind({axis + 1})"
    p.let("u, v", pairs if interleaved else f"x.chunk(2, {axis})")
    if p.chance(0.5):
        p.compute(
            p.pick("u * v.sigmoid()", "u * v.tanh()", "u + v" if p.is_wild else "F.silu(u) * v")
        )
        p.is_wild = True
    elif interleaved:
        p.compute(f"x + 0.5 * torch.stack([-v, u], {axis + 1}).flatten({axis}, {axis + 1})")
    else:
        p.compute(f"x + 0.5 * torch.cat([-v, u], {axis})")


def repeat(p: Program) -> None:
    axis, times = p.axis(), p.pick(2, 2, 3, 4, 8)
    tiles = [times if n == axis else 1 for n in range(p.rank)]
    p.compute(p.pick(f"x.repeat_interleave({times}, {axis})", f"x.repeat({tiles})"))
    p.is_flat = True


def outer(p: Program) -> None:
    require(p.rank < 5 and not p.is_wild)
    weights = p.declare("w", Input(p.dtype, [p.pick(*SHORT)]))
    p.compute(p.pick("x[..., None] * {}", "(x[..., None] - {}).abs()").format(weights))
    p.is_flat = p.is_wild = True


def stencil(p: Program) -> None:
    long = [axis for axis, size in enumerate(p.shape) if size >= 8]
    require(long)
    axes = long[-p.pick(1, 2, 2, 3) :] if p.chance(0.7) else [p.pick(*long)]
    reach = p.pick(1, 2, 3) if len(axes) == 1 else 1
    if p.chance(0.25):
        terms = [f"x.roll({by}, {axis})" for axis in axes for by in (-reach, reach)]
        p.compute(f"0.5 * x + {0.75 / len(terms):.3g} * ({' + '.join(terms)})")
        return
    if p.chance(0.5):
        widths = [reach * (axis in axes) for axis in range(p.rank - 1, axes[0] - 1, -1)]
        p.compute(f"F.pad(x, {[width for width in widths for _ in range(2)]})")

    def window(moved: int, by: int) -> str:
        shifts = [by * (axis == moved) if axis in axes else None for axis in range(axes[-1] + 1)]
        spans = (":" if s is None else f"{reach + s or ''}:{s - reach or ''}" for s in shifts)
        return f"x[{', '.join(spans)}]"

    terms = [window(axis, by) for axis in axes for by in range(-reach, reach + 1) if by]
    p.compute(f"0.5 * {window(axes[0], 0)} + {0.75 / len(terms):.3g} * ({' + '.join(terms)})")


def pool(p: Program) -> None:
    space = p.rank - 2
    require(space > 0)
    _as_batch(p, space)
    kind = p.pick("max", "max", "avg", "avg", "adaptive_avg")
    window = p.pick("2", "2", "3, 2, 1", "3, 1, 1", "3, 2", "4")
    if kind == "adaptive_avg":
        require(max(p.shape[2:]) < 1 << 16)  # or eager on a GPU miscounts its windows
        window = str([max(size // p.pick(2, 3, 4), 1) for size in p.shape[2:]])
    p.compute(f"F.{kind}_pool{space}d(x, {window})")
    p.is_flat = True


def interpolate(p: Program) -> None:
    space = p.rank - 2
    require(space > 0)
    _as_batch(p, space)
    mode = p.pick("nearest", ("linear", "bilinear", "trilinear")[space - 1])
    # Other factors put a float32 coordinate on either side of a pixel, depending on who rounds it.
    factor = p.pick(2, 2, 4) if space < 3 else 2
    p.compute(f"F.interpolate(x, scale_factor={factor}, mode='{mode}')")
    p.is_flat = True


def scan(p: Program) -> None:
    lone_row = p.rank == 1
    axis = p.axis(lambda size: size > 1 and (lone_row or size <= _LONGEST_SCAN))
    narrow = p.computes_in.itemsize == 2  # eager would keep its running total narrow too
    wide, back = (".float()", ".to(x.dtype)") if narrow else ("", "")
    scale = f" / {p.shape[axis]})"
    forms = [f"(x{wide}.cumsum({axis}){scale}{back}"] * 3
    forms += [f"(x{wide}.flip({axis}).cumsum({axis}).flip({axis}){scale}{back}"]
    if not lone_row:
        forms += [f"x.cummax({axis}).values", f"x{wide}.logcumsumexp({axis}){back}"]
    p.compute(p.pick(*forms))
    p.is_flat = p.is_wild = True


def gather(p: Program) -> None:
    axis = p.axis()
    size = p.shape[axis]
    if axis == p.rank - 1 and size <= 8192 and p.chance(0.5):
        index = p.declare("index", Input(torch.int64, p.shape, below=size))
        p.compute(f"x.gather({axis}, {index})")
    else:
        index = p.declare("index", Input(torch.int64, [size], below=size, distinct=True))
        p.compute(f"x.index_select({axis}, {index})")
    p.is_flat = True


def scatter(p: Program) -> None:
    axis, sizes = p.axis(lambda size: size >= 8), p.shape
    count = sizes[axis]
    sizes[axis] = bins = count // p.pick(1, 2, 4, 8)
    zeros = f"x.new_zeros({sizes}, dtype=torch.float32)"
    narrow = p.computes_in.itemsize == 2  # atomic adds would round each time
    terms, back = ("x.float()", ".to(x.dtype)") if narrow else ("x", "")
    if axis == p.rank - 1 and count <= 8192 and p.chance(0.5):
        index = p.declare("index", Input(torch.int64, p.shape, below=bins))
        p.compute(f"{zeros}.scatter_add({axis}, {index}, {terms}){back}")
    else:
        index = p.declare("index", Input(torch.int64, [count], below=bins, distinct=True))
        p.compute(f"{zeros}.index_add({axis}, {index}, {terms}){back}")
    p.is_wild = True


def top(p: Program) -> None:
    """Only the values: among equals, any index is right."""
    size = p.shape[-1]
    require(p.rank > 1 and 4 <= size <= 65536)
    if size <= 1024 and p.chance(0.25):
        p.compute("x.sort(-1).values")
    else:
        p.compute(f"x.topk({p.pick(*(k for k in (1, 2, 2, 4, 8, 8, 50) if k < size))}).values")
    p.is_flat = True


# With how often each is tried.
POINTWISE = {activation: 5, combine: 4, affine: 4, mask: 1.5, triangle: 0.3, side_output: 1.2}
FAMILIES = {
    "reduction": {reduction: 5, product_sum: 1.5, side_reduction: 3},
    "norm": {norm: 4, rescale: 3, image_norm: 2, norm_gradient: 2, softmax: 4, block_scale: 1.5},
    "movement": {permute: 4, regroup: 3, pixel_shuffle: 3, shift: 2, repeat: 0.7, outer: 0.7},
    "resize": {pad: 4, join: 3, halves: 3},
    "window": {stencil: 3, pool: 6, interpolate: 4},
    "scan": {scan: 2},
    "indexing": {gather: 1.5, scatter: 1.2, top: 1.2},
}
