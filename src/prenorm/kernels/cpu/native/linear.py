"""A linear layer's forward pass, with the norm before it.

A job takes a block of tokens to a range of the outputs. It brings those tokens into the product's
form in its own scratch memory, where they stay in the L2 cache, and streams the weight past them.
With few tokens, each thread thus prepares all of them, which is cheaper than to wait for another.

The lanes hold the outputs of a packed weight. Any other weight is read in place: the lanes then
hold the tokens if there are many, and else the depth.
"""

from typing import NamedTuple

from .language import LANES, inline, separate
from .matrices import (
    Panel,
    address_of,
    as_panel,
    below,
    ceil_div,
    copy,
    get,
    itemsize,
    part,
    prefetch_rows,
    round_up,
    tile_height,
    transpose,
    view,
)
from .norm import normalize
from .pointwise import finish
from .records import BYTE, FLOAT32, MOST_LANES, MOST_TOKENS, NORM_LINES, Linear, Matrix, line_bytes
from .tiles import COLUMNS, ROWS, Tile, multiply_tile
from .vectors import absolute, full, largest, store_bytes, store_number, total, where

# Measured on a Zen 5, with 1 MiB of L2 cache.
BLOCK_BYTES = 1 << 19  # of the tokens in one job
FEW_TOKENS = 48  # from these on, a job's products hide the time in which the weight is fetched
BYTES_A_TOKEN = 32  # fewer tokens do so for a narrow weight: one for so many bytes of its width
CHUNK = 768  # the depth, in lanes, that all tiles pass before the next
GROUP = 96  # outputs of a weight in place that are finished together
assert COLUMNS <= MOST_LANES and max(2 * GROUP, COLUMNS) <= MOST_TOKENS  # or scratch is too small

_line_bytes = inline(line_bytes)


class Share(NamedTuple):
    """The tokens and the outputs of a job."""

    top: int
    rows: int
    left: int
    columns: int


@inline
def _depth(p: Linear) -> int:
    """In lanes of 32 bits."""
    return ceil_div(p.x.columns * itemsize(p.operands), 4)


@inline
def _many(p: Linear) -> bool:
    """Whether the tokens take the lanes. If over an eighth would be idle, the depth is better."""
    rows = p.x.rows
    return not p.packed and rows > FEW_TOKENS and 7 * round_up(rows, 2 * LANES) <= 8 * rows


@inline
def _units(p: Linear) -> tuple[int, int]:
    """Jobs take whole multiples of so many tokens, and of so many outputs."""
    return (LANES, LANES) if _many(p) else (1, COLUMNS)


