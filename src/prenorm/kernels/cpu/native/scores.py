"""The scores of a few keys against a block of queries, which all attention kernels start from.

The queries lie along the lanes, so scores are (keys, queries). A softmax over the keys then runs
down the rows, with no sum across lanes, and any head size is just a number of rows.
"""

import math
from typing import NamedTuple

from .functions import exp
from .language import LANES, Vector, inline, separate
from .matrices import (
    Panel,
    add_into,
    below,
    ceil_div,
    clear,
    copy,
    get,
    itemsize,
    multiply,
    pair_rows,
    part,
    put,
    read_one,
    round_up,
    scale_panel,
    transpose,
    view,
    write_one,
)
from .records import FAR, FLOAT32, Attention, Maps, Matrix, Planes, Tokens
from .tiles import COLUMNS
from .vectors import full, load_integer, where

QUERIES, KEYS = COLUMNS, 96  # in one block of scores, which stays in the L1 cache
HIDDEN, LOWEST = -math.inf, -3.4028234663852886e38


class Span(NamedTuple):
    """Consecutive rows of q, or of k and v. Positions count from the start of `sequence`."""

    tokens: Tokens
    sequence: int
    row: int
    size: int


@inline
def several(tokens: Tokens, sequence: int, count: int) -> Span:
    """The tokens of so many sequences, or of all that are left."""
    end = min(sequence + count, tokens.batch)
    if not tokens.offsets:
        return Span(tokens, sequence, sequence * tokens.length, (end - sequence) * tokens.length)
    start = load_integer(tokens.offsets, sequence)
    return Span(tokens, sequence, start, load_integer(tokens.offsets, end) - start)


@inline
def whole(tokens: Tokens, sequence: int) -> Span:
    return several(tokens, sequence, 1)


@inline
def piece(span: Span, number: int, size: int) -> Span:
    """One of the pieces of `size` rows. Past the end it is empty."""
    start = min(number * size, span.size)
    return Span(span.tokens, span.sequence, span.row + start, min(size, span.size - start))


@inline
def position(span: Span, index: int) -> int:
    row, tokens = span.row + index, span.tokens
    place: int = load_integer(tokens.indices, row) if tokens.indices else row
    return place - span.sequence * tokens.length


@inline
def is_unbroken(span: Span) -> bool:
    return position(span, span.size - 1) - position(span, 0) == span.size - 1


@separate
def _count_before(span: Span, limit: int) -> int:
    low, high = 0, span.size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if position(span, middle) < limit else (low, middle)
    return low


@inline
def between(span: Span, lowest: int, highest: int) -> Span:
    """The tokens at these positions, both included."""
    start = _count_before(span, lowest) if lowest > 0 else 0
    end = _count_before(span, highest + 1) if highest < span.tokens.length else span.size
    return Span(span.tokens, span.sequence, span.row + start, max(0, end - start))


@inline
def in_reach(a: Attention, keys: Span, queries: Span) -> Span:
    """Those of the keys that the window lets any of the queries see."""
    if not queries.size:
        return Span(keys.tokens, keys.sequence, keys.row, 0)
    lowest = 0 if a.before >= FAR else position(queries, 0) - a.before
    highest = (
        keys.tokens.length if a.after >= FAR else position(queries, queries.size - 1) + a.after
    )
    return between(keys, lowest, highest)


@inline
def head_of(m: Matrix, span: Span, head: int, size: int) -> Matrix:
    return part(m, span.row, span.size, head * size, size)


@inline
def plane_of(planes: Planes, sequence: int, head: int) -> Matrix:
    m, offset = planes.first, sequence * planes.sequence_stride + head * planes.head_stride
    return Matrix(m.address + offset, m.rows, m.columns, m.stride, m.dtype)


@inline
def chosen_head(maps: Maps, number: int) -> int:
    return int(load_integer(maps.heads, number)) if maps.heads else number


@inline
def lanes_of(queries: Span) -> int:
    return round_up(queries.size, LANES)


@separate
def load_transposed(
    m: Matrix, queries: Span, head: int, size: int, factor: float, to: Panel
) -> None:
    """One head of these rows, times `factor`, as (size, queries)."""
    transpose(head_of(m, queries, head, size), view(to, size, lanes_of(queries)))
    if factor != 1:
        scale_panel(to, size, queries.size, factor)


@separate
def read_pairs(plane: Matrix, queries: Span, keys: Span, to: Panel) -> None:
    """The entries of a (T, T) matrix for these tokens, as (keys, queries)."""
    target = view(to, keys.size, lanes_of(queries))
    if is_unbroken(queries) and is_unbroken(keys):
        transpose(
            part(plane, position(queries, 0), queries.size, position(keys, 0), keys.size), target
        )
        return
    clear(target)
    for query in range(queries.size):
        row = position(queries, query)
        for key in range(keys.size):
            write_one(target, key, query, read_one(plane, row, position(keys, key)))


@separate
def write_each_pair(values: Matrix, queries: Span, keys: Span, plane: Matrix) -> None:
    for query in range(queries.size):
        row = position(queries, query)
        for key in range(keys.size):
            write_one(plane, row, position(keys, key), read_one(values, key, query))


@separate
def write_pairs(values: Panel, queries: Span, keys: Span, plane: Matrix) -> None:
    """The reverse of `read_pairs`."""
    source = view(values, keys.size, lanes_of(queries))
    if is_unbroken(queries) and is_unbroken(keys):
        top, left = position(queries, 0), position(keys, 0)
        transpose(source, part(plane, top, queries.size, left, keys.size))
    else:
        write_each_pair(source, queries, keys, plane)


