"""`Select`: which attention maps a call returns."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prenorm.runtime import internals

Indices = list[int] | slice | None  # None stands for all


@dataclass(frozen=True)
class Select:
    """A value for `need_weights` that asks for part of the maps. Only that part is computed.

    Each map is `(B, heads, rows, T)`. Indices may be negative, and come back in the order given.

    Args:
        layers: the layers of an encoder; the others give `None`. A lone block is layer 0.
        heads: the heads of each of those layers.
        rows: the queries, as positions in the padded input.
        average_heads: return the mean of the chosen heads, as one head.
    """

    layers: Sequence[int] | None = None
    heads: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    average_heads: bool = False

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "rows"):
            object.__setattr__(self, name, _as_indices(name, getattr(self, name)))
        if self.average_heads and self.heads == ():
            raise ValueError("average_heads needs at least one head; got heads=[]")


internals.register_constant(Select)


class MapSlice(NamedTuple):
    """A `Select` for one layer, with its indices checked and made non-negative."""

    heads: list[int] | None = None
    rows: list[int] | None = None
    average: bool = False
    given_rows: Sequence[int] | None = None
    """As they came, for a call of another length."""

    @property
    def whole(self) -> bool:
        return self.heads is None and self.rows is None and not self.average

    def shape(self, batch: int, heads: int, length: int) -> tuple[int, int, int, int]:
        heads = heads if self.heads is None else len(self.heads)
        rows = length if self.rows is None else len(self.rows)
        return batch, 1 if self.average else heads, rows, length

    def of(self, maps: Tensor) -> Tensor:
        """This part of whole (B, H, T, T) maps."""
        maps = take(take(maps, 2, self.rows), 1, self.heads)
        return maps.mean(1, keepdim=True) if self.average else maps


def take(x: Tensor, dim: int, indices: Indices) -> Tensor:
    if indices is None:
        return x
    if isinstance(indices, slice):
        return x.narrow(dim, indices.start, indices.stop - indices.start)
    # A copy from pinned memory does not wait for the device. No graph may keep its address, though.
    eager = not torch.compiler.is_compiling() and type(x) in internals.PLAIN_TENSORS
    if eager and x.is_cuda and not torch.cuda.is_current_stream_capturing():
        pinned = torch.tensor(indices, dtype=torch.long, device="cpu", pin_memory=True)
        return x.index_select(dim, pinned.to(x.device, non_blocking=True))
    return x.index_select(dim, torch.tensor(indices, dtype=torch.long, device=x.device))


def per_layer(need_weights: bool | Select, count: int) -> list[bool | Select]:
    """What to ask of each of `count` layers."""
    if isinstance(need_weights, bool):
        return [need_weights] * count
    if not isinstance(need_weights, Select):
        raise TypeError(f"need_weights is True, False or a Select; got {need_weights!r}")
    layers = resolve_indices("layers", need_weights.layers, count)
    each = Select(None, need_weights.heads, need_weights.rows, need_weights.average_heads)
    if layers is None:
        return [each] * count
    # Not `in`: with dynamic=True the indices are symbolic, and torch.compile then finds none.
    return [each if any(layer == i for i in layers) else False for layer in range(count)]


def resolve(need_weights: bool | Select, heads: int, length: int) -> MapSlice | None:
    """What one layer is to compute; `None` for no maps."""
    asked = need_weights if isinstance(need_weights, bool) else per_layer(need_weights, 1)[0]
    if isinstance(asked, bool):
        return MapSlice() if asked else None
    return MapSlice(
        resolve_indices("heads", asked.heads, heads),
        resolve_indices("rows", asked.rows, length),
        asked.average_heads,
        asked.rows,
    )


def _as_indices(name: str, given: Sequence[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        values = list(given.tolist() if isinstance(given, Tensor) else given)
        if not any(isinstance(value, bool) for value in values):
            return tuple([operator.index(value) for value in values])
    except TypeError:
        pass
    raise TypeError(f"{name} is a list of integers, such as [0, -1], or None; got {given!r}")


def resolve_indices(name: str, indices: Sequence[int] | None, size: int) -> list[int] | None:
    if indices is None:
        return None
    for index in indices:
        if torch.compiler.is_compiling():  # a jagged input's length is known only at run time
            internals.assume(index < size if index >= 0 else -size <= index)
        elif not -size <= index < size:
            raise IndexError(
                f"Select: {index} is not in the range of {name}, {-size} to {size - 1}"
            )
    return [index + size if index < 0 else index for index in indices]
