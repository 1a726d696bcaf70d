"""The tables that tell the kernels where each token is. With them, one kernel serves any layout."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.backends.cuda.packing import cuda_pack, cuda_unpack
from prenorm.layout import Layout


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
    queries: Rows
    keys: Rows

    def pack(self, x: Tensor) -> Tensor:
        assert self.index is not None
        return cuda_pack(x, self.index, self.keys.ranks, self.batch, self.length)

    def unpack(self, x: Tensor) -> Tensor:
        assert self.index is not None
        return cuda_unpack(x, self.index, self.keys.ranks, self.batch, self.length)


def lay_out(x: Tensor, mask: Tensor | None, skip_padding: bool, index: Tensor | None) -> CudaLayout:
    """Keys are packed if there is an `index`, and queries too if padding is skipped."""
    batch, length, _ = x.shape
    if mask is None:
        keys = _every_place(x)
    elif index is None:
        ranks = torch.arange(batch * length + 1, device=x.device)
        keys = Rows(ranks, ranks[:-1].masked_fill(mask.flatten(), -1), None)
    else:
        ranks = F.pad(mask.logical_not().flatten().cumsum(0), (1, 0))
        keys = Rows(ranks, index, ranks[::length].int())
    queries = keys if skip_padding or mask is None else _every_place(x)
    packed = skip_padding and index is not None
    return CudaLayout(batch, length, mask, skip_padding, index, packed, queries=queries, keys=keys)


def _every_place(x: Tensor) -> Rows:
    batch, length, _ = x.shape
    ranks = torch.arange(batch * length + 1, device=x.device)
    return Rows(ranks, ranks[:-1], ranks[::length].int())