@separate
def by_distance(table: Matrix, queries: Span, keys: Span, values: Panel, collect: bool) -> None:
    """Add each pair's entry of a (1, 2 T - 1) table to `values`, or `collect` them in it."""
    unbroken = is_unbroken(queries)
    for key in range(keys.size):
        origin = keys.tokens.length - 1 - position(keys, key)
        own = view(below(values, key), 1, queries.size)
        if unbroken:
            entries = part(table, 0, 1, origin + position(queries, 0), queries.size)
            add_into(own if collect else entries, entries if collect else own)
        for query in range(0 if unbroken else queries.size):
            entry = origin + position(queries, query)
            both = read_one(table, 0, entry) + read_one(own, 0, query)
            write_one(table if collect else own, 0, entry if collect else query, both)


@separate
def _hide_out_of_reach(a: Attention, queries: Span, keys: Span, s: Panel, spare: Panel) -> None:
    """The keys beyond the window, and those of another sequence."""
    positions, length = view(spare, 1, queries.size), keys.tokens.length
    for query in range(queries.size):
        write_one(positions, 0, query, position(queries, query))
    for key in range(keys.size):
        place = position(keys, key)
        start = place - place % length if place >= length else 0
        lowest, highest = max(start, place - a.after), min(start + length - 1, place + a.before)
        for lane in range(0, queries.size, LANES):
            own, x = get(spare, 0, lane), get(s, key, lane)
            x = where(own < float(lowest), full(HIDDEN), x)
            put(s, key, lane, where(own > float(highest), full(HIDDEN), x))


@separate
def compute_scores(
    a: Attention, head: int, queries: Span, keys: Span, q: Panel, k: Matrix, s: Panel
) -> None:
    """s = k q, with the biases, and -inf where a key is hidden. s has room for twice the keys."""
    spare, sequence = below(s, KEYS), queries.sequence
    multiply(k, False, q, view(s, keys.size, queries.size), False)
    if a.position_bias.address:
        table = part(a.position_bias, head, 1, 0, a.position_bias.columns)
        by_distance(table, queries, keys, s, False)
    for is_mask in range(2):
        planes = a.mask if is_mask else a.bias
        if not planes.first.address:
            continue
        read_pairs(plane_of(planes, sequence, head), queries, keys, spare)
        for key in range(keys.size):
            for lane in range(0, queries.size, LANES):
                given, x = get(spare, key, lane), get(s, key, lane)
                hides = given > 0.0 if is_mask else given < LOWEST
                put(s, key, lane, where(hides, full(HIDDEN), x if is_mask else x + given))
    last_query, last_key = position(queries, queries.size - 1), position(keys, keys.size - 1)
    beyond = last_query - position(keys, 0) > a.before or last_key - position(queries, 0) > a.after
    if beyond or max(last_query, last_key) >= keys.tokens.length:
        _hide_out_of_reach(a, queries, keys, s, spare)


@inline
def probability(score: Vector, peak: Vector, inverse: Vector) -> Vector:
    """A hidden key has none, even in a row of NaN."""
    return where(score < LOWEST, full(0), exp(score - peak) * inverse)


@separate
def compute_probabilities(
    a: Attention, head: int, queries: Span, keys: Span, q: Panel, k: Matrix, s: Panel
) -> None:
    """Like `compute_scores`, after the forward pass. q has the statistics below it."""
    compute_scores(a, head, queries, keys, q, k, s)
    for lane in range(0, queries.size, LANES):
        peak, inverse = get(q, a.head_size, lane), get(q, a.head_size + 1, lane)
        for key in range(keys.size):
            put(s, key, lane, probability(get(s, key, lane), peak, inverse))


@inline
def load_scaled(a: Attention, queries: Span, head: int, q: Panel) -> None:
    """For `compute_scores`."""
    load_transposed(a.q, queries, head, a.head_size, a.scale, q)
    if a.operands != FLOAT32:
        pair_rows(view(q, a.head_size, lanes_of(queries)), q)


@inline
def load_queries(a: Attention, queries: Span, head: int, q: Panel) -> None:
    """For `compute_probabilities`."""
    load_scaled(a, queries, head, q)
    load_transposed(a.statistics, queries, head, 2, 1.0, below(q, a.head_size))


@inline
def load_rows(m: Matrix, span: Span, head: int, size: int, to: Panel) -> Matrix:
    """One head of these rows, close together and in float32."""
    copy(head_of(m, span, head, size), view(to, span.size, round_up(size, LANES)))
    return view(to, span.size, size)


@inline
def load_keys(a: Attention, keys: Span, head: int, to: Panel) -> Matrix:
    """For `compute_scores`: those that this query head reads, in the dtype of the products."""
    size, source = a.head_size, head_of(a.k, keys, head // a.group, a.head_size)
    copy(source, Matrix(to.address, keys.size, round_up(size, LANES), to.stride, a.operands))
    lanes = ceil_div(size * itemsize(a.operands), 4)
    return Matrix(to.address, keys.size, lanes, to.stride, a.operands)


@inline
def load_values(a: Attention, keys: Span, head: int, to: Panel) -> Matrix:
    """Likewise. In bf16, two keys share a row."""
    source = head_of(a.v, keys, head // a.group, a.head_size)
    if a.operands == FLOAT32:
        return load_rows(a.v, keys, head // a.group, a.head_size, to)
    pair_rows(source, to)
    return Matrix(to.address, ceil_div(keys.size, 2), a.head_size, to.stride, a.operands)


@inline
def rows_panel(address: int, size: int) -> Panel:
    """For `load_rows`."""
    return Panel(address, 4 * round_up(size, LANES))
