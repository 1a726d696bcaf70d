"""Attention's forward pass. No more than one block of scores exists at a time."""

from .functions import coins_of, dropout_factors, exp, rough_exp
from .language import LANES, Vector, inline, separate
from .matrices import (
    Panel,
    below,
    ceil_div,
    clear,
    get,
    multiply,
    part,
    prefetch_rows,
    put,
    transpose,
    view,
)
from .records import FLOAT32, Attention, Matrix
from .scores import (
    HIDDEN,
    KEYS,
    LOWEST,
    QUERIES,
    Span,
    compute_scores,
    head_of,
    in_reach,
    lanes_of,
    load_keys,
    load_scaled,
    load_values,
    piece,
    rows_panel,
    several,
    whole,
)
from .vectors import full, pair_bfloat16, total, where

BLOCKS = 8  # of queries in one job, which share each copy of the keys


@inline
def _job_size(a: Attention, threads: int) -> int:
    """Queries: fewer where there would be too few jobs."""
    blocks = ceil_div(a.q.rows, QUERIES) * a.heads
    return QUERIES * max(1, min(BLOCKS, blocks // (4 * threads)))


@inline
def together(a: Attention) -> int:
    """How many sequences share a job: very short ones fill one vector together."""
    by_position = a.mask.first.address or a.bias.first.address or a.position_bias.address
    return 1 if by_position or a.operands != FLOAT32 else max(1, LANES // a.queries.length)


@inline
def attention_jobs(a: Attention, threads: int) -> int:
    return (
        ceil_div(a.queries.batch, together(a))
        * a.heads
        * ceil_div(a.queries.length, _job_size(a, threads))
    )


@inline
def _weights(
    a: Attention, head: int, queries: Span, keys: Span, s: Panel, lane: int, peak: Vector
) -> Vector:
    """Scores become weights. Returns their sum before dropout."""
    mass, coins = full(0), coins_of(a.dropout, head)
    for key in range(keys.size):
        weight = exp(get(s, key, lane) - peak)  # a NaN escapes the peak, but shows here
        mass += weight
        if a.dropout.p:
            weight *= dropout_factors(coins, keys.row + key, queries.row + lane)
        put(s, key, lane, weight)
    return mass


@inline
def _paired_weights(keys: int, s: Panel, lane: int, peak: Vector) -> Vector:
    """The same in bf16, two rows in one."""
    mass = full(0)
    put(s, keys, lane, full(HIDDEN))
    for pair in range(ceil_div(keys, 2)):
        low = rough_exp(get(s, 2 * pair, lane) - peak)
        high = rough_exp(get(s, 2 * pair + 1, lane) - peak)
        mass += low + high
        put(s, pair, lane, pair_bfloat16(low, high))
    return mass


@separate
def _take_in(
    a: Attention, head: int, queries: Span, keys: Span, s: Panel, state: Panel, first: bool
) -> None:
    """One step of the online softmax: scores become weights, and earlier sums are scaled to match.

    `state` holds the output so far, then the largest score, then the sum of the weights.
    """
    size = a.head_size
    for lane in range(0, queries.size, LANES):
        peak = other = before = full(LOWEST) if first else get(state, size, lane)
        for key in range(0, keys.size, 2):  # two chains of comparisons run side by side
            x, y = get(s, key, lane), get(s, min(key + 1, keys.size - 1), lane)
            peak, other = where(x > peak, x, peak), where(y > other, y, other)
        peak = where(other > peak, other, peak)
        if a.operands == FLOAT32:
            mass = _weights(a, head, queries, keys, s, lane, peak)
        else:
            mass = _paired_weights(keys.size, s, lane, peak)
        if not first:
            decay = exp(before - peak)
            mass += get(state, size + 1, lane) * decay
            for row in range(size):
                put(state, row, lane, get(state, row, lane) * decay)
        put(state, size, lane, peak)
        put(state, size + 1, lane, mass)


@separate
def _write_out(a: Attention, head: int, queries: Span, state: Panel) -> bool:
    """Returns whether all of it is finite."""
    size, poison = a.head_size, full(0)
    for lane in range(0, queries.size, LANES):
        mass = get(state, size + 1, lane)
        inverse = where(mass < 0.5, full(0), 1.0 / mass)  # 0 for a query that sees no key
        put(state, size + 1, lane, inverse)
        for row in range(size):
            x = get(state, row, lane) * inverse
            put(state, row, lane, x)
            poison += x - x
    transpose(view(state, size, lanes_of(queries)), head_of(a.out, queries, head, size))
    if a.statistics.address:
        statistics = view(below(state, size), 2, lanes_of(queries))
        transpose(statistics, head_of(a.statistics, queries, head, 2))
    return bool(total(poison) == 0)


@inline
def _fetch(m: Matrix, span: Span, head: int, size: int, turn: int, turns: int) -> None:
    """Some of the rows of a head. They lie too far apart for the hardware to fetch them."""
    rows = ceil_div(span.size, turns)
    prefetch_rows(head_of(m, span, head, size), turn * rows, rows)


@separate
def _attend(a: Attention, head: int, span: Span, all_keys: Span, scratch: int) -> bool:
    """Returns whether the output is finite."""
    size, sequence, finite = a.head_size, span.sequence, True
    k_panel = rows_panel(scratch, size)
    v_panel = below(k_panel, KEYS)
    s = Panel(below(v_panel, KEYS).address, 4 * QUERIES)
    q_panels, height, blocks = below(s, 2 * KEYS), 2 * size + 2, ceil_div(span.size, QUERIES)
    for block in range(blocks):
        load_scaled(a, piece(span, block, QUERIES), head, below(q_panels, block * height))

    seen, halved = in_reach(a, all_keys, span), int(a.operands != FLOAT32)
    start, begun = (seen.row - all_keys.row) // KEYS, 0  # a bit for each block that has met a key
    chunks = ceil_div(seen.row - all_keys.row + seen.size, KEYS) - start if seen.size else 0
    for number in range(chunks):
        chunk = piece(all_keys, start + number, KEYS)
        k = load_keys(a, chunk, head, k_panel)
        v = load_values(a, chunk, head, v_panel)
        for block in range(blocks):
            queries, q = piece(span, block, QUERIES), below(q_panels, block * height)
            keys, state, first = in_reach(a, chunk, queries), below(q, size), not begun >> block & 1
            if not keys.size:
                continue
            top = (keys.row - chunk.row) >> halved << halved  # a pair of keys is taken whole
            keys = Span(
                keys.tokens, sequence, chunk.row + top, keys.row + keys.size - chunk.row - top
            )
            # Unless the queries are split, the next head is the next job.
            turn, turns = (
                number * blocks + block if span.size >= seen.size else chunks * blocks,
                chunks * blocks,
            )
            _fetch(a.q, span, head + 1, size, turn, turns)
            _fetch(a.k, seen, (head + 1) // a.group, size, turn, turns)
            compute_scores(a, head, queries, keys, q, part(k, top, keys.size, 0, size), s)
            _fetch(a.v, seen, (head + 1) // a.group, size, turn, turns)
            _take_in(a, head, queries, keys, s, state, first)
            _fetch(a.out, span, head, size, turn, turns)
            values = part(v, top >> halved, (keys.size + halved) >> halved, 0, size)
            multiply(values, True, s, view(state, size, queries.size), not first)
            begun |= 1 << block

    for block in range(blocks):
        queries, state = piece(span, block, QUERIES), below(q_panels, block * height + size)
        if not begun >> block & 1:
            clear(view(state, size + 2, lanes_of(queries)))
        finite &= _write_out(a, head, queries, state)
    return finite


@inline
def attention(a: Attention, job: int, threads: int, scratch: int) -> None:
    most, count = _job_size(a, threads), together(a)
    jobs = ceil_div(a.queries.length, most)
    first, head = job // jobs // a.heads * count, job // jobs % a.heads
    queries = piece(several(a.queries, first, count), job % jobs, most)
    if not _attend(a, head, queries, several(a.keys, first, count), scratch) and count > 1:
        # 0 x NaN has spread from one sequence to the others.
        for sequence in range(first, min(first + count, a.queries.batch)):
            _attend(a, head, whole(a.queries, sequence), whole(a.keys, sequence), scratch)
