"""Dropout on sixteen random bits an element, fused with the GELU before it and the add after it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels.cpu import memory
from prenorm.kernels.operator import differentiable, operator

_PIECE = 1 << 18  # elements at a time: the temporaries stay in the cache


def draw_seed(p: float) -> Tensor | None:
    """One draw from torch's generator, which is what `manual_seed` and checkpointing control."""
    return torch.randint(1 << 62, (), device="cpu") if p else None


class Coins:
    """The stream of keep-or-drop decisions that follows from a seed."""

    def __init__(self, seed: Tensor, p: float) -> None:
        self._bits = np.random.SFC64(int(seed))  # four times as fast as `Tensor.bernoulli_`
        self._threshold = round(p * (1 << 16))

    def toss(self, shape: Sequence[int]) -> Tensor:
        """The next decisions, as uint8: 1 to keep."""
        count = math.prod(shape)
        draws = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8).reshape(shape))

    def drop(self, x: Tensor) -> Tensor:
        """A copy of x with zeros where it is dropped, and not scaled."""
        return self.toss(x.shape).to(x.dtype).mul_(x)


def survivor_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _pieces(count: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, count, _PIECE))


@operator(lambda grad, x, keep, p, dtype: grad.new_empty(grad.shape, dtype=dtype))
def finish_backward(
    grad: Tensor, x: Tensor | None, keep: Tensor, p: float, dtype: torch.dtype
) -> Tensor:
    result = memory.empty(grad.shape, dtype)
    grad, out, zero = grad.reshape(-1), result.view(-1), grad.new_zeros(())
    x = None if x is None else x.reshape(-1)
    for piece in _pieces(len(grad)):
        part = grad[piece]
        if p:
            part = torch.addcmul(zero, part, keep[piece], value=survivor_scale(p), out=out[piece])
        if x is not None:
            torch.ops.aten.gelu_backward(part.to(dtype), x[piece], grad_input=out[piece])
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gelu, ctx.p, _, _ = inputs
    ctx.dtype = x.dtype
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if gelu else None, output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    for_x, *_, for_plus = ctx.needs_input_grad
    x, keep = ctx.saved_tensors
    grad_x = (
        finish_backward(grad, x, keep, ctx.p, ctx.dtype) if for_x and grad is not None else None
    )
    return grad_x, None, None, None, grad if for_plus else None


def _fake(
    x: Tensor, gelu: bool, p: float, seed: Tensor | None, plus: Tensor | None
) -> tuple[Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=_result_dtype(x, plus)),
        x.new_empty(x.numel() if seed is not None else 0, dtype=torch.uint8),
    )


def _result_dtype(x: Tensor, plus: Tensor | None) -> torch.dtype:
    return x.dtype if plus is None else torch.promote_types(x.dtype, plus.dtype)


@differentiable(_fake, _save, _backward)
def finish(
    x: Tensor, gelu: bool, p: float, seed: Tensor | None, plus: Tensor | None
) -> tuple[Tensor, Tensor]:
    """plus + dropout(gelu(x)), and the flat mask of what was kept. Needs `gelu` or `p`."""
    result = memory.empty(x.shape, _result_dtype(x, plus))
    coins = None if seed is None else Coins(seed, p)
    keep = memory.empty((x.numel() if coins else 0,), torch.uint8)
    x, out, zero = x.reshape(-1), result.view(-1), x.new_zeros(())
    plus = None if plus is None else plus.reshape(-1)
    for piece in _pieces(len(x)):
        part = F.gelu(x[piece]) if gelu else x[piece]
        base = zero if plus is None else plus[piece]
        if coins:
            keep[piece] = kept = coins.toss(part.shape)
            torch.addcmul(base, part, kept, value=survivor_scale(p), out=out[piece])
        else:
            torch.add(base, part, out=out[piece])
    return result, keep
