"""LayerNorm, RMSNorm and a plain scale for each channel, forward and backward."""

from typing import NamedTuple

from .language import LANES, Vector, inline, separate
from .matrices import ceil_div, clear, part, read, write
from .pointwise import ROWS_A_JOB
from .records import LAYER_NORM, NORM_ROWS, SCALE_ONLY, Matrix, Norm, NormBackward
from .vectors import first, full, square_root, total, where


class Moments(NamedTuple):
    mean: float
    scale: float
    """1 over the deviation."""


@separate
def _moments(x: Matrix, kind: int, eps: float) -> Moments:
    """Of one row. The mean comes first, so that a large one costs the variance no digits."""
    if kind == SCALE_ONLY:
        return Moments(0.0, 1.0)
    sums, squares = full(0), full(0)
    for column in range(0, x.columns if kind == LAYER_NORM else 0, LANES):
        sums += read(x, 0, column)
    mean = total(sums) / x.columns
    for column in range(0, x.columns, LANES):
        centred = where(first(x.columns - column), read(x, 0, column) - mean, full(0))
        squares += centred * centred
    variance = total(squares) / x.columns
    return Moments(mean, 1 / square_root(variance + eps))


@inline
def _weighted(n: Norm, column: int, x: Vector) -> Vector:
    return x * read(n.weight, 0, column) if n.weight.address else x


@inline
def norm_jobs(n: Norm, threads: int) -> int:
    return ceil_div(n.x.rows, ROWS_A_JOB)


@separate
def norm(n: Norm, job: int, threads: int, scratch: int) -> None:
    for row in range(job * ROWS_A_JOB, min((job + 1) * ROWS_A_JOB, n.x.rows)):
        for run in range(n.x.columns // n.size):
            x, out = (
                part(n.x, row, 1, run * n.size, n.size),
                part(n.out, row, 1, run * n.size, n.size),
            )
            mean, scale = _moments(x, n.kind, n.eps)
            for column in range(0, n.size, LANES):
                y = _weighted(n, column, (read(x, 0, column) - mean) * scale)
                write(out, 0, column, y + read(n.bias, 0, column))


@inline
def norm_backward_jobs(b: NormBackward, threads: int) -> int:
    return ceil_div(b.forward.x.rows, NORM_ROWS)


@separate
def norm_backward(b: NormBackward, job: int, threads: int, scratch: int) -> None:
    """With y = (x - mean) * scale and g = weight * grad: scale * (g - mean(g) - y mean(g y))."""
    n = b.forward
    for_weight = part(b.partial_sums, job, 1, 0, n.size)
    for_bias = part(b.partial_sums, job, 1, n.size, n.size)
    clear(part(b.partial_sums, job, 1, 0, 2 * n.size))
    for row in range(job * NORM_ROWS, min((job + 1) * NORM_ROWS, n.x.rows)):
        for run in range(n.x.columns // n.size):
            left = run * n.size
            x, grad = part(n.x, row, 1, left, n.size), part(n.out, row, 1, left, n.size)
            mean, scale = _moments(x, n.kind, n.eps)
            sums, products = full(0), full(0)
            for column in range(0, n.size, LANES):
                y, g = (read(x, 0, column) - mean) * scale, read(grad, 0, column)
                write(for_weight, 0, column, read(for_weight, 0, column) + g * y)
                write(for_bias, 0, column, read(for_bias, 0, column) + g)
                g = _weighted(n, column, g)
                sums, products = sums + g, products + g * y
            shift = total(sums) / n.size if n.kind == LAYER_NORM else 0.0
            slope = total(products) / n.size if n.kind != SCALE_ONLY else 0.0
            residual = part(b.residual, row, 1, left, n.size)
            grad_x = part(b.grad_x, row, 1, left, n.size)
            for column in range(0, grad_x.columns, LANES):
                y, g = (
                    (read(x, 0, column) - mean) * scale,
                    _weighted(n, column, read(grad, 0, column)),
                )
                write(
                    grad_x, 0, column, (g - shift - y * slope) * scale + read(residual, 0, column)
                )
