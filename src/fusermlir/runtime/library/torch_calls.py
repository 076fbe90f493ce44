"""The library functions for which torch has a kernel of its own."""

from collections.abc import Sequence
from typing import Any

import torch

from fusermlir.errors import FusionError
from fusermlir.forking import Lock
from fusermlir.runtime.library.calls import Array, Calls, attention_scale
from fusermlir.scalars.dtypes import DType, Kind

_GENERATOR_LOCK = Lock()
_WORDS_PER_COUNT = 4


def _capability(x: Array) -> tuple[int, int]:
    return torch.cuda.get_device_capability(x.device) if x.is_cuda else (0, 0)


def _suits_flash(query: Array, key: Array, value: Array, is_causal: bool) -> bool:
    """The same answer forward and backward, since the two must drop the same weights."""
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and width == value.shape[-1] <= 192
        and width % 8 == 0
        and query.numel() > 0 < key.numel()
        # Flash attention would align an oblong causal mask with the last key, not the first.
        and (not is_causal or query.shape[-2] == key.shape[-2])
    )


def _batched(x: Array) -> Array:
    """With one batch axis before the heads."""
    return x.contiguous().flatten(0, -4)


def _is_gemm_layout(x: Array, unit_axis: int) -> bool:
    """Dense and aligned, with `unit_axis`, one of the last two, innermost."""
    rows = x if unit_axis == -1 else x.mT
    aligned = x.data_ptr() % 16 == 0 and all(n % 16 == 0 for n in x.shape[-2:])
    return bool(aligned and x.numel() and rows.is_contiguous())


