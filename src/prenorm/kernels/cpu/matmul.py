"""Linear layers: oneDNN where it is faster, with GELU or the residual fused in."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from prenorm.kernels.cpu import hardware, memory
from prenorm.kernels.operator import differentiable, operator
from prenorm.runtime import internals

TokenWise = Callable[[Tensor, Tensor | None], Tensor]

# oneDNN allocates its own result. Past this many bytes, it works in pieces that the allocator can
# reuse, and these are copied to huge pages.
_PIECE = 1 << 23
_LEAST_ROWS = 256


def prefers_onednn(rows: int, weights: int, dtype: torch.dtype) -> bool:
    return (
        rows > 0
        and weights >= hardware.tuning.weights
        and max(rows, 32) * weights >= hardware.tuning.products
        and dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def onednn(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, plus: Tensor | None
) -> Tensor:
    """plus + gelu(x weight^T + bias), for a plain or a prepacked weight."""
    width = weight.shape[0]
    if x.numel() <= _LEAST_ROWS * x.shape[-1]:
        return _onednn_at_once(x, weight, bias, gelu, plus)
    return in_pieces(lambda x, plus: _onednn_at_once(x, weight, bias, gelu, plus), x, plus, width)


def in_pieces(
    layer: TokenWise, x: Tensor, plus: Tensor | None, width: int, hidden: int = 0
) -> Tensor:
    """`layer(x, plus)`, for a layer that allocates `width` outputs and `hidden` more a token."""
    piece = max(_LEAST_ROWS, _PIECE // (max(width, hidden, x.shape[-1]) * x.element_size()))
    if x.numel() <= 3 * piece * x.shape[-1]:
        return layer(x, plus)
    out = memory.empty((*x.shape[:-1], width), x.dtype)
    rows, results = x.flatten(0, -2), out.flatten(0, -2)
    for start in range(0, len(rows), piece):
        part = slice(start, start + piece)
        results[part] = layer(rows[part], None if plus is None else plus.flatten(0, -2)[part])
    return out


def _onednn_at_once(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, plus: Tensor | None
) -> Tensor:
    fused = internals.onednn_linear
    if plus is not None and not gelu:
        return cast(Tensor, fused.binary(x, plus.contiguous(), weight, bias, "add"))
    out = cast(Tensor, fused.default(x, weight, bias, "gelu" if gelu else "none", [], "none"))
    return out if plus is None else out.add_(plus)


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, plus: Tensor | None
) -> Tensor:
    """plus + gelu(x weight^T + bias), by the faster library."""
    # For any other strides, oneDNN falls back to a loop that is hundreds of times slower.
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    if dense and prefers_onednn(x.shape[:-1].numel(), weight.numel(), x.dtype):
        return onednn(x, weight, None if bias is None else bias.contiguous(), gelu, plus)
    rows, out = x.flatten(0, -2), memory.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    if bias is None:
        torch.mm(rows, weight.T, out=out.flatten(0, -2))
    else:
        torch.addmm(bias, rows, weight.T, out=out.flatten(0, -2))
    if gelu:
        torch.ops.aten.gelu_(out)
    return out if plus is None else out.add_(plus)


def _fake_linear(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@operator(_fake_linear)
def fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, plus: Tensor | None
) -> Tensor:
    """`product` as an operator."""
    return product(x, weight, bias, gelu, plus)


@operator(lambda grad, x: x.new_empty(grad.shape[-1], x.shape[-1]))
def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad^T x, summed over all tokens."""
    grad, x = grad.flatten(0, -2), x.flatten(0, -2)
    outputs, inputs = grad.shape[1], x.shape[1]
    wide = max(outputs, inputs) >= hardware.tuning.gradient_width
    few = len(x) <= 64 and outputs < inputs  # MKL takes twice as long over this shape
    if (wide or few) and prefers_onednn(len(x), outputs * inputs, x.dtype):
        # oneDNN wants its first operand contiguous: transpose the narrower of the two.
        if outputs <= inputs:
            return onednn(grad.T, x.contiguous().T, None, False, None)
        return onednn(x.T, grad.contiguous().T, None, False, None).T.contiguous()
    return torch.mm(grad.T, x, out=memory.empty((outputs, inputs), x.dtype))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad
    grad = grad.contiguous()
    return (
        fused_linear(grad, weight.T, None, False, None) if for_x else None,
        weight_gradient(grad, x) if for_weight else None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
    )


@differentiable(_fake_linear, _save, _backward)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x weight^T + bias."""
    # oneDNN returns a view, and autograd forbids writing to a view from a custom operator.
    return product(x, weight, bias, False, None).detach()
