"""Attention, tile by tile. The backward recomputes each tile, so memory is linear in the tokens.

Keeping the probabilities instead gains under 4% on a Zen 4, and loses on long sequences.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels.cpu import hardware, memory, tiles
from prenorm.kernels.cpu.dropout import Coins, survivor_scale
from prenorm.kernels.cpu.tiles import Span, Tile
from prenorm.kernels.operator import differentiable, operator
from prenorm.window import Window

_FLASH_SCORES = 1 << 40  # the flash kernel keeps to the cache by itself


class _Call:
    """The arguments that the forward and the backward share, and the work on one tile."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        skip_padding: bool,
        before: int | None,
        after: int | None,
        flash: bool,
    ) -> None:
        self.window = None if before is None and after is None else Window(before, after)
        self.scale = q.shape[-1] ** -0.5
        # Half precision is widened, unless it is fast here and the tiles' shapes will come again:
        # oneDNN prepares each new one at length.
        native = q.dtype == torch.bfloat16 and hardware.has_fast_bf16() and (flash or mask is None)
        self.dtype = q.dtype if native else torch.promote_types(q.dtype, torch.float32)
        # The flash kernel knows causality, where the queries are the keys.
        self.causal = flash and self.window == Window.causal() and (skip_padding or mask is None)
        problem = tiles.Problem(
            None if mask is None else mask.numpy().tobytes(),
            *_batch_and_length(q, mask),
            q.shape[-2],
            q.shape[-1],
            q.dim() == 3,
            k.dim() == 3,
            skip_padding,
            None if self.causal else self.window,
            _FLASH_SCORES if flash else tiles.SCORES,
        )
        self.tiles = tiles.plan(problem)
        self.q, self.k, self.v = _rows(q), _rows(k), _rows(v)

    def read(self, span: Span, x: Tensor, tile: Tile) -> Tensor:
        """(n * heads, size, d)."""
        return span.read(x, tile.heads).flatten(0, 1).to(self.dtype)

    def masks(self, tile: Tile) -> tuple[Tensor | None, Tensor | None]:
        """The keys to hide (n, 1, R, C), and the queries without a result (n, 1, R, 1)."""
        hidden, blind = tile.keys.filler, tile.queries.filler
        hidden = None if hidden is None else hidden[:, None, None, :]
        blind = None if blind is None else blind[:, None, :, None]
        if self.window:
            far = self.window.hides(tile.queries.position_table(), tile.keys.position_table())
            hidden = far[:, None] if hidden is None else hidden | far[:, None]
            alone = hidden.all(-1, keepdim=True)
            if alone.any():
                blind = alone if blind is None else blind | alone
        return hidden, blind

    def bias(self, hidden: Tensor) -> Tensor:
        """Adding this is several times faster than `masked_fill` on the scores."""
        return hidden.view(torch.uint8).to(self.dtype).mul_(torch.finfo(self.dtype).min)

    def flash(self, tile: Tile) -> Tensor:
        causal = self.causal and isinstance(tile.sequences, slice)
        hidden, blind = (None, None) if causal else self.masks(tile)
        out = F.scaled_dot_product_attention(
            tile.queries.read(self.q, tile.heads).to(self.dtype),
            tile.keys.read(self.k, tile.heads).to(self.dtype),
            tile.keys.read(self.v, tile.heads).to(self.dtype),
            None if hidden is None else self.bias(hidden),
            is_causal=causal,
        )
        return out.masked_fill_(blind, 0) if self.window and blind is not None else out

    def probabilities(self, tile: Tile, q: Tensor, k: Tensor, maps: Tensor | None = None) -> Tensor:
        """(n * heads, R, C), also written to their place in `maps`."""
        place = None if maps is None or self.window else tile.view_of(maps)
        if place is not None and place.dtype == q.dtype:  # whole rows: work in the maps themselves
            scores, maps = _product(q, k.mT, self.scale, place.flatten(0, 1)), None
        else:
            scores = _product(q, k.mT, self.scale)
        by_head = scores.view(tile.keys.sequences, -1, *scores.shape[1:])
        hidden, blind = self.masks(tile)
        if hidden is not None:
            by_head.add_(self.bias(hidden))
        torch.softmax(scores, -1, out=scores)
        if blind is not None:
            by_head.mul_(~blind)
        if maps is not None:
            masks = [mask for mask in (hidden, blind) if mask is not None]
            if masks and scores.sum().isnan():  # a real token's NaN stays out of the padding
                for mask in masks:
                    by_head.masked_fill_(mask, 0)
            tile.write_maps(maps, by_head)
        return scores


