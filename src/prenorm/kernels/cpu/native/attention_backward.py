"""Attention's backward pass. It computes each block of probabilities P again.

With W = dropout(P) and G the gradient of the output:

    dV = W^T G      dP = dropout(G V^T) + dMaps      dS = P (dP - delta)
    dQ = scale dS K      dK = scale dS^T Q      delta = sum over the keys of P dP
"""

from typing import NamedTuple

from .functions import coins_of, dropout_factors
from .language import LANES, inline, separate
from .matrices import (
    Panel,
    add_into,
    below,
    ceil_div,
    clear,
    get,
    multiply,
    part,
    put,
    read,
    round_up,
    scale_panel,
    transpose,
    view,
    write_one,
)
from .records import AttentionBackward, AttentionDeltas, Maps, Matrix
from .scores import (
    KEYS,
    QUERIES,
    Span,
    by_distance,
    chosen_head,
    compute_probabilities,
    head_of,
    in_reach,
    lanes_of,
    load_queries,
    load_rows,
    load_transposed,
    piece,
    plane_of,
    read_pairs,
    rows_panel,
    whole,
    write_pairs,
)
from .vectors import full, total, where

BLOCKS = 4  # of queries at a time, which share each copy of the keys
SPAN = BLOCKS * QUERIES


@separate
def _add_grad_maps(maps: Maps, head: int, queries: Span, keys: Span, p: Panel, to: Panel) -> None:
    """Where P is 0 it is a constant, and the gradient of an entropy is infinite."""
    given, share = below(p, KEYS), 1 / maps.chosen if maps.average else 1.0
    for number in range(maps.chosen):
        if chosen_head(maps, number) == head:
            plane = plane_of(maps.planes, queries.sequence, 0 if maps.average else number)
            read_pairs(plane, queries, keys, given)
            for key in range(keys.size):
                for lane in range(0, queries.size, LANES):
                    grad = where(get(p, key, lane) > 0.0, get(given, key, lane) * share, full(0))
                    put(to, key, lane, get(to, key, lane) + grad)


@inline
def deltas_jobs(d: AttentionDeltas, threads: int) -> int:
    queries = d.forward.queries
    return queries.batch * ceil_div(queries.length, QUERIES)


@separate
def deltas(d: AttentionDeltas, job: int, threads: int, scratch: int) -> None:
    """The output's share of delta is G . out. That of the maps takes a pass over the keys."""
    a, size = d.forward, d.forward.head_size
    blocks = ceil_div(a.queries.length, QUERIES)
    queries = piece(whole(a.queries, job // blocks), job % blocks, QUERIES)
    for row in range(queries.row, queries.row + queries.size):
        for head in range(a.heads):
            grad, sums = part(d.grad_out, row, 1, head * size, size), full(0)
            out = part(a.out, row, 1, head * size, size)
            for column in range(0, size, LANES):
                sums += read(grad, 0, column) * read(out, 0, column)
            write_one(d.deltas, row, head, total(sums))
    seen, k_panel = in_reach(a, whole(a.keys, job // blocks), queries), rows_panel(scratch, size)
    p = Panel(below(k_panel, KEYS).address, 4 * QUERIES)
    grad_p, own, q = below(p, 2 * KEYS), below(p, 3 * KEYS), below(p, 3 * KEYS + 1)
    for head in range(a.heads if d.grad_maps.chosen and seen.size else 0):
        load_queries(a, queries, head, q)
        load_transposed(d.deltas, queries, head, 1, 1.0, own)
        for chunk in range(ceil_div(seen.size, KEYS)):
            keys = piece(seen, chunk, KEYS)
            k = load_rows(a.k, keys, head // a.group, size, k_panel)
            compute_probabilities(a, head, queries, keys, q, k, p)
            clear(view(grad_p, keys.size, QUERIES))
            _add_grad_maps(d.grad_maps, head, queries, keys, p, grad_p)
            for lane in range(0, queries.size, LANES):
                sums = full(0)
                for key in range(keys.size):
                    sums += get(p, key, lane) * get(grad_p, key, lane)
                put(own, 0, lane, get(own, 0, lane) + sums)
        transpose(view(own, 1, lanes_of(queries)), head_of(d.deltas, queries, head, 1))


class Block(NamedTuple):
    """What is held for one block of queries. The panels are (head size, queries)."""

    q: Panel
    grad_out: Panel
    grad_q: Panel
    deltas: Panel
    q_rows: Panel
    """(queries, head size), as is the next."""
    grad_out_rows: Panel


@inline
def _block_at(address: int, number: int, size: int) -> Block:
    each = 4 * QUERIES * (3 * size + 3 + 2 * round_up(size, LANES))
    q = Panel(address + number * each, 4 * QUERIES)
    rows = rows_panel(below(q, 3 * size + 3).address, size)
    grad_out, grad_q = below(q, size + 2), below(q, 2 * size + 2)
    return Block(q, grad_out, grad_q, below(q, 3 * size + 2), rows, below(rows, QUERIES))


@separate
def _grad_scores(
    d: AttentionDeltas, head: int, queries: Span, keys: Span, v: Matrix, block: Block, p: Panel
) -> None:
    """P becomes W, and dS stands 2 KEYS rows below it."""
    a, grad = d.forward, below(p, 2 * KEYS)
    extra, coins = below(grad, KEYS), coins_of(a.dropout, head)
    multiply(v, False, block.grad_out, view(grad, keys.size, queries.size), False)
    if d.grad_maps.chosen:
        clear(view(extra, keys.size, QUERIES))
        _add_grad_maps(d.grad_maps, head, queries, keys, p, extra)
    for lane in range(0, queries.size, LANES):
        delta = get(block.deltas, 0, lane)
        for key in range(keys.size):
            probability, grad_p = get(p, key, lane), get(grad, key, lane)
            if a.dropout.p:
                kept = dropout_factors(coins, keys.row + key, queries.row + lane)
                put(p, key, lane, probability * kept)
                grad_p *= kept
            if d.grad_maps.chosen:
                grad_p += get(extra, key, lane)
            put(grad, key, lane, probability * (grad_p - delta))


@separate
def _span(
    b: AttentionBackward,
    head: int,
    span: Span,
    own_keys: Span,
    for_q: bool,
    for_kv: bool,
    scratch: int,
) -> None:
    """What these queries and keys add to the gradients."""
    d, a = b.given, b.given.forward
    size, kv_head, blocks = a.head_size, head // a.group, ceil_div(span.size, QUERIES)
    k_panel = rows_panel(scratch, size)
    v_panel, grad_k, grad_v = (
        below(k_panel, KEYS),
        below(k_panel, 2 * KEYS),
        below(k_panel, 3 * KEYS),
    )
    p = Panel(below(k_panel, 4 * KEYS).address, 4 * QUERIES)
    grad_s, held, seen = below(p, 2 * KEYS), below(p, 4 * KEYS).address, in_reach(a, own_keys, span)

    for number in range(blocks if seen.size or for_q else 0):
        queries, block = piece(span, number, QUERIES), _block_at(held, number, size)
        load_queries(a, queries, head, block.q)
        load_transposed(d.grad_out, queries, head, size, 1.0, block.grad_out)
        load_transposed(d.deltas, queries, head, 1, 1.0, block.deltas)
        load_rows(a.q, queries, head, size, block.q_rows)
        load_rows(d.grad_out, queries, head, size, block.grad_out_rows)
        clear(view(block.grad_q, size, lanes_of(queries)))

    skipped = seen.row - own_keys.row
    for index in range(skipped // KEYS, ceil_div(skipped + seen.size, KEYS) if seen.size else 0):
        chunk = piece(own_keys, index, KEYS)
        all_k = load_rows(a.k, chunk, kv_head, size, k_panel)
        all_v = load_rows(a.v, chunk, kv_head, size, v_panel)
        clear(view(grad_k, chunk.size, round_up(size, LANES)))
        clear(view(grad_v, chunk.size, round_up(size, LANES)))
        for number in range(blocks):
            queries, block = piece(span, number, QUERIES), _block_at(held, number, size)
            keys = in_reach(a, chunk, queries)
            if not keys.size:
                continue
            top = keys.row - chunk.row
            k, v = part(all_k, top, keys.size, 0, size), part(all_v, top, keys.size, 0, size)
            compute_probabilities(a, head, queries, keys, block.q, k, p)
            _grad_scores(d, head, queries, keys, v, block, p)
            if for_kv:
                weights, scores = (
                    view(p, keys.size, queries.size),
                    view(grad_s, keys.size, queries.size),
                )
                multiply(
                    weights,
                    False,
                    block.grad_out_rows,
                    view(below(grad_v, top), keys.size, size),
                    True,
                )
                multiply(
                    scores, False, block.q_rows, view(below(grad_k, top), keys.size, size), True
                )
            if for_q:
                multiply(k, True, grad_s, view(block.grad_q, size, queries.size), True)
            if for_q and b.grad_bias.first.address:
                write_pairs(grad_s, queries, keys, plane_of(b.grad_bias, span.sequence, head))
            if for_q and b.grad_position_bias.address:
                table, row = b.grad_position_bias, span.sequence * a.heads + head
                by_distance(part(table, row, 1, 0, table.columns), queries, keys, grad_s, True)
        if for_kv:
            scale_panel(grad_k, chunk.size, size, a.scale)
            add_into(view(grad_k, chunk.size, size), head_of(b.grad_k, chunk, kv_head, size))
            add_into(view(grad_v, chunk.size, size), head_of(b.grad_v, chunk, kv_head, size))

    for number in range(blocks if for_q else 0):
        queries, grad_q = piece(span, number, QUERIES), _block_at(held, number, size).grad_q
        scale_panel(grad_q, size, queries.size, a.scale)
        transpose(view(grad_q, size, lanes_of(queries)), head_of(b.grad_q, queries, head, size))


@inline
def _parts(b: AttentionBackward, threads: int) -> int:
    """The jobs for one sequence and key head.

    One does all, unless there would be too few. Then some take a run of keys each, for dK and dV,
    and others a run of queries, for dQ. That computes P twice, but no two jobs write to one place.
    """
    a = b.given.forward
    enough = 2 * a.keys.batch * (a.heads // a.group) > threads
    if enough or a.keys.length <= SPAN or b.grad_position_bias.address:
        return 1
    return ceil_div(a.keys.length, 2 * KEYS) + ceil_div(a.keys.length, SPAN)


@inline
def gradients_jobs(b: AttentionBackward, threads: int) -> int:
    a = b.given.forward
    return a.keys.batch * (a.heads // a.group) * _parts(b, threads)


@separate
def gradients(b: AttentionBackward, job: int, threads: int, scratch: int) -> None:
    a, parts = b.given.forward, _parts(b, threads)
    kv_heads, number, key_parts = a.heads // a.group, job % parts, ceil_div(a.keys.length, 2 * KEYS)
    sequence, kv_head = job // parts // kv_heads, job // parts % kv_heads
    queries, keys = whole(a.queries, sequence), whole(a.keys, sequence)
    for_q, for_kv = parts == 1 or number >= key_parts, parts == 1 or number < key_parts
    if not for_q:
        keys = piece(keys, number, 2 * KEYS)
    if not for_kv:
        queries = piece(queries, number - key_parts, SPAN)
    if for_kv:
        clear(head_of(b.grad_k, keys, kv_head, a.head_size))
        clear(head_of(b.grad_v, keys, kv_head, a.head_size))
    for head in range(kv_head * a.group, (kv_head + 1) * a.group):
        for index in range(ceil_div(queries.size, SPAN)):
            _span(b, head, piece(queries, index, SPAN), keys, for_q, for_kv, scratch)
