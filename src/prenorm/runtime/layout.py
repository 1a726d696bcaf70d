"""Where the tokens of one call are.

The *stream* is the tensor that runs from block to block. It is either padded, (B, T, ...), or
packed, (N, ...), with the N real tokens of all sequences one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels.operator import operator
from prenorm.maps.selection import take
from prenorm.runtime import internals


@dataclass(slots=True)
class Layout:
    """The shape and the padding of one call. Made once, and read by every block."""

    batch: int
    length: int
    padding: Tensor | None = None
    """(B, T), True at padding. None if every token is real, or if `offsets` says it all."""
    skip_padding: bool = False
    """Whether outputs and map rows are 0 at padding. This affects results; `packed` only speed."""
    indices: Tensor | None = None
    """(N,): `b * T + position` for each real token, in order. None if they were not looked for."""
    offsets: Tensor | None = None
    """(B + 1,): where each sequence starts in `indices`."""
    packed: bool = False
    """Whether the stream is packed."""
    given_mask: Tensor | None = None
    """The mask as it came, even if it marks no padding."""
    jagged: Tensor | None = None
    """The input, if that is a nested tensor. T is then the length of its longest sequence."""

    @classmethod
    def of_jagged(cls, x: Tensor) -> "Layout":
        nested: Any = x
        offsets, count = nested.offsets().to(torch.long, copy=True), nested.values().shape[0]
        length = _longest_length(offsets, count)
        tokens = torch.arange(count, device=x.device)
        sequences = torch.searchsorted(offsets, tokens, right=True) - 1
        indices = sequences * length + tokens - offsets[sequences]
        batch = offsets.shape[0] - 1
        return cls(batch, length, skip_padding=True, indices=indices, offsets=offsets, jagged=x)

    @property
    def mask(self) -> Tensor | None:
        """(B, T), True at padding. For a jagged input it is made only where it is needed."""
        if self.jagged is None or self.offsets is None:
            return self.padding
        positions = torch.arange(self.length, device=self.offsets.device)
        return positions >= self.offsets.diff().unsqueeze(1)

    def users_mask(self) -> Tensor | None:
        """The padding mask for a module of the user's."""
        return self.mask if self.given_mask is None else self.given_mask

    def find_tokens(self) -> None:
        """Fill in `indices` and `offsets`. This is the one step that waits for the device."""
        assert self.mask is not None
        if self.mask.is_cpu and type(self.mask) is Tensor and not torch.compiler.is_compiling():
            real = (~self.mask.numpy()).ravel().nonzero()[0]  # in a third of torch's time
            firsts = real.searchsorted(np.arange(self.batch + 1) * self.length)
            self.indices, self.offsets = torch.from_numpy(real), torch.from_numpy(firsts)
            return
        self.indices = (real_indices if torch.compiler.is_compiling() else _real_indices)(self.mask)
        starts = torch.arange(self.batch + 1, device=self.mask.device) * self.length
        self.offsets = torch.searchsorted(self.indices, starts)

    def is_empty(self) -> bool:
        return self.batch == 0 or self.length == 0

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> the stream."""
        return self.gather(x) if self.packed else x

    def unpack(self, x: Tensor) -> Tensor:
        """The stream -> (B, T, ...)."""
        return self.scatter(x) if self.packed else x

    def gather(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)."""
        assert self.indices is not None
        return x.flatten(0, 1).index_select(0, self.indices)

    def scatter(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...), zero at padding."""
        assert self.indices is not None
        # Indexed in two dimensions, so that the result is no view: FSDP2 needs that.
        padded = x.new_zeros(self.batch, self.length, *x.shape[1:])
        return padded.index_put_((self.indices // self.length, self.indices % self.length), x)

    def zero_padding(self, x: Tensor) -> Tensor:
        """(B, T, D) with zeros at padding, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return x
        return x.masked_fill(self.mask.unsqueeze(-1), 0)

    def zero_padded_queries(self, maps: Tensor, rows: Sequence[int] | None) -> Tensor:
        """(B, H, rows, T) with zeros for padded queries, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return maps
        padded = take(self.mask, 1, None if rows is None else list(rows))
        return maps.masked_fill(padded[:, None, :, None], 0)

    def per_position(self, table: Tensor) -> Tensor:
        """(T, ...) -> the entry for each token of the stream, ready to broadcast."""
        if not self.packed:
            return table
        assert self.indices is not None
        return table.index_select(0, self.indices % self.length)

    def per_sequence(self, table: Tensor) -> Tensor:
        """(B, ...) -> the entry for each token of the stream, ready to broadcast."""
        if not self.packed:
            return table.unsqueeze(1)
        assert self.indices is not None
        return table.index_select(0, self.indices // self.length)


def _real_indices(mask: Tensor) -> Tensor:
    return mask.logical_not().flatten().nonzero().flatten()


@operator(lambda mask: mask.new_empty(internals.unknown_size(), dtype=torch.long))
def real_indices(mask: Tensor) -> Tensor:
    """An operator, as `nonzero` would break a compiled graph."""
    return _real_indices(mask).clone()


def _longest_length(offsets: Tensor, count: int) -> int:
    if not torch.compiler.is_compiling():
        return _longest(offsets, count).shape[0]
    if not count:
        return 0
    length = longest(offsets, count).shape[0]
    internals.assume(length > 0)
    return length


def _longest(offsets: Tensor, count: int) -> Tensor:
    """An empty tensor, (T, 0), whose size is the length of the longest sequence."""
    lengths = F.pad(offsets.diff(), (0, 1))
    first, last, least, most = torch.stack([offsets[0], offsets[-1], *lengths.aminmax()]).tolist()
    if first != 0 or last != count or least < 0:
        raise ValueError(
            f"the offsets of a jagged x must rise from 0 to its {count} tokens; got {offsets}"
        )
    return offsets.new_empty(most, 0)


@operator(lambda offsets, count: offsets.new_empty(internals.unknown_size(), 0))
def longest(offsets: Tensor, count: int) -> Tensor:
    return _longest(offsets, count)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul on `x` runs: autocast's, if that is on."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype
