"""Ops that the caller's array library runs, between the kernels made of everything else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, element_type, label
from fusermlir.frontend.graph import common_shape
from fusermlir.frontend.handles import Extent, Handle, Operand, Scalar, ScalarLike, Tensor
from fusermlir.frontend.ops.family import ORDERED, Family, axis_of, expect_kind, expect_rank
from fusermlir.frontend.ops.pointwise import PointwiseOps
from fusermlir.frontend.ops.views import ViewOps
from fusermlir.frontend.recording import recorded
from fusermlir.index import Expr, Index, at_least, const, equal, product
from fusermlir.scalars.dtypes import DType, Kind, Number


def _one_dtype(*tensors: Tensor | None) -> DType:
    dtypes = list(dict.fromkeys(x._dtype for x in tensors if x is not None))
    if len(dtypes) > 1:
        raise FusionError(f"expected one dtype, got {' and '.join(map(label, dtypes))}")
    if dtypes[0] is DType.BOOL:
        raise FusionError("cannot multiply matrices of Bool; cast them first")
    return dtypes[0]


def _fp4_only(name: str) -> Callable[..., NoReturn]:
    def op(self: Family, *args: Any, **kwargs: Any) -> NoReturn:
        raise FusionError("not supported: fusermlir has no FP4")

    op.__name__ = op.__qualname__ = name
    return recorded(op)


class LibraryOps(PointwiseOps, ViewOps):
    cutlass_nvfp4_grouped_mm = _fp4_only("cutlass_nvfp4_grouped_mm")
    nv_block_quantize = _fp4_only("nv_block_quantize")
    nv_grouped_block_quantize = _fp4_only("nv_grouped_block_quantize")
    preprocess_grouped_matmul_input_sf = _fp4_only("preprocess_grouped_matmul_input_sf")

    def _call(
        self,
        function: str,
        required: Sequence[Tensor],
        results: Sequence[tuple[DType, Index]],
        **optional: Operand | None,
    ) -> list[Tensor]:
        """Constants among the optional arguments become options; see `runtime.library`."""
        operands: list[Handle] = [self._tensor(x) for x in required]
        options: dict[str, Number] = {}
        for name, argument in optional.items():
            handle = None if argument is None else self._operand(argument)
            if isinstance(handle, Scalar) and handle._constant is not None:
                options[name] = handle._constant
            elif handle is not None:
                options[f"{name}_at"] = len(operands)
                operands.append(handle)
        values = [x._as(x._dtype) for x in operands]
        made = self._graph.emit(
            ft.LibraryOp, values, results, function=function, options=tuple(options.items())
        )
        return [self._wrap(value) for value in made]

    def _agree(self, what: str, first: Expr, second: Expr) -> None:
        self._graph.require(equal(first, second), f"{what} {{}} and {{}} differ", first, second)

    def _stretches(self, what: str, found: Index, wanted: Index) -> None:
        if len(found) > len(wanted):
            raise FusionError(f"{what} {list(found)} does not broadcast to {list(wanted)}")
        for have, need in zip(reversed(found), reversed(wanted), strict=False):
            complaint = f"{what} has extent {{}}, which does not broadcast to {{}}"
            self._graph.require(equal((have - 1) * (have - need), 0), complaint, have, need)

    @recorded
    def matmul(self, arg1: Tensor, arg2: Tensor) -> Tensor:
        """As `torch.matmul`: vectors, matrices, or batches of matrices that broadcast."""
        a, b = self._tensor(arg1), self._tensor(arg2)
        if not a.ndim or not b.ndim:
            raise FusionError(f"needs tensors of rank 1 or more, got {a} and {b}")
        self._agree("the inner extents", a._shape[-1], b._shape[-min(b.ndim, 2)])
        batch = common_shape([a._shape[:-2], b._shape[:-2]])
        for x in (a, b):
            self._stretches("a batch", x._shape[:-2], batch)
        shape = batch + a._shape[-2:-1] + (b._shape[-1:] if b.ndim > 1 else ())
        return self._call("matmul", (a, b), [(_one_dtype(a, b), shape)])[0]

    @recorded
    def linear(self, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Tensor:
        """`arg1 @ arg2.T + bias`. A weight with more than two axes has all but its last as rows."""
        x, weight = self._tensor(arg1), self._tensor(arg2)
        if not x.ndim or weight.ndim < 2:
            raise FusionError(f"needs ranks of at least 1 and 2, got {x} and {weight}")
        self._agree("the inner extents", x._shape[-1], weight._shape[-1])
        features = weight._shape[:-1]
        if bias is not None:
            self._stretches("the bias", self._tensor(bias)._shape, features)
        dtype, rows = _one_dtype(x, weight, bias), product(features)
        if weight.ndim == 2:
            if bias is not None and not bias.ndim:  # it may be on the host
                bias = self.expand(bias, [self._size(rows)])
            result = (dtype, (*x._shape[:-1], rows))
            return self._call("linear", (x, weight), [result], bias=bias)[0]
        if bias is not None:
            bias = self.reshape(self.expand(bias, weight.shape()[:-1]), [self._size(rows)])
        flat = self.linear(x, self.reshape(weight, [self._size(rows), weight.size(-1)]), bias)
        return self.reshape(flat, x.shape()[:-1] + weight.shape()[:-1])

    def _epilogue(
        self,
        product: Tensor,
        alpha: Operand | None,
        bias: Operand | None,
        beta: Operand | None,
        dtype: DataType,
        block_scale_size: int,
        gamma: bool,
    ) -> tuple[Tensor, None, None]:
        if block_scale_size or gamma:
            raise FusionError("not supported: output block scales and gamma are for FP4")
        for what, factor in (("alpha", alpha), ("the bias", bias), ("beta", beta)):
            if isinstance(factor, Tensor):
                self._stretches(what, factor._shape, product._shape)
        if alpha is not None:
            product = product * alpha
        if bias is not None:
            product = product + (bias if beta is None else self.mul(bias, beta))
        return self._wrap(product._as(element_type(dtype))), None, None

    @recorded
    def scaled_mm(
        self,
        mat1: Tensor,
        mat2: Tensor,
        scale1: Tensor,
        scale2: Tensor,
        alpha: Operand | None = None,
        bias: Operand | None = None,
        beta: Operand | None = None,
        dtype: DataType = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: DataType = DataType.BFloat16,
        output_gamma: bool = False,
    ) -> tuple[Tensor, None, None]:
        """`alpha * ((mat1 * scale1) @ (mat2 * scale2)) + beta * bias`."""
        a, b = self._tensor(mat1), self._tensor(mat2)
        expect_rank("mat1", a, 2)
        expect_rank("mat2", b, 2)
        self._agree("the inner extents", a._shape[1], b._shape[0])
        result = (DType.F32, (a._shape[0], b._shape[1]))
        (scaled,) = self._call("scaled_mm", (a, b, scale1, scale2), [result])
        return self._epilogue(
            scaled, alpha, bias, beta, dtype, output_block_scale_size, output_gamma
        )

    @recorded
    def grouped_mm(
        self,
        mat1: Tensor,
        mat2: Tensor,
        offsets: Tensor,
        scale1: Tensor | None = None,
        scale2: Tensor | None = None,
        alpha: Operand | None = None,
        bias: Operand | None = None,
        beta: Operand | None = None,
        dtype: DataType = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: DataType = DataType.BFloat16,
        output_gamma: bool = False,
    ) -> Any:
        """One product for each group, which ends at its offset. With scales, as `scaled_mm`.

        [m, k] x [g, k, n] groups the rows and [g, m, k] x [k, n] the columns; both give [m, n].
        [m, k] x [k, n] groups the inner axis, and gives [g, m, n].
        """
        a, b, ends = map(self._tensor, (mat1, mat2, offsets))
        expect_rank("the offsets", ends, 1)
        expect_kind("the offsets", ends._dtype, Kind.INTEGER)
        if (a.ndim, b.ndim) not in ((2, 2), (2, 3), (3, 2)):
            raise FusionError(f"needs two matrices, or a matrix and a batch, got {a} and {b}")
        self._agree("the inner extents", a._shape[-1], b._shape[-2])
        for groups in a._shape[:-2] + b._shape[:-2]:
            self._agree("the numbers of groups", groups, ends._shape[0])
        shape = (*(ends._shape if a.ndim == b.ndim else ()), a._shape[-2], b._shape[-1])
        if scale1 is None and scale2 is None:
            if any(x is not None for x in (alpha, bias, beta)):
                raise FusionError("alpha, bias and beta come only with scales")
            return self._call("grouped_mm", (a, b, ends), [(_one_dtype(a, b), shape)])[0]
        scales = {"a_scale": self._tensor(scale1), "b_scale": self._tensor(scale2)}
        (scaled,) = self._call("grouped_mm", (a, b, ends), [(DType.F32, shape)], **scales)
        return self._epilogue(
            scaled, alpha, bias, beta, dtype, output_block_scale_size, output_gamma
        )

    def _attention(self, query: Tensor, key: Tensor, value: Tensor) -> DType:
        q, k, v = map(self._tensor, (query, key, value))
        if not q.ndim == k.ndim == v.ndim >= 4:
            raise FusionError(f"needs tensors of one rank, 4 or more, got {q}, {k} and {v}")
        for axis in range(q.ndim - 2):
            for other in (k, v):
                self._agree("the batch extents", q._shape[axis], other._shape[axis])
        self._agree("the widths of query and key", q._shape[-1], k._shape[-1])
        self._agree("the lengths of key and value", k._shape[-2], v._shape[-2])
        expect_kind("the query", q._dtype, Kind.FLOAT)
        return _one_dtype(q, k, v)

    def _settings(self, **given: ScalarLike | None) -> Mapping[str, Scalar]:
        return {name: self._scalar(s) for name, s in given.items() if s is not None}

    @recorded
    def sdpfa_fwd(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        dropout_p: ScalarLike | None = None,
        is_causal: ScalarLike | None = None,
        scale: ScalarLike | None = None,
    ) -> tuple[Tensor, ...]:
        """Attention: the output, the Float logsumexp, and the seed and offset of its dropout."""
        dtype, rows = self._attention(query, key, value), query._shape[:-1]
        for what, extra in (("the bias", bias), ("the mask", mask)):
            if extra is not None:
                self._stretches(what, self._tensor(extra)._shape, (*rows, key._shape[-2]))
        if mask is not None:
            expect_kind("the mask", mask._dtype, Kind.BOOL)
        results = [(dtype, (*rows, value._shape[-1])), (DType.F32, rows)]
        results += [(DType.U64, (const(2),)), (DType.U64, ())]
        settings = self._settings(dropout_p=dropout_p, is_causal=is_causal, scale=scale)
        tensors = (query, key, value)
        return tuple(self._call("sdpa_forward", tensors, results, bias=bias, mask=mask, **settings))

    @recorded
    def sdpfa_bwd(
        self,
        grad_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        dropout_p: ScalarLike | None,
        is_causal: ScalarLike | None,
        philox_seed: Tensor,
        philox_offset: Tensor,
        scale: ScalarLike | None = None,
    ) -> tuple[Tensor, ...]:
        """The gradients of query, key and value."""
        dtype, rows = self._attention(query, key, value), query._shape[:-1]
        shape = (*rows, value._shape[-1])
        self._expect_shape("the gradient", self._tensor(grad_output)._shape, shape)
        self._expect_shape("the output", self._tensor(output)._shape, shape)
        self._expect_shape("the logsumexp", self._tensor(logsumexp)._shape, rows)
        tensors = (grad_output, query, key, value, output, logsumexp, philox_seed, philox_offset)
        results = [(dtype, x._shape) for x in (query, key, value)]
        settings = self._settings(dropout_p=dropout_p, is_causal=is_causal, scale=scale)
        return tuple(self._call("sdpa_backward", tensors, results, **settings))

    @recorded
    def argsort(
        self, arg: Tensor, dim: int, descending: bool = False, stable: bool = False
    ) -> Tensor:
        x = self._tensor(arg)
        expect_kind("the tensor", x._dtype, *ORDERED)
        options = {"dim": axis_of(dim, max(x.ndim, 1)), "descending": descending, "stable": stable}
        if not x.ndim:
            return self._wrap(self._graph.full(0, DType.I64))
        return self._call("argsort", (x,), [(DType.I64, x._shape)], **options)[0]

    @recorded
    def topk(
        self, arg: Tensor, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[Tensor, ...]:
        """The values and their positions."""
        x, count = self._tensor(arg), self._expr(k)
        expect_kind("the tensor", x._dtype, *ORDERED)
        axis = axis_of(dim, x.ndim)
        for condition in (at_least(count, 0), at_least(x._shape[axis], count)):
            self._graph.require(condition, "cannot take {} of {} elements", count, x._shape[axis])
        shape = (*x._shape[:axis], count, *x._shape[axis + 1 :])
        results = [(x._dtype, shape), (DType.I64, shape)]
        return tuple(self._call("topk", (x,), results, dim=axis, largest=largest, sorted=sorted))
