"""The tables that tell the kernels where each token is. With them, one kernel serves any layout."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from prenorm.kernels.cuda.packing import cuda_pack, cuda_unpack
from prenorm.kernels.cuda.tiles import Geometry
from prenorm.runtime.layout import Layout
from prenorm.window import Window


class Rows(NamedTuple):
    """How the rows of q, or of k and v, match the places `b * T + t` of the padded batch."""

    ranks: Tensor
    """(B T + 1,): the number of rows before each place."""
    places: Tensor
    """(rows,): the place of each row, or -1 for a row that is padding."""
    starts: Tensor | None
    """(B + 1,) of int32: the first row of each sequence. None if some rows are padding."""


@dataclass(slots=True, kw_only=True)
class CudaLayout(Layout):
    """Keys are packed if the real tokens were found, and queries too if the stream is."""

    queries: Rows
    keys: Rows

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "CudaLayout":
        places, offsets = layout.indices, layout.offsets
        ranks = torch.arange(layout.batch * layout.length + 1, device=device)
        starts = torch.arange(layout.batch + 1, device=device, dtype=torch.int32) * layout.length
        padded = every_place = Rows(ranks, ranks[:-1], starts)
        if not layout.packed and (mask := layout.mask) is not None:
            padded = Rows(ranks, ranks[:-1].masked_fill(mask.flatten(), -1), None)
        keys = padded
        if places is not None and offsets is not None:
            keys = Rows(torch.searchsorted(places, ranks), places, offsets.int())
        queries = keys if layout.packed else padded if layout.skip_padding else every_place
        shared = {name: getattr(layout, name) for name in _FIELDS}
        return cls(**shared, queries=queries, keys=keys)

    def gather(self, x: Tensor) -> Tensor:
        return cuda_pack(x, self.keys.places, self.keys.ranks, self.batch, self.length)

    def scatter(self, x: Tensor) -> Tensor:
        return cuda_unpack(x, self.keys.places, self.keys.ranks, self.batch, self.length)

    def key_rows(self, x: Tensor) -> Tensor:
        """Keys or values in the stream's layout -> the rows that `keys` describes."""
        if self.packed:
            return x
        return x.flatten(0, 1) if self.indices is None else self.gather(x)

    def geometry(self, window: Window | None) -> Geometry:
        before, after = (window.before, window.after) if window else (None, None)
        return Geometry(*self.queries[:2], *self.keys[:2], self.batch, self.length, before, after)


_FIELDS = [field.name for field in fields(Layout)]
