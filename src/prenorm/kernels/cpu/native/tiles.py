"""The one product from which every kernel is built: a few rows by a few vectors, in registers.

Each step of its loop loads one row of B, and adds its product with one number from each row of A.
A 32-bit lane holds one float32, two bf16 or four bytes of the depth.
"""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from .language import FLOATS, INTS, LANES, TARGET, Builder, primitive
from .records import BFLOAT16, BYTE, FLOAT32
from .vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    BFloat16,
    broadcast,
    call,
    deposit,
    fetch,
    fetch_first,
    prefetch,
    swap_blocks,
)

ROWS, COLUMNS = 6, TARGET.tile_columns
RUN = 128  # the depth of one running sum: a longer one would lose digits
SYMBOL = "prenorm_tile"


class Tile(NamedTuple):
    """C = A B, or C += A B, for at most ROWS x COLUMNS results. Strides are in bytes.

    Bytes are never accumulated, and come out as float32. After the depth, each row of A has the
    value of its step; B has a row of steps, and one of what A's zero point adds to the sums.
    """

    rows: int
    vectors: int
    depth: int
    a: int
    a_row_stride: int
    a_depth_stride: int
    b: int
    b_stride: int
    c: int
    c_stride: int
    accumulate: int
    operands: int
    b_transposed: int
    """The depth then lies along the lanes, and `vectors` counts the rows of B: see `_dots`."""
    ahead: int
    """An address from which the caches are filled meanwhile. It is never read."""
    ahead_stride: int
    ahead_jump: int
    """It moves by the stride at each step, and after eight starts again, this much further on."""


@primitive
def multiply_tile(b: Builder, tile: Tile) -> None:
    call(b, SYMBOL, ir.VoidType(), *cgutils.unpack_tuple(b, tile))


def tile_module() -> ir.Module:
    """The function behind `multiply_tile`: one loop for each shape and dtype."""
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [I64] * len(Tile._fields)), SYMBOL
    )
    function.attributes.add("noinline")
    b, tile = ir.IRBuilder(function.append_basic_block()), Tile(*function.args)
    dtypes = [FLOAT32] + [BFLOAT16] * TARGET.multiplies_bfloat16 + [BYTE] * TARGET.multiplies_int8
    end = function.append_basic_block()
    shape = b.select(b.icmp_signed("!=", tile.b_transposed, I64(0)), I64(0), tile.vectors)
    case = b.add(b.mul(b.add(b.mul(tile.operands, I64(8)), tile.rows), I64(8)), shape)
    switch = b.switch(case, end)
    shapes = range(1, ROWS + 1), range(TARGET.tile_vectors + 1)
    for dtype, rows, vectors in itertools.product(dtypes, *shapes):
        b.position_at_end(function.append_basic_block())
        switch.add_case(I64((dtype * 8 + rows) * 8 + vectors), b.block)
        if vectors:
            (_bytes if dtype == BYTE else _floats)(b, tile, dtype, rows, vectors)
        elif dtype != BYTE:
            _dots(b, tile, dtype, rows)
        b.branch(end)
    b.position_at_end(end)
    b.ret_void()
    return module


def _at(b: Builder, start: Any, stride: Any, index: Any, offset: Any = 0) -> Any:
    index, offset = (I64(x) if isinstance(x, int) else x for x in (index, offset))
    return b.add(b.add(start, offset), b.mul(stride, index))


def _from_a(b: Builder, tile: Tile, row: int, k: Any) -> Any:
    address = _at(b, _at(b, tile.a, tile.a_row_stride, row), tile.a_depth_stride, k)
    return broadcast(b, fetch(b, address, F32))


def _from_b(b: Builder, tile: Tile, k: Any, vector: int, kind: Any = FLOATS) -> Any:
    return fetch(b, _at(b, tile.b, tile.b_stride, k, 4 * LANES * vector), kind)


def _sums(
    b: Builder, tile: Tile, dtype: int, rows: int, vectors: int, start: Any, stop: Any
) -> list[tuple[int, int, Any, Any]]:
    """Over this run of the depth. For each: its row and vector, its place in C, and its value."""
    cells = list(itertools.product(range(rows), range(vectors)))
    sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
    with cgutils.for_range(b, stop, start) as loop:
        k = loop.index
        b_row = [_from_b(b, tile, k, j) for j in range(vectors)]
        ahead = _at(b, tile.ahead, tile.ahead_jump, b.lshr(k, I64(3)))
        for line in range(2):
            prefetch(b, _at(b, ahead, tile.ahead_stride, b.and_(k, I64(7)), 64 * line))
        for i in range(rows):
            a = _from_a(b, tile, i, k)
            for j in range(vectors):
                b.store(_multiply_add(b, dtype, a, b_row[j], b.load(sums[i, j])), sums[i, j])
    return [
        (i, j, _at(b, tile.c, tile.c_stride, i, 4 * LANES * j), b.load(sums[i, j]))
        for i, j in cells
    ]


