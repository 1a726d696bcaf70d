"""The matrix product for the gradients of a linear layer, and for a weight that must be converted.

A job is a block of the result. It copies its columns of B into panels that stay in the L2 cache,
and runs the rows of A past them. Sums are taken in the same order however the work is shared out.
"""

from typing import NamedTuple

from .language import LANES, inline, separate
from .matrices import (
    Panel,
    below,
    ceil_div,
    copy,
    itemsize,
    pair_rows,
    part,
    prefetch_rows,
    round_up,
    tile_height,
    transpose,
    view,
)
from .pointwise import finish
from .records import FLOAT32, PRODUCT_BYTES, Matrix, Product
from .tiles import COLUMNS, ROWS, RUN, Tile, multiply_tile

# Depths are in lanes of 32 bits. Measured on a Zen 5: 48 KiB of L1 cache, and 1 MiB of L2.
STRIP = 4 * ROWS  # rows of A that pass one run of a panel while it is in L1
DEPTH, WIDTH = 768, 128  # of the panels in L2, if they take in the whole depth
CHUNK, WIDE, HEIGHT = 384, 256, 384  # if they do not; and the rows whose sums are then held
FEW_ROWS = 144  # up to these, threads share the columns first, and a job takes a panel at a time
FETCHING = 4  # the last strips of a block, during which the next block is fetched


class Jobs(NamedTuple):
    """How the result is cut into jobs."""

    down: int
    across: int
    rows: int
    panels: int


@inline
def _depth(p: Product) -> int:
    """In elements."""
    return p.a.rows if p.a_transposed else p.a.columns


@inline
def _chunk(p: Product) -> int:
    """The depth that is taken at a time."""
    if p.a_transposed:  # A is then copied too
        return RUN
    whole = _depth(p) * itemsize(p.operands) <= 4 * DEPTH
    return DEPTH if whole or p.epilogue.out.rows <= FEW_ROWS else CHUNK


