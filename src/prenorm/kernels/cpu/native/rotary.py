"""Rotary positions. Turning back is their derivative."""

from .language import LANES, inline, separate
from .matrices import ceil_div, copy, part, read, write
from .pointwise import ROWS_A_JOB
from .records import Rotary
from .vectors import load_integer, swap_neighbours


@inline
def rotary_jobs(r: Rotary, threads: int) -> int:
    return ceil_div(r.x.rows, ROWS_A_JOB)


@separate
def rotary(r: Rotary, job: int, threads: int, scratch: int) -> None:
    channels, size = r.table.columns // 2, r.head_size
    run = channels if r.interleaved else channels // 2
    for row in range(job * ROWS_A_JOB, min((job + 1) * ROWS_A_JOB, r.x.rows)):
        index = load_integer(r.tokens.indices, row) if r.tokens.indices else row
        position = index % r.tokens.length
        for head in range(r.x.columns // size):
            for half in range(channels // run):
                left, other = head * size + half * run, head * size + (1 - half) * run
                x, out = part(r.x, row, 1, left, run), part(r.out, row, 1, left, run)
                for column in range(0, run, LANES):
                    own = read(x, 0, column)
                    partner = (
                        swap_neighbours(own) if r.interleaved else read(r.x, row, other + column)
                    )
                    cos = read(r.table, position, half * run + column)
                    sin = read(r.table, position, channels + half * run + column) * r.direction
                    write(out, 0, column, own * cos + partner * sin)
            if channels < size:
                left, rest = head * size + channels, size - channels
                copy(part(r.x, row, 1, left, rest), part(r.out, row, 1, left, rest))