class TorchCalls(Calls):
    def cast(self, array: Array, dtype: DType) -> Array:
        return self.placed(array).to(getattr(torch, dtype.long_name))

    def placed(self, array: Array) -> Array:
        if isinstance(array, torch.Tensor):
            return array
        dtype = torch.float64 if isinstance(array, float) else None
        return torch.full((), array, dtype=dtype, device=self.device)  # a copy cannot be captured

    def listed(self, array: Array) -> list[int]:
        if array.is_cuda and torch.cuda.is_current_stream_capturing():
            raise FusionError(
                "a CUDA graph cannot capture a library call that reads offsets or a seed on the"
                " host: run this fusion outside the capture"
            )
        return super().listed(array)

    def random_integers(self, count: int) -> Array:
        # Drawn by a kernel, so that each replay of a CUDA graph draws again.
        return torch.empty(count, dtype=torch.int64, device=self.device).random_()

    def rng_state(self) -> list[Array]:
        """The CUDA generator's seed, and its offset in Philox counts, which advances by one."""
        device = torch.device(self.device)
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return super().rng_state()
        state = torch.empty(2, dtype=torch.int64, device=device)
        generator = torch.cuda.default_generators[state.device.index]
        with _GENERATOR_LOCK:
            seed, offset = generator.initial_seed(), generator.get_offset()
            generator.set_offset(offset + _WORDS_PER_COUNT)
        # Fills, because a copy from the host would wait for the stream.
        state.fill_(seed if seed < 2**63 else seed - 2**64)[1].fill_(offset // _WORDS_PER_COUNT)
        return [state]

    def uniform(self, shape: Sequence[int], seed: list[int]) -> Array:
        generator = torch.Generator(self.device).manual_seed(seed[0])
        return torch.rand(*shape, generator=generator, device=self.device)

    def _refuse_integers_on_gpu(self, function: str, x: Array) -> None:
        if x.is_cuda and self.dtype.kind < Kind.FLOAT:
            raise FusionError(f"torch has no {function} of {x.dtype} on the GPU: cast to a float")

    def matmul(self, a: Array, b: Array) -> list[Array]:
        self._refuse_integers_on_gpu("matmul", a)
        return [torch.matmul(a, b)] if self.dtype.itemsize > 1 else super().matmul(a, b)

    def linear(self, x: Array, weight: Array, bias: Array = None) -> list[Array]:
        self._refuse_integers_on_gpu("linear", x)
        if self.dtype.itemsize == 1:
            return super().linear(x, weight, bias)
        return [torch.nn.functional.linear(x, weight, bias)]

    def scaled_mm(self, a: Array, b: Array, a_scale: Array, b_scale: Array) -> list[Array]:
        native = (
            _capability(a) >= (8, 9)
            and a.dtype == b.dtype == torch.float8_e4m3fn
            and _is_gemm_layout(a, -1)
            and _is_gemm_layout(b, -2)
            and all(self.placed(scale).numel() == 1 for scale in (a_scale, b_scale))
        )
        if not native:
            return super().scaled_mm(a, b, a_scale, b_scale)
        first, second = (self.cast(scale, DType.F32).reshape(()) for scale in (a_scale, b_scale))
        return [torch._scaled_mm(a, b, first, second, out_dtype=torch.float32)]

    def grouped_mm(
        self, a: Array, b: Array, offsets: Array, a_scale: Array = None, b_scale: Array = None
    ) -> list[Array]:
        native = (
            _capability(a) == (9, 0)
            and a.dtype == b.dtype == torch.bfloat16
            and (a.ndim, b.ndim) == (2, 3)
            and a_scale is None
            and _is_gemm_layout(a, -1)
            and (_is_gemm_layout(b, -1) or _is_gemm_layout(b, -2))
        )
        if not native:
            return super().grouped_mm(a, b, offsets, a_scale, b_scale)
        # Checking the offsets would wait for the GPU, so they are made harmless instead.
        ends = offsets.clamp(0, len(a)).cummax(0).values.to(torch.int32)
        grouped = torch.arange(len(a), device=a.device)[:, None] < ends[-1]
        return [torch.where(grouped, torch._grouped_mm(a, b, ends), 0)]

    def sdpa_forward(
        self,
        query: Array,
        key: Array,
        value: Array,
        bias: Array = None,
        mask: Array = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> list[Array]:
        p, causal = float(dropout_p), bool(is_causal)
        if bias is not None or mask is not None or not _suits_flash(query, key, value, causal):
            return super().sdpa_forward(query, key, value, bias, mask, p, causal, scale)
        out, logsumexp, *_, seed, _, _ = torch.ops.aten._scaled_dot_product_flash_attention(
            *map(_batched, (query, key, value)), p, causal, scale=attention_scale(query, scale)
        )
        if not p:  # torch leaves it unwritten
            seed = torch.zeros(2, dtype=torch.int64, device=self.device)
        offset = torch.zeros((), dtype=torch.int64, device=self.device)
        return [out.reshape(self.shape), logsumexp.reshape(self.shape[:-1]), seed, offset]

    def sdpa_backward(
        self,
        grad: Array,
        query: Array,
        key: Array,
        value: Array,
        output: Array,
        logsumexp: Array,
        seed: Array,
        offset: Array,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> list[Array]:
        p, causal, tensors = float(dropout_p), bool(is_causal), (grad, query, key, value, output)
        if not _suits_flash(query, key, value, causal):
            return super().sdpa_backward(*tensors, logsumexp, seed, offset, p, causal, scale)
        if not p:
            seed = torch.empty(2, dtype=torch.uint64, device=self.device)
        grads: Any = torch.ops.aten._scaled_dot_product_flash_attention_backward(
            *map(_batched, tensors),
            logsumexp.contiguous().flatten(0, -3),
            *(None, None, query.shape[-2], key.shape[-2], p, causal),
            *(self.placed(seed), self.placed(offset)),
            scale=attention_scale(query, scale),
        )
        return [g.reshape(x.shape) for g, x in zip(grads, (query, key, value), strict=True)]

    def _sortable(self, x: Array) -> Array:
        """Keys in the same order, of a dtype that torch sorts on every device."""
        if x.dtype == torch.uint64:
            return x.view(torch.int64) ^ -(2**63)
        return x.float() if x.element_size() == 1 else x

    def argsort(self, x: Array, dim: int, descending: bool, stable: bool) -> list[Array]:
        return [torch.argsort(self._sortable(x), dim=dim, descending=descending, stable=stable)]

    def sort(self, x: Array, dim: int, descending: bool, stable: bool) -> list[Array]:
        return list(torch.sort(x, dim=dim, descending=descending, stable=stable))

    def topk(self, x: Array, dim: int, largest: bool, sorted: bool) -> list[Array]:
        values, positions = torch.topk(self._sortable(x), self.shape[dim], dim, largest, sorted)
        if x.dtype == torch.uint64:
            values = (values ^ -(2**63)).view(torch.uint64)
        return [values, positions]
