"""Kernels that make one pass over their input, and the epilogue that the product shares.

Each kernel is two functions: how many jobs a record makes, and how to do one of them.
"""

from .functions import activate, coins_of, dropout_factors, times_slope
from .language import LANES, inline, separate
from .matrices import (
    Panel,
    add_into,
    address_of,
    ceil_div,
    clear,
    copy,
    get,
    part,
    put,
    read,
    round_up,
    view,
    write,
)
from .records import (
    FLOAT16,
    FLOAT32,
    GELU,
    IDENTITY,
    ROUGH_GELU,
    ColumnSums,
    Epilogue,
    Matrix,
    Pointwise,
    Regroup,
)
from .vectors import full, load_integer, store, store_bfloat16

ROWS_A_JOB = 8
_COLUMNS_AT_ONCE = 2048


@inline
def _block_of(m: Matrix, top: int, left: int, like: Matrix) -> Matrix:
    return part(m, top, like.rows, left, like.columns)


@separate
def _activate(kind: int, y: Panel, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns if kind == GELU else 0, LANES):  # the usual one, on its own
            put(y, row, column, activate(GELU, get(y, row, column)))
        for column in range(0, 0 if kind == GELU else columns, LANES):
            put(y, row, column, activate(kind, get(y, row, column)))


@separate
def _times_slope(kind: int, at: Matrix, y: Panel) -> None:
    for row in range(at.rows):
        for column in range(0, at.columns if kind == GELU else 0, LANES):
            put(y, row, column, times_slope(GELU, read(at, row, column), get(y, row, column)))
        for column in range(0, 0 if kind == GELU else at.columns, LANES):
            put(y, row, column, times_slope(kind, read(at, row, column), get(y, row, column)))


@separate
def _finish_in_stages(y: Panel, e: Epilogue, top: int, left: int, rows: int, columns: int) -> None:
    """Each stage is a tight loop of its own over y, which stays in the L1 cache."""
    values = view(y, rows, columns)
    if e.bias.address:
        add_into(Matrix(address_of(e.bias, 0, left), rows, columns, 0, e.bias.dtype), values)
    if e.preactivation.address:
        copy(values, _block_of(e.preactivation, top, left, values))
    if e.slope_at.address:
        _times_slope(e.activation, _block_of(e.slope_at, top, left, values), y)
    elif e.activation != IDENTITY:
        _activate(e.activation, y, rows, columns)
    for row in range(rows if e.factor.address else 0):
        for column in range(0, columns, LANES):
            put(y, row, column, get(y, row, column) * read(e.factor, top + row, left + column))
    coins = coins_of(e.dropout, 0)
    for row in range(rows if e.dropout.p else 0):
        for column in range(0, columns, LANES):
            kept = dropout_factors(coins, top + row, left + column)
            put(y, row, column, get(y, row, column) * kept)
    if e.residual.address:
        add_into(_block_of(e.residual, top, left, values), values)
    copy(values, _block_of(e.out, top, left, values))


@inline
def _one_pass(y: Panel, bias: Panel, kind: int, residual: Panel, out: Matrix) -> None:
    for row in range(out.rows):
        place = out.address + row * out.stride
        for column in range(0, out.columns, LANES):
            x = get(y, row, column) + get(bias, 0, column) if bias.address else get(y, row, column)
            if kind != IDENTITY:
                x = activate(kind, x)
            elif residual.address:
                x += get(residual, row, column)
            if out.dtype == FLOAT32:
                store(place + 4 * column, x)
            else:
                store_bfloat16(place + 2 * column, x)


@separate
def _finish_at_once(y: Panel, bias: Panel, kind: int, residual: Panel, out: Matrix) -> None:
    """The usual kinds are constants in a loop of their own."""
    if kind == IDENTITY:
        _one_pass(y, bias, IDENTITY, residual, out)
    elif kind == GELU:
        _one_pass(y, bias, GELU, residual, out)
    elif kind == ROUGH_GELU:
        _one_pass(y, bias, ROUGH_GELU, residual, out)
    else:
        _one_pass(y, bias, kind, residual, out)


@inline
def finish(y: Panel, e: Epilogue, top: int, left: int, rows: int, columns: int) -> None:
    """Send y through the epilogue, as the block of its matrices that starts at (top, left)."""
    rare = e.preactivation.address or e.slope_at.address or e.factor.address or e.dropout.p != 0
    odd = e.bias.dtype != FLOAT32 or e.residual.dtype != FLOAT32 or e.out.dtype == FLOAT16
    both = e.activation != IDENTITY and e.residual.address != 0
    done = 0 if rare or odd or both else columns // LANES * LANES
    if done:
        bias = Panel(e.bias.address + 4 * left if e.bias.address else 0, 0)
        residual = address_of(e.residual, top, left) if e.residual.address else 0
        out = Matrix(address_of(e.out, top, left), rows, done, e.out.stride, e.out.dtype)
        _finish_at_once(y, bias, e.activation, Panel(residual, e.residual.stride), out)
    if done < columns:
        _finish_in_stages(
            Panel(y.address + 4 * done, y.stride), e, top, left + done, rows, columns - done
        )


@inline
def pointwise_jobs(p: Pointwise, threads: int) -> int:
    return ceil_div(p.epilogue.out.rows, ROWS_A_JOB)


@separate
def pointwise(p: Pointwise, job: int, threads: int, scratch: int) -> None:
    y, out = Panel(scratch, 0), p.epilogue.out
    for row in range(job * ROWS_A_JOB, min((job + 1) * ROWS_A_JOB, out.rows)):
        for left in range(0, out.columns, _COLUMNS_AT_ONCE):
            columns = min(_COLUMNS_AT_ONCE, out.columns - left)
            copy(part(p.x, row, 1, left, columns), view(y, 1, round_up(columns, LANES)))
            finish(y, p.epilogue, row, left, 1, columns)


_SUMMED_AT_ONCE = 64  # rows; one running sum over thousands would lose digits


@inline
def column_sums_jobs(s: ColumnSums, threads: int) -> int:
    return ceil_div(s.out.columns, 2 * LANES)


@separate
def column_sums(s: ColumnSums, job: int, threads: int, scratch: int) -> None:
    column, left, right = 2 * LANES * job, full(0), full(0)
    for top in range(0, s.x.rows, _SUMMED_AT_ONCE):
        some_left, some_right = full(0), full(0)
        for row in range(top, min(top + _SUMMED_AT_ONCE, s.x.rows)):
            some_left += read(s.x, row, column)
            some_right += read(s.x, row, column + LANES)
        left, right = left + some_left, right + some_right
    write(s.out, 0, column, left)
    write(s.out, 0, column + LANES, right)


@inline
def regroup_jobs(r: Regroup, threads: int) -> int:
    return ceil_div(r.packed.rows + 1, ROWS_A_JOB)


@separate
def regroup(r: Regroup, job: int, threads: int, scratch: int) -> None:
    """Each token clears the padding before it, and one more job that after the last."""
    count, width, indices = r.packed.rows, r.packed.columns, r.tokens.indices
    for token in range(job * ROWS_A_JOB, min((job + 1) * ROWS_A_JOB, count + 1)):
        row = load_integer(indices, token) if token < count else r.padded.rows
        packed, padded = part(r.packed, token, 1, 0, width), part(r.padded, row, 1, 0, width)
        if r.unpack:
            gap = load_integer(indices, token - 1) + 1 if token else 0
            clear(part(r.padded, gap, row - gap, 0, width))
            copy(packed, padded)
        else:
            copy(padded, packed)
