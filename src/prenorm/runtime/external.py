"""Calls an attention or a block that cannot be inlined: the user's own, or one with a hook.

Each gets (B, T, D), and those keywords that it takes.
"""

import inspect
from typing import Any

from torch import Tensor, nn

from prenorm.maps.selection import Select, resolve
from prenorm.runtime.layout import Layout
from prenorm.runtime.request import Request


def call_attention(
    attn: nn.Module, x: Tensor, layout: Layout, request: Request
) -> tuple[Tensor, Tensor | None]:
    need_weights, options = request.need_weights, _options(attn, request)
    options["key_padding_mask"] = layout.users_mask()
    if "skip_padding" in inspect.signature(attn.forward).parameters:  # ours, or a subclass
        out, weights = attn(
            x, need_weights=need_weights, skip_padding=layout.skip_padding, **options
        )
        return out, weights
    if _accepts(attn, "need_weights"):
        options["need_weights"] = bool(need_weights)
    out, weights = _pair(attn, attn(x, **options))
    if weights is None or not need_weights:
        return out, None
    if weights.dim() == 3:  # averaged over the heads, as nn.MultiheadAttention returns them
        weights = weights.unsqueeze(1)
    part = resolve(need_weights, weights.shape[1], layout.length)
    return out, None if part is None else layout.zero_padded_queries(part.of(weights), part.rows)


def call_block(
    block: nn.Module, x: Tensor, layout: Layout, request: Request
) -> tuple[Tensor, Tensor | None]:
    """The encoder's `skip_padding` holds, whatever the block's own is."""
    need_weights, options = request.need_weights, _options(block, request)
    owner = next((part for part in block.modules() if hasattr(part, "skip_padding")), None)
    skips = owner is not None and bool(owner.skip_padding)
    if owner is not None and skips != layout.skip_padding:
        if _accepts(block, "skip_padding"):
            options["skip_padding"] = skips = layout.skip_padding
        elif skips:
            raise ValueError(
                f"the encoder has skip_padding=False, but {type(block).__name__} skips its padding "
                "and its forward takes no skip_padding=; build the block with skip_padding=False"
            )
    x, weights = _pair(block, block(x, layout.users_mask(), need_weights=need_weights, **options))
    if skips or weights is None:
        return x, weights
    rows = need_weights.rows if isinstance(need_weights, Select) else None
    rows = None if rows is None else [row % layout.length for row in rows]
    return x, layout.zero_padded_queries(weights, rows)


def _pair(module: nn.Module, result: Any) -> tuple[Tensor, Tensor | None]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"{type(module).__name__} must return (output, weights or None); "
            f"got {type(result).__name__}"
        )
    return result[0], result[1]


def _options(module: nn.Module, request: Request) -> dict[str, object]:
    options: dict[str, object] = {**request.tensors()}
    for name in options:
        if not _accepts(module, name):
            raise TypeError(f"{name} was given, but {type(module).__name__} takes no {name}=")
    return options


def _accepts(module: nn.Module, keyword: str) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
