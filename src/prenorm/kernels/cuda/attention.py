"""Attention for what flash attention refuses: float32, any head size, windows, unpacked masks."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import dropout, launch, tiles
from prenorm.kernels.cuda.gradients import gradients
from prenorm.kernels.operator import differentiable, operator


@launch.jit
def _attention(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    lse: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor | None,
    threshold: tl.tensor,
    scale: tl.tensor,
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
    base = sequence * length
    end = tiles.rank(q_ranks, base + length)
    q_rows, q_at = tiles.span(q_places, tiles.rank(q_ranks, base) + offset, end, BLOCK)
    start, stop = tiles.reach(k_ranks, q_at, base, length, before, after)
    queries = tiles.read(q, q_stride, head, q_rows, q_at, SIZE, WIDTH)

    peak = tl.full([BLOCK], -3e38, tl.float32)  # finite, or a row without any key would be NaN
    mass, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for k_start in range(start, stop, BLOCK):
        k_rows, k_at = tiles.span(k_places, k_start, stop, BLOCK)
        keys = tiles.read(k, k_stride, head, k_rows, k_at, SIZE, WIDTH)
        seen = tiles.visible(q_at, k_at, before, after)
        scores = tl.where(seen, tiles.scores(queries, keys, SIZE), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
        if seed is not None:
            weights *= tiles.kept(seed, threshold, scale, head, q_rows, k_start)
        values = tiles.read(v, v_stride, head, k_rows, k_at, SIZE, WIDTH)
        total = total * decay[:, None] + tiles.dot(weights, values)

    mass = tl.where(mass == 0, 1.0, mass)
    tiles.write(out, heads, head, q_rows, end, total / mass[:, None], SIZE)
    tl.store(lse + head.to(tl.int64) * count + q_rows, peak + tl.log(mass), q_rows < end)


def results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Room for the output (rows, H, d) and the log-sum-exp (H, rows)."""
    return launch.empty(q, q.shape), launch.empty(q, (q.shape[1], q.shape[0]), torch.float32)


def fake_gradients(grad: Tensor, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


@operator(fake_gradients)
def cuda_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q_ranks: Tensor,
    q_places: Tensor,
    k_ranks: Tensor,
    k_places: Tensor,
    batch: int,
    length: int,
    before: int | None,
    after: int | None,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    geometry = tiles.Geometry(q_ranks, q_places, k_ranks, k_places, batch, length, before, after)
    return gradients(geometry, grad, q, k, lse, v, out, seed, p)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.p = inputs[4]
    tiles.save(ctx, (*inputs[:4], *output), inputs[5:])


def _backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 13
    arguments = *ctx.saved_tensors, *ctx.sizes, ctx.p
    return *cuda_attention_backward(grad, *arguments), *[None] * 10


@differentiable(results, _save, _backward)
def cuda_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor | None,
    p: float,
    q_ranks: Tensor,
    q_places: Tensor,
    k_ranks: Tensor,
    k_places: Tensor,
    batch: int,
    length: int,
    before: int | None,
    after: int | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores, which has no derivative."""
    geometry = tiles.Geometry(q_ranks, q_places, k_ranks, k_places, batch, length, before, after)
    out, lse = results(q)
    tiles.run(_attention, geometry, q, k, lse, *tiles.strided(v), out, seed, *dropout.odds(p))
    return out, lse
