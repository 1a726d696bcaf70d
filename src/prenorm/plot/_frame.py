"""Decides which rows and columns of a map are shown, and what they are called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ._inputs import Floats, as_floats, check_index
from ._text import visible

Rows: TypeAlias = Sequence[int] | Sequence[str]


@dataclass(frozen=True)
class Frame:
    """Indices into a map's last two axes, with a label for each."""

    rows: list[int]
    columns: list[int]
    row_labels: list[str]
    column_labels: list[str]

    def crop(self, maps: Tensor) -> Floats:
        return as_floats(maps[..., self.rows, :][..., self.columns])


def find_frame(
    layers: Sequence[Tensor], tokens: Sequence[str] | None, mask: Tensor | None, rows: Rows | None
) -> Frame:
    """The frame that the (H, rows, T) `layers` of one sequence share."""
    height, length = layers[0].shape[1:]
    if isinstance(tokens, str):
        raise TypeError("tokens must be a list of labels, one for each position; got one string")
    if rows is not None and len(rows) != height:
        raise ValueError(f"got {len(rows)} entries in rows for a map of {height} rows")
    if rows is None and height == length:
        rows = range(length)
    positions = _positions(rows, length)

    if mask is not None:
        real = ~mask
    elif tokens is not None and len(tokens) < length:
        real = _attended(layers)  # the count of tokens must confirm it
        if positions and len(set(positions)) == length and real.sum() != len(tokens):
            real = _real(layers, positions)
    elif positions and len(set(positions)) == length:
        real = _real(layers, positions)
    else:
        real = torch.ones(length, dtype=torch.bool)
    columns = real.nonzero().flatten().tolist()
    if not columns:
        raise ValueError(f"nothing to draw: all {length} positions are padding")
    labels = _label_columns(tokens, columns, length)

    if positions is None:
        names = [f"row {i}" for i in range(height)] if rows is None else rows
        return Frame(list(range(height)), columns, [*map(visible, names)], [*labels.values()])
    kept = [i for i, position in enumerate(positions) if position in labels]
    if not kept:
        raise ValueError(f"nothing to draw: rows {positions} are all padding")
    return Frame(kept, columns, [labels[positions[i]] for i in kept], [*labels.values()])


def _positions(rows: Rows | None, length: int) -> list[int] | None:
    """Where each row's query stands in the input, if `rows` says so."""
    if rows is None or any(isinstance(row, str) for row in rows):
        return None
    return [check_index(int(row), length, "row") for row in rows]


def _real(layers: Sequence[Tensor], positions: list[int]) -> Tensor:
    """(T,), False where maps that hold every query show padding.

    A causal or windowed key is still seen by its own query, so an empty column is padding, unless
    its weights have underflowed. Then the row decides: that of a real token is never empty.
    """
    seen = _attended(layers)
    if seen.all():
        return seen
    asks, sees_itself = torch.zeros_like(seen), torch.zeros_like(seen)
    for head in (head for layer in layers for head in layer):
        asks[positions] |= (head != 0).any(1).cpu()
        sees_itself[positions] |= (head[range(len(head)), positions] != 0).cpu()
    underflows, padding_has_empty_rows = (seen & ~sees_itself).any(), (~seen & ~asks).any()
    return seen | asks if underflows or padding_has_empty_rows else seen


def _attended(layers: Sequence[Tensor]) -> Tensor:
    """(T,), True at the columns that hold anything but zeros."""
    seen = torch.zeros(layers[0].shape[-1], dtype=torch.bool)
    for head in (head for layer in layers for head in layer):
        seen |= (head != 0).any(0).cpu()
        if seen.all():
            break
    return seen


def _label_columns(tokens: Sequence[str] | None, columns: list[int], length: int) -> dict[int, str]:
    if tokens is None:
        return {column: str(column) for column in columns}
    if len(tokens) == length:
        return {column: visible(tokens[column]) for column in columns}
    if len(tokens) == len(columns):
        return {column: visible(token) for column, token in zip(columns, tokens, strict=True)}
    raise ValueError(
        f"got {len(tokens)} tokens for {length} positions, of which {len(columns)} look real. Give"
        " a token for every position or every real one; padding_mask= says which are real"
    )
