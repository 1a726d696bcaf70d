"""Cuts a batch's attention into tiles that hold next to no padding.

A long sequence gets tiles of its own, which are views of q, k and v, each small enough for the
cache. Short sequences of similar length are gathered into one tile, because a tile costs some
tens of microseconds however small it is. The plan is made in NumPy, once for each mask.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.window import Window

Integers = npt.NDArray[np.intp]

# Measured on two cores of a Zen 4. Dropout draws follow the tiles, so none depends on the threads.
SCORES = 1 << 20  # scores in one tile
_LEAST_QUERIES = 128  # queries in a tile of a long sequence, and all the queries under a window
_WASTE = 1 << 20  # multiply-adds on filler that are worth one tile less
_ALONE = 1 << 14  # elements in a sequence's keys, from which gathering costs more than a tile
_LANES = 16  # softmax is 30 times slower on a row that is shorter than one vector


class Problem(NamedTuple):
    """All that a plan depends on."""

    mask: bytes | None
    batch: int
    length: int
    heads: int
    head_size: int
    packed_queries: bool
    packed_keys: bool
    skip_padding: bool
    window: Window | None
    scores: int


class Span(NamedTuple):
    """The queries, or the keys, of a tile: `size` tokens from each of n `sequences`."""

    sequences: int
    size: int
    positions: slice | Tensor
    """Their positions in the padded input: the same run for all, or (n, size)."""
    rows: tuple[int, int] | Tensor
    """Their rows in q or k: the first, and the step between sequences; or each of them."""
    filler: Tensor | None = None
    """(n, size): True at slots that only square the tile off. These repeat a real token."""
    slots: Tensor | None = None
    """The flat numbers of the other slots."""

    def read(self, x: Tensor, heads: slice) -> Tensor:
        """(rows, H, d) -> (n, heads, size, d)."""
        if isinstance(self.rows, Tensor):
            gathered = x[:, heads].index_select(0, self.rows)
            return gathered.view(self.sequences, self.size, -1, x.shape[2]).transpose(1, 2)
        first, step = self.rows
        row, head, element = x.stride()
        return x.as_strided(
            (self.sequences, heads.stop - heads.start, self.size, x.shape[2]),
            (step * row, head, row, element),
            x.storage_offset() + first * row + heads.start * head,
        )

    def write(self, x: Tensor, heads: slice, values: Tensor, add: bool = False) -> None:
        """The reverse of `read`. `values` may have its first two dimensions merged."""
        values = values.view(self.sequences, -1, *values.shape[-2:])
        if not isinstance(self.rows, Tensor):
            target = self.read(x, heads)
            target.add_(values) if add else target.copy_(values)
            return
        rows, values = self.rows, values.transpose(1, 2).flatten(0, 1).to(x.dtype)
        if self.slots is not None:
            rows, values = rows[self.slots], values.index_select(0, self.slots)
        x[:, heads].index_put_((rows,), values, accumulate=add)

    def position_table(self) -> Tensor:
        """(1 or n, size)."""
        return _numbers(self.positions).view(-1, self.size)


class Tile(NamedTuple):
    sequences: slice | Tensor
    heads: slice
    queries: Span
    keys: Span
    shares_keys: bool = False
    """Whether other tiles use the same keys, so that their gradients add up."""

    @property
    def scores(self) -> int:
        heads: int = self.heads.stop - self.heads.start
        return self.keys.sequences * heads * self.queries.size * self.keys.size

    def write_maps(self, maps: Tensor, values: Tensor) -> None:
        """Put (n, heads, R, C) in its place in (B, H, T, T)."""
        values = values[..., : maps.shape[3]].to(maps.dtype)
        if box := self._box():
            maps[box] = values
        else:
            maps.view(-1).scatter_(0, self._offsets(maps).flatten(), values.flatten())

    def read_maps(self, maps: Tensor) -> Tensor:
        values = maps[box] if (box := self._box()) else maps.take(self._offsets(maps))
        beyond = self.keys.size - values.shape[3]
        return F.pad(values, (0, beyond)) if beyond else values

    def view_of(self, maps: Tensor) -> Tensor | None:
        """The tile's part of the maps, if that is one piece of memory."""
        box = self._box() if isinstance(self.sequences, slice) else None
        return maps[box] if box and maps[box].is_contiguous() else None

    def _box(self) -> tuple[slice | Tensor, ...] | None:
        """The tile's index in the maps, unless its positions have holes."""
        rows, columns = self.queries.positions, self.keys.positions
        if isinstance(rows, slice) and isinstance(columns, slice):
            return self.sequences, self.heads, rows, columns
        return None

    def _offsets(self, maps: Tensor) -> Tensor:
        _, heads, length, _ = maps.shape
        planes = _numbers(self.sequences)[:, None] * heads + _numbers(self.heads)
        rows = planes[:, :, None] * length + self.queries.position_table()[:, None, :]
        return rows[..., None] * length + self.keys.position_table()[:, None, None, :length]


def _numbers(part: slice | Tensor) -> Tensor:
    return torch.arange(part.start, part.stop, device="cpu") if isinstance(part, slice) else part


@functools.lru_cache(maxsize=4)  # keyed on the mask's content: every layer asks, and the backward
def plan(problem: Problem) -> list[Tile]:
    """Tiles that cover each pair of a query and a real key in its reach, once."""
    if not problem.batch or not problem.length:
        return []
    return list(_Planner(problem).tiles())


