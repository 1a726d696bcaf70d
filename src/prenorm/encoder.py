"""A stack of blocks that packs its tokens once."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from prenorm.block import Block, TransformerBlock
from prenorm.kernels.backend import Stream
from prenorm.layer import Layer, first_layer
from prenorm.maps.selection import Select, per_layer
from prenorm.parts import Device
from prenorm.runtime import internals
from prenorm.runtime.call import Call
from prenorm.runtime.checkpointing import checkpoint
from prenorm.runtime.checks import check_head_mask, check_sizes
from prenorm.runtime.request import Request


class Encoder(Layer):
    """`num_layers` pre-norm blocks, each with weights of its own, and a final norm.

    Args:
        num_layers: the number of blocks L. The next four arguments are those of each block.
        skip_padding: compute real tokens only, and return zeros at padded positions.
        final_norm: end with a LayerNorm, as a pre-norm stack should.
        checkpoint: recompute each block in the backward pass, to save memory.
    """

    def __init__(
        self,
        num_layers: int,
        d_model: int,
        num_heads: int,
        d_ff: int,
        dropout: float = 0.1,
        *,
        skip_padding: bool = True,
        final_norm: bool = True,
        checkpoint: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_layers=num_layers)
        blocks = [
            TransformerBlock(
                d_model,
                num_heads,
                d_ff,
                dropout,
                skip_padding=skip_padding,
                device=device,
                dtype=dtype,
            )
            for _ in range(num_layers)
        ]
        norm = nn.LayerNorm(d_model, device=device, dtype=dtype) if final_norm else None
        self._adopt(blocks, norm, skip_padding, checkpoint)

    @classmethod
    def from_blocks(
        cls,
        blocks: Iterable[nn.Module],
        norm: nn.Module | None = None,
        *,
        skip_padding: bool = True,
        checkpoint: bool = False,
    ) -> Self:
        """An encoder of these blocks, not of copies. Its `skip_padding` holds inside it."""
        encoder = cls.__new__(cls)
        Layer.__init__(encoder)
        encoder._adopt(blocks, norm, skip_padding, checkpoint)
        return encoder

    def _adopt(
        self,
        blocks: Iterable[nn.Module],
        norm: nn.Module | None,
        skip_padding: bool,
        checkpoint: bool,
    ) -> None:
        self.blocks, self.norm = nn.ModuleList(blocks), norm
        self.skip_padding, self.checkpoint = skip_padding, checkpoint
        if not self.blocks:
            raise ValueError("an encoder needs at least one block; got none")
        widths = {
            part.d_model for part in self.modules() if isinstance(part, Block) and part.d_model
        }
        if len(widths) > 1:
            raise ValueError(f"the blocks of an encoder share one d_model; got {sorted(widths)}")
        self.d_model = widths.pop() if widths else None

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = False,
        head_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        attn_bias: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        """Return the output (B, T, D), and a list of each layer's maps (B, H, T, T) or `None`.

        Args:
            x: (B, T, D), batch first.
            padding_mask: (B, T) of `torch.bool`, True at padding.
            need_weights: whether to return the maps, or a `Select` for part of them.
            head_mask: (L, H) or (L, B, H), a factor for the output of each head.
            attn_mask, attn_bias: as for a block. Every block gets them.
        """
        request = Request(need_weights, head_mask, attn_mask, attn_bias)
        out, *maps = self._run(x, padding_mask, self.skip_padding, request)
        return out, list(maps) if need_weights else None  # torch 2.11 compiles `maps` as a tuple

    def hidden_states(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        *,
        head_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        attn_bias: Tensor | None = None,
    ) -> list[Tensor]:
        """L + 1 tensors (B, T, D): the input, then each block's output, before the final norm."""
        request = Request(head_mask=head_mask, attn_mask=attn_mask, attn_bias=attn_bias)
        call = self._start(x, padding_mask, self.skip_padding, request)
        return self._states(x, call)[0]

    def _states(self, x: Tensor, call: Call) -> tuple[list[Tensor], list[Tensor | None], Stream]:
        """The hidden states, each layer's maps, and the stream before the final norm."""
        states, maps, stream = [x], [], call.enter(x, self._normalizes_first)
        for block, its_call in self._calls(call):
            stream, weights = self._run_block(block, stream, its_call)
            states.append(call.leave(stream))
            maps.append(call.maps(weights))
            # Anew, so that the later states have a gradient in this one.
            stream = call.enter(states[-1], self._normalizes_first)
        return states, maps, stream

    def compute(self, x: Stream, call: Call) -> tuple[Stream, list[Stream | None]]:
        maps = []
        for block, its_call in self._calls(call):
            x, weights = self._run_block(block, x, its_call)
            maps.append(weights)
        return call(self.norm, x), maps

    def _calls(self, call: Call) -> Iterator[tuple[nn.Module, Call]]:
        """Each block, with its share of what the call asks for."""
        request, blocks = call.request, self.blocks
        if any(self._checkpoints(block) for block in blocks):
            # The second run reads them, when they may have been refilled.
            copies: dict[str, Any] = {name: x.clone() for name, x in request.tensors().items()}
            request = request._replace(**copies)
        asked, factors = per_layer(request.need_weights, len(blocks)), request.head_mask
        heads = [] if factors is None else self._heads()
        if factors is not None:
            most = None if None in heads else max(filter(None, heads))
            check_head_mask(factors, call.layout.batch, most, layers=len(blocks))
        for layer, block in enumerate(blocks):
            own = None if factors is None else factors[layer, ..., : heads[layer]]
            yield block, call.asking(request._replace(need_weights=asked[layer], head_mask=own))

    def _run_block(self, block: nn.Module, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        if not self._checkpoints(block):
            return call.block(block, x)

        def run(x: Tensor) -> tuple[Tensor, Tensor | None]:
            own = call.restarted()
            out, weights = own.block(block, own.backend.stream(x))
            return own.backend.materialize(out), own.maps(weights)

        out, weights = checkpoint(block, run, call.backend.materialize(x))
        return call.backend.stream(out), weights

    def _checkpoints(self, block: nn.Module) -> bool:
        wanted = torch.is_grad_enabled() and self._wants_checkpoint(block)
        return wanted and not internals.under_transform()

    def _wants_checkpoint(self, block: nn.Module) -> bool:
        return self.checkpoint

    def _normalizes_first(self) -> bool:
        return all(isinstance(block, Layer) and block._normalizes_first() for block in self.blocks)

    def _maps_asked(
        self, need_weights: bool | Select
    ) -> Iterable[tuple[bool | Select, int | None]]:
        return zip(per_layer(need_weights, len(self.blocks)), self._heads(), strict=True)

    def _heads(self) -> list[int | None]:
        """The number of heads in each block, where it is known."""
        return [getattr(first_layer(block), "num_heads", None) for block in self.blocks]

    def extra_repr(self) -> str:
        return f"skip_padding={self.skip_padding}, checkpoint={self.checkpoint}"
