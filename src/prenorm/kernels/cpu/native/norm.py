"""LayerNorm, RMSNorm and a plain scale for each channel, forward and backward."""

from typing import NamedTuple

from .language import LANES, Vector, inline, separate
from .matrices import (
    Panel,
    as_panel,
    ceil_div,
    clear,
    copy,
    get,
    part,
    put,
    read,
    round_up,
    view,
    write,
)
from .pointwise import ROWS_A_JOB
from .records import FLOAT32, LAYER_NORM, NORM_ROWS, SCALE_ONLY, Norm, NormBackward
from .vectors import first, full, square_root, total, where


class Moments(NamedTuple):
    mean: float
    scale: float
    """1 over the deviation."""


@inline
def _moments(x: Panel, size: int, kind: int, eps: float) -> Moments:
    """Of one row. The mean comes first, so that a large one costs the variance no digits."""
    if kind == SCALE_ONLY:
        return Moments(0.0, 1.0)
    sums, squares, others, pairs = full(0), full(0), full(0), size // (2 * LANES) * (2 * LANES)
    for column in range(0, size if kind == LAYER_NORM else 0, LANES):
        sums += get(x, 0, column)
    mean = total(sums) / size
    for column in range(0, pairs, 2 * LANES):  # two chains of sums run side by side
        one, other = get(x, 0, column) - mean, get(x, 0, column + LANES) - mean
        squares, others = squares + one * one, others + other * other
    for column in range(pairs, size, LANES):
        centred = where(first(size - column), get(x, 0, column) - mean, full(0))
        squares += centred * centred
    return Moments(mean, 1 / square_root(total(squares + others) / size + eps))


@separate
def normalize(
    x: Panel, size: int, kind: int, eps: float, weight: Panel, bias: Panel, out: Panel
) -> None:
    """One row, from `as_panel`. The result too ends in zeros."""
    mean, scale = _moments(x, size, kind, eps)
    for column in range(0, size, LANES):
        y = (get(x, 0, column) - mean) * scale
        y = y * get(weight, 0, column) if weight.address else y
        put(out, 0, column, y + get(bias, 0, column) if bias.address else y)
    last = (size - 1) // LANES * LANES
    put(out, 0, last, where(first(size - last), get(out, 0, last), full(0)))


@inline
def _weighted(n: Norm, column: int, x: Vector) -> Vector:
    return x * read(n.weight, 0, column) if n.weight.address else x


@inline
def norm_jobs(n: Norm, threads: int) -> int:
    return ceil_div(n.x.rows, ROWS_A_JOB)


@separate
def norm(n: Norm, job: int, threads: int, scratch: int) -> None:
    size, line = n.size, 4 * round_up(n.size, LANES)
    weight, bias = as_panel(n.weight, scratch + line), as_panel(n.bias, scratch + 2 * line)
    direct = n.out.dtype == FLOAT32 and size % LANES == 0
    for row in range(job * ROWS_A_JOB, min((job + 1) * ROWS_A_JOB, n.x.rows)):
        for run in range(n.x.columns // size):
            x = as_panel(part(n.x, row, 1, run * size, size), scratch)
            out = part(n.out, row, 1, run * size, size)
            y = Panel(out.address if direct else scratch, 0)
            normalize(x, size, n.kind, n.eps, weight, bias, y)
            if not direct:
                copy(view(y, 1, size), out)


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
            mean, scale = _moments(as_panel(x, scratch), n.size, n.kind, n.eps)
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
