"""Matrix products, and factorisations as loops over columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...._torch_private.older import SOLVE_TRANSPOSES
from ..graph import Graph, Tensor, wide
from .pairs import Pair
from .reductions import position_of
from .shapes import diagonal_of, swapped
from .table import condition, decomposition, rule


def product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, or batches of them."""
    # ONNX Runtime would merge a constant factor beside it into the product, rounded to float32.
    return a.op("MatMul", b) if a.dtype is not torch.float64 else _apart(_apart(a).op("MatMul", _apart(b)))


def _apart(x: Tensor) -> Tensor:
    return x.unsqueeze(0).take(0)


@rule("matmul mm bmm mv dot vdot")
def _matmul(g: Graph, out: Any, a: Tensor, b: Tensor) -> Tensor:
    result = product(
        a.widened() if a.rank > 1 else a.widened().unsqueeze(0), b.widened() if b.rank > 1 else b.widened().unsqueeze(1)
    )
    return result.squeeze(*([-2] if a.rank == 1 else []), *([-1] if b.rank == 1 else []))


@rule("linear")
def _linear(g: Graph, out: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    turned = Tensor(g, weight.permute(reversed(range(weight.rank))).name, weight.dtype, weight.fake)
    result = _matmul(g, out, x, turned)
    return result if bias is None else result + bias


@rule("addmm baddbmm addmv")
def _addmm(g: Graph, out: Any, x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    def scaled(y: Tensor, factor: Any) -> Tensor:
        return y if isinstance(factor, int | float) and factor == 1 else y * factor

    result = scaled(_matmul(g, out, a, b), alpha)
    return result if isinstance(beta, int | float) and beta == 0 else result + scaled(x.to(wide(out.dtype)), beta)


def _turned(x: Tensor, rank: int) -> Tensor:
    return x.permute(swapped(rank, -1, -2))


def _column(x: Tensor, k: Tensor) -> Tensor:
    return x.slice(-1, k, k + 1)


def _row(x: Tensor, k: Tensor) -> Tensor:
    return x.slice(-2, k, k + 1)


def _swap_rows(x: Tensor, k: Tensor, other: Tensor) -> Tensor:
    """`other` has a row's number for each matrix, and two last dimensions of size 1."""
    g = x.graph
    rows = g.arange(x.size(-2)).unsqueeze(1)
    order = g.where(rows.eq(k), other, g.where(rows.eq(other), k, rows))
    return x.op("GatherElements", order.expand(x.sizes()), axis=-2)


def _is_zero(pivot: Tensor, x: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a singular float32 matrix, eager's pivot is often exactly 0, and ours is what a finer rounding left."""
    if dtype is torch.float64:
        return pivot.eq(0)
    subtracted = product(abs(_row(x, k).slice(-1, 0, k)), abs(_column(x, k).slice(-2, 0, k)))
    return pivot.eq(0) | (abs(pivot) < subtracted * 1e-11)


@rule("linalg_lu_factor_ex")
def _lu(g: Graph, out: Any, a: Tensor, pivot: bool, check: bool) -> list[Tensor]:
    rows, columns, last = g.arange(a.size(-2)).unsqueeze(1), g.arange(a.size(-1)), a.rank - 1
    count = a.size(-2).minimum(a.size(-1))

    def step(k: Tensor, pivots: Tensor, info: Tensor, *parts: Tensor) -> list[Tensor]:
        sizes = abs(_column(parts[0], k))
        best = position_of("Max", g.where(rows.eq(k) | ((rows > k) & ~sizes.isnan()), sizes, -1), last - 1)
        x = Pair(*(_swap_rows(part, k, best) for part in parts))
        row, column = x.map(lambda y: _row(y, k)), x.map(lambda y: _column(y, k))
        corner = row.map(lambda y: _column(y, k))
        factors = column / replace(corner, high=g.where(corner.high.eq(0), 1, corner.high))

        def updated(old: Tensor, factor: Tensor, rest: Tensor) -> Tensor:
            return g.where(rows > k, g.where(columns > k, rest, g.where(columns.eq(k), factor, old)), old)

        singular = info.eq(0) & _is_zero(corner.high, x.high, k, a.dtype).squeeze(-2, -1)
        pivots = g.where(g.arange(count).eq(k), best.squeeze(-1) + 1, pivots)
        return [pivots, g.where(singular, k + 1, info), *x.map(updated, factors, x - factors * row).parts]

    batch = a.sizes(0, -2)
    # Float32 alone couldn't tell a singular matrix from one that is only close to it.
    parts = [a] if a.dtype is torch.float64 else [a.widened(), g.full([a.sizes()], 0, torch.float32)]
    start = [g.full([batch, count], 0, torch.int64), g.full([batch], 0, torch.int64), *parts]
    pivots, info, factored, *_ = g.loop(count, start, step)
    if check:
        _check(g, None, info, "linalg.lu_factor")
    return [factored, pivots, info]


@rule("_linalg_check_errors")
def _check(g: Graph, out: Any, info: Tensor, name: str, *_: Any) -> None:
    g.require(~info.any(), f"{name}: the matrix is {'not positive-definite' if 'cholesky' in name else 'singular'}")


def _substitute(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    """Solves `a @ x = b` for a triangular `a`. `b` has the full batch."""
    g, size = a.graph, a.size(-1)
    rows = g.arange(size).unsqueeze(1)

    def step(number: Tensor, x: Tensor) -> list[Tensor]:
        k = size - 1 - number if upper else number
        solved = _row(x, k) if unit else _row(x, k) / _column(_row(a, k), k)
        return [g.where(rows.eq(k), solved, g.where(rows < k if upper else rows > k, x - _column(a, k) * solved, x))]

    return g.loop(size, [b], step)[0]


@rule("linalg_solve_triangular")
def _triangular(g: Graph, out: Any, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    matrix, known = a.widened(), b.widened().expand(*out.shape)
    if left:
        return _substitute(matrix, known, upper, unit)
    return _turned(_substitute(_turned(matrix, a.rank), _turned(known, out.dim()), not upper, unit), out.dim())


@rule("linalg_lu_solve")
def _lu_solve(g: Graph, out: Any, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    matrix, x, size = lu.widened(), b.widened().expand(*out.shape), lu.size(-1)
    x, transposed = x if left else _turned(x, out.dim()), adjoint == left

    def swap(number: Tensor, y: Tensor) -> list[Tensor]:
        k = size - 1 - number if transposed else number
        return [_swap_rows(y, k, _column(pivots.to(torch.int64), k).unsqueeze(-1) - 1)]

    if transposed:
        matrix = _turned(matrix, lu.rank)
        x = g.loop(size, [_substitute(matrix, _substitute(matrix, x, False, False), True, True)], swap)[0]
    else:
        x = _substitute(matrix, _substitute(matrix, g.loop(size, [x], swap)[0], False, True), True, False)
    return x if left else _turned(x, out.dim())


@rule("linalg_cholesky_ex")
def _cholesky(g: Graph, out: Any, a: Tensor, upper: bool, check: bool) -> list[Tensor]:
    rows, columns = g.arange(a.size(-1)).unsqueeze(1), g.arange(a.size(-1))

    def step(k: Tensor, x: Tensor, info: Tensor) -> list[Tensor]:
        corner = _column(_row(x, k), k)
        info = g.where(info.eq(0) & ~(corner > 0).squeeze(-2, -1), k + 1, info)
        column = g.where(rows.eq(k), corner.op("Sqrt"), _column(x, k) / corner.op("Sqrt"))
        new = g.where(columns.eq(k), column, g.where(columns > k, x - column * _turned(column, a.rank), x))
        return [g.where(info.eq(0).unsqueeze(-2, -1), new, x), info]

    start = (_turned(a, a.rank) if upper else a).widened()
    factor, info = g.loop(a.size(-1), [start, g.full([a.sizes(0, -2)], 0, torch.int64)], step)
    if check:
        _check(g, None, info, "linalg.cholesky")
    # LAPACK stops at the diagonal element that fails, and leaves what follows as it was.
    failed = info.unsqueeze(-2, -1) - 1
    is_reached = (failed < 0) | (columns < failed) | (rows <= failed)
    factor = g.where(is_reached, factor, start).op("Trilu", upper=0)
    return [_turned(factor, a.rank) if upper else factor, info]


def _identity(a: torch.Tensor) -> torch.Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


@decomposition("_linalg_solve_ex")
def _solve(a: torch.Tensor, b: torch.Tensor, left: bool, check: bool) -> list[torch.Tensor]:
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    turned = SOLVE_TRANSPOSES and a.is_contiguous()
    lu, pivots, info = torch.linalg.lu_factor_ex(a.mT if turned else a, check_errors=check)
    x = torch.linalg.lu_solve(lu, pivots, b.unsqueeze(-1) if vectors else b, left=left, adjoint=turned)
    return [x.squeeze(-1) if vectors else x, lu, pivots, info]


@decomposition("linalg_inv_ex")
def _inverse(a: torch.Tensor, check: bool) -> list[torch.Tensor]:
    lu, pivots, info = torch.linalg.lu_factor_ex(a, check_errors=check)
    return [torch.linalg.lu_solve(lu, pivots, _identity(a).expand_as(a)), info]


def _factored(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]:
    """The sign of the permutation, the diagonal, and the factorisation."""
    # Backward counts on this choice of ATen's.
    lu, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() else a)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return 1 - 2 * (swaps % 2), lu.diagonal(0, -2, -1), (lu, pivots)


@decomposition("_linalg_det")
def _det(a: torch.Tensor) -> list[torch.Tensor]:
    sign, diagonal, factors = _factored(a)
    return [sign * diagonal.prod(-1), *factors]


@decomposition("_linalg_slogdet")
def _slogdet(a: torch.Tensor) -> list[torch.Tensor]:
    sign, diagonal, factors = _factored(a)
    return [sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factors]


@decomposition("cholesky_solve")
def _cholesky_solve(b: torch.Tensor, factor: torch.Tensor, upper: bool) -> torch.Tensor:
    lower, solve = factor.mT if upper else factor, torch.linalg.solve_triangular
    return solve(lower.mT, solve(lower, b, upper=False), upper=True)  # type: ignore[no-any-return]


@decomposition("triangular_solve")
def _triangular_solve(b: torch.Tensor, a: torch.Tensor, upper: bool, turn: bool, unit: bool) -> list[torch.Tensor]:
    x = torch.linalg.solve_triangular(a.mT if turn else a, b, upper=upper != turn, unitriangular=unit)
    return [x, a.expand(*x.shape[:-2], -1, -1)]


@condition("cholesky_inverse")
def _invertible_factor(g: Graph, name: str, factor: Tensor, upper: bool) -> None:
    g.require(~diagonal_of(factor, factor.rank, 0, -2, -1).eq(0).any(), f"{name}: the matrix is singular")
    g.assume(factor.op("Trilu", upper=int(upper)).isfinite().all(), f"the factor that {name} gets is finite")


decomposition("cholesky_inverse")(lambda factor, upper: _cholesky_solve(_identity(factor), factor, upper))
decomposition("cholesky")(lambda a, upper: torch.linalg.cholesky(a, upper=upper))
