"""What the attention kernels share: a program's rows, the rows that they see, and their scores.

q, k and v are (rows, H, d), and `layout.Rows` says where each row stands in the padded batch.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from prenorm.kernels.cuda import dropout, launch

LARGEST_HEAD = 256  # beyond it, even the smallest tiles overflow shared memory


class Geometry(NamedTuple):
    """Who sees whom. Operators take these fields one by one, as their last arguments."""

    q_ranks: Tensor
    q_places: Tensor
    k_ranks: Tensor
    k_places: Tensor
    batch: int
    length: int
    before: int | None
    after: int | None


def run(
    kernel: Any, geometry: Geometry, q: Tensor, k: Tensor, lse: Tensor, *arguments: object
) -> None:
    """Launch one program for each sequence, head and block of rows."""
    *tables, batch, length, before, after = geometry
    count, heads, size = q.shape
    width = max(16, launch.power_of_two(size))  # the least that `tl.dot` takes
    # From the compiler's reports of shared memory and of spills, not from timings.
    most, warps = (32, 8) if q.dtype == torch.float32 else (64, 4)
    block = max(16, min(most, 8192 // (width * q.element_size())))
    reach = (length if side is None else min(side, length) for side in (before, after))
    launch.launch(
        kernel,
        batch * heads * launch.blocks(length, block),
        *strided(q),
        *strided(k),
        lse,
        *arguments,
        *tables,
        count,
        heads,
        length,
        *reach,
        SIZE=size,
        WIDTH=width,
        BLOCK=block,
        num_warps=warps,
        num_stages=2,
    )


def strided(x: Tensor) -> tuple[Tensor, int]:
    """The tensor and the stride of its rows. A slice of the joint projection is not copied."""
    if x.stride()[1:] != (x.shape[2], 1):
        x = x.clone(memory_format=torch.contiguous_format)
    return x, x.stride(0)


def save(ctx: Any, tensors: tuple[Tensor | None, ...], geometry: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*tensors, *geometry[:4])
    ctx.sizes = geometry[4:]
    ctx.set_materialize_grads(False)


@launch.jit
def locate(
    heads: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, its head, and where in the sequence its block begins."""
    program, blocks = tl.program_id(0), tl.cdiv(length, BLOCK)
    return program // blocks // heads, program // blocks % heads, program % blocks * BLOCK


@launch.jit
def rank(ranks: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(ranks + place).to(tl.int32)


@launch.jit
def span(
    places: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of rows, and their places: -1 for padding, and from `stop` on."""
    rows = start + tl.arange(0, BLOCK)
    return rows, tl.load(places + rows, rows < stop, -1).to(tl.int32)


@launch.jit
def reach(
    ranks: tl.tensor,
    at: tl.tensor,
    base: tl.tensor,
    length: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The range of the other side's rows that is in the window of any of the places `at`.

    It begins a multiple of eight rows into the sequence, as the groups of dropout's draws do.
    """
    lowest, highest = tl.min(tl.where(at >= 0, at, base + length)), tl.max(at)
    first = rank(ranks, base)
    start = first + (rank(ranks, tl.maximum(lowest - before, base)) - first) // 8 * 8
    stop = rank(ranks, tl.minimum(highest + after + 1, base + length))
    return start, tl.where(highest >= 0, stop, start)


@launch.jit
def read(
    x: tl.tensor,
    stride: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """(BLOCK, WIDTH), with zeros for padding."""
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = rows.to(tl.int64)[:, None] * stride + head * SIZE + columns
    return tl.load(x + offsets, (at >= 0)[:, None] & (columns < SIZE), 0)


@launch.jit
def write(
    x: tl.tensor,
    heads: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    stop: tl.tensor,
    values: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    offsets = (rows.to(tl.int64)[:, None] * heads + head) * SIZE + columns
    tl.store(x + offsets, values, (rows < stop)[:, None] & (columns < SIZE))


@launch.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a b in float32, from operands in the dtype of b. The default would be TF32."""
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@launch.jit
def scores(q: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return dot(q, tl.trans(k)) * SIZE**-0.5


@launch.jit
def visible(q_at: tl.tensor, k_at: tl.tensor, before: tl.tensor, after: tl.tensor) -> tl.tensor:
    """(BLOCK, BLOCK): whether the query at each place sees the key at each place."""
    first = tl.maximum(q_at - before, 0)
    last = tl.where(q_at >= 0, q_at + after, -1)
    return (k_at[None, :] >= first[:, None]) & (k_at[None, :] <= last[:, None])


@launch.jit
def probabilities(
    q: tl.tensor, k: tl.tensor, lse: tl.tensor, seen: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    logs = scores(q, k, SIZE) - lse[:, None]
    # Another kernel rounded the log-sum-exp, and huge scores may exceed it. A NaN must stay one.
    return tl.where(seen, tl.exp(tl.where(logs > 0, 0.0, logs)), 0.0)


@launch.jit
def kept(
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    head: tl.tensor,
    q_rows: tl.tensor,
    k_start: tl.tensor,
) -> tl.tensor:
    """Dropout's factors for one tile."""
    groups = k_start + 8 * tl.arange(0, q_rows.shape[0] // 8)
    return dropout.factors(seed, threshold, scale, groups[None, :], q_rows[:, None], head)
