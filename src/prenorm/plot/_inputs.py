"""Checks what the caller gave, and picks one sequence out of a batch without copying it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._text import visible

Array: TypeAlias = Tensor | NDArray[Any]
Maps: TypeAlias = Sequence[Array | None] | Array
Floats: TypeAlias = NDArray[np.float32]


def as_tensor(value: object, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        # torch refuses negative strides and warns about read-only arrays.
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    hint = ". Was the model called with need_weights?" if value is None else ""
    raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}{hint}")


def as_floats(tensor: Tensor) -> Floats:
    return tensor.cpu().float().numpy()


def check_index(index: int, size: int, name: str) -> int:
    """`index`, counted from the start."""
    if not -size <= index < size:
        raise IndexError(f"{name} {index} is out of range: expected {-size} to {size - 1}")
    return index % size


def read_map(weights: Array) -> Tensor:
    """One map as (rows, T)."""
    tensor = as_tensor(weights, "weights")
    if tensor.ndim not in (1, 2) or tensor.numel() == 0:
        raise ValueError(
            f"weights must be one map, (rows, T) or (T,), and not empty; got {tuple(tensor.shape)}."
            " From (B, H, rows, T), take weights[sequence, head]"
        )
    return tensor[None] if tensor.ndim == 1 else tensor


def read_mask(padding_mask: Array | None, shape: tuple[int, ...]) -> Tensor | None:
    if padding_mask is None:
        return None
    mask = as_tensor(padding_mask, "padding_mask")
    if mask.dtype != torch.bool:
        raise TypeError(
            f"padding_mask must be bool, True at padding; got {mask.dtype}."
            " For a tokenizer's mask, write attention_mask == 0"
        )
    if mask.shape != shape:
        raise ValueError(f"padding_mask must have shape {shape}, got {tuple(mask.shape)}")
    return mask.cpu()


def read_layers(
    maps: Maps, sequence: int, padding_mask: Array | None
) -> tuple[dict[int, Tensor], Tensor | None]:
    """One sequence's (H, rows, T) maps by layer number, and its (T,) mask."""
    listed = maps if isinstance(maps, Sequence) else [as_tensor(maps, "maps")]
    layers = {n: as_tensor(m, f"maps[{n}]") for n, m in enumerate(listed) if m is not None}
    if not layers:
        raise ValueError(f"maps holds no map in its {len(listed)} layers")
    first = next(iter(layers.values()))
    for n, layer in layers.items():
        if layer.ndim != 4 or layer.numel() == 0:
            raise ValueError(
                f"maps[{n}] must be (B, H, rows, T) and not empty, got {tuple(layer.shape)}"
            )
        if len(layer) != len(first) or layer.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"maps[{n}] is {tuple(layer.shape)} but maps[{min(layers)}] is"
                f" {tuple(first.shape)}: layers may differ only in their heads"
            )
    sequence = check_index(sequence, len(first), "sequence")
    mask = read_mask(padding_mask, (len(first), first.shape[-1]))
    chosen = {n: layer[sequence] for n, layer in layers.items()}
    return chosen, None if mask is None else mask[sequence]


def name_heads(heads: Sequence[int | str] | None, layers: dict[int, Tensor]) -> list[str]:
    count = max(len(layer) for layer in layers.values())
    if heads is not None and len(heads) != count:
        raise ValueError(f"got {len(heads)} entries in heads for maps of {count} heads")
    return [visible(head) for head in (range(count) if heads is None else heads)]
