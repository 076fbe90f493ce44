"""The lines that programs are made of. One that eager torch refuses is drawn again.

In a template, `{x}` is a tensor that exists, and `{d}` and `{e}` are two of its axes. Other tensors
are named for their shape: `{y}` and `{z}` broadcast with `{x}`, `{same}` has its shape, `{row}` its
last extent, `{channel}` its second, and `{mask}` is of booleans. `{any}` indexes axis `{d}`, and
`{unique}` does without repeats. `{old}` and `{older}` are buffers with a number for each channel.
`{weight}` and then its `{twin}` and `{bias}` are those of a linear layer that takes `{x}`.
`{keys}` and then `{values}` are what the queries `{x}` attend to. `{pairs}` broadcasts with their
scores, as do the booleans `{hidden}`, and `{apart}` is how far each key is ahead of each query.
"""

_VIEWS = """
    {x}.transpose({d}, {e})
    {x}.movedim({d}, {e})
    {x}.mT
    {x}.narrow({d}, 1, {x}.shape[{d}] - 1)
    {x}[{slices}]
    {x}[{slices}]
    {x}.select({d}, {end})
    {x}.unsqueeze({d})
    {x}.squeeze({d})
    {x}.flatten({d})
    {x}.reshape(-1, {x}.shape[{d}])
    {x}.view(-1)
    {x}.unflatten({d}, (2, -1))
    {x}.unsqueeze({d}).expand(*{x}.shape[:{d}], 2, *{x}.shape[{d}:])
    {x}.expand_as({y})
    {x}.diagonal({small}, {d}, {e})
    {x}.unfold({d}, 2, {step})
    {x}.chunk(2, {d})[{end}]
    {x}.unbind({d})[{end}]
    {x}.detach()
    {x}.detach()[{slices}]
    {x}.contiguous()
    {x}.contiguous(memory_format=torch.channels_last)
    {x}.as_strided((2, 2), ({step}, 1))
    {x}.as_strided((2, 2), (1, {step}), {small})
"""

_POINTWISE = """
    {x} + {y}
    {x} - {y}
    {x} * {y}
    {y} * {x} + {number}
    {x} / ({y}.abs() + 1)
    {number} - {x}
    {x}.{unary}()
    {x}.{unary}()
    F.{activation}({x})
    ({x}.abs() + 0.5).{positive}()
    {x} ** 2
    2 ** {x}
    {x}.clamp(-0.5, {number})
    torch.{binary}({x}, {y})
    torch.where({mask}, {x}, {y})
    torch.where({x} > {y}, {number}, {z})
    {x}.masked_fill({mask}, {number})
    torch.lerp({x}, {y}, {z})
    torch.addcmul({x}, {y}, {z}, value=0.5)
    {x} < {y}
    {x}.to({dtype})
    {x}.clone()
    {x}.clone().detach()
    torch.zeros_like({x}) + {y}
    torch.full_like({x}, {number})
    {x} / {x}.shape[{d}]
    F.glu({x}, {d})
    F.prelu({x}, {channel})
    checkpoint(lambda a, b: (a * b).sin() + a, {x}, {y}, use_reentrant=False)
"""

_REDUCTIONS = """
    {x}.{reduction}({d}, keepdim={flag})
    {x}.{reduction}(({d}, {e}), keepdim={flag})
    {x}.{reduction}()
    {x} - {x}.mean({d}, keepdim=True)
    {x}.var({d}, correction=0, keepdim={flag})
    {x}.max({d}, keepdim={flag})[0]
    {x}.argmin({d})
    ({x} > 0).any({d})
    {x}.logsumexp({d})
    torch.linalg.vector_norm({x}, dim={d})
    {x}.cumsum({d})
    {x}.softmax({d})
    {x}.log_softmax({d})
    F.normalize({x}, dim={d})
    F.layer_norm({x}, {x}.shape[-1:])
    F.layer_norm({x} + {y}, {x}.shape[-1:], {row}, {row})
    F.rms_norm({x}, {x}.shape[-1:], {row}, 0.001)
    F.group_norm({x}, {step}, {channel}, {channel})
    F.instance_norm({x})
    F.batch_norm({x}, {old}, {older}.abs(), {channel}, {channel})
    F.batch_norm({x}, {old}, {older}, {channel}, {channel}, training=True)
    F.batch_norm({x}, None, None, training=True).relu()
    F.mse_loss({x}, {same}, reduction="{how}")
    F.smooth_l1_loss({x}, {same}, reduction="{how}")
    F.cross_entropy({x}, {same}.argmax(1), reduction="{how}")
"""