def _floats(b: Builder, tile: Tile, dtype: int, rows: int, vectors: int) -> None:
    depth = call(b, "llvm.smax.i64", I64, tile.depth, I64(1))  # an empty sum is stored too
    with cgutils.for_range_slice(b, I64(0), depth, I64(RUN)) as (start, _):
        stop = call(b, "llvm.smin.i64", I64, tile.depth, b.add(start, I64(RUN)))
        sums = _sums(b, tile, dtype, rows, vectors, start, stop)
        with b.if_else(b.icmp_signed("!=", b.or_(tile.accumulate, start), I64(0))) as (add, fill):
            with add:
                for _, _, place, value in sums:
                    deposit(b, place, b.fadd(value, fetch(b, place, FLOATS)))
            with fill:
                for _, _, place, value in sums:
                    deposit(b, place, value)


def _bytes(b: Builder, tile: Tile, dtype: int, rows: int, vectors: int) -> None:
    sums = _sums(b, tile, dtype, rows, vectors, I64(0), tile.depth)
    a_steps = [_from_a(b, tile, i, tile.depth) for i in range(rows)]
    for i, j, place, value in sums:
        offset = _from_b(b, tile, b.add(tile.depth, I64(1)), j, INTS)
        exact = b.sitofp(b.sub(b.bitcast(value, INTS), offset), FLOATS)
        deposit(b, place, b.fmul(b.fmul(exact, _from_b(b, tile, tile.depth, j)), a_steps[i]))


def _dots(b: Builder, tile: Tile, dtype: int, rows: int) -> None:
    """Dot products of the rows of A and of B, so that no lane is idle however few those of A are.

    A must have zeros up to a whole vector. For each few rows of B, it fetches two rows as far below
    `ahead`, which are `ahead_stride` apart.
    """
    few, size = TARGET.tile_vectors, I64(4 * LANES)
    cells, whole = list(itertools.product(range(rows), range(few))), b.udiv(tile.depth, I64(LANES))
    rest = b.urem(tile.depth, I64(LANES))
    with cgutils.for_range_slice(b, I64(0), tile.vectors, I64(few)) as (top, _):
        sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
        last, ahead = b.sub(tile.vectors, I64(1)), _at(b, tile.ahead, tile.b_stride, top)
        numbers = [call(b, "llvm.smin.i64", I64, b.add(top, I64(j)), last) for j in range(few)]
        b_rows = [_at(b, tile.b, tile.b_stride, number) for number in numbers]

        def step(k: Any, lanes: list[Any], sums: dict[tuple[int, int], Any] = sums) -> None:
            for i in range(rows):
                a = fetch(b, _at(b, _at(b, tile.a, tile.a_row_stride, i), size, k), FLOATS)
                for j in range(few):
                    b.store(_multiply_add(b, dtype, a, lanes[j], b.load(sums[i, j])), sums[i, j])

        with cgutils.for_range(b, whole) as loop:
            for line in range(2):
                prefetch(b, _at(b, _at(b, ahead, tile.ahead_stride, line), size, loop.index))
            step(loop.index, [fetch(b, _at(b, row, size, loop.index), FLOATS) for row in b_rows])
        with b.if_then(b.icmp_signed("!=", rest, I64(0))):
            step(whole, [fetch_first(b, _at(b, row, size, whole), rest) for row in b_rows])

        totals, piece = _totals(b, [b.load(sums[cell]) for cell in cells]), ir.VectorType(F32, few)
        keep = b.icmp_signed("!=", tile.accumulate, I64(0))
        for i in range(rows):
            own, first_lane = divmod(i * few, LANES)
            order = ir.VectorType(I32, few)(list(range(first_lane, first_lane + few)))
            place = _at(b, _at(b, tile.c, tile.c_stride, i), I64(4), top)
            before = b.select(keep, fetch(b, place, piece), piece(None))
            deposit(b, place, b.fadd(b.shuffle_vector(totals[own], totals[own], order), before))


def _totals(b: Builder, vectors: list[Any]) -> list[Any]:
    """The sum across the lanes of each vector, LANES sums to a vector. Each round merges pairs."""
    for size in (1 << level for level in range(LANES.bit_length() - 1)):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=FLOATS(None))
        vectors = [b.fadd(*swap_blocks(b, x, y, size)) for x, y in pairs]
    return vectors


def _multiply_add(b: Builder, dtype: int, x: Any, y: Any, total: Any) -> Any:
    if dtype == FLOAT32:
        return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, total)
    if dtype == BFLOAT16:
        x, y = (b.bitcast(each, ir.VectorType(BFloat16(), 2 * LANES)) for each in (x, y))
        return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, y)
    # x is unsigned and y signed.
    x, y = (b.bitcast(each, ir.VectorType(I8, 4 * LANES)) for each in (x, y))
    if TARGET.sums_int8_exactly:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return b.bitcast(call(b, name, INTS, b.bitcast(total, INTS), x, y), FLOATS)
    family, size = ("avx512", ".512") if LANES == 16 else ("avx2", "")
    shorts = ir.VectorType(I16, 2 * LANES)
    pairs = call(
        b, f"llvm.x86.{family}.{'pmaddubs.w' if size else 'pmadd.ub.sw'}{size}", shorts, x, y
    )
    name = f"llvm.x86.{family}.{'pmaddw.d' if size else 'pmadd.wd'}{size}"
    quads = call(b, name, INTS, pairs, shorts([1] * 2 * LANES))
    return b.bitcast(b.add(b.bitcast(total, INTS), quads), FLOATS)