@inline
def _grid(p: Linear, threads: int) -> tuple[int, int]:
    """Into how many parts the tokens and the outputs are cut."""
    (height, width), rows = _units(p), max(1, p.x.rows)
    fitting = min(MOST_TOKENS, max(FEW_TOKENS, BLOCK_BYTES // (4 * _depth(p) + 1)))
    needed = ceil_div(ceil_div(rows, height), (COLUMNS if _many(p) else fitting) // height)
    # Threads that share the tokens each read the whole weight. That pays sooner if it is small.
    narrow = min(p.x.columns, p.epilogue.out.columns) * itemsize(p.operands)
    worthwhile = rows // min(FEW_TOKENS, max(ROWS, narrow // BYTES_A_TOKEN))
    down = round_up(needed, threads) if needed > threads else max(needed, min(threads, worthwhile))
    across = min(ceil_div(threads, down), ceil_div(p.epilogue.out.columns, width))
    for_all_threads, most = threads // max(1, across), ceil_div(rows, max(height, ROWS))
    return min(max(down, for_all_threads), most), across


@inline
def _cut(size: int, unit: int, number: int, parts: int) -> tuple[int, int]:
    """The start and the size of one of these even parts."""
    units = ceil_div(size, unit)
    start = units * number // parts * unit
    return start, min(size, units * (number + 1) // parts * unit) - start


@inline
def linear_jobs(p: Linear, threads: int) -> int:
    down, across = _grid(p, threads)
    return down * across if p.x.rows else 0


@separate
def _quantize(x: Panel, size: int, target: int) -> None:
    """One token as bytes around 128. In the lane after them stands the value of one step."""
    peak, poison = full(1e-35), full(0)
    for column in range(0, size, LANES):
        magnitude = absolute(get(x, 0, column))
        peak, poison = where(magnitude > peak, magnitude, peak), poison + (magnitude - magnitude)
    step = largest(peak) / 127
    inverse = full(1 / step)
    for column in range(0, size, LANES):
        store_bytes(target + column, get(x, 0, column) * inverse + 128.0)
    store_number(target + round_up(size, 4), step + total(poison))  # NaN if any is not finite


@inline
def _prepare(p: Linear, share: Share, scratch: int, target: int) -> Panel:
    """The job's tokens, through the norm, in the dtype of the product."""
    size, n = p.x.columns, p.norm
    if not n.size and p.x.dtype == p.operands and size * itemsize(p.operands) % (4 * LANES) == 0:
        return Panel(address_of(p.x, share.top, 0), p.x.stride)
    line, tokens = _line_bytes(size), Panel(target, _line_bytes(_depth(p)))
    weight, bias = as_panel(n.weight, scratch + line), as_panel(n.bias, scratch + 2 * line)
    prefetch_rows(p.x, share.top, 1)
    for row in range(share.rows):
        prefetch_rows(p.x, share.top + row + 1, int(row + 1 < share.rows))
        x, own = as_panel(part(p.x, share.top + row, 1, 0, size), scratch), below(tokens, row)
        if n.size:
            out = own if p.operands == FLOAT32 else Panel(scratch, 0)
            normalize(x, size, n.kind, n.eps, weight, bias, out)
            x = out
        if n.out.address and not share.left:
            copy(view(x, 1, size), part(n.out, share.top + row, 1, 0, size))
        if p.operands == BYTE:
            _quantize(x, size, own.address)
        elif x.address != own.address:
            copy(
                view(x, 1, size),
                Matrix(
                    own.address, 1, round_up(size, 4 * LANES // itemsize(p.operands)), 0, p.operands
                ),
            )
    return tokens


@inline
def _chunk_of(p: Linear, left: int, start: int) -> int:
    """The address of the weight for the panel of outputs at `left`, from this depth on."""
    if not p.packed:
        return p.weight.address + left * p.weight.stride + 4 * start
    height = _depth(p) + (2 if p.operands == BYTE else 0)
    return p.weight.address + (left // COLUMNS * height + start) * p.weight.stride


@inline
def _by_panels(p: Linear, share: Share, tokens: Panel, scratch: int, following: int) -> None:
    """A few tokens at a time pass one chunk of the weight, and together fetch the next."""
    depth, tiles, sums = _depth(p), ceil_div(share.rows, ROWS), Panel(scratch, 4 * COLUMNS)
    chunks, e = 1 if p.operands == BYTE else max(1, ceil_div(depth, CHUNK)), p.epilogue
    stride = min(128, ceil_div(p.weight.stride, tiles)) if p.packed else p.weight.stride
    for left in range(share.left, share.left + share.columns, COLUMNS):
        columns = min(COLUMNS, share.left + share.columns - left)
        vectors = ceil_div(columns, LANES) if p.packed else columns
        prefetch_rows(part(e.bias, 0, 1, left, columns), 0, 1)
        for chunk in range(chunks):
            start, last, top = chunk * CHUNK, chunk == chunks - 1, share.top
            lanes, own = depth - start if last else CHUNK, _chunk_of(p, left, start)
            ahead = _chunk_of(p, left + COLUMNS * last, 0 if last else start + CHUNK)
            if last and following and left + COLUMNS >= share.left + share.columns:
                ahead = following
            for number in range(tiles):
                row = top - share.top
                rows, c = (
                    tile_height(share.rows - row, tiles - number),
                    below(sums, row * (chunks > 1)),
                )
                # Each tile fetches its share of a packed chunk, and else two rows of every four.
                skipped = number * lanes if p.packed else number % 2 * 2
                prefetch_rows(part(e.out, top, rows * last, left, columns), 0, rows)
                prefetch_rows(part(e.residual, top, rows * last, left, columns), 0, rows)
                tile = Tile(
                    rows=rows,
                    vectors=vectors,
                    depth=lanes,
                    a=below(tokens, row).address + 4 * start,
                    a_row_stride=tokens.stride,
                    a_depth_stride=4,
                    b=own,
                    b_stride=p.weight.stride,
                    c=c.address,
                    c_stride=c.stride,
                    accumulate=start,
                    operands=p.operands,
                    b_transposed=1 - p.packed,
                    ahead=ahead + stride * skipped,
                    ahead_stride=stride,
                    ahead_jump=8 * stride,
                )
                multiply_tile(tile)
                if last:
                    finish(c, e, top, left, rows, columns)
                top += rows


@inline
def _tokens_along_lanes(p: Linear, share: Share, tokens: Panel, scratch: int, spare: int) -> None:
    depth, lanes, end = _depth(p), round_up(share.rows, LANES), share.left + share.columns
    sums, turned = Panel(scratch, 4 * lanes), Panel(spare, 4 * lanes)
    results = Panel(below(sums, GROUP).address, 4 * GROUP)
    transpose(view(tokens, share.rows, depth), view(turned, depth, lanes))
    chunks = max(1, ceil_div(depth, CHUNK))
    for left in range(share.left, end, GROUP):
        columns = min(GROUP, end - left)
        tiles = ceil_div(columns, ROWS)
        for chunk in range(chunks):
            start, last, row = chunk * CHUNK, chunk == chunks - 1, 0
            for tiles_left in range(tiles, 0, -1):
                rows = tile_height(columns - row, tiles_left)
                own = address_of(p.weight, left + row, 0) + 4 * start
                ahead = own + rows * p.weight.stride
                if tiles_left == 1:
                    ahead = address_of(p.weight, left + GROUP * last, 0)
                    ahead += 0 if last else 4 * (start + CHUNK)
                tile = Tile(
                    rows=rows,
                    vectors=lanes // LANES,
                    depth=min(CHUNK, depth - start),
                    a=own,
                    a_row_stride=p.weight.stride,
                    a_depth_stride=4,
                    b=below(turned, start).address,
                    b_stride=turned.stride,
                    c=below(sums, row).address,
                    c_stride=sums.stride,
                    accumulate=start,
                    operands=p.operands,
                    b_transposed=0,
                    ahead=ahead,
                    ahead_stride=p.weight.stride,
                    ahead_jump=32,
                )
                multiply_tile(tile)
                row += rows
        transpose(view(sums, columns, lanes), view(results, lanes, round_up(columns, LANES)))
        finish(results, p.epilogue, share.top, left, share.rows, columns)


@separate
def linear(p: Linear, job: int, threads: int, scratch: int) -> None:
    """Scratch memory holds the lines for `_prepare`, then the sums, then the tokens."""
    (down, across), (height, width) = _grid(p, threads), _units(p)
    top, rows = _cut(p.x.rows, height, job // across, down)
    left, columns = _cut(p.epilogue.out.columns, width, job % across, across)
    share, sums = Share(top, rows, left, columns), scratch + NORM_LINES * _line_bytes(p.x.columns)
    block = sums + 4 * COLUMNS * MOST_TOKENS
    tokens = _prepare(p, share, scratch, block)
    if not _many(p):
        # This thread's part of the next weight is likely to start as far into that.
        following = address_of(p.following, p.following.rows * (job % across) // across, 0)
        _by_panels(p, share, tokens, sums, following)
    else:
        _tokens_along_lanes(p, share, tokens, sums, block + rows * _line_bytes(_depth(p)))
