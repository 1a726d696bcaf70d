"""Pack and unpack. Both are one gather, and each is the other's derivative."""

import math
from typing import Any

import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import launch
from prenorm.kernels.operator import differentiable


@launch.jit
def _gather(
    x: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    UNPACK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source = tl.load(table + row)
    filled = (tl.load(table + row + 1) - source) * WIDTH if UNPACK else WIDTH  # 0 at padding
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + source * WIDTH + columns, columns < filled, 0)
        tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def _run(x: Tensor, table: Tensor, shape: tuple[int, ...], unpack: bool) -> Tensor:
    out = launch.empty(x, shape)
    if out.numel():
        width = math.prod(shape[2 if unpack else 1 :])
        arguments = x.contiguous(), out, table, unpack
        launch.launch(_gather, out.numel() // width, *arguments, **launch.by_row(width))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.sizes = inputs[3:]


def _pack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return cuda_unpack(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None, None


def _unpack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return cuda_pack(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None, None


def _fake_pack(x: Tensor, index: Tensor, *_: Any) -> Tensor:
    return x.new_empty(index.shape[0], *x.shape[2:])


def _fake_unpack(x: Tensor, index: Tensor, ranks: Tensor, batch: int, length: int) -> Tensor:
    return x.new_empty(batch, length, *x.shape[1:])


@differentiable(_fake_pack, _save, _pack_backward)
def cuda_pack(x: Tensor, index: Tensor, ranks: Tensor, batch: int, length: int) -> Tensor:
    """(B, T, ...) -> (N, ...). `ranks` counts the real tokens before each position."""
    return _run(x, index, (len(index), *x.shape[2:]), unpack=False)


@differentiable(_fake_unpack, _save, _unpack_backward)
def cuda_unpack(x: Tensor, index: Tensor, ranks: Tensor, batch: int, length: int) -> Tensor:
    """(N, ...) -> (B, T, ...), with the zeros written in the same pass."""
    return _run(x, ranks, (batch, length, *x.shape[1:]), unpack=True)
