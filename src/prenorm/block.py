"""The Transformer encoder block, pre-norm and post-norm."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from prenorm.attention import MultiHeadSelfAttention, attend
from prenorm.checks import check_input, check_maps_fit
from prenorm.ops import add_norm, run
from prenorm.parts import Device, feed_forward
from prenorm.route import Layer, Route, choose, stock
from prenorm.selection import Select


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
        attn: MultiHeadSelfAttention,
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
        attn: MultiHeadSelfAttention,
        norm1: nn.Module,
        norm2: nn.Module,
        ffn: nn.Module,
        skip_padding: bool,
    ) -> None:
        self.d_model, self.num_heads, self.skip_padding = attn.d_model, attn.num_heads, skip_padding
        self.attn, self.norm1, self.norm2, self.ffn = attn, norm1, norm2, ffn

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = True,
        head_mask: Tensor | None = None,
        skip_padding: bool | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output (B, T, D) and the attention maps (B, H, T, T), or `None` for them.

        Args:
            x: (B, T, D), batch first.
            padding_mask: (B, T) of `torch.bool`, True at padding.
            need_weights: whether to return the maps, or a `Select` for part of them.
            head_mask: (H,), a factor for the output of each head.
            skip_padding: overrides the block's own setting for this call.
        """
        check_input(x, padding_mask, self.d_model)
        check_maps_fit(x, [(need_weights, self.num_heads)])
        skip_padding = self.skip_padding if skip_padding is None else skip_padding
        route = choose(self, x, padding_mask, skip_padding)
        x, weights = self.compute(route.layout.enter(x), route, need_weights, head_mask)
        return route.layout.leave(x), weights

    def compute(
        self, x: Tensor, route: Route, need_weights: bool | Select, head_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The forward pass on a stream that is laid out already."""
        raise NotImplementedError

    def mixers(self) -> Iterable[nn.Module]:
        return (self.attn,)

    def extra_repr(self) -> str:
        return f"skip_padding={self.skip_padding}"


@stock
class TransformerBlock(Block):
    """The pre-norm block.

        a, weights = attn(norm1(x))
        x = x + a
        x = x + ffn(norm2(x))

    Args:
        d_model: the width D of the input and the output.
        num_heads: the number of heads H, which must divide D.
        d_ff: the hidden width of the feed-forward.
        dropout: the rate on the attention probabilities, and twice in the feed-forward.
        skip_padding: compute real tokens only, and return zeros at padded positions.
    """

    def compute(
        self, x: Tensor, route: Route, need_weights: bool | Select, head_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        a, weights = attend(self.attn, run(self.norm1, x, route), route, need_weights, head_mask)
        x, normed = add_norm(x, a, self.norm2, route)
        return run(self.ffn, normed, route, plus=x), weights


@stock
class PostNormBlock(Block):
    """The block of the first Transformer and of BERT, with the arguments of `TransformerBlock`.

    a, weights = attn(x)
    x = norm1(x + a)
    x = norm2(x + ffn(x))
    """

    def compute(
        self, x: Tensor, route: Route, need_weights: bool | Select, head_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        a, weights = attend(self.attn, x, route, need_weights, head_mask)
        _, x = add_norm(x, a, self.norm1, route)
        return run(self.norm2, run(self.ffn, x, route, plus=x), route), weights
