"""`pool`: one vector for each sequence."""

from typing import Literal

import torch
from torch import Tensor

from prenorm.runtime.checks import check_input
from prenorm.runtime.internals import is_traced
from prenorm.runtime.layout import Layout


def pool(
    hidden: Tensor, padding_mask: Tensor | None = None, how: Literal["mean", "first"] = "mean"
) -> Tensor:
    """(B, T, D) -> (B, D): the mean of the real tokens, or the first of them.

    A sequence without a real token gives zeros.
    """
    check_input(hidden, padding_mask, None)
    if hidden.is_nested:
        layout = Layout.of_jagged(hidden)
        hidden, padding_mask = layout.scatter(hidden.values()), layout.mask
    if how not in ("mean", "first"):
        raise ValueError(f'how is "mean" or "first"; got {how!r}')
    seen = padding_mask is not None and padding_mask.is_cpu and not is_traced(padding_mask)
    if (padding_mask is None or (seen and not padding_mask.any())) and hidden.shape[1]:
        return hidden.mean(1) if how == "mean" else hidden[:, 0].clone()
    if padding_mask is None:
        padding_mask = hidden.new_zeros(hidden.shape[:2], dtype=torch.bool)
    real = ~padding_mask
    if how == "first" and hidden.shape[1]:
        first = real.to(torch.uint8).argmax(1)[:, None]
        hidden, real = hidden.take_along_dim(first[..., None], 1), real.gather(1, first)
    precise = torch.promote_types(hidden.dtype, torch.float32)
    total = hidden.where(real[..., None], 0).sum(1, dtype=precise)
    return (total / real.sum(1, keepdim=True).clamp(min=1)).to(hidden.dtype)
