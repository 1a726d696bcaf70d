"""Multi-head self-attention."""

import torch
from torch import Tensor, nn

from prenorm.kernels.attention import Attention
from prenorm.kernels.backend import Stream
from prenorm.layer import Layer
from prenorm.maps.selection import Select, resolve
from prenorm.parts import Device, Rotary
from prenorm.runtime.call import Call
from prenorm.runtime.checks import check_head_mask, check_rate, check_sizes
from prenorm.runtime.modules import inlined
from prenorm.runtime.request import Request
from prenorm.window import Window


@inlined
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

    d_model: int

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
        call = self.start(x, key_padding_mask, skip_padding, Request(need_weights, head_mask))
        out, weights = self.compute(call.enter(x, self.normalizes_first), call)
        return call.leave(out), call.maps(weights)

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        attention = self.describe(call)
        q, k, v = call.split_heads(call(self.qkv, x), attention)
        q, k = call.positional(self.rotary, q), call.positional(self.rotary, k)
        x, weights = call.attention(q, k, v, attention)
        return call(self.post, call(self.out, x)), weights

    def describe(self, call: Call) -> Attention:
        """What a kernel is to compute in this call."""
        request, heads = call.request, self.num_heads
        check_head_mask(request.head_mask, heads)
        return Attention(
            heads=heads,
            head_size=self.d_model // heads,
            dtype=call.dtype,
            window=self.window,
            dropout_p=float(self.dropout) if self.training and self.dropout else None,
            maps=resolve(request.need_weights, heads, call.layout.length),
        )

    def extra_repr(self) -> str:
        window = f", window={self.window}" if self.window else ""
        return f"num_heads={self.num_heads}, dropout={self.dropout}{window}"