def _product(a: Tensor, b: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    """factor * a @ b, at the cost of the product alone."""
    out = a.new_empty(a.shape[0], a.shape[1], b.shape[2]) if out is None else out
    return out.baddbmm_(a, b, beta=0, alpha=factor)


def _bmm_beats_flash(q: Tensor, mask: Tensor | None) -> bool:
    """Without AMX the flash kernel multiplies bf16 no faster than float32, and oneDNN does."""
    slow_flash = hardware.has_fast_bf16() and not hardware.has_any("amx_bf16")
    return q.dtype == torch.bfloat16 and slow_flash and mask is None and 64 <= q.shape[1] <= 1024


def _rows(x: Tensor) -> Tensor:
    """(B, T, H, d) or (N, H, d) -> (rows, H, d)."""
    return x.flatten(0, -3)


def _batch_and_length(q: Tensor, mask: Tensor | None) -> tuple[int, int]:
    shape = q.shape if mask is None else mask.shape
    return shape[0], shape[1]


def _maps_shape(q: Tensor, mask: Tensor | None, need_maps: bool) -> tuple[int, ...]:
    batch, length = _batch_and_length(q, mask)
    return (batch, q.shape[-2], length, length) if need_maps else (0,)


@operator(lambda q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
def tiled_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    skip_padding: bool,
    before: int | None,
    after: int | None,
    p: float,
    grad_out: Tensor | None,
    grad_maps: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _Call(q, k, v, mask, skip_padding, before, after, flash=False)
    coins = None if seed is None else Coins(seed, p)
    precise = torch.promote_types(q.dtype, torch.float32)
    grads = [memory.zeros(x.shape, precise) for x in (q, k, v)]
    grad_q, grad_k, grad_v = map(_rows, grads)
    grad_out = _rows(torch.zeros_like(q) if grad_out is None else grad_out.contiguous())
    survivors = survivor_scale(p)
    for tile in call.tiles:
        _, heads, queries, keys, shared = tile
        tile_q, tile_k = call.read(queries, call.q, tile), call.read(keys, call.k, tile)
        grad = call.read(queries, grad_out, tile)
        grad_probs = _product(grad, call.read(keys, call.v, tile).mT, survivors)
        probs = call.probabilities(tile, tile_q, tile_k)
        kept = coins.drop(probs) if coins else probs
        if coins:  # no gradient reaches what was dropped
            torch.ops.aten.threshold_backward(grad_probs, kept, 0, grad_input=grad_probs)
        keys.write(grad_v, heads, _product(kept.mT, grad, survivors), shared)
        if grad_maps is not None:
            grad_probs.add_(_without_padding(tile.read_maps(grad_maps), call.masks(tile)))
        grad_scores = torch.ops.aten._softmax_backward_data(grad_probs, probs, -1, call.dtype)
        queries.write(grad_q, heads, _product(grad_scores, tile_k, call.scale))
        keys.write(grad_k, heads, _product(grad_scores.mT, tile_q, call.scale), shared)
    return grads[0].to(q.dtype), grads[1].to(k.dtype), grads[2].to(v.dtype)


def _without_padding(grad: Tensor, masks: tuple[Tensor | None, ...]) -> Tensor:
    """The zeros of a map are constants, and the gradient of an entropy is infinite there."""
    for mask in masks:
        grad = grad if mask is None else grad.masked_fill(mask, 0)
    return grad.flatten(0, 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5])
    *ctx.settings, ctx.need_maps = inputs[5:]
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_maps: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad_maps = grad_maps if ctx.need_maps else None
    arguments: Any = *ctx.saved_tensors, *ctx.settings, grad_out, grad_maps
    return *tiled_attention_backward(*arguments), *[None] * 7


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), q.new_empty(_maps_shape(q, mask, need_maps=rest[-1]))


@differentiable(_fake, _save, _backward)
def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    skip_padding: bool,
    before: int | None,
    after: int | None,
    p: float,
    need_maps: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the maps or an empty tensor."""
    flash = not need_maps and seed is None and not _bmm_beats_flash(q, mask)
    call = _Call(q, k, v, mask, skip_padding, before, after, flash)
    coins = None if seed is None else Coins(seed, p)
    complete = mask is None and call.window is None  # the tiles then leave nothing unwritten
    allocate, shape = memory.empty if complete else memory.zeros, _maps_shape(q, mask, need_maps)
    sparse = need_maps and skip_padding and 2 * sum(t.scores for t in call.tiles) < math.prod(shape)
    maps = (memory.sparse_zeros if sparse else allocate)(shape, q.dtype)
    if flash and mask is None and len(call.tiles) == 1:
        return call.flash(call.tiles[0]).transpose(1, 2).to(q.dtype).contiguous(), maps

    out = allocate(q.shape, q.dtype)
    out_rows = _rows(out)
    for tile in call.tiles:
        _, heads, queries, keys, _ = tile
        if flash:
            queries.write(out_rows, heads, call.flash(tile))
            continue
        tile_q, tile_k = call.read(queries, call.q, tile), call.read(keys, call.k, tile)
        probs = call.probabilities(tile, tile_q, tile_k, maps if need_maps else None)
        kept = coins.drop(probs) if coins else probs
        values = _product(kept, call.read(keys, call.v, tile), survivor_scale(p))
        queries.write(out_rows, heads, values)
    return out, maps
