"""Reading and writing. All access to a tensor goes through here, and stays inside its bounds.

A `Matrix` may have any size and dtype. A `Panel` is scratch memory: float32, in whole vectors.
"""

from typing import NamedTuple

from .language import LANES, Vector, inline, separate
from .records import BFLOAT16, BYTE, FLOAT16, FLOAT32, Matrix
from .tiles import COLUMNS, ROWS, Tile, multiply_tile
from .vectors import (
    copy_bytes,
    full,
    load,
    load_bfloat16,
    load_bytes,
    load_float16,
    load_number,
    pair_bfloat16,
    prefetch,
    stack_square,
    store,
    store_bfloat16,
    store_float16,
    store_number,
    transpose_square,
)


class Panel(NamedTuple):
    address: int
    stride: int


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@inline
def get(panel: Panel, row: int, column: int) -> Vector:
    return load(panel.address + row * panel.stride + 4 * column)


@inline
def put(panel: Panel, row: int, column: int, x: Vector) -> None:
    store(panel.address + row * panel.stride + 4 * column, x)


@inline
def below(panel: Panel, rows: int) -> Panel:
    return Panel(panel.address + rows * panel.stride, panel.stride)


@inline
def view(panel: Panel, rows: int, columns: int) -> Matrix:
    return Matrix(panel.address, rows, columns, panel.stride, FLOAT32)


