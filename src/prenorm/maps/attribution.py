"""From the maps of all layers to how much each input token bears on each output token."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from prenorm.runtime.checks import check_mask

_FUSIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def rollout(
    maps: Sequence[Tensor | None],
    padding_mask: Tensor | None = None,
    *,
    heads: Literal["mean", "max", "min"] = "mean",
) -> Tensor:
    """Attention rollout (Abnar and Zuidema, 2020): A_L ... A_1, where A = (map + I) / 2.

    Args:
        maps: the whole maps (B, H, T, T) of every layer, first to last.
        padding_mask: (B, T), True at padding.
        heads: how the heads of a layer are fused. The rows of A are scaled to sum to 1.

    Returns:
        (B, T, T). Row i says what output i draws from each input. Padding is zero both ways.
    """
    if heads not in _FUSIONS:
        raise ValueError(f"heads is one of {list(_FUSIONS)}; got {heads!r}")
    layers = _whole(maps, padding_mask)
    fused = [_FUSIONS[heads](_widened(layer), 1) for layer in layers]
    return _chain(fused, _real(layers, padding_mask), normalize=True)


def relevance(
    maps: Sequence[Tensor | None], score: Tensor, padding_mask: Tensor | None = None
) -> Tensor:
    """Gradient-weighted attention for one score (Chefer, Gur and Wolf, 2021).

    The product over the layers of I + mean over heads of max(0, map * d score / d map).
    No `.grad` is written, and the graph is kept, so that another score can follow.

    Args:
        maps: the whole maps of every layer, from a call inside `reference()`.
        score: a scalar, or one for each sequence, computed from that call's output.
        padding_mask: (B, T), True at padding.

    Returns:
        (B, T, T). Row i says how much each input adds to the score by way of output i.
    """
    layers = _whole(maps, padding_mask)
    if score.numel() not in (1, len(layers[0])):
        raise ValueError(
            f"score is a scalar or ({len(layers[0])},), such as logits[:, label]; "
            f"got {tuple(score.shape)}"
        )
    if not score.requires_grad or not all(layer.requires_grad for layer in layers):
        raise ValueError(
            "the score and the maps need gradients: run the model outside no_grad and inside "
            "`with prenorm.reference():`; if its weights are frozen, call x.requires_grad_() first"
        )
    ones = torch.ones_like(score)
    grads = torch.autograd.grad(score, layers, ones, retain_graph=True, allow_unused=True)
    if any(grad is None for grad in grads):
        raise ValueError(
            "the score was not computed from these maps: "
            "run the model inside `with prenorm.reference():`, with need_weights=True"
        )
    fused = [
        (_widened(layer.detach()) * grad).clamp(min=0).mean(1)
        for layer, grad in zip(layers, grads, strict=True)
    ]
    return _chain(fused, _real(layers, padding_mask), normalize=False)


def _chain(layers: list[Tensor], real: Tensor, normalize: bool) -> Tensor:
    identity = torch.diag_embed(real.to(layers[0].dtype))
    pairs, total = real[:, :, None] & real[:, None, :], None
    for layer in layers:
        step = layer.where(pairs, 0) + identity
        if normalize:
            step = step / step.sum(-1, keepdim=True).clamp(min=1)
        total = step if total is None else step @ total
    assert total is not None
    return total


def _widened(layer: Tensor) -> Tensor:
    return layer.to(torch.promote_types(layer.dtype, torch.float32))


def _real(layers: list[Tensor], padding_mask: Tensor | None) -> Tensor:
    if padding_mask is not None:
        return ~padding_mask
    # Nothing attends to padding. Where its rows are zero too, that tells it from a hidden key.
    seen, asks = (torch.stack([x.sum((1, axis)) != 0 for x in layers]).any(0) for axis in (2, 3))
    skipped = (~seen & ~asks).any()
    return seen | (asks & skipped)


def _whole(maps: Sequence[Tensor | None], padding_mask: Tensor | None) -> list[Tensor]:
    if maps is None or isinstance(maps, Tensor) or not len(maps):
        raise TypeError(
            "maps is an encoder's list, from need_weights=True; for one block, write [weights]"
        )
    layers: list[Tensor] = []
    for number, layer in enumerate(maps):
        if layer is None or layer.dim() != 4 or layer.shape[2] != layer.shape[3]:
            raise ValueError(
                f"this needs the whole (B, H, T, T) maps of every layer, from need_weights=True; "
                f"layer {number} is {None if layer is None else tuple(layer.shape)}"
            )
        if layers and layer.shape[::2] != layers[0].shape[::2]:
            raise ValueError(
                f"layer {number} is {tuple(layer.shape)}, but layer 0 is {tuple(layers[0].shape)}"
            )
        layers.append(layer)
    check_mask(padding_mask, len(layers[0]), layers[0].shape[3], layers[0].device)
    return layers
