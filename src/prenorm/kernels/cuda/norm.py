"""The residual add and the LayerNorm after it. The backward needs nothing but the sum."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import launch
from prenorm.kernels.operator import differentiable, operator

_PARTS = 1024  # partial sums of the parameters' gradients: several for each multiprocessor


@launch.jit
def _standardize(
    x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row with mean 0 and variance 1, and the factor that it took."""
    centered = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    factor = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(centered * centered) / WIDTH + eps))
    return centered * factor, factor


@launch.jit
def _add_norm(
    x: tl.tensor,
    branch: tl.tensor | None,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    total: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, inside, 0).to(tl.float32)
    if branch is not None:
        row += tl.load(branch + offsets, inside, 0).to(tl.float32)
        rounded = row.to(total.dtype.element_ty)  # what the backward will see
        tl.store(total + offsets, rounded, inside)
        row = rounded.to(tl.float32)
    row, _ = _standardize(row, inside, eps, WIDTH)
    if weight is not None:
        row *= tl.load(weight + columns, inside).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + offsets, row, inside)


@launch.jit
def _add_norm_backward(
    total: tl.tensor,
    weight: tl.tensor | None,
    grad_out: tl.tensor,
    grad_total: tl.tensor | None,
    grad_x: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = 1.0 if weight is None else tl.load(weight + columns, inside, 0).to(tl.float32)
    grad_weight, grad_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(part, rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(total + offsets, inside, 0).to(tl.float32)
        x, factor = _standardize(x, inside, eps, WIDTH)
        grad = tl.load(grad_out + offsets, inside, 0).to(tl.float32)
        grad_weight += grad * x
        grad_bias += grad
        grad *= gain
        grad = factor * (grad - (tl.sum(grad) + x * tl.sum(grad * x)) / WIDTH)
        if grad_total is not None:
            grad += tl.load(grad_total + offsets, inside).to(tl.float32)
        tl.store(grad_x + offsets, grad, inside)
    tl.store(parts + 2 * part * WIDTH + columns, grad_weight, inside)
    tl.store(parts + (2 * part + 1) * WIDTH + columns, grad_bias, inside)


def _fake_backward(total: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return total.new_empty(total.shape), total.new_empty(2, total.shape[-1], dtype=torch.float32)


@operator(_fake_backward)
def cuda_add_norm_backward(
    total: Tensor, weight: Tensor | None, grad_out: Tensor, grad_total: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of the sum, and those of the weight and the bias as one (2, D)."""
    rows, width = total.shape[:-1].numel(), total.shape[-1]
    grad_x = launch.empty(total, total.shape)
    parts = launch.empty(total, (min(rows, _PARTS), 2, width), torch.float32)
    arguments = *map(launch.dense, (weight, grad_out, grad_total)), grad_x, parts, eps, rows
    launch.launch(
        _add_norm_backward, len(parts), total.contiguous(), *arguments, **launch.by_row(width)
    )
    return grad_x, parts.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, branch, weight, _, ctx.eps, _ = inputs
    ctx.added = branch is not None
    ctx.save_for_backward(output[0] if ctx.added else x, weight)
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_total: Tensor | None, grad_out: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad, grad_weight, grad_bias = grad_total if ctx.added else None, None, None
    if grad_out is not None:
        total, weight = ctx.saved_tensors
        grad, both = cuda_add_norm_backward(total, weight, grad_out, grad, ctx.eps)
        grad_weight, grad_bias = both.unbind()
    grads = zip((grad, grad, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
    return *(each if needed else None for each, needed in grads), None, None


def _results(x: Tensor, branch: Tensor | None, widen: bool) -> tuple[Tensor, Tensor]:
    dtype = launch.sum_dtype(x, branch)
    return (
        launch.empty(x, (0,) if branch is None else x.shape, dtype),
        launch.empty(x, x.shape, torch.float32 if widen else dtype),
    )


@differentiable(lambda x, branch, *rest: _results(x, branch, rest[-1]), _save, _backward)
def cuda_add_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    widen: bool,
) -> tuple[Tensor, Tensor]:
    """x + branch (empty without a branch), and the norm of that sum, in float32 if `widen`."""
    total, out = _results(x, branch, widen)
    arguments = *map(launch.dense, (branch, weight, bias)), total, out, eps
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    launch.launch(_add_norm, rows, x.contiguous(), *arguments, **launch.by_row(width))
    return total, out
