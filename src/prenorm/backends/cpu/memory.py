"""Large buffers on huge pages.

Touching fresh memory from torch's allocator costs 0.44 ms a megabyte in page faults, as much as
the matmul that fills it at D = 256. NumPy asks Linux for huge pages, which cost 0.07 (Zen 4).
"""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

HUGE = 1 << 22  # bytes from which NumPy asks for huge pages

_SAME_SIZE = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if math.prod(shape) * dtype.itemsize < HUGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(shape, _SAME_SIZE[dtype.itemsize])).view(dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if math.prod(shape) * dtype.itemsize < HUGE:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.zeros(shape, _SAME_SIZE[dtype.itemsize])).view(dtype)


def sparse_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros of which most stay unwritten. On small pages, those are never given any memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < 8 * HUGE:  # the allocator reuses these, with no page faults at all
        return zeros(shape, dtype)
    pages = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), _SAME_SIZE[dtype.itemsize])
    return torch.from_numpy(pages.reshape(shape)).view(dtype)