_MOVEMENT = """
    torch.cat([{x}, {same}], {d})
    torch.cat([{x}[{slices}], {y}], {d})
    torch.stack([{x}, {same}], {d})
    {x}.flip({d})
    {x}.roll({step}, {d})
    {x}.repeat_interleave(2, {d})
    {x}.tile(2, 1)
    {x}.tril({small})
    F.pad({x}, (1, {small}), value={number})
    F.pad({x}, (1, 0, 1, 1), mode="{padding}")
    {x}.index_select({d}, {any})
    {x}[{colons}{any}]
    {x}[{any} % {x}.shape[0], ..., {any} % {x}.shape[-1]]
    {x}.gather({d}, {same}.argsort(dim={d}, stable=True) // 2)
    {x}.scatter({d}, {same}.argsort(dim={d}, stable=True), {same})
    {x}.scatter_add({d}, {same}.argsort(dim={d}, stable=True) // 2, {same})
    {x}.index_add({d}, {any}, {same}.index_select({d}, {any}))
    {x}.index_copy({d}, {unique}, {same}.index_select({d}, {unique}))
    {x}.index_fill({d}, {any}, {number})
    {x}.select_scatter({same}.select({d}, 0), {d}, {end})
    {x}.slice_scatter({same}.narrow({d}, 0, 1), {d}, 1, 2)
    {x}.diagonal_scatter({same}.diagonal(0, {d}, {e}), 0, {d}, {e})
    F.embedding({any} % {x}.shape[0], {x})
    {x}.sort(dim={d}, stable=True)[0]
    {x} @ {x}.mT
    F.linear({x}, {row}.expand(3, -1))
"""

_PRODUCTS = """
    F.linear({x}, {weight})
    F.linear({x}, {weight}, {bias})
    F.silu(F.linear({x}, {weight})) * F.linear({x}, {twin})
    {weight} @ {x}.mT
    {x} @ {same}.mT
    {x}.mT @ {same}
    F.linear({x}, ({weight} * 4).detach().to(torch.int8).to({x}.dtype) * 0.25)
    torch.einsum("...ik,...jk->ij", {x}, {same})
"""

# Attention is one line of each of these. A `$` stands for the line before.
_SCORES = """
    {x} @ {keys}.mT * 0.125
    ({x} * 0.125) @ {keys}.mT + {pairs}
    ({keys} @ {x}.mT).mT / 8
    (torch.einsum("...id,...jd->...ij", {x}, {keys}) / 16).tanh() * 4
    ({x} @ {keys}.mT).float() * 0.125 - {apart}.abs() * 0.05
"""
_WEIGHTS = """
    ($).softmax(-1)
    ($).masked_fill({apart} > {reach}, -torch.inf).softmax(-1)
    ($).masked_fill({apart}.abs() > {reach}, -torch.inf).softmax(-1, dtype=torch.float32)
    ($).masked_fill({hidden}, -torch.inf).softmax(-1)
    ($).softmax(-1) * {pairs}
    ($).softmax(-1).masked_fill({hidden}, 0)
    ($).softmax(-2)
    ($).transpose(0, -2).softmax(-1).transpose(0, -2)
    ($).sigmoid() * ({apart} < -{reach})
    ($).relu().tril({reach}) / 8
"""
_WEIGHED = """
    ($).to({x}.dtype) @ {values}
    ($).to({x}.dtype) @ {keys}
    torch.einsum("...ij,...jd->...id", ($).to({x}.dtype), {values})
    torch.einsum("...ij,...jd->i...d", ($).to({x}.dtype), {values})
    torch.einsum("...ij,...jd->...di", ($).to({x}.dtype), {values})
"""

