"""The attention maps: each block of probabilities is computed again, and written out."""

from .attention import together
from .language import LANES, inline, separate
from .matrices import (
    Panel,
    address_of,
    below,
    ceil_div,
    get,
    put,
)
from .records import FLOAT32, AttentionMaps, Matrix, Planes
from .scores import (
    KEYS,
    QUERIES,
    Span,
    between,
    chosen_head,
    compute_probabilities,
    in_reach,
    load_keys,
    load_queries,
    piece,
    plane_of,
    read_pairs,
    rows_panel,
    several,
    whole,
    write_each_pair,
    write_pairs,
)
from .vectors import load_integer


@inline
def _blocks(m: AttentionMaps) -> int:
    """Of queries in one map. Each chosen row is a block of its own."""
    return m.chosen_rows if m.rows else ceil_div(m.forward.queries.length, QUERIES)


@inline
def _maps_together(m: AttentionMaps) -> int:
    return 1 if m.rows or m.maps.average else together(m.forward)


@inline
def maps_jobs(m: AttentionMaps, threads: int) -> int:
    groups = ceil_div(m.forward.queries.batch, _maps_together(m))
    return groups * (1 if m.maps.average else m.maps.chosen) * _blocks(m)


@separate
def _write_each(
    planes: Planes, number: int, queries: Span, keys: Span, count: int, s: Panel
) -> None:
    """The probabilities of several whole sequences, each into its own map."""
    for sequence in range(queries.sequence, min(queries.sequence + count, queries.tokens.batch)):
        own, seen = whole(queries.tokens, sequence), whole(keys.tokens, sequence)
        plane, corner = plane_of(planes, sequence, number), below(s, seen.row - keys.row).address
        values = Matrix(
            corner + 4 * (own.row - queries.row), seen.size, own.size, s.stride, FLOAT32
        )
        write_each_pair(values, own, seen, plane)


@separate
def maps(m: AttentionMaps, job: int, threads: int, scratch: int) -> None:
    """Writes the pairs that are in reach. The rest, and all of an average, must start as zeros."""
    a, asked, size, count = m.forward, m.maps, m.forward.head_size, _maps_together(m)
    blocks, planes = _blocks(m), 1 if asked.average else asked.chosen
    sequence, number, block = job // blocks // planes * count, job // blocks % planes, job % blocks
    queries, plane = several(a.queries, sequence, count), plane_of(asked.planes, sequence, number)
    if m.rows:
        chosen_row = load_integer(m.rows, block)
        queries = between(queries, chosen_row, chosen_row)
        plane = Matrix(address_of(plane, block, 0), plane.rows, plane.columns, 0, plane.dtype)
    else:
        queries = piece(queries, block, QUERIES)
    seen = several(a.keys, sequence, count)
    if count == 1:
        seen = in_reach(a, seen, queries)
    k_panel = rows_panel(scratch, size)
    s = Panel(below(k_panel, KEYS).address, 4 * QUERIES)
    spare, q, end = (
        below(s, KEYS),
        below(s, 2 * KEYS),
        asked.chosen if asked.average else number + 1,
    )
    for chosen in range(number, end if seen.size and queries.size else 0):
        head = chosen_head(asked, chosen)
        load_queries(a, queries, head, q)
        for chunk in range(ceil_div(seen.size, KEYS)):
            keys = piece(seen, chunk, KEYS)
            compute_probabilities(a, head, queries, keys, q, load_keys(a, keys, head, k_panel), s)
            if asked.average:
                read_pairs(plane, queries, keys, spare)
                for key in range(keys.size):
                    for lane in range(0, queries.size, LANES):
                        share = get(s, key, lane) / float(asked.chosen)
                        put(s, key, lane, get(spare, key, lane) + share)
            if count > 1:
                _write_each(asked.planes, number, queries, keys, count, s)
            else:
                write_pairs(s, queries, keys, plane)
