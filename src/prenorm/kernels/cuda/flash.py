"""Packed attention on PyTorch's variable-length flash operators."""

from typing import Any

import torch
from torch import Tensor

from prenorm.kernels.cuda.attention import fake_gradients, results
from prenorm.kernels.operator import differentiable, operator
from prenorm.runtime import internals

AVAILABLE = bool(
    torch.backends.cuda.is_flash_attention_available()
    and internals.flash_forward
    and internals.flash_backward
)


@internals.constant_when_compiled
def enabled() -> bool:
    return bool(torch.backends.cuda.flash_sdp_enabled())


def rate(p: float) -> float:
    """Their dropout has eight bits. Asking for a rate that it can meet keeps it unbiased."""
    return round(p * 256) / 256


def _aligned(*tensors: Tensor) -> list[Tensor]:
    """They load 16 bytes at a time, and do not check that they may."""
    return [
        x
        if x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % 8 == x.storage_offset() % 8 == 0
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


@operator(fake_gradients)
def cuda_flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    length: int,
    p: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if not len(k):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    tensors = *_aligned(grad, q, k, v), out, lse, q_starts, k_starts
    grads: tuple[Tensor, Tensor, Tensor] = internals.flash_backward(
        *tensors, length, length, rate(p), causal, state, state.new_empty(())
    )
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    return *cuda_flash_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *results(q), q.new_empty(2, dtype=torch.uint64)


@differentiable(_fake, _save, _backward)
def cuda_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    length: int,
    p: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp (H, rows) and the state of the generator.

    `length` only has to bound the longest sequence, so T serves, and nothing waits for the device.
    """
    if not len(k):
        out, lse, state = _fake(q)
        return out.zero_(), lse.zero_(), state
    out, lse, state, _, _ = internals.flash_forward(
        *_aligned(q, k, v), q_starts, k_starts, length, length, rate(p), causal, False
    )
    return out, lse, state