class _Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        shape = problem.batch, problem.length
        if problem.mask is None:
            self.real: npt.NDArray[np.bool_] = np.broadcast_to(True, shape)
        else:
            self.real = ~np.frombuffer(problem.mask, np.bool_).reshape(shape)
        self.lengths: Integers = self.real.sum(1)
        self.starts = self.lengths.cumsum() - self.lengths
        self.everywhere = np.arange(problem.length)

    def tiles(self) -> Iterator[Tile]:
        problem = self.problem
        if problem.mask is None:
            reach = (
                problem.length if problem.window is None else min(problem.length, _LEAST_QUERIES)
            )
            count = max(1, problem.scores // (problem.heads * reach * problem.length))
            for first in range(0, problem.batch, count):
                yield from self.run(first, min(count, problem.batch - first))
            return
        order = np.argsort(-self.lengths, kind="stable")[: np.count_nonzero(self.lengths)]
        lengths, done = self.lengths[order].tolist(), 0
        while done < len(order):
            count = self.group_size(lengths, done)
            if count == 1:
                yield from self.run(int(order[done]), 1)
            else:
                yield self.group(order[done : done + count], lengths[done])
            done += count

    def group_size(self, lengths: list[int], first: int) -> int:
        """How many sequences share a tile with the one at `first`. `lengths` is descending."""
        problem, longest = self.problem, lengths[first]
        width = problem.heads * problem.head_size
        queries = longest if problem.skip_padding else problem.length
        if (queries + longest) * width >= 2 * _ALONE:
            return 1
        most = min(problem.scores, SCORES) // (problem.heads * queries * max(longest, _LANES))
        count = waste = 0
        for length in lengths[first : first + most]:
            waste += (
                queries * longest - (length if problem.skip_padding else queries) * length
            ) * width
            if waste > _WASTE:
                break
            count += 1
        return max(count, 1)

    def run(self, first: int, count: int) -> Iterator[Tile]:
        """The tiles of one sequence, or of neighbours that have no padding."""
        problem, window = self.problem, self.problem.window
        keys = self.real[first].nonzero()[0]
        queries = keys if problem.skip_padding else self.everywhere
        step = _LEAST_QUERIES if window else max(_LEAST_QUERIES, problem.scores // (2 * len(keys)))
        step = _evenly(len(queries), step)
        for start in range(0, len(queries), step):
            chunk, low, high = queries[start : start + step], 0, len(keys)
            if window and window.before is not None:
                low = int(keys.searchsorted(chunk[0] - window.before))
            if window and window.after is not None:
                high = int(keys.searchsorted(chunk[-1] + window.after, side="right"))
            if low == high:
                continue
            spans = (
                self.run_span(first, count, chunk, start, problem.packed_queries),
                self.run_span(first, count, keys[low:high], low, problem.packed_keys),
            )
            pairs = max(1, problem.scores // (2 * count * len(chunk) * (high - low)))
            for head in range(0, problem.heads, 2 * pairs):  # an even number splits over threads
                heads = slice(head, min(head + 2 * pairs, problem.heads))
                yield Tile(slice(first, first + count), heads, *spans, step < len(queries))

    def run_span(
        self, first: int, count: int, positions: Integers, rank: int, packed: bool
    ) -> Span:
        """`rank` counts the real tokens of the sequence that come before `positions`."""
        size, start, length = len(positions), int(positions[0]), self.problem.length
        unbroken = int(positions[-1]) == start + size - 1
        where = slice(start, start + size) if unbroken else torch.from_numpy(positions[None])
        if packed:
            return Span(count, size, where, (int(self.starts[first]) + rank, length))
        if unbroken:
            return Span(count, size, where, (first * length + start, length))
        return Span(count, size, where, torch.from_numpy(first * length + positions))

    def group(self, sequences: Integers, longest: int) -> Tile:
        problem, real = self.problem, self.real[sequences]
        # Keys come in whole vectors, even if that takes positions past the end of a short input.
        wide = (
            real
            if problem.length >= _LANES
            else np.pad(real, ((0, 0), (0, _LANES - problem.length)))
        )
        size = min(-(-longest // _LANES) * _LANES, wide.shape[1])
        keys = self.group_span(sequences, wide, size, problem.packed_keys)
        if not problem.skip_padding:
            queries = self.group_span(sequences, np.ones_like(real), problem.length, False)
        elif size == longest and problem.packed_queries == problem.packed_keys:
            queries = keys
        else:
            queries = self.group_span(sequences, real, longest, problem.packed_queries)
        return Tile(torch.from_numpy(sequences), slice(0, problem.heads), queries, keys)

    def group_span(
        self, sequences: Integers, real: npt.NDArray[np.bool_], size: int, packed: bool
    ) -> Span:
        """The real tokens of each sequence, and as many of its padded positions as fill it up."""
        count, length = real.shape
        used = np.flatnonzero(real.any(0))
        where: slice | Tensor
        if used[-1] - used[0] < size:  # padding on one side: a single run of positions holds them
            start = min(int(used[0]), length - size)
            where = slice(start, start + size)
            positions, is_real = np.arange(start, start + size), real[:, where]
        else:
            positions = np.argsort(~real, axis=1, kind="stable")[:, :size]
            where, is_real = torch.from_numpy(positions), np.take_along_axis(real, positions, 1)
        if packed:
            rows = self.starts[sequences, None] + np.maximum(is_real.cumsum(1) - 1, 0)
        else:
            rows = np.where(is_real, positions, real.argmax(1)[:, None])
            rows += sequences[:, None] * self.problem.length
        span = Span(count, size, where, torch.from_numpy(rows.ravel()))
        if is_real.all():
            return span
        slots = np.flatnonzero(is_real)
        return span._replace(filler=torch.from_numpy(~is_real), slots=torch.from_numpy(slots))


def _evenly(total: int, most: int) -> int:
    """The step that cuts `total` into the fewest pieces of at most `most`, all about equal."""
    return -(-total // -(-total // most))
