"""The steps of task heads that `transformers` writes in a forward, and not as modules."""

from collections.abc import Callable

import torch
from torch import Tensor

from prenorm.pooling import pool

Step = str | Callable[[Tensor, Tensor], Tensor]
"""The name of a module, or a function of the values so far and the padding mask."""


def mean(x: Tensor, padding_mask: Tensor) -> Tensor:
    return pool(x, padding_mask)


def first(x: Tensor, padding_mask: Tensor) -> Tensor:
    return pool(x, padding_mask, "first")


def from_first(x: Tensor, padding_mask: Tensor) -> Tensor:
    """(B, 1, D), for a module that reads position 0 itself, and would find padding there."""
    return first(x, padding_mask)[:, None]


def first_and_mean_of_rest(x: Tensor, padding_mask: Tensor) -> Tensor:
    return torch.cat([x[:, 0], mean(x[:, 1:], padding_mask[:, 1:])], dim=1)


def relu(x: Tensor, padding_mask: Tensor) -> Tensor:
    return x.relu()
