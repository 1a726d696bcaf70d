"""The table of cosines and sines that the rotary kernel reads."""

import functools

import torch
from torch import Tensor

from prenorm.parts import Rotary


def table_of(rotary: Rotary, length: int) -> Tensor:
    """A table of at least this length."""
    if torch.compiler.is_compiling():
        return _table(rotary.frequencies, length, rotary.interleaved)
    frequencies, rows = tuple(rotary.frequencies.tolist()), 1 << (length - 1).bit_length()
    return _cached_table(frequencies, rows, rotary.interleaved)


def _table(frequencies: Tensor, length: int, interleaved: bool) -> Tensor:
    """For each position: the cosine of each turning channel, then the factor on its partner."""
    angles = torch.arange(length, dtype=torch.float32, device="cpu")[:, None] * frequencies.float()
    cos, sin, axis = angles.cos(), angles.sin(), 2 if interleaved else 1
    both = [torch.stack(pair, axis).flatten(1) for pair in ((cos, cos), (-sin, sin))]
    return torch.cat(both, dim=1)


@functools.lru_cache(maxsize=4)  # by the frequencies' values, so that a change is seen
def _cached_table(frequencies: tuple[float, ...], length: int, interleaved: bool) -> Tensor:
    with torch.inference_mode(False):
        return _table(
            torch.tensor(frequencies, dtype=torch.float32, device="cpu"), length, interleaved
        )