_IMAGES = """
    F.max_pool2d({x}, 2, {step}, ceil_mode={flag})
    F.max_pool2d({x}, 3, {step}, 1)
    F.max_pool1d({x}, 2, {step})
    F.avg_pool2d({x}, 2, {step}, {small} // 2, ceil_mode={flag})
    F.adaptive_avg_pool2d({x}, {step})
    F.interpolate({x}, scale_factor=2.0)
    F.interpolate({x}, size=(3, 4), mode="bilinear")
    F.pixel_unshuffle({x}, 2)
    F.pixel_shuffle({x}, 2)
    F.channel_shuffle({x}, 2)
    F.conv2d({x}, {channel}.view(1, -1, 1, 1).repeat(2, 1, 2, 2))
    F.conv2d({x}, {channel}.view(-1, 1, 1, 1), {channel}, groups={x}.shape[1])
"""

_UPDATES = """
    {x}.add_({y})
    {x}.mul_({y})
    {x}.mul_({number})
    {x}.sub_({y}, alpha=2)
    {x}.copy_({y})
    {x}.copy_({y}.clone())
    {x}.lerp_({y}.detach(), 0.25)
    {x}.relu_()
    {x}.tanh_()
    {x}.clamp_(max={number})
    {x}.zero_()
    {x}.masked_fill_({mask}, {number})
    {x}.tril_()
    {x}.cumsum_({d})
    {x}[{slices}] = {number}
    {x}[{slices}] += {number}
    {x}[{slices}] = {same}[{slices}] * 2
    {x}[{slices}].mT.add_({number})
    {x}[{colons}{end}] = {same}.select({d}, 0)
    {x}[{colons}{end}] = {x}.sum({d})
    {x}[{colons}{unique}] = {same}.index_select({d}, {unique})
    {x}[{same} > 0] = {number}
    {x}.index_copy_({d}, {unique}, {same}.index_select({d}, {unique}))
    {x}.index_add_({d}, {any}, {same}.index_select({d}, {any}))
    {x}.index_fill_({d}, {any}, {number})
    {x}.scatter_({d}, {same}.argmax({d}, keepdim=True), {number})
    {x}.diagonal(0, {d}, {e}).fill_({number})
    with torch.no_grad(): {x}.add_({y})
    with torch.no_grad(): {x}[{slices}] *= {number}
    torch._foreach_mul_([{x}, {same}], {number})
"""


def _lines(text: str, prefix: str = "{v} = ") -> list[str]:
    return [prefix + line.strip() for line in text.strip().splitlines()]


# Each with its weight.
FAMILIES = [
    (_lines(_VIEWS), 5),
    (_lines(_POINTWISE), 5),
    (_lines(_REDUCTIONS), 3),
    (_lines(_MOVEMENT), 3),
    (_lines(_IMAGES), 2),
    (_lines(_UPDATES, prefix=""), 5),
]
PRODUCTS = _lines(_PRODUCTS)
ATTENTION = [
    weighed.replace("$", weights.replace("$", scores))
    for scores in _lines(_SCORES, prefix="")
    for weights in _lines(_WEIGHTS, prefix="")
    for weighed in _lines(_WEIGHED)
]

WORDS = {
    "reach": "0 3 20 70",
    "unary": "abs neg sin cos tanh sigmoid exp erf relu sign floor square",
    "activation": "gelu silu elu leaky_relu softplus logsigmoid hardswish hardtanh mish",
    "positive": "log sqrt rsqrt reciprocal",
    "binary": "maximum minimum copysign atan2 logaddexp hypot",
    "reduction": "sum sum mean amax amin",
    "number": "2 3 0.5 0.25 -1 1.5",
    "dtype": "torch.float32 torch.float64 torch.bfloat16 torch.float16 torch.int64 torch.bool",
    "flag": "True False",
    "small": "0 1 2",
    "step": "1 2",
    "end": "0 1 -1",
    "how": "mean sum none",
    "padding": "reflect replicate circular",
}