@inline
def itemsize(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == BYTE else 2


@inline
def address_of(m: Matrix, row: int, column: int) -> int:
    return m.address + row * m.stride + column * itemsize(m.dtype)


@inline
def part(m: Matrix, row: int, rows: int, column: int, columns: int) -> Matrix:
    """m[row : row + rows, column : column + columns], cut off at the bounds of m."""
    rows, columns = max(0, min(rows, m.rows - row)), max(0, min(columns, m.columns - column))
    return Matrix(address_of(m, row, column), rows, columns, m.stride, m.dtype)


@separate
def _read_some(address: int, count: int, dtype: int) -> Vector:
    if count < LANES:
        buffer = stack_square()
        store(buffer, full(0))
        copy_bytes(address, buffer, max(count, 0) * itemsize(dtype))
        address = buffer
    if dtype == FLOAT32:
        return load(address)
    if dtype == BFLOAT16:
        return load_bfloat16(address)
    return load_float16(address) if dtype == FLOAT16 else load_bytes(address)


@inline
def read(m: Matrix, row: int, column: int) -> Vector:
    """The vector that starts at m[row, column]."""
    count, start = m.columns - column if row < m.rows else 0, m.address + row * m.stride
    if count >= LANES and m.dtype == FLOAT32:
        return load(start + 4 * column)
    if count >= LANES and m.dtype == BFLOAT16:
        return load_bfloat16(start + 2 * column)
    return _read_some(address_of(m, row, column), count, m.dtype) if count > 0 else full(0)


@separate
def _write_some(address: int, count: int, dtype: int, x: Vector) -> None:
    buffer = stack_square() if count < LANES else address
    if dtype == FLOAT32:
        store(buffer, x)
    elif dtype == BFLOAT16:
        store_bfloat16(buffer, x)
    else:
        store_float16(buffer, x)
    if count < LANES:
        copy_bytes(buffer, address, count * itemsize(dtype))


@inline
def write(m: Matrix, row: int, column: int, x: Vector) -> None:
    count, start = m.columns - column if row < m.rows else 0, m.address + row * m.stride
    if count >= LANES and m.dtype == FLOAT32:
        store(start + 4 * column, x)
    elif count >= LANES and m.dtype == BFLOAT16:
        store_bfloat16(start + 2 * column, x)
    elif count > 0:
        _write_some(address_of(m, row, column), count, m.dtype, x)


@inline
def read_one(m: Matrix, row: int, column: int) -> float:
    address = address_of(m, row, column)
    if m.dtype != FLOAT32:
        buffer = stack_square()
        store(buffer, _read_some(address, 1, m.dtype))
        address = buffer
    return float(load_number(address))


@inline
def write_one(m: Matrix, row: int, column: int, x: float) -> None:
    if m.dtype == FLOAT32:
        store_number(address_of(m, row, column), x)
    else:
        _write_some(address_of(m, row, column), 1, m.dtype, full(x))


@separate
def copy(source: Matrix, target: Matrix) -> None:
    """Fills all of `target`, with zeros where it is the larger."""
    whole = min(source.columns, target.columns) // LANES * LANES
    for row in range(target.rows):
        start, place = source.address + row * source.stride, target.address + row * target.stride
        done = whole if row < source.rows else 0
        if source.dtype == FLOAT32 and target.dtype == FLOAT32:
            for column in range(0, done, LANES):
                store(place + 4 * column, load(start + 4 * column))
        elif source.dtype == FLOAT32 and target.dtype == BFLOAT16:
            for column in range(0, done, LANES):
                store_bfloat16(place + 2 * column, load(start + 4 * column))
        elif source.dtype == BFLOAT16 and target.dtype == FLOAT32:
            for column in range(0, done, LANES):
                store(place + 4 * column, load_bfloat16(start + 2 * column))
        elif source.dtype == target.dtype:
            done -= done % (4 * LANES // itemsize(source.dtype))
            for offset in range(0, done * itemsize(source.dtype), 4 * LANES):
                store(place + offset, load(start + offset))
        else:
            done = 0
        for column in range(done, target.columns, LANES):
            write(target, row, column, read(source, row, column))


@inline
def as_panel(row: Matrix, spare: int) -> Panel:
    """One row in float32 and in whole vectors: itself if it can be, or else a copy."""
    if row.dtype == FLOAT32 and row.columns % LANES == 0:
        return Panel(row.address, 0)
    copy(row, view(Panel(spare, 0), 1, round_up(row.columns, LANES)))
    return Panel(spare, 0)


@separate
def pair_rows(source: Matrix, target: Panel) -> None:
    """As bf16, two rows in one, for an operand whose rows run along the depth. Works in place."""
    whole = source.columns // LANES * LANES
    for row in range(ceil_div(source.rows, 2)):
        pair = Panel(address_of(source, 2 * row, 0), source.stride)
        done = whole if 2 * row + 1 < source.rows else 0
        if source.dtype == FLOAT32:
            for column in range(0, done, LANES):
                put(target, row, column, pair_bfloat16(get(pair, 0, column), get(pair, 1, column)))
        elif source.dtype == BFLOAT16:
            for column in range(0, done, LANES):
                low, high = pair.address + 2 * column, pair.address + pair.stride + 2 * column
                put(target, row, column, pair_bfloat16(load_bfloat16(low), load_bfloat16(high)))
        else:
            done = 0
        for column in range(done, source.columns, LANES):
            low, high = read(source, 2 * row, column), read(source, 2 * row + 1, column)
            put(target, row, column, pair_bfloat16(low, high))


@inline
def prefetch_rows(m: Matrix, top: int, rows: int) -> None:
    for row in range(top, min(top + rows, m.rows)):
        for offset in range(0, m.columns * itemsize(m.dtype), 64):
            prefetch(m.address + row * m.stride + offset)


@inline
def clear(target: Matrix) -> None:
    copy(Matrix(0, 0, 0, 0, FLOAT32), target)


@separate
def scale_panel(panel: Panel, rows: int, columns: int, factor: float) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            put(panel, row, column, get(panel, row, column) * factor)


@separate
def add_into(source: Matrix, target: Matrix) -> None:
    """Both have the same shape."""
    whole = target.columns // LANES * LANES if target.dtype == FLOAT32 else 0
    for row in range(target.rows):
        start, place = source.address + row * source.stride, Panel(address_of(target, row, 0), 0)
        done = whole
        if source.dtype == FLOAT32:
            for column in range(0, done, LANES):
                put(place, 0, column, get(place, 0, column) + load(start + 4 * column))
        elif source.dtype == BFLOAT16:
            for column in range(0, done, LANES):
                put(place, 0, column, get(place, 0, column) + load_bfloat16(start + 2 * column))
        else:
            done = 0
        for column in range(done, target.columns, LANES):
            write(target, row, column, read(target, row, column) + read(source, row, column))


@separate
def transpose(source: Matrix, target: Matrix) -> None:
    """Fills all of `target`, with zeros where it is the larger."""
    before, after = Panel(stack_square(), 4 * LANES), Panel(stack_square(), 4 * LANES)
    for i in range(0, target.columns, LANES):
        for j in range(0, target.rows, LANES):
            start, place = Panel(address_of(source, i, j), source.stride), after
            last = min(LANES, source.rows - i) - 1
            if source.dtype != FLOAT32 or j + LANES > source.columns:
                start = before
                for row in range(last + 1):
                    put(before, row, 0, read(source, i + row, j))
            whole = j + LANES <= target.rows and i + LANES <= target.columns
            if whole and target.dtype == FLOAT32:
                place = Panel(address_of(target, j, i), target.stride)
            transpose_square(start.address, start.stride, last, place.address, place.stride)
            if place.address == after.address:
                for row in range(min(LANES, target.rows - j)):
                    write(target, j + row, i, get(after, row, 0))


@inline
def tile_height(rows_left: int, tiles_left: int) -> int:
    """The last few tiles share their rows evenly, as a tile of one or two is slow."""
    if tiles_left >= 4 or rows_left == ROWS * tiles_left:
        return ROWS
    return ceil_div(rows_left, tiles_left)


@separate
def multiply(a: Matrix, a_transposed: bool, b: Panel, c: Matrix, accumulate: bool) -> None:
    """c = a b, or c += a b. The rows of c must have room for whole vectors.

    Both operands have the dtype of a, whose size is counted in lanes.
    """
    depth = a.rows if a_transposed else a.columns
    row_stride, depth_stride = (4, a.stride) if a_transposed else (a.stride, 4)
    tiles = ceil_div(c.rows, ROWS)
    for column in range(0, c.columns, COLUMNS):
        vectors, row = ceil_div(min(COLUMNS, c.columns - column), LANES), 0
        for left in range(tiles, 0, -1):
            rows = tile_height(c.rows - row, left)
            tile = Tile(
                rows=rows,
                vectors=vectors,
                depth=depth,
                a=a.address + row * row_stride,
                a_row_stride=row_stride,
                a_depth_stride=depth_stride,
                b=b.address + 4 * column,
                b_stride=b.stride,
                c=address_of(c, row, column),
                c_stride=c.stride,
                accumulate=int(accumulate),
                operands=a.dtype,
                b_transposed=0,
                ahead=c.address,
                ahead_stride=0,
                ahead_jump=0,
            )
            multiply_tile(tile)
            row += rows
