"""Where the tokens of one call are: padded `(B, T, ...)`, or packed `(N, ...)`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class Layout:
    """The shape and the padding of one call. Built once, and read by every block."""

    batch: int
    length: int
    mask: Tensor | None
    """(B, T), True at padding. None if every token is real."""
    skip_padding: bool
    """Whether outputs and map rows are zero at padding. This fixes values; `packed` never does."""
    index: Tensor | None = None
    """(N,): `b * T + t` for each real token, in order. None where packing would not pay."""
    packed: bool = False
    """Whether the residual stream is (N, D)."""
    spare: int = 0
    """How many entries at the end of `index` only round N up. Their rows are thrown away."""

    def enter(self, x: Tensor) -> Tensor:
        """The caller's (B, T, D) -> the stream, with nothing harmful left in its padding."""
        if self.mask is None:
            return x
        if self.packed:
            return self.pack(x)
        if self.skip_padding:
            return self.blank(x)
        size = torch.linalg.vector_norm(x.detach(), dim=-1).to(compute_dtype(x))
        return x.masked_fill((self.mask & ~size.isfinite()).unsqueeze(-1), 0)

    def leave(self, x: Tensor) -> Tensor:
        """The stream -> the caller's (B, T, D)."""
        return self.unpack(x) if self.packed else self.blank(x)

    def blank(self, x: Tensor) -> Tensor:
        """(B, T, D) with zeros at padding, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return x
        return x.masked_fill(self.mask.unsqueeze(-1), 0)

    def blank_rows(self, maps: Tensor, rows: Sequence[int] | None) -> Tensor:
        """(B, H, rows, T) with zeros for padded queries, if padding is skipped."""
        if self.mask is None or not self.skip_padding:
            return maps
        padded = self.mask if rows is None else self.mask[:, list(rows)]
        return maps.masked_fill(padded[:, None, :, None], 0)

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)."""
        assert self.index is not None
        return x.flatten(0, 1).index_select(0, self.index)

    def unpack(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...), zero at padding."""
        assert self.index is not None
        index = self.index
        if self.spare:
            index, x = index[: -self.spare], x[: -self.spare]
        # Indexed in two dimensions, so that the result is no view: FSDP2 needs that.
        padded = x.new_zeros(self.batch, self.length, *x.shape[1:])
        return padded.index_put_((index // self.length, index % self.length), x)

    def per_position(self, table: Tensor, packed: bool) -> Tensor:
        """(T, ...) -> the entry for each token, ready to broadcast."""
        if not packed:
            return table
        assert self.index is not None
        return table.index_select(0, self.index % self.length)

    def per_sequence(self, table: Tensor) -> Tensor:
        """(B,) -> the entry for each token of the stream, ready to broadcast."""
        if not self.packed:
            return table[:, None, None]
        assert self.index is not None
        return table.index_select(0, self.index // self.length)[:, None]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul on `x` runs: autocast's, if that is on."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype
