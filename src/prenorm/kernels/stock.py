"""Attention on PyTorch's own operators, for the padded batch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prenorm.kernels import reference
from prenorm.kernels.attention import Attention, Kernel
from prenorm.kernels.operator import needs_grad, refuse_second_derivative
from prenorm.maps.selection import take
from prenorm.runtime.layout import Layout

MOST_SCORES = 1 << 26  # that a mask or a bias may cover at once


class Sdpa(Kernel):
    name = "scaled_dot_product_attention"
    options = (
        *("kv_heads", "scale", "window", "dropout_p", "maps"),
        *("attn_mask", "attn_bias", "position_bias"),
    )

    def refuses(self, attention: Attention, layout: Layout) -> str | None:
        if attention.whole_maps:
            return "returns no maps"
        if layout.is_empty():
            return "takes no empty batch"
        return super().refuses(attention, layout)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        keys, values = (reference.keys_by_head(x, attention, layout) for x in (k, v))
        attend = functools.partial(_attend, attention, layout, reference.by_head(q, layout))
        if len(pieces := _pieces(attention, layout, q)) == 1:
            out = attend(keys, values, None)
        else:
            if needs_grad(q, k, v, *attention):  # else each piece's mask would be kept
                attend = functools.partial(checkpoint, attend, use_reentrant=False)
            out = torch.cat([attend(keys, values, rows) for rows in pieces], dim=2)
        if out.requires_grad and not torch.compiler.is_compiling():
            out.register_hook(refuse_second_derivative)
        return layout.pack(out.transpose(1, 2)), reference.chosen_maps(q, k, attention, layout)


class Unfused(reference.Formulas):
    """The formulas. As with every fast kernel, no gradient of the output reaches the maps."""

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        out, maps = super().run(q, k, v, attention, layout)
        return out, maps.clone() if maps is not None and maps.requires_grad else maps


def _pieces(attention: Attention, layout: Layout, q: Tensor) -> list[slice | None]:
    """Runs of queries, such that memory is linear in T where the operator's would be quadratic."""
    by_distance = attention.window is not None or attention.position_bias is not None
    unfused = q.is_cpu and attention.dropout_p is not None
    if torch.compiler.is_compiling() or not (by_distance or unfused):
        return [None]
    length = layout.length
    step = max(1, MOST_SCORES // (layout.batch * attention.heads * length))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _attend(
    attention: Attention, layout: Layout, q: Tensor, k: Tensor, v: Tensor, rows: slice | None
) -> Tensor:
    """(B, H, T, d) thrice -> the output (B, H, rows, d)."""
    columns = None
    if rows is not None and attention.window is not None:
        columns = attention.window.reach(rows, layout.length)
    bias, hidden = reference.bias_and_mask(attention, layout, q.device, None, rows, columns)
    blind = mask = None
    if hidden is not None:
        if bias is not None and layout.skip_padding and layout.mask is not None:
            hidden = hidden | take(layout.mask, 1, rows)[:, None, :, None]
        blind = hidden.all(-1, keepdim=True)  # for these, some of the operator's kernels return NaN
        mask = ~hidden | blind
    if bias is not None and hidden is not None and blind is not None:
        # With its largest entry at 0, a row loses nothing that matters in half precision.
        bias = torch.where(hidden, -torch.inf, bias).masked_fill(blind, 0)
        mask = (bias - bias.detach().amax(-1, keepdim=True)).to(q.dtype)
    q, k, v = take(q, 2, rows), take(k, 2, columns), take(v, 2, columns)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, attention.dropout_p or 0.0, scale=attention.score_scale
    )
    return out if blind is None else out * ~blind
