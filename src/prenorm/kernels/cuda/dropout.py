"""Dropout, fused with the GELU before it and the add after it. The backward redraws the mask."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import launch
from prenorm.kernels.operator import differentiable, operator

_BLOCK = 1024  # eight elements for each thread: one Philox draw, and 16 bytes in half precision


def draw_seed(x: Tensor, p: float) -> Tensor | None:
    """One draw from torch's generator. It stays on the device: no sync, and CUDA graphs redraw."""
    return torch.randint(1 << 62, (), device=x.device) if p else None


def odds(p: float) -> tuple[int, float]:
    """The threshold and the scale for `factors`."""
    return round(p * (1 << 16)), 1 / (1 - p) if p < 1 else 0.0


@launch.jit
def _halves(bits: tl.tensor) -> tl.tensor:
    return tl.interleave(bits & 0xFFFF, bits >> 16)


@launch.jit
def factors(
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """0 or `scale`, eight times along the last axis for each int32 counter (i, j, k)."""
    zero = (i + j + k) * 0
    a, b, c, d = tl.philox(tl.load(seed), zero + i, zero + j, zero + k, zero)
    draws = tl.interleave(_halves(tl.interleave(a, b)), _halves(tl.interleave(c, d)))
    return tl.where(draws.to(tl.int32) >= threshold, scale, 0.0)


@launch.jit
def _block(
    seed: tl.tensor, threshold: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's offsets, and their factors."""
    program = tl.program_id(0)
    offsets = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offsets, factors(seed, threshold, scale, tl.arange(0, BLOCK // 8), program, 0)


@launch.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@launch.jit
def _epilogue(
    x: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, kept = _block(seed, threshold, scale, BLOCK)
    inside = offsets < rows.to(tl.int64) * WIDTH  # a known factor lets accesses be 16 bytes wide
    values = tl.load(x + offsets, inside).to(tl.float32)
    if GELU:
        values *= _normal_cdf(values)
    values *= kept
    if residual is not None:
        values += tl.load(residual + offsets, inside).to(tl.float32)
    tl.store(out + offsets, values, inside)


@launch.jit
def _epilogue_backward(
    grad: tl.tensor,
    x: tl.tensor | None,
    out: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, kept = _block(seed, threshold, scale, BLOCK)
    inside = offsets < rows.to(tl.int64) * WIDTH
    values = tl.load(grad + offsets, inside).to(tl.float32) * kept
    if x is not None:
        z = tl.load(x + offsets, inside).to(tl.float32)
        values *= _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    tl.store(out + offsets, values, inside)


def _run(
    kernel: Any,
    x: Tensor,
    other: Tensor | None,
    seed: Tensor,
    p: float,
    dtype: torch.dtype,
    **options: int,
) -> Tensor:
    out = launch.empty(x, x.shape, dtype)
    arguments = launch.dense(other), out, seed, *odds(p), x.shape[:-1].numel(), x.shape[-1]
    programs = launch.blocks(x.numel(), _BLOCK)
    launch.launch(kernel, programs, x.contiguous(), *arguments, BLOCK=_BLOCK, **options)
    return out


@operator(lambda grad, x, seed, p, dtype: grad.new_empty(grad.shape, dtype=dtype))
def cuda_epilogue_backward(
    grad: Tensor, x: Tensor | None, seed: Tensor, p: float, dtype: torch.dtype
) -> Tensor:
    return _run(_epilogue_backward, grad, x, seed, p, dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, gelu, ctx.p, seed, _ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(x if gelu else None, seed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, *_, for_residual = ctx.needs_input_grad
    x, seed = ctx.saved_tensors
    grad_x = cuda_epilogue_backward(grad, x, seed, ctx.p, ctx.dtype) if for_x else None
    return grad_x, None, None, None, grad if for_residual else None


def _fake(x: Tensor, gelu: bool, p: float, seed: Tensor, residual: Tensor | None) -> Tensor:
    return x.new_empty(x.shape, dtype=launch.sum_dtype(x, residual))


@differentiable(_fake, _save, _backward)
def cuda_epilogue(x: Tensor, gelu: bool, p: float, seed: Tensor, residual: Tensor | None) -> Tensor:
    """residual + dropout(gelu(x)), the GELU and the sum being optional."""
    return _run(_epilogue, x, residual, seed, p, launch.sum_dtype(x, residual), GELU=gelu)
