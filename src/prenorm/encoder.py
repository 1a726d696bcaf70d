"""A stack of blocks that packs its tokens once."""

import functools
from collections.abc import Iterable
from typing import Self

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from prenorm.attention import accepts
from prenorm.block import Block, TransformerBlock
from prenorm.checks import check_head_mask, check_input, check_maps_fit, check_sizes
from prenorm.ops import run
from prenorm.parts import Device
from prenorm.route import Layer, Route, choose, repeatable, under_transform
from prenorm.selection import Select, per_layer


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
        widths = {module.d_model for module in self.modules() if isinstance(module, Block)}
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
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        """Return the output (B, T, D), and a list of each layer's maps (B, H, T, T) or `None`.

        Args:
            x: (B, T, D), batch first.
            padding_mask: (B, T) of `torch.bool`, True at padding.
            need_weights: whether to return the maps, or a `Select` for part of them.
            head_mask: (L, H), a factor for the output of each head.
        """
        check_input(x, padding_mask, self.d_model)
        blocks = self.blocks
        asked = per_layer(need_weights, len(blocks))
        if need_weights or head_mask is not None:
            heads = [0 if inner is None else inner.num_heads for inner in map(_block_in, blocks)]
            check_maps_fit(x, zip(asked, heads, strict=True))
            check_head_mask(head_mask, (len(blocks), max(heads)))
        route = choose(self, x, padding_mask, self.skip_padding)
        x, maps = self.compute(route.layout.enter(x), route, asked, head_mask, padding_mask)
        return route.layout.leave(x), maps if need_weights else None

    def compute(
        self,
        x: Tensor,
        route: Route,
        asked: list[bool | Select],
        head_mask: Tensor | None,
        padding_mask: Tensor | None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The forward pass on a stream that is laid out already."""
        maps = []
        for layer, block in enumerate(self.blocks):
            step = functools.partial(_run_block, block, route, padding_mask, asked[layer])
            factors = None if head_mask is None else head_mask[layer]
            if self.checkpoint and torch.is_grad_enabled() and not under_transform():
                again = step if torch.compiler.is_compiling() else repeatable(step)
                x, weights = torch.utils.checkpoint.checkpoint(
                    again, x, factors, use_reentrant=False
                )
            else:
                x, weights = step(x, factors)
            maps.append(weights)
        return x if self.norm is None else run(self.norm, x, route), maps

    def mixers(self) -> Iterable[nn.Module]:
        return self.blocks

    def extra_repr(self) -> str:
        return f"skip_padding={self.skip_padding}, checkpoint={self.checkpoint}"


def _run_block(
    block: nn.Module,
    route: Route,
    padding_mask: Tensor | None,
    need_weights: bool | Select,
    x: Tensor,
    head_mask: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if isinstance(block, Block) and not route.obstacle:
        return block.compute(x, route, need_weights, head_mask)
    # Hooks, such as those of FSDP2, expect a real call. The block then packs for itself.
    options: dict[str, object] = {} if head_mask is None else {"head_mask": head_mask}
    layout, inner = route.layout, _block_in(block)
    agrees = inner is not None and inner.skip_padding == layout.skip_padding
    if inner is not None and not agrees:
        if agrees := accepts(block, "skip_padding"):
            options["skip_padding"] = layout.skip_padding
        elif inner.skip_padding:
            raise ValueError(
                f"the encoder has skip_padding=False, but {type(block).__name__} skips its padding "
                "and its forward takes no skip_padding=; build the block with skip_padding=False"
            )
    x, weights = block(x, padding_mask, need_weights=need_weights, **options)
    if agrees or weights is None:
        return x, weights
    rows = need_weights.rows if isinstance(need_weights, Select) else None
    return x, layout.blank_rows(weights, rows)


def _block_in(module: nn.Module) -> Block | None:
    """The block itself, or the one that a wrapper holds."""
    if isinstance(module, Block):
        return module
    found = [child for child in module.modules() if isinstance(child, Block)]
    return found[0] if found else None