@separate
def _jobs(p: Product, threads: int) -> Jobs:
    rows, panels = max(1, p.epilogue.out.rows), ceil_div(p.epilogue.out.columns, COLUMNS)
    if rows <= FEW_ROWS:
        each = ceil_div(panels, threads)
        height = round_up(ceil_div(rows, max(1, threads // max(1, panels))), ROWS)
        return Jobs(ceil_div(rows, height), ceil_div(panels, each), height, each)
    width, height = (WIDTH, 4 * HEIGHT) if _chunk(p) == DEPTH else (WIDE, HEIGHT)
    down, across = ceil_div(rows, height), ceil_div(panels * COLUMNS, width)
    if not p.a_transposed and rows >= threads * FEW_ROWS:  # each thread keeps to its own tokens
        down = round_up(down, threads)
    while (down * across) % threads and down * across < 8 * threads and rows // down >= FEW_ROWS:
        down += 1
    across = min(panels, max(across, ceil_div(threads, down)))
    height, each = round_up(ceil_div(rows, down), ROWS), ceil_div(panels, across)
    return Jobs(ceil_div(rows, height), ceil_div(panels, each), height, each)


@inline
def product_jobs(p: Product, threads: int) -> int:
    jobs = _jobs(p, threads)
    return jobs.down * jobs.across if p.epilogue.out.rows else 0


@separate
def _copy_rows(source: Matrix, operands: int, target: Panel, lanes: int, columns: int) -> None:
    """For an operand whose rows run along the depth."""
    if operands == FLOAT32:
        copy(source, view(target, lanes, columns))
    else:
        pair_rows(source, target)


@separate
def _as_lanes(source: Matrix, operands: int, lanes: int, spare: int) -> Matrix:
    """For an operand whose columns run along the depth: itself if it can be, or else a copy."""
    columns = 4 * lanes // itemsize(operands)
    if source.dtype == operands and source.columns == columns:
        return Matrix(source.address, source.rows, lanes, source.stride, FLOAT32)
    stride = 4 * round_up(lanes, LANES) + 64
    copy(source, Matrix(spare, source.rows, columns, stride, operands))
    return Matrix(spare, source.rows, lanes, stride, FLOAT32)


class Block(NamedTuple):
    """Rows and columns of the result, and a run of the depth in lanes."""

    top: int
    rows: int
    left: int
    columns: int
    start: int
    lanes: int


@inline
def _part_of_a(p: Product, block: Block, top: int, rows: int) -> Matrix:
    per_lane = 4 // itemsize(p.operands)
    first, count = block.start * per_lane, block.lanes * per_lane
    return (
        part(p.a, first, count, top, rows) if p.a_transposed else part(p.a, top, rows, first, count)
    )


@inline
def _part_of_b(p: Product, block: Block, left: int, columns: int) -> Matrix:
    per_lane = 4 // itemsize(p.operands)
    first, count = block.start * per_lane, block.lanes * per_lane
    if p.b_transposed:
        return part(p.b, left, columns, first, count)
    return part(p.b, first, count, left, columns)


@inline
def _share(m: Matrix, turn: int, turns: int) -> Matrix:
    """The rows of m for one of several turns; none before the first."""
    rows = ceil_div(m.rows, max(turns, 1)) if turn >= 0 else 0
    return part(m, turn * rows, rows, 0, m.columns)


@separate
def _pack_b(p: Product, block: Block, panels: Panel, spare: int) -> None:
    for panel in range(ceil_div(block.columns, COLUMNS)):
        width = round_up(min(COLUMNS, block.columns - panel * COLUMNS), LANES)
        source = _part_of_b(p, block, block.left + panel * COLUMNS, width)
        target = below(panels, panel * block.lanes)
        if p.b_transposed:
            lanes = _as_lanes(source, p.operands, block.lanes, spare)
            transpose(lanes, view(target, block.lanes, width))
        else:
            _copy_rows(source, p.operands, target, block.lanes, width)


class Ahead(NamedTuple):
    """What is fetched into the L2 cache during a strip, a few rows with each tile."""

    next_a: Matrix
    next_b: Matrix
    out: Matrix
    operand: Matrix
    """Of the epilogue."""


@separate
def _multiply_strip(
    p: Product, block: Block, a: Matrix, packed: Panel, sums: Panel, fetch: Ahead
) -> None:
    """Some rows of A by the block's panels. A run of a panel stays in L1 while all rows pass it."""
    lanes, rows, next_b = block.lanes, a.columns if p.a_transposed else a.rows, fetch.next_b
    row_stride, depth_stride = (4, a.stride) if p.a_transposed else (a.stride, 4)
    panels, runs = ceil_div(block.columns, COLUMNS), max(1, ceil_div(lanes, RUN))
    tiles, done = ceil_div(rows, ROWS), 0
    calls = panels * runs * tiles
    share_a, share_b = ceil_div(fetch.next_a.rows, calls), ceil_div(next_b.rows, calls)
    share_out, ahead, ahead_stride = ceil_div(fetch.out.rows, calls), next_b.address, 0
    if next_b.stride == next_b.columns * itemsize(next_b.dtype):  # the tile's own loop fetches it
        steps, share_b = max(1, panels * tiles * lanes), 0
        ahead_stride = min(128, ceil_div(next_b.rows * next_b.stride, steps))
    for panel in range(panels):
        b = below(packed, panel * lanes)
        ahead = ahead if ahead_stride else b.address
        vectors = ceil_div(min(COLUMNS, block.columns - panel * COLUMNS), LANES)
        for piece in range(runs):
            k, row = piece * RUN, 0
            for tiles_left in range(tiles, 0, -1):
                prefetch_rows(fetch.next_a, done * share_a, share_a)
                prefetch_rows(next_b, done * share_b, share_b)
                prefetch_rows(fetch.out, done * share_out, share_out)
                prefetch_rows(fetch.operand, done * share_out, share_out)
                tile = Tile(
                    rows=tile_height(rows - row, tiles_left),
                    vectors=vectors,
                    depth=min(RUN, lanes - k),
                    a=a.address + row * row_stride + k * depth_stride,
                    a_row_stride=row_stride,
                    a_depth_stride=depth_stride,
                    b=below(b, k).address,
                    b_stride=b.stride,
                    c=below(sums, row).address + 4 * panel * COLUMNS,
                    c_stride=sums.stride,
                    accumulate=block.start + k,
                    operands=p.operands,
                    b_transposed=0,
                    ahead=ahead,
                    ahead_stride=ahead_stride,
                    ahead_jump=8 * ahead_stride,
                )
                multiply_tile(tile)
                row, done, ahead = row + tile.rows, done + 1, ahead + tile.depth * ahead_stride


@separate
def _multiply_block(p: Product, block: Block, after: Block, last: bool, scratch: int) -> None:
    """Towards its end, the operands of the block `after` it are fetched."""
    packed, spare = Panel(scratch, 4 * COLUMNS), scratch + PRODUCT_BYTES // 3
    staged = Panel(spare, 4 * round_up(block.rows, LANES) + 64)
    all_sums = Panel(spare + PRODUCT_BYTES // 3, 4 * round_up(block.columns, COLUMNS) + 64)
    _pack_b(p, block, packed, spare)
    if p.a_transposed:
        source = _part_of_a(p, block, block.top, block.rows)
        _copy_rows(source, p.operands, staged, block.lanes, round_up(block.rows, LANES))
    next_b = _part_of_b(p, after, after.left, after.columns)
    next_a = _part_of_a(p, after, after.top, after.rows if p.a_transposed else 0)

    strips = ceil_div(block.rows, STRIP)
    fetching = strips if p.a_transposed else min(strips, FETCHING)
    e = p.epilogue
    operand = (
        e.residual if e.residual.address else e.slope_at if e.slope_at.address else e.preactivation
    )
    for strip in range(strips):
        row, turn = strip * STRIP, strip - (strips - fetching)
        top, rows = block.top + row, min(STRIP, block.rows - row)
        sums = below(all_sums, 0 if last and not block.start else row)
        if p.a_transposed:
            a = Matrix(staged.address + 4 * row, block.lanes, rows, staged.stride, FLOAT32)
        else:
            a = _as_lanes(_part_of_a(p, block, top, rows), p.operands, block.lanes, spare)
        fetch = Ahead(
            _share(next_a, turn, fetching),
            _share(next_b, turn, fetching),
            part(e.out, top, rows if last else 0, block.left, block.columns),
            part(operand, top, rows, block.left, block.columns),
        )
        _multiply_strip(p, block, a, packed, sums, fetch)
        if last:
            finish(sums, p.epilogue, top, block.left, rows, block.columns)


@separate
def product(p: Product, job: int, threads: int, scratch: int) -> None:
    jobs, out = _jobs(p, threads), p.epilogue.out
    top, start = job // jobs.across * jobs.rows, job % jobs.across * jobs.panels * COLUMNS
    rows, end = min(jobs.rows, out.rows - top), min(out.columns, start + jobs.panels * COLUMNS)
    # With few rows a job is wide, and fetches each panel while it multiplies by the one before.
    width = COLUMNS if out.rows <= FEW_ROWS else jobs.panels * COLUMNS
    depth = ceil_div(_depth(p) * itemsize(p.operands), 4)
    most = _chunk(p)
    chunks = max(1, ceil_div(depth, most))
    block = Block(top, rows, start, min(width, end - start), 0, min(most, depth))
    for count in range(1, ceil_div(end - start, width) * chunks + 1):
        left, first = start + count // chunks * width, count % chunks * most
        limit = end if out.rows <= FEW_ROWS else out.columns  # this thread's next job is beside it
        after = Block(
            top,
            rows,
            left,
            min(width, (end if left < end else limit) - left),
            first,
            min(most, depth - first),
        )
        _multiply_block(p, block, after, first == 0, scratch)
        block = after
