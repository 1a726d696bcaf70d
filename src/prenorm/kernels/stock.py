"""Attention on PyTorch's own operators, for the padded batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels import reference
from prenorm.kernels.attention import Attention, Kernel
from prenorm.kernels.operator import refuse_second_derivative
from prenorm.runtime.layout import Layout


class Sdpa(Kernel):
    name = "scaled_dot_product_attention"
    options = ("kv_heads", "scale", "window", "dropout_p", "maps")

    def refuses(self, attention: Attention, layout: Layout) -> str | None:
        if attention.whole_maps:
            return "returns no maps"
        if layout.batch == 0 or layout.length == 0:
            return "takes no empty batch"
        return super().refuses(attention, layout)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        keys, values = (reference.keys_by_head(x, attention, layout) for x in (k, v))
        out = _attend(reference.by_head(q, layout), keys, values, attention, layout)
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


def _attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention, layout: Layout) -> Tensor:
    hidden = reference.hidden_keys(attention, layout, q.device)
    blind = allowed = None
    if hidden is not None:
        blind = hidden.all(-1, keepdim=True)  # for these, some of the operator's kernels return NaN
        allowed = ~hidden | blind
    out = F.scaled_dot_product_attention(
        q, k, v, allowed, attention.dropout_p or 0.0, scale=attention.score_scale
    )
    return out if blind is None else out * ~blind
