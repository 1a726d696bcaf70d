"""Refusals: what came, and what to write instead."""

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from prenorm.maps.selection import Select, resolve
from prenorm.runtime.layout import Layout, compute_dtype


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an integer; got {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1; got {size}")


def check_rate(name: str, rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} is a probability, from 0 to 1; got {rate}")


def check_input(x: Tensor, mask: Tensor | None, d_model: int | None) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested:
        raise TypeError(f"x must be a dense floating-point tensor (B, T, D); got {_kind(x)}")
    if x.dim() != 3 or (d_model is not None and x.shape[2] != d_model):
        hint = "; for a single sequence write x[None]" if x.dim() == 2 else ""
        raise ValueError(f"x must be (B, T, {d_model or 'D'}); got {tuple(x.shape)}{hint}")
    check_mask(mask, x.shape[0], x.shape[1], x.device)


def check_mask(mask: Tensor | None, batch: int, length: int, device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"padding_mask must be a torch.bool tensor, True at padding; got {_kind(mask)}. "
            "For a tokenizer's mask, which is 1 at real tokens, write `attention_mask == 0`; "
            "for one that is nonzero at padding, `mask != 0`."
        )
    if mask.shape != (batch, length):
        raise ValueError(
            f"padding_mask must be (B, T) = {(batch, length)}; got {tuple(mask.shape)}. It is "
            "never broadcast: to give each sequence the same mask, write `mask.expand(B, T)`."
        )
    if mask.device != device:
        raise ValueError(
            f"padding_mask is on {mask.device} and the input on {device}; "
            "write `padding_mask.to(x.device)`"
        )


def check_head_mask(head_mask: Tensor | None, heads: int | None, layers: int | None = None) -> None:
    """`heads` is None where an attention of the user's does not say how many it has."""
    if head_mask is None:
        return
    if not isinstance(head_mask, Tensor) or head_mask.dtype == torch.bool:
        raise TypeError(
            f"head_mask is a tensor of factors, 1 to keep a head and 0 to switch it off; "
            f"got {_kind(head_mask)}"
        )
    last = head_mask.shape[-1] if heads is None and head_mask.dim() else heads
    shape = (last,) if layers is None else (layers, last)
    if head_mask.shape != shape:
        raise ValueError(f"head_mask must be {shape}, one factor a head; got {(*head_mask.shape,)}")


def check_dtype(dtype: torch.dtype, weight: Tensor | None, matmuls: torch.dtype) -> None:
    """For a norm, whose own message for this mistake names neither dtype."""
    if weight is None or weight.dtype == dtype or matmuls != dtype:
        return
    if weight.dtype != torch.float32 or dtype.itemsize != 2:
        raise TypeError(f"x is {dtype} and the weights are {weight.dtype}; convert one of them")


def check_maps_fit(
    x: Tensor, layout: Layout, layers: Iterable[tuple[bool | Select, int | None]]
) -> None:
    """Refuse maps that outsize the memory. `layers` holds each layer's request and head count."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return
    batch, length = int(layout.batch), int(layout.length)
    parts = [(resolve(asked, heads, length), heads) for asked, heads in layers if asked and heads]
    count = sum(math.prod(part.shape(batch, heads, length)) for part, heads in parts if part)
    if count and (size := count * compute_dtype(x).itemsize) > (limit := memory_of(x.device)):
        raise MemoryError(
            f"the attention maps of this call would take {size / 1e9:,.1f} GB, and {x.device} has "
            f"{limit / 1e9:,.1f} GB. Pass need_weights=False, or ask for part of them, as in "
            "need_weights=Select(layers=[-1], rows=[0])."
        )


@functools.cache
def memory_of(device: torch.device) -> float:
    """The bytes that a process can have on the device; infinite where that is not known."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's: cgroup v2, v1
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return "a nested tensor" if value.is_nested else str(value.dtype)
    return type(value).__name__
