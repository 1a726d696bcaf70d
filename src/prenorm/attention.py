"""Multi-head self-attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels.attention import AttentionSpec
from prenorm.kernels.backend import ByLength, Stream
from prenorm.layer import Layer
from prenorm.maps.selection import Select, resolve
from prenorm.parts import Device, Rotary
from prenorm.runtime.call import Call
from prenorm.runtime.checks import (
    check_head_mask,
    check_modules,
    check_rate,
    check_sizes,
    with_four_dims,
)
from prenorm.runtime.modules import inlinable
from prenorm.runtime.request import Request
from prenorm.window import Window


@inlinable
class MultiHeadSelfAttention(Layer):
    """out(concat over heads of dropout(softmax(scale q k^T + biases)) v), where q, k, v = qkv(x).

    Args:
        d_model: the width D of the input and the output.
        num_heads: the number of query heads H.
        dropout: the rate at which attention probabilities are dropped in training.
        num_kv_heads: for grouped queries, the number of key and value heads. It must divide H.
        head_size: the width d of a head; by default D / H.
        scale: the factor on the scores; by default `d ** -0.5`.
        bias: whether `qkv` and `out` have biases.
        q_norm, k_norm: modules over the head size, such as `nn.RMSNorm(d)`, before `rotary`.
        rotary: rotary positions for the queries and keys.
        position_bias: adds to the scores by distance: `ALiBi` or `RelativeBias`.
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
        num_kv_heads: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        rotary: Rotary | None = None,
        position_bias: nn.Module | None = None,
        window: Window | None = None,
        post: nn.Module | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        optional = {"num_kv_heads": num_kv_heads, "head_size": head_size}
        check_sizes(d_model=d_model, num_heads=num_heads)
        check_sizes(**{name: size for name, size in optional.items() if size is not None})
        check_rate("dropout", dropout)
        self.d_model, self.num_heads = int(d_model), int(num_heads)
        self.num_kv_heads, self.head_size, self.scale = num_kv_heads, head_size, scale
        self.dropout, self.window = dropout, window
        heads, kv_heads, size = self._sizes()
        check_modules(
            q_norm=q_norm, k_norm=k_norm, rotary=rotary, position_bias=position_bias, post=post
        )
        for name, given in {"q_norm": q_norm, "k_norm": k_norm, "rotary": rotary}.items():
            theirs = getattr(given, "normalized_shape", [getattr(given, "head_size", size)])[-1]
            if theirs != size:
                raise ValueError(f"{name} is for heads of {theirs}; these have {size}")
        if (theirs := getattr(position_bias, "num_heads", heads)) != heads:
            raise ValueError(f"position_bias is for {theirs} heads; this attention has {heads}")
        if window is not None and not isinstance(window, Window):
            raise TypeError(f"window must be a Window, such as Window(64, 64); got {window!r}")
        if scale is not None and (isinstance(scale, Tensor) or not math.isfinite(scale)):
            raise ValueError(
                f"scale must be a finite number; got {scale!r}. To learn one, write "
                "q_norm=LayerScale(head_size, 1.0)."
            )
        self.qkv: nn.Module = nn.Linear(d_model, (heads + 2 * kv_heads) * size, bias, device, dtype)
        self.out: nn.Module = nn.Linear(heads * size, d_model, bias, device, dtype)
        self.q_norm, self.k_norm, self.rotary, self.post = q_norm, k_norm, rotary, post
        self.position_bias = position_bias

    def _sizes(self) -> tuple[int, int, int]:
        """The number of query heads, that of key and value heads, and the head size."""
        width, heads, kv_heads = self.d_model, self.num_heads, self.num_kv_heads or self.num_heads
        if self.head_size is None and width % heads:
            raise ValueError(
                f"d_model ({width}) must be divisible by num_heads ({heads}), or head_size given"
            )
        if heads % kv_heads:
            raise ValueError(f"num_heads ({heads}) must be divisible by num_kv_heads ({kv_heads})")
        return heads, int(kv_heads), int(self.head_size or width // heads)

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = True,
        head_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        attn_bias: Tensor | None = None,
        skip_padding: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """(B, T, D) -> (B, T, D) and the maps (B, H, T, T). The arguments are the block's."""
        request = Request(need_weights, head_mask, attn_mask, attn_bias)
        out, weights = self._run(x, key_padding_mask, skip_padding, request)
        return out, weights

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        attention = self._describe(call)
        q, k, v = self._project(x, call, attention)
        q, k = call(self.q_norm, q), call(self.k_norm, k)
        q, k = call.positional(self.rotary, q), call.positional(self.rotary, k)
        x, weights = call.attend_heads(q, k, v, attention)
        return self._output(x, call), weights

    def _project(self, x: Stream, call: Call, attention: AttentionSpec) -> Sequence[Stream]:
        return call.split_heads([call(self.qkv, x)], attention)

    def _output(self, x: Stream, call: Call) -> Stream:
        return call(self.post, call(self.out, x))

    def _dropout_rate(self) -> float:
        return float(self.dropout) if self.training else 0.0

    def _describe(self, call: Call) -> AttentionSpec:
        """What a kernel is to compute in this call."""
        request, (heads, kv_heads, head_size) = call.request, self._sizes()
        layout, device = call.layout, call.backend.device
        check_head_mask(request.head_mask, layout.batch, heads)
        return AttentionSpec(
            heads=heads,
            head_size=head_size,
            dtype=call.dtype,
            kv_heads=kv_heads if kv_heads < heads else None,
            scale=None if self.scale is None else float(self.scale),
            window=self.window,
            attn_mask=with_four_dims("attn_mask", request.attn_mask, layout, heads, device),
            attn_bias=with_four_dims("attn_bias", request.attn_bias, layout, heads, device),
            position_bias=self._bias_by_distance(call),
            dropout_p=self._dropout_rate() or None,
            maps=resolve(request.need_weights, heads, layout.length),
        )

    def _bias_by_distance(self, call: Call) -> Tensor | None:
        if (bias := self.position_bias) is None:  # read once: a view builds it at each reading
            return None
        dtype = torch.promote_types(call.dtype, torch.float32)
        arguments = bias, self.num_heads, dtype, call.backend.device
        ours = type(bias).__module__.startswith("prenorm.")
        return call.backend.by_length(ByLength(_bias_table, arguments, None if ours else self))

    def extra_repr(self) -> str:
        names = "num_heads", "num_kv_heads", "head_size", "scale", "dropout", "window"
        values = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in ("num_kv_heads", "head_size", "scale", "q_norm", "k_norm", "position_bias"):
            if not hasattr(self, name):  # pickled by 0.1.0
                setattr(self, name, None)


def _bias_table(
    bias: nn.Module, heads: int, dtype: torch.dtype, device: torch.device, length: int
) -> Tensor:
    distances = torch.arange(-length, length, dtype=dtype, device=device)[1:]
    table: Tensor = bias(distances)
    if table.shape != (heads, distances.shape[0]):
        raise ValueError(
            f"position_bias must turn {distances.shape[0]} distances into (heads, distances) "
            f"= {(heads, distances.shape[0])}; got {(*table.shape,)}"
        )
    return table
