"""Attention as it is written in the textbook. Every other kernel is tested against this."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.maps.selection import Indices, MapSlice, take
from prenorm.runtime.layout import Layout


class Formulas(Kernel):
    """On the padded batch. The output is computed from the maps that are returned."""

    name = "softmax written out"

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        q = by_head(q, layout)
        k, v = keys_by_head(k, attention, layout), keys_by_head(v, attention, layout)
        weights, maps = probabilities(q, k, attention, layout), None
        if (part := attention.maps) is not None:
            maps = part.of(weights)
            weights = weights if part.whole or part.average else _put_back(maps, weights, part)
        if attention.dropout_p:
            weights = F.dropout(weights, attention.dropout_p)
        return layout.pack((weights @ v).transpose(1, 2)), maps


def by_head(x: Tensor, layout: Layout) -> Tensor:
    """The stream's (..., H, d) -> (B, H, T, d)."""
    return layout.unpack(x).transpose(1, 2)


def keys_by_head(x: Tensor, attention: AttentionSpec, layout: Layout) -> Tensor:
    """`by_head` for keys or values, with one head for each query head."""
    if layout.mask is not None and not layout.packed:
        x = x.masked_fill(layout.mask[:, :, None, None], 0)  # else a product could overflow
    if attention.group > 1:
        x = x.repeat_interleave(attention.group, dim=-2)
    return by_head(x, layout)


def probabilities(
    q: Tensor,
    k: Tensor,
    attention: AttentionSpec,
    layout: Layout,
    heads: Indices = None,
    rows: Indices = None,
) -> Tensor:
    """The softmax of the scores: (B, H, T, d) twice -> (B, heads, rows, T)."""
    q, k = take(take(q, 1, heads), 2, rows), take(k, 1, heads)
    scores = (q * attention.score_scale) @ k.mT
    bias, hidden = bias_and_mask(attention, layout, q.device, heads, rows)
    dtype = scores.dtype
    if bias is not None:  # a large bias would leave half precision no digits for the scores
        precise = torch.promote_types(dtype, torch.float32)
        scores = scores.to(precise) + bias.to(precise)
    if hidden is None:
        return scores.softmax(-1, dtype=scores.dtype).to(dtype)
    if layout.skip_padding and layout.mask is not None:
        hidden = hidden | take(layout.mask, 1, rows)[:, None, :, None]
    # The softmax of a row of -inf is NaN, so a query that sees no key gets finite scores instead.
    sees_no_key = hidden.all(-1, keepdim=True)
    low = torch.full_like(sees_no_key, -torch.inf, dtype=scores.dtype).masked_fill(sees_no_key, 0)
    weights = torch.where(hidden, low, scores).softmax(-1, dtype=scores.dtype)
    return weights.masked_fill(hidden, 0).to(dtype)


def bias_and_mask(
    attention: AttentionSpec,
    layout: Layout,
    device: torch.device,
    heads: Indices = None,
    rows: Indices = None,
    columns: Indices = None,
) -> tuple[Tensor | None, Tensor | None]:
    """What is added to the scores, and True where a query may not see a key.

    Both broadcast to (B, heads, rows, columns). Where a key is hidden the bias may be anything.
    """

    def part_of(pairs: Tensor) -> Tensor:
        pairs = pairs if pairs.shape[1] == 1 else take(pairs, 1, heads)
        return take(take(pairs, 3, columns), 2, rows)

    def positions(indices: Indices) -> Tensor:
        return take(torch.arange(layout.length, device=device), 0, indices)

    biases, masks = [], []
    if attention.attn_bias is not None:
        biases.append(part_of(attention.attn_bias))
    if attention.position_bias is not None:
        entries = layout.length - 1 + positions(columns) - positions(rows)[:, None]
        biases.append(take(attention.position_bias, 0, heads)[None, :, entries])
    if layout.mask is not None:
        masks.append(take(layout.mask, 1, columns)[:, None, None, :])
    if attention.window is not None:
        masks.append(attention.window.hides(positions(rows), positions(columns))[None, None])
    if attention.attn_mask is not None:
        masks.append(part_of(attention.attn_mask))
    masks += [bias == -torch.inf for bias in biases]
    return _combined(biases, torch.add), _combined(masks, torch.logical_or)


def _combined(terms: list[Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor | None:
    return functools.reduce(combine, terms) if terms else None


def chosen_maps(q: Tensor, k: Tensor, attention: AttentionSpec, layout: Layout) -> Tensor | None:
    """For a kernel that has not computed the maps itself. Only the chosen part is computed."""
    if (part := attention.maps) is None:
        return None
    q, k = by_head(q, layout), keys_by_head(k, attention, layout)
    if not part.average:
        return probabilities(q, k, attention, layout, part.heads, part.rows)
    # Head by head, so that the memory is that of the result.
    heads = part.heads or range(attention.heads)
    precise = torch.promote_types(q.dtype, torch.float32)
    total = torch.zeros((), dtype=precise, device=q.device)
    for head in heads:
        maps = probabilities(q, k, attention, layout, slice(head, head + 1), part.rows)
        total = total + maps.to(precise)
    return (total / len(heads)).to(maps.dtype)


def _put_back(chosen: Tensor, maps: Tensor, part: MapSlice) -> Tensor:
    """The same maps, but computed from `chosen`, so that it has a gradient."""
    if any(indices and len(set(indices)) < len(indices) for indices in (part.heads, part.rows)):
        return maps  # an entry that was chosen twice has no single gradient
    batch, heads, rows = (torch.arange(size, device=maps.device) for size in maps.shape[:3])
    heads, rows = take(heads, 0, part.heads), take(rows, 0, part.rows)
    return maps.index_put((batch[:, None, None], heads[:, None], rows), chosen)
