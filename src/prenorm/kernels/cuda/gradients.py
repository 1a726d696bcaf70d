"""The backward of attention and of the maps. They differ only in the probabilities' gradient.

One kernel walks the keys for a block of queries, and one the queries for a block of keys. Both
recompute the probabilities, and neither needs an atomic add, so results repeat.
"""

import torch
import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import dropout, launch, tiles


@launch.jit
def _from_maps(
    grad: tl.tensor,
    index: tl.tensor,
    q_at: tl.tensor,
    k_at: tl.tensor,
    seen: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """One tile of map `index`. Its zeros are constants, where an entropy's gradient is infinite."""
    lines = (index.to(tl.int64) * length + q_at % length) * length
    return tl.load(grad + lines[:, None] + (k_at % length)[None, :], seen, 0).to(tl.float32)


@launch.jit
def _query_gradient(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    lse: tl.tensor,
    v: tl.tensor | None,
    v_stride: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    seed: tl.tensor | None,
    threshold: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    grad_q: tl.tensor,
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
    base, index, line = sequence * length, sequence * heads + head, head.to(tl.int64) * count
    end = tiles.rank(q_ranks, base + length)
    q_rows, q_at = tiles.span(q_places, tiles.rank(q_ranks, base) + offset, end, BLOCK)
    start, stop = tiles.reach(k_ranks, q_at, base, length, before, after)
    queries = tiles.read(q, q_stride, head, q_rows, q_at, SIZE, WIDTH)
    sums = tl.load(lse + line + q_rows, q_at >= 0, 0)

    # The softmax's derivative needs each row's mean gradient, weighted by the probabilities.
    if v is None:
        mean = tl.zeros([BLOCK], tl.float32)
        for k_start in range(start, stop, BLOCK):
            k_rows, k_at = tiles.span(k_places, k_start, stop, BLOCK)
            keys = tiles.read(k, k_stride, head, k_rows, k_at, SIZE, WIDTH)
            seen = tiles.visible(q_at, k_at, before, after)
            probs = tiles.probabilities(queries, keys, sums, seen, SIZE)
            mean += tl.sum(probs * _from_maps(grad, index, q_at, k_at, seen, length), 1)
    else:
        grad_out = tiles.read(grad, heads * SIZE, head, q_rows, q_at, SIZE, WIDTH)
        outputs = tiles.read(out, heads * SIZE, head, q_rows, q_at, SIZE, WIDTH)
        mean = tl.sum(grad_out.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(means + line + q_rows, mean, q_rows < end)

    total = tl.zeros([BLOCK, WIDTH], tl.float32)
    for k_start in range(start, stop, BLOCK):
        k_rows, k_at = tiles.span(k_places, k_start, stop, BLOCK)
        keys = tiles.read(k, k_stride, head, k_rows, k_at, SIZE, WIDTH)
        seen = tiles.visible(q_at, k_at, before, after)
        if v is None:
            grad_probs = _from_maps(grad, index, q_at, k_at, seen, length)
        else:
            values = tiles.read(v, v_stride, head, k_rows, k_at, SIZE, WIDTH)
            grad_probs = tiles.dot(grad_out, tl.trans(values))
            if seed is not None:
                grad_probs *= tiles.kept(seed, threshold, scale, head, q_rows, k_start)
        probs = tiles.probabilities(queries, keys, sums, seen, SIZE)
        total += tiles.dot(probs * (grad_probs - mean[:, None]), keys)
    tiles.write(grad_q, heads, head, q_rows, end, total * SIZE**-0.5, SIZE)


@launch.jit
def _key_gradient(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    lse: tl.tensor,
    v: tl.tensor | None,
    v_stride: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    seed: tl.tensor | None,
    threshold: tl.tensor,
    scale: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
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
    base, index, line = sequence * length, sequence * heads + head, head.to(tl.int64) * count
    k_start, end = tiles.rank(k_ranks, base) + offset, tiles.rank(k_ranks, base + length)
    k_rows, k_at = tiles.span(k_places, k_start, end, BLOCK)
    start, stop = tiles.reach(q_ranks, k_at, base, length, after, before)  # the window, mirrored
    keys = tiles.read(k, k_stride, head, k_rows, k_at, SIZE, WIDTH)
    if v is not None:
        values = tiles.read(v, v_stride, head, k_rows, k_at, SIZE, WIDTH)

    for_k, for_v = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for q_start in range(start, stop, BLOCK):
        q_rows, q_at = tiles.span(q_places, q_start, stop, BLOCK)
        queries = tiles.read(q, q_stride, head, q_rows, q_at, SIZE, WIDTH)
        sums = tl.load(lse + line + q_rows, q_at >= 0, 0)
        mean = tl.load(means + line + q_rows, q_at >= 0, 0)
        seen = tiles.visible(q_at, k_at, before, after)
        probs = tiles.probabilities(queries, keys, sums, seen, SIZE)
        if v is None:
            grad_probs = _from_maps(grad, index, q_at, k_at, seen, length)
        else:
            kept = 1.0
            if seed is not None:
                kept = tiles.kept(seed, threshold, scale, head, q_rows, k_start)
            grad_out = tiles.read(grad, heads * SIZE, head, q_rows, q_at, SIZE, WIDTH)
            grad_probs = tiles.dot(grad_out, tl.trans(values)) * kept
            for_v += tiles.dot(tl.trans(probs * kept), grad_out)
        for_k += tiles.dot(tl.trans(probs * (grad_probs - mean[:, None])), queries)
    tiles.write(grad_k, heads, head, k_rows, end, for_k * SIZE**-0.5, SIZE)
    if v is not None:
        tiles.write(grad_v, heads, head, k_rows, end, for_v, SIZE)


def gradients(
    geometry: tiles.Geometry,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    v: Tensor | None = None,
    out: Tensor | None = None,
    seed: Tensor | None = None,
    p: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `grad` is that of `out` or, without `v`, that of the maps."""
    grad_q, grad_k = launch.empty(q, q.shape), launch.empty(k, k.shape)
    grad_v = launch.empty(k, (0,) if v is None else k.shape)
    values = (None, 0) if v is None else tiles.strided(v)
    means = launch.empty(lse, lse.shape, torch.float32)
    shared = *values, grad.contiguous(), means, seed, *dropout.odds(p)
    tiles.run(_query_gradient, geometry, q, k, lse, *shared, out, grad_q)
    tiles.run(_key_gradient, geometry, q, k, lse, *shared, grad_k, grad_v)
    return grad_q, grad_k, grad_v
