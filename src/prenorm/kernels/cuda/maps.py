"""The maps from q, k and the log-sum-exp. Each element is written once, the zeros included."""

from typing import Any

import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import launch, tiles
from prenorm.kernels.cuda.gradients import gradients
from prenorm.kernels.operator import differentiable, operator


@launch.jit
def _rows_at(
    ranks: tl.tensor, places: tl.tensor, base: tl.tensor, positions: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at these positions of a sequence, and their places: -1 where there is no token."""
    rows = tiles.rank(ranks, base + tl.minimum(positions, length))
    present = tiles.rank(ranks, base + tl.minimum(positions + 1, length)) > rows
    return rows, tl.load(places + rows, present, -1).to(tl.int32)


@launch.jit
def _store(
    maps: tl.tensor,
    index: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
) -> None:
    offsets = (index.to(tl.int64) * length + lines[:, None]) * length + columns[None, :]
    tl.store(maps + offsets, values, (lines < length)[:, None] & (columns < length)[None, :])


@launch.jit
def _maps(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    lse: tl.tensor,
    maps: tl.tensor,
    q_ranks: tl.tensor,
    q_places: tl.tensor,
    k_ranks: tl.tensor,
    k_places: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, head, offset = tiles.locate(heads, length, BLOCK)
    base, index, lines = sequence * length, sequence * heads + head, offset + tl.arange(0, BLOCK)
    q_rows, q_at = _rows_at(q_ranks, q_places, base, lines, length)
    start, stop = tiles.reach(k_ranks, q_at, base, length, before, after)
    queries = tiles.read(q, q_stride, head, q_rows, q_at, SIZE, WIDTH)
    sums = tl.load(lse + head.to(tl.int64) * count + q_rows, q_at >= 0, 0)

    for first in range(0, length, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.zeros([BLOCK, BLOCK], maps.dtype.element_ty)
        k_start = tiles.rank(k_ranks, base + first)
        k_stop = tiles.rank(k_ranks, base + tl.minimum(first + BLOCK, length))
        if tl.maximum(k_start, start) < tl.minimum(k_stop, stop):  # else, only zeros
            k_rows, k_at = _rows_at(k_ranks, k_places, base, columns, length)
            keys = tiles.read(k, k_stride, head, k_rows, k_at, SIZE, WIDTH)
            seen = tiles.visible(q_at, k_at, before, after)
            values = tiles.probabilities(queries, keys, sums, seen, SIZE).to(values.dtype)
        if length % 8 == 0:  # told so, the compiler writes 16 bytes at once, with no second kernel
            _store(maps, index, lines, columns, length // 8 * 8, values)
        else:
            _store(maps, index, lines, columns, length, values)


@operator(lambda grad, q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)))
def cuda_maps_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    q_ranks: Tensor,
    q_places: Tensor,
    k_ranks: Tensor,
    k_places: Tensor,
    batch: int,
    length: int,
    before: int | None,
    after: int | None,
) -> tuple[Tensor, Tensor]:
    geometry = tiles.Geometry(q_ranks, q_places, k_ranks, k_places, batch, length, before, after)
    return gradients(geometry, grad, q, k, lse)[:2]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tiles.save(ctx, inputs[:3], inputs[3:])


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 11
    return *cuda_maps_backward(grad, *ctx.saved_tensors, *ctx.sizes), *[None] * 9


def _fake(q: Tensor, k: Tensor, lse: Tensor, *rest: Any) -> Tensor:
    geometry = tiles.Geometry(*rest)
    return q.new_empty(geometry.batch, q.shape[1], geometry.length, geometry.length)


@differentiable(_fake, _save, _backward)
def cuda_maps(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    q_ranks: Tensor,
    q_places: Tensor,
    k_ranks: Tensor,
    k_places: Tensor,
    batch: int,
    length: int,
    before: int | None,
    after: int | None,
) -> Tensor:
    """(B, H, T, T). The derivative is the whole softmax's, so pass `lse` detached."""
    geometry = tiles.Geometry(q_ranks, q_places, k_ranks, k_places, batch, length, before, after)
    maps = launch.empty(q, (batch, q.shape[1], length, length))
    tiles.run(_maps, geometry, q, k, lse, maps)
    return maps
