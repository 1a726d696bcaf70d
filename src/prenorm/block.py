"""The Transformer encoder block. Pre-norm, it is:

    a, weights = attn(norm1(x))
    x = x + a
    x = x + ffn(norm2(x))

Each class's `compute` is its formula, written with a `Call` that runs the children.
"""

from typing import Self

import torch
from torch import Tensor, nn

from prenorm.attention import MultiHeadSelfAttention
from prenorm.kernels.backend import Stream
from prenorm.layer import Layer
from prenorm.maps.selection import Select
from prenorm.parts import Device, feed_forward
from prenorm.runtime.call import Call
from prenorm.runtime.modules import inlinable
from prenorm.runtime.request import Request


class Block(Layer):
    """What both blocks share: their children, and the way in and out of a call."""

    attn: nn.Module
    norm1: nn.Module
    norm2: nn.Module
    ffn: nn.Module

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        d_ff: int,
        dropout: float = 0.1,
        *,
        skip_padding: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._adopt(
            MultiHeadSelfAttention(d_model, num_heads, dropout, device=device, dtype=dtype),
            nn.LayerNorm(d_model, device=device, dtype=dtype),
            nn.LayerNorm(d_model, device=device, dtype=dtype),
            feed_forward(d_model, d_ff, dropout, device=device, dtype=dtype),
            skip_padding,
        )

    @classmethod
    def from_parts(
        cls,
        *,
        attn: nn.Module,
        norm1: nn.Module,
        norm2: nn.Module,
        ffn: nn.Module,
        skip_padding: bool = False,
    ) -> Self:
        """A block of these children. The norms and `ffn` must work token by token."""
        block = cls.__new__(cls)
        Layer.__init__(block)
        block._adopt(attn, norm1, norm2, ffn, skip_padding)
        return block

    def _adopt(
        self,
        attn: nn.Module,
        norm1: nn.Module,
        norm2: nn.Module,
        ffn: nn.Module,
        skip_padding: bool,
    ) -> None:
        self.attn, self.norm1, self.norm2, self.ffn = attn, norm1, norm2, ffn
        self.skip_padding = skip_padding
        widths = getattr(norm1, "normalized_shape", [None])
        self.d_model = getattr(attn, "d_model", widths[-1])

    @property
    def num_heads(self) -> int | None:
        """That of `attn`, if it says."""
        return getattr(self.attn, "num_heads", self.__dict__.get("num_heads"))

    @num_heads.setter
    def num_heads(self, count: int) -> None:
        self.__dict__["num_heads"] = count

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = True,
        head_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        attn_bias: Tensor | None = None,
        skip_padding: bool | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output (B, T, D) and the attention maps (B, H, T, T), or `None` for them.

        Args:
            x: (B, T, D), batch first.
            padding_mask: (B, T) of `torch.bool`, True at padding.
            need_weights: whether to return the maps, or a `Select` for part of them.
            head_mask: (H,) or (B, H), a factor for the output of each head.
            attn_mask: of `torch.bool`, True where a query may not see a key. (T, T), or
                (B, H, T, T) with 1 for B or H where it is the same for all.
            attn_bias: floating point, of the same shapes, added to the scaled scores.
            skip_padding: overrides the block's own setting for this call.
        """
        skip_padding = self.skip_padding if skip_padding is None else skip_padding
        request = Request(need_weights, head_mask, attn_mask, attn_bias)
        out, weights = self._run(x, padding_mask, skip_padding, request)
        return out, weights

    def extra_repr(self) -> str:
        return f"skip_padding={self.skip_padding}"


@inlinable
class TransformerBlock(Block):
    """The pre-norm block.

    Args:
        d_model: the width D of the input and the output.
        num_heads: the number of heads H, which must divide D.
        d_ff: the hidden width of the feed-forward.
        dropout: the rate on the attention probabilities, and twice in the feed-forward.
        skip_padding: compute real tokens only, and return zeros at padded positions.
    """

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        a, weights = call.attend(self.attn, call(self.norm1, x))
        x = x + a
        return x + call(self.ffn, call(self.norm2, x)), weights

    def _normalizes_first(self) -> bool:
        norms = nn.LayerNorm, nn.RMSNorm
        return isinstance(self.norm1, norms) and isinstance(self.norm2, norms)


@inlinable
class PostNormBlock(Block):
    """The block of the first Transformer and of BERT, with the arguments of `TransformerBlock`."""

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        a, weights = call.attend(self.attn, x)
        x = call(self.norm1, x + a)
        return call(self.norm2, x + call(self.ffn, x)), weights
