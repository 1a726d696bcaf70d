"""Multi-head self-attention."""

import inspect
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from prenorm.checks import check_head_mask, check_input, check_maps_fit, check_rate, check_sizes
from prenorm.ops import run
from prenorm.parts import Device, Rotary
from prenorm.route import Layer, Route, choose, may_bypass, stock
from prenorm.selection import Select, resolve
from prenorm.window import Window


@stock
class MultiHeadSelfAttention(Layer):
    """out(concat over heads of dropout(softmax(q k^T / sqrt(d))) v), where q, k, v = qkv(x).

    Args:
        d_model: the width D of the input and the output.
        num_heads: the number of heads H, which must divide D.
        dropout: the rate at which attention probabilities are dropped in training.
        bias: whether `qkv` and `out` have biases.
        rotary: rotary positions for the queries and keys.
        window: which keys a query sees: a local window, or `Window.causal()`.
        post: a token-wise module for the output, such as `LayerScale` or `StochasticDepth`.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dropout: float = 0.1,
        *,
        bias: bool = True,
        rotary: Rotary | None = None,
        window: Window | None = None,
        post: nn.Module | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model, num_heads=num_heads)
        check_rate("dropout", dropout)
        if d_model % num_heads:
            raise ValueError(f"d_model ({d_model}) must be divisible by num_heads ({num_heads})")
        if rotary is not None and rotary.head_size != d_model // num_heads:
            raise ValueError(
                f"rotary is for heads of {rotary.head_size}; these have {d_model // num_heads}"
            )
        if window is not None and not isinstance(window, Window):
            raise TypeError(f"window must be a Window, such as Window(64, 64); got {window!r}")
        self.d_model, self.num_heads = int(d_model), int(num_heads)
        self.dropout, self.window = dropout, window
        self.qkv: nn.Module = nn.Linear(d_model, 3 * d_model, bias, device, dtype)
        self.out: nn.Module = nn.Linear(d_model, d_model, bias, device, dtype)
        self.rotary, self.post = rotary, post

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = True,
        head_mask: Tensor | None = None,
        skip_padding: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """(B, T, D) -> (B, T, D) and the maps (B, H, T, T). The arguments are the block's."""
        check_input(x, key_padding_mask, self.d_model)
        check_maps_fit(x, [(need_weights, self.num_heads)])
        route = choose(self, x, key_padding_mask, skip_padding)
        x, weights = self.compute(route.layout.enter(x), route, need_weights, head_mask)
        return route.layout.leave(x), weights

    def compute(
        self, x: Tensor, route: Route, need_weights: bool | Select, head_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The forward pass on a stream that is laid out already."""
        check_head_mask(head_mask, (self.num_heads,))
        layout, p = route.layout, float(self.dropout) if self.training else 0.0
        cut = resolve(need_weights, self.num_heads, layout.length)
        q, k, v = self._project(x, route)
        if (rotary := self.rotary) is not None:
            own = may_bypass(rotary, route)
            q, k = (
                (rotary.turn(q, layout), rotary.turn(k, layout)) if own else (rotary(q), rotary(k))
            )
        x, weights = route.backend.attend(q, k, v, layout, self.window, p, cut)
        del q, k, v
        if head_mask is not None:
            x = x * head_mask.to(x)[:, None]
        x = run(self.out, x.flatten(-2), route)
        return x if self.post is None else run(self.post, x, route), weights

    def mixers(self) -> Iterable[nn.Module]:
        return () if self.rotary is None else (self.rotary,)

    def _project(self, x: Tensor, route: Route) -> tuple[Tensor, ...]:
        """q, k and v, each (..., H, d)."""
        layout, qkv = route.layout, self.qkv
        heads = self.num_heads, self.d_model // self.num_heads
        padded_queries = not layout.packed and layout.index is not None and not route.obstacle
        if not (padded_queries and isinstance(qkv, nn.Linear) and may_bypass(qkv, route)):
            return run(qkv, x, route).reshape(*x.shape[:-1], 3, *heads).unbind(-3)
        # Every position asks, but only real tokens answer: padding needs no key and no value.
        sizes = [self.d_model, 2 * self.d_model]
        weights = qkv.weight.split_with_sizes(sizes)
        biases = (None, None) if qkv.bias is None else qkv.bias.split_with_sizes(sizes)
        q = route.backend.dense(x, weights[0], biases[0], False, 0.0, None)
        kv = route.backend.dense(layout.pack(x), weights[1], biases[1], False, 0.0, None)
        return q.unflatten(-1, heads), *kv.unflatten(-1, (2, *heads)).unbind(-3)

    def extra_repr(self) -> str:
        window = f", window={self.window}" if self.window else ""
        return f"num_heads={self.num_heads}, dropout={self.dropout}{window}"


def attend(
    attn: nn.Module, x: Tensor, route: Route, need_weights: bool | Select, head_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Run a block's `attn`, whatever the user has done to it."""
    if isinstance(attn, MultiHeadSelfAttention) and may_bypass(attn, route):
        return attn.compute(x, route, need_weights, head_mask)
    layout = route.layout
    options: dict[str, object] = {} if head_mask is None else {"head_mask": head_mask}
    if "skip_padding" in inspect.signature(attn.forward).parameters:  # ours, hooked or subclassed
        options |= {"need_weights": need_weights, "skip_padding": layout.skip_padding}
        out, weights = attn(x, key_padding_mask=layout.mask, **options)
        return out, weights
    if accepts(attn, "need_weights"):
        options["need_weights"] = bool(need_weights)
    out, weights = attn(x, key_padding_mask=layout.mask, **options)
    if weights is None or not need_weights:
        return out, None
    if weights.dim() == 3:  # averaged over the heads, as nn.MultiheadAttention returns them
        weights = weights.unsqueeze(1)
    cut = resolve(need_weights, weights.shape[1], layout.length)
    return out, None if cut is None else layout.blank_rows(cut.of(weights), cut.rows)


def accepts(module: nn.Module, keyword: str) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
