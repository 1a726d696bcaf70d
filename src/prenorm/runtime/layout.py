"""Where the tokens of one call are.

The *stream* is the tensor that runs from block to block. It is either padded, (B, T, ...), or
packed, (N, ...), with the N real tokens of all sequences one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prenorm.kernels.operator import operator
from prenorm.runtime import internals


@dataclass(slots=True)
class Layout:
    """The shape and the padding of one call. Made once, and read by every block."""

    batch: int
    length: int
    mask: Tensor | None = None
    """(B, T), True at padding. None if every token is real."""
    skip_padding: bool = False
    """Whether outputs and map rows are zero at padding. This fixes values; `packed` never does."""
    places: Tensor | None = None
    """(N,): `b * T + position` for each real token, in order. None if they were not looked for."""
    offsets: Tensor | None = None
    """(B + 1,): where each sequence starts in `places`."""
    packed: bool = False
    """Whether the stream is packed."""
    given_mask: Tensor | None = None
    """For the user's own modules: the mask as it came, even if it marks no padding."""

    def find_tokens(self) -> None:
        """Fill in `places` and `offsets`. This is the one step that waits for the device."""
        assert self.mask is not None
        self.places = (real_places if torch.compiler.is_compiling() else _real_places)(self.mask)
        starts = torch.arange(self.batch + 1, device=self.mask.device) * self.length
        self.offsets = torch.searchsorted(self.places, starts)

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> the stream."""
        if not self.packed:
            return x
        assert self.places is not None
        return x.flatten(0, 1).index_select(0, self.places)

    def unpack(self, x: Tensor) -> Tensor:
        """The stream -> (B, T, ...). Tokens that it does not hold are zero."""
        if not self.packed:
            return x
        assert self.places is not None
        # Indexed in two dimensions, so that the result is no view: FSDP2 needs that.
        padded = x.new_zeros(self.batch, self.length, *x.shape[1:])
        return padded.index_put_((self.places // self.length, self.places % self.length), x)

    def zero_padding(self, x: Tensor) -> Tensor:
        """(B, T, D) with zeros at padding, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return x
        return x.masked_fill(self.mask.unsqueeze(-1), 0)

    def zero_padded_queries(self, maps: Tensor, rows: Sequence[int] | None) -> Tensor:
        """(B, H, rows, T) with zeros for padded queries, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return maps
        padded = self.mask if rows is None else self.mask[:, list(rows)]
        return maps.masked_fill(padded[:, None, :, None], 0)

    def per_position(self, table: Tensor) -> Tensor:
        """(T, ...) -> the entry for each token of the stream, ready to broadcast."""
        if not self.packed:
            return table
        assert self.places is not None
        return table.index_select(0, self.places % self.length)

    def per_sequence(self, table: Tensor) -> Tensor:
        """(B, ...) -> the entry for each token of the stream, ready to broadcast."""
        if not self.packed:
            return table.unsqueeze(1)
        assert self.places is not None
        return table.index_select(0, self.places // self.length)


def _real_places(mask: Tensor) -> Tensor:
    return mask.logical_not().flatten().nonzero().flatten()


@operator(lambda mask: mask.new_empty(internals.unknown_size(), dtype=torch.long))
def real_places(mask: Tensor) -> Tensor:
    """An operator, as `nonzero` would break a compiled graph."""
    return _real_places(mask).clone()


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul on `x` runs: autocast's, if that is on."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype
