"""Attention's forward pass, and its maps. No more than one block of scores exists at a time."""

from .functions import coins_of, dropout_factors, exp
from .language import LANES, inline, separate
from .matrices import (
    Panel,
    address_of,
    below,
    ceil_div,
    get,
    multiply,
    pair_rows,
    part,
    put,
    round_up,
    transpose,
    view,
)
from .records import FLOAT32, Attention, AttentionMaps, Matrix
from .scores import (
    KEYS,
    LOWEST,
    QUERIES,
    Span,
    chosen_head,
    compute_probabilities,
    compute_scores,
    head_of,
    in_reach,
    lanes_of,
    load_keys,
    load_queries,
    load_rows,
    load_scaled,
    piece,
    plane_of,
    read_pairs,
    rows_panel,
    whole,
    write_pairs,
)
from .vectors import full, where

BLOCKS = 8  # of queries in one job, which share each copy of the keys


@inline
def _job_size(a: Attention, threads: int) -> int:
    """Queries: fewer where there would be too few jobs."""
    blocks = ceil_div(a.q.rows, QUERIES) * a.heads
    return QUERIES * max(1, min(BLOCKS, blocks // (4 * threads)))


@inline
def attention_jobs(a: Attention, threads: int) -> int:
    return a.queries.batch * a.heads * ceil_div(a.queries.length, _job_size(a, threads))


@separate
def _take_in(a: Attention, head: int, queries: Span, keys: Span, s: Panel, state: Panel) -> None:
    """One step of the online softmax: scores become weights, and earlier sums are scaled to match.

    `state` holds the output so far, then the largest score, then the sum of the weights.
    """
    size, coins = a.head_size, coins_of(a.dropout, head)
    for lane in range(0, queries.size, LANES):
        peak = before = get(state, size, lane)
        other, mass = peak, full(0)  # two chains of comparisons run side by side
        for key in range(0, keys.size, 2):
            x, y = get(s, key, lane), get(s, min(key + 1, keys.size - 1), lane)
            peak, other = where(x > peak, x, peak), where(y > other, y, other)
        peak = where(other > peak, other, peak)
        for key in range(keys.size):
            weight = exp(get(s, key, lane) - peak)  # a NaN escapes the peak, but shows here
            mass += weight
            if a.dropout.p:
                weight *= dropout_factors(coins, keys.row + key, queries.row + lane)
            put(s, key, lane, weight)
        decay = exp(before - peak)
        for row in range(size):
            put(state, row, lane, get(state, row, lane) * decay)
        put(state, size, lane, peak)
        put(state, size + 1, lane, get(state, size + 1, lane) * decay + mass)


@separate
def attention(a: Attention, job: int, threads: int, scratch: int) -> None:
    size, most = a.head_size, _job_size(a, threads)
    jobs = ceil_div(a.queries.length, most)
    sequence, head = job // jobs // a.heads, job // jobs % a.heads
    span, all_keys = piece(whole(a.queries, sequence), job % jobs, most), whole(a.keys, sequence)
    k_panel = rows_panel(scratch, size)
    v_panel = below(k_panel, KEYS)
    s = Panel(below(v_panel, KEYS).address, 4 * QUERIES)
    q_panels, height, blocks = below(s, 2 * KEYS), 2 * size + 2, ceil_div(span.size, QUERIES)

    for block in range(blocks):
        queries, q = piece(span, block, QUERIES), below(q_panels, block * height)
        load_scaled(a, queries, head, q)
        for lane in range(0, queries.size, LANES):
            for row in range(size + 2):
                put(q, size + row, lane, full(LOWEST if row == size else 0.0))

    seen, paired = in_reach(a, all_keys, span), int(a.operands != FLOAT32)
    skipped = seen.row - all_keys.row
    for number in range(skipped // KEYS, ceil_div(skipped + seen.size, KEYS) if seen.size else 0):
        chunk = piece(all_keys, number, KEYS)
        k = load_keys(a, chunk, head, k_panel)
        v = load_rows(a.v, chunk, head // a.group, size, v_panel)
        if paired:
            pair_rows(view(v_panel, chunk.size, round_up(size, LANES)), v_panel)
        for block in range(blocks):
            queries, q = piece(span, block, QUERIES), below(q_panels, block * height)
            keys, state = in_reach(a, chunk, queries), below(q, size)
            if keys.size:
                top = (keys.row - chunk.row) >> paired << paired  # a lane is taken whole
                keys = Span(
                    keys.tokens, sequence, chunk.row + top, keys.row + keys.size - chunk.row - top
                )
                compute_scores(a, head, queries, keys, q, part(k, top, keys.size, 0, size), s)
                _take_in(a, head, queries, keys, s, state)
                if paired:
                    pair_rows(view(s, keys.size, lanes_of(queries)), s)
                lanes = keys.size + paired >> paired
                values = Matrix(address_of(v, top >> paired, 0), lanes, size, v.stride, a.operands)
                multiply(values, True, s, view(state, size, queries.size), True)

    for block in range(blocks):
        queries, state = piece(span, block, QUERIES), below(q_panels, block * height + size)
        for lane in range(0, queries.size, LANES):
            mass = get(state, size + 1, lane)
            inverse = where(mass < 0.5, full(0), 1.0 / mass)  # 0 for a query that sees no key
            put(state, size + 1, lane, inverse)
            for row in range(size):
                put(state, row, lane, get(state, row, lane) * inverse)
        transpose(view(state, size, lanes_of(queries)), head_of(a.out, queries, head, size))
        if a.statistics.address:
            statistics = view(below(state, size), 2, lanes_of(queries))
            transpose(statistics, head_of(a.statistics, queries, head, 2))


@inline
def maps_jobs(m: AttentionMaps, threads: int) -> int:
    queries = m.forward.queries
    return (
        queries.batch * (1 if m.maps.average else m.maps.chosen) * ceil_div(queries.length, QUERIES)
    )


@separate
def maps(m: AttentionMaps, job: int, threads: int, scratch: int) -> None:
    """Writes the pairs that are in reach. The rest, and all of an average, must start as zeros."""
    a, asked, size = m.forward, m.maps, m.forward.head_size
    blocks, planes = ceil_div(a.queries.length, QUERIES), 1 if asked.average else asked.chosen
    sequence, number = job // blocks // planes, job // blocks % planes
    queries = piece(whole(a.queries, sequence), job % blocks, QUERIES)
    seen, plane = (
        in_reach(a, whole(a.keys, sequence), queries),
        plane_of(asked.planes, sequence, number),
    )
    k_panel = rows_panel(scratch, size)
    s = Panel(below(k_panel, KEYS).address, 4 * QUERIES)
    spare, q = below(s, KEYS), below(s, 2 * KEYS)
    for chosen in range(
        number, (asked.chosen if asked.average else number + 1) if seen.size else 0
    ):
        head = chosen_head(asked, chosen)
        load_queries(a, queries, head, q)
        for chunk in range(ceil_div(seen.size, KEYS)):
            keys = piece(seen, chunk, KEYS)
            k = load_keys(a, keys, head, k_panel)
            compute_probabilities(a, head, queries, keys, q, k, s)
            if asked.average:
                read_pairs(plane, queries, keys, spare)
                for key in range(keys.size):
                    for lane in range(0, queries.size, LANES):
                        put(
                            s,
                            key,
                            lane,
                            get(spare, key, lane) + get(s, key, lane) / float(asked.chosen),
                        )
            write_pairs(s, queries, keys, plane)
