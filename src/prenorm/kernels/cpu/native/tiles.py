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
from .vectors import F32, I8, I16, I64, BFloat16, broadcast, call, deposit, fetch, prefetch

ROWS, COLUMNS = 6, TARGET.tile_columns
SYMBOL = "prenorm_tile"


class Tile(NamedTuple):
    """C = A B, or C += A B, for at most ROWS x COLUMNS results. Strides are in bytes."""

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
    ahead: int
    """An address from which the caches are filled meanwhile. It is never read."""
    ahead_stride: int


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
    case = b.add(b.mul(b.add(b.mul(tile.operands, I64(8)), tile.rows), I64(8)), tile.vectors)
    switch = b.switch(case, end)
    shapes = range(1, ROWS + 1), range(1, TARGET.tile_vectors + 1)
    for dtype, rows, vectors in itertools.product(dtypes, *shapes):
        b.position_at_end(function.append_basic_block())
        switch.add_case(I64((dtype * 8 + rows) * 8 + vectors), b.block)
        _loop(b, tile, dtype, rows, vectors)
        b.branch(end)
    b.position_at_end(end)
    b.ret_void()
    return module


def _loop(b: Builder, tile: Tile, dtype: int, rows: int, vectors: int) -> None:
    def at(start: Any, stride: Any, index: Any, offset: int = 0) -> Any:
        return b.add(b.add(start, I64(offset)), b.mul(stride, index))

    cells = list(itertools.product(range(rows), range(vectors)))
    sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
    with cgutils.for_range(b, tile.depth) as loop:
        k = loop.index
        b_row = [
            fetch(b, at(tile.b, tile.b_stride, k, 4 * LANES * j), FLOATS) for j in range(vectors)
        ]
        for line in range(2):
            prefetch(b, at(tile.ahead, tile.ahead_stride, k, 64 * line))
        for i in range(rows):
            a_row = at(tile.a, tile.a_row_stride, I64(i))
            a = broadcast(b, fetch(b, at(a_row, tile.a_depth_stride, k), F32))
            for j in range(vectors):
                b.store(_multiply_add(b, dtype, a, b_row[j], b.load(sums[i, j])), sums[i, j])
    places = {(i, j): at(tile.c, tile.c_stride, I64(i), 4 * LANES * j) for i, j in cells}
    with b.if_then(b.icmp_signed("!=", tile.accumulate, I64(0))):
        for cell in cells:
            b.store(_add(b, dtype, b.load(sums[cell]), fetch(b, places[cell], FLOATS)), sums[cell])
    for cell in cells:
        deposit(b, places[cell], b.load(sums[cell]))


def _add(b: Builder, dtype: int, x: Any, y: Any) -> Any:
    if dtype != BYTE:
        return b.fadd(x, y)
    return b.bitcast(b.add(b.bitcast(x, INTS), b.bitcast(y, INTS)), FLOATS)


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
    return _add(b, BYTE, total, call(b, name, INTS, pairs, shorts([1] * 2 * LANES)))
