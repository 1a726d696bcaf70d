"""A program: the kernels' records, with sizes and addresses left open until it runs."""

import itertools
import struct
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from prenorm.kernels.cpu import library, memory, openmp
from prenorm.kernels.cpu.graph import DTYPES, PACKED, PADDED, Shape
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.native.records import Matrix

KEPT_BYTES = 1 << 26  # the most working memory that a thread keeps from one call to the next
ALIGNMENT = 64  # tokens, so that each buffer in an arena starts a cache line


class Sizes(NamedTuple):
    """What a program learns from the layout. The tensors are contiguous int64."""

    batch: int
    length: int
    indices: Tensor | None
    offsets: Tensor | None

    def by_name(self) -> dict[str, int]:
        padded = self.batch * self.length
        real = padded if self.indices is None else self.indices.shape[0]
        return {
            "batch": self.batch,
            "length": self.length,
            "padded": padded,
            "real": real,
            "area": self.length * self.length,
            "distances": 2 * self.length - 1,
            "padded_runs": (padded + records.NORM_ROWS - 1) // records.NORM_ROWS,
            "padded_capacity": (padded + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT,
            "real_capacity": (real + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT,
            "real_runs": (real + records.NORM_ROWS - 1) // records.NORM_ROWS,
        }


_VARIABLES = (*Sizes(0, 0, None, None).by_name(), "indices", "offsets", "arena")


@dataclass(frozen=True)
class Word:
    """constant + factor * variable, for a variable that is a name or the address of a buffer."""

    variable: "str | Buffer"
    factor: int = 1
    constant: int = 0

    def __add__(self, number: int) -> "Word":
        return Word(self.variable, self.factor, self.constant + number)

    def __mul__(self, number: int) -> "Word":
        return Word(self.variable, self.factor * number, self.constant * number)


def size(entry: int | str) -> Any:
    """An entry of a shape, for a record."""
    return Word(entry) if isinstance(entry, str) else entry


@dataclass(frozen=True, eq=False)
class Buffer:
    """A contiguous tensor that a program reads or writes."""

    shape: Shape
    dtype: int
    zeroed: bool = False
    sparse: bool = False
    """Whether only the rows of real tokens are written."""

    @property
    def address(self) -> Any:
        return Word(self)

    @property
    def grows_with_tokens(self) -> bool:
        return self.shape[:-1] in (PACKED, PADDED, ("real_runs",), ("padded_runs",))

    def allocate(self, names: dict[str, int]) -> Tensor:
        shape, dtype = _resolve(self.shape, names), DTYPES[self.dtype]
        if not self.zeroed:
            return memory.empty(shape, dtype)
        return memory.zeros(
            shape, dtype, sparse=self.sparse and 2 * names["real"] < names["padded"]
        )

    def matrix(self) -> Matrix:
        """With all but the last dimension as rows."""
        lead, columns = self.shape[:-1], size(self.shape[-1])
        rows: Any = Word("padded") if lead == PADDED else size(lead[0]) if lead else 1
        for more in () if lead == PADDED else lead[1:]:
            rows *= more
        return Matrix(
            self.address, rows, columns, columns * DTYPES[self.dtype].itemsize, self.dtype
        )


def columns_of(matrix: Matrix, start: int, count: int) -> Matrix:
    address = matrix.address + start * DTYPES[matrix.dtype].itemsize
    return matrix._replace(address=address, columns=count)


def buffers_in(step: Any) -> Iterator[Buffer]:
    for word in _words(step):
        if isinstance(word, Word) and isinstance(word.variable, Buffer):
            yield word.variable


def _words(record: Any) -> Iterator[Word | int]:
    for hint, field in zip(get_type_hints(type(record)).values(), record, strict=True):
        if isinstance(field, tuple):
            yield from _words(field)
        elif hint is float:
            yield struct.unpack("q", struct.pack("d", field))[0]
        else:
            yield field


class Slab:
    """Buffers side by side in one tensor: one allocation, and large enough for huge pages."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        starts = [0, *itertools.accumulate(map(_bytes_a_token, buffers))]
        self.places, self.capacity = dict(zip(buffers, starts, strict=False)), _capacity(buffers)
        self.buffer = Buffer((self.capacity, starts[-1]), records.BYTE)


def _capacity(buffers: Iterable[Buffer]) -> str:
    """The name of the number of tokens for which these need room."""
    packed = all(buffer.shape[0] in ("real", "real_runs") for buffer in buffers)
    return "real_capacity" if packed else "padded_capacity"


class Program:
    """Steps that read `given` buffers and fill `results`. All others lie in one arena."""

    def __init__(
        self, steps: Sequence[Any], given: Sequence[Buffer], results: Sequence[Buffer], slab: Slab
    ) -> None:
        self.results, self.steps = results, len(steps)
        names = *_VARIABLES, *given, *results
        variables = {name: index for index, name in enumerate(names)}
        places, self.bytes_a_token = _place(steps, {*variables, *slab.places})
        self.capacity = _capacity(places)
        homes: dict[Buffer, Any] = dict.fromkeys(places, ("arena", self.capacity))
        homes |= dict.fromkeys(slab.places, (slab.buffer, slab.capacity))
        places |= slab.places
        self.table = array("q")
        for step in steps:
            words = list(_words(step))
            assert 8 * len(words) <= records.RECORD_BYTES
            self.table.extend((records.KERNELS.index(type(step)), len(words), 0, 0, 0))
            for word in words:
                if not isinstance(word, Word):
                    self.table.extend((word, 0, 0, 0, 0))
                elif isinstance(word.variable, Buffer) and word.variable in places:
                    home, tokens = (variables[name] for name in homes[word.variable])
                    self.table.extend((word.constant, 1, home, places[word.variable], tokens))
                else:
                    self.table.extend((word.constant, word.factor, variables[word.variable], 0, 0))
        self.scratch_bytes = records.RECORD_BYTES + max([0, *map(records.scratch_bytes, steps)])
        self.counter_stride = 8 * len(steps) + 128  # so that no two rows share a cache line

    def placeholders(self, sizes: Sizes, like: Tensor) -> list[Tensor]:
        """The results, unfilled, for the compiler."""
        names = sizes.by_name()
        return [
            like.new_empty(_resolve(b.shape, names), dtype=DTYPES[b.dtype]) for b in self.results
        ]

    def run(self, addresses: Sequence[int], sizes: Sizes) -> list[Tensor]:
        """The caller holds on to the tensors at these addresses."""
        names, threads = sizes.by_name(), openmp.team_size()
        results = [buffer.allocate(names) for buffer in self.results]
        scratch_bytes = threads * self.scratch_bytes
        workspace = _workspace(
            scratch_bytes + names[self.capacity] * self.bytes_a_token, scratch_bytes
        )
        scratch = workspace.data_ptr()
        layout = [0 if x is None else x.data_ptr() for x in (sizes.indices, sizes.offsets)]
        outputs = [result.data_ptr() for result in results]
        variables = array(
            "q", [*names.values(), *layout, scratch + scratch_bytes, *addresses, *outputs]
        )
        counters = array("q", bytes((1 + threads) * self.counter_stride))
        launch = records.Launch(
            program=self.table.buffer_info()[0],
            steps=self.steps,
            variables=variables.buffer_info()[0],
            counters=counters.buffer_info()[0],
            counter_stride=self.counter_stride,
            threads=threads,
            scratch=scratch,
            scratch_bytes=self.scratch_bytes,
        )
        words = array("q", launch)
        openmp.run_on_team(library.entry(), words.buffer_info()[0], threads)
        return results


def _resolve(shape: Shape, names: dict[str, int]) -> list[int]:
    return [names[entry] if isinstance(entry, str) else entry for entry in shape]


def _place(steps: Sequence[Any], external: set[Any]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts in the arena, and the arena's size, both in bytes a token.

    A buffer takes the lowest gap that is free from its first use to its last.
    """
    uses = [[buffer for buffer in buffers_in(step) if buffer not in external] for step in steps]
    last = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    extents: dict[Buffer, tuple[int, int]] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in extents:
                continue
            start, need = 0, _bytes_a_token(buffer)
            for low, high in sorted(extents[b] for b in extents if last[b] >= index):
                if low - start >= need:
                    break
                start = high
            extents[buffer] = start, start + need
    end = max([0, *(high for _, high in extents.values())])
    return {buffer: low for buffer, (low, _) in extents.items()}, end


def _bytes_a_token(buffer: Buffer) -> int:
    lead, width = buffer.shape[:-1], buffer.shape[-1]
    assert isinstance(width, int) and buffer.grows_with_tokens and not buffer.zeroed
    row = width * DTYPES[buffer.dtype].itemsize
    return row if lead in (PACKED, PADDED) else -(-row // records.NORM_ROWS)


_kept = threading.local()


def release_workspace() -> None:
    _kept.workspace = None


def _workspace(size: int, scratch: int) -> Tensor:
    """Scratch memory and the arena. Fresh memory costs page faults, so a small one is kept."""
    workspace: Tensor | None = getattr(_kept, "workspace", None)
    if workspace is None or workspace.numel() < size:
        del workspace
        release_workspace()
        if size > scratch + KEPT_BYTES:
            return memory.empty((size,), torch.uint8)
        workspace = _kept.workspace = memory.empty(
            (scratch + min(2 * (size - scratch), KEPT_BYTES),), torch.uint8
        )
    return workspace
