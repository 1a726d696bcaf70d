"""Refusals: what came, and what to write instead."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.maps.selection import Select, resolve
from prenorm.runtime import internals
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


def check_modules(**modules: object) -> None:
    for name, module in modules.items():
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be an instance of nn.Module, or None; got {module!r}")


def check_input(x: Tensor, mask: Tensor | None, d_model: int | None) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor (B, T, D); got {_kind(x)}")
    if x.is_nested:
        return _check_jagged(x, mask, d_model)
    if x.dim() != 3 or (d_model is not None and x.shape[2] != d_model):
        hint = "; for a single sequence write x[None]" if x.dim() == 2 else ""
        raise ValueError(f"x must be (B, T, {d_model or 'D'}); got {tuple(x.shape)}{hint}")
    check_mask(mask, x.shape[0], x.shape[1], x.device)


def _check_jagged(x: Any, mask: Tensor | None, d_model: int | None) -> None:
    if x.layout != torch.jagged:
        raise TypeError("a nested x must be jagged: build it with layout=torch.jagged")
    if mask is not None:
        raise ValueError("a jagged x has no padding, so it takes no padding_mask")
    if x.lengths() is not None:
        raise ValueError("a jagged x must have no gaps between its sequences; write x.contiguous()")
    shape = x.values().shape
    width = d_model or shape[-1]
    if x.dim() != 3 or shape[1] != width or not internals.is_jagged_in_length(x):
        raise ValueError(f"x must be (B, T, {d_model or 'D'}), jagged in T; got {tuple(x.shape)}")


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


def check_head_mask(
    head_mask: Tensor | None, batch: int, heads: int | None, layers: int | None = None
) -> None:
    """`heads` is None where an attention of the user's does not say how many it has."""
    if head_mask is None:
        return
    if not isinstance(head_mask, Tensor) or head_mask.dtype == torch.bool:
        raise TypeError(
            f"head_mask is a tensor of factors, 1 to keep a head and 0 to switch it off; "
            f"got {_kind(head_mask)}"
        )
    last = head_mask.shape[-1] if heads is None and head_mask.dim() else heads
    lead = () if layers is None else (layers,)
    shared, each = (*lead, last), (*lead, batch, last)
    if head_mask.shape != (each if head_mask.dim() == len(each) else shared):
        raise ValueError(
            f"head_mask must be {shared}, one factor a head, or {each} for each sequence; "
            f"got {(*head_mask.shape,)}"
        )


def check_attn_mask(attn_mask: object) -> None:
    if attn_mask is not None and not _is_dense(attn_mask, lambda x: x.dtype == torch.bool):
        raise TypeError(
            f"attn_mask must be a torch.bool tensor, True where a query may not see a key; got "
            f"{_kind(attn_mask)}. Pass a mask that is added to the scores as attn_bias=."
        )


def check_attn_bias(attn_bias: object) -> None:
    if attn_bias is not None and not _is_dense(attn_bias, Tensor.is_floating_point):
        raise TypeError(
            f"attn_bias must be a floating-point tensor, which is added to the scores; got "
            f"{_kind(attn_bias)}. Pass one that is True at hidden keys as attn_mask=."
        )


def with_four_dims(
    name: str, pairs: Tensor | None, layout: Layout, heads: int, device: torch.device
) -> Tensor | None:
    """A mask or a bias with an entry for each query and key, as (B or 1, H or 1, T, T)."""
    if pairs is None:
        return None
    batch, length, shape = layout.batch, layout.length, pairs.shape
    if pairs.dim() == 3:
        raise ValueError(
            f"{name} of three dimensions, {(*shape,)}, is ambiguous. Write {name}[:, None] if it "
            f"has one entry for each sequence, and {name}[None] if for each head."
        )
    if layout.jagged is not None and torch.compiler.is_compiling() and pairs.dim() > 1:
        internals.assume(shape[-1] == length)  # which is known only at run time
        internals.assume(shape[-2] == length)
    fits = pairs.dim() in (2, 4) and shape[-2] == length and shape[-1] == length
    if fits and pairs.dim() == 4:
        fits = (shape[0] == 1 or shape[0] == batch) and (shape[1] == 1 or shape[1] == heads)
    if not fits:
        raise ValueError(
            f"{name} must be (T, T) = {(length, length)}, or (B, H, T, T) = "
            f"{(batch, heads, length, length)} with 1 for B or H where it is the same for all; "
            f"got {(*shape,)}. Padding goes in padding_mask."
        )
    if pairs.device != device:
        raise ValueError(
            f"{name} is on {pairs.device} and the input on {device}; write `{name}.to(x.device)`"
        )
    return pairs if pairs.dim() == 4 else pairs[None, None]


def check_dtype(dtype: torch.dtype, weight: Tensor | None, matmuls: torch.dtype) -> None:
    """torch's own message for this mistake does not say which tensor has which dtype."""
    if weight is None or weight.dtype == dtype or matmuls != dtype:
        return
    if weight.dtype != torch.float32 or dtype.itemsize != 2:
        raise TypeError(f"x is {dtype} and the weights are {weight.dtype}; convert one of them")


def check_maps_fit(
    x: Tensor, layout: Layout, layers: Iterable[tuple[bool | Select, int | None]]
) -> None:
    """Refuse maps that outsize the memory. `layers` holds each layer's request and head count."""
    if torch.compiler.is_compiling() or type(x.values() if x.is_nested else x) is not Tensor:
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


def _is_dense(value: object, has_dtype: Callable[[Tensor], bool]) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and has_dtype(value)


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a nested tensor of {value.dtype}" if value.is_nested else str(value.dtype)
    return type(value).__name__
