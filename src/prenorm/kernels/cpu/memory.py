"""Large tensors on huge pages. They come from torch's allocator, so they are ordinary tensors.

Touching fresh memory costs 0.28 ms a megabyte in page faults, as much as the matmul that fills it
at D = 256. On huge pages it costs 0.03 (Zen 5).
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE = 1 << 22  # bytes from which huge pages are asked for


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= HUGE:
        _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def zeros(shape: Sequence[int], dtype: torch.dtype, sparse: bool) -> Tensor:
    """If `sparse`, most stay unwritten: on small pages, those are never given any memory."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu") if sparse else empty(shape, dtype)
    # The allocator reuses smaller blocks, with no page faults at all.
    large = sys.platform == "linux" and tensor.nbytes >= 8 * HUGE
    if not (large and _advise(tensor, mmap.MADV_DONTNEED)):  # a page that is dropped reads as zeros
        return tensor.zero_()
    flat, edge = tensor.view(-1), mmap.PAGESIZE // dtype.itemsize
    flat[:edge] = flat[-edge:] = 0
    return tensor


def _advise(tensor: Tensor, advice: int) -> bool:
    """`madvise` on the whole pages inside the tensor. Returns whether Linux took the advice."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    return not _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)
