"""The CPU's attention kernel: what it refuses, and how it is recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.backend import ByLength
from prenorm.kernels.cpu import graph, hardware
from prenorm.kernels.cpu.graph import PACKED, PADDED
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.recorder import FLOATS, Promise, Recorder
from prenorm.maps.selection import resolve_indices
from prenorm.runtime.layout import Layout

MOST_ROWS = 16  # of the maps, that the kernel takes one by one


class Native(Kernel):
    """It is not run at once, but recorded by `record_attention`."""

    name = "prenorm's CPU kernel"
    options = (
        *("kv_heads", "scale", "window", "dropout_p", "maps"),
        *("attn_mask", "attn_bias", "position_bias"),
    )

    def refuses(self, attention: AttentionSpec, layout: Layout) -> str | None:
        if layout.is_empty():
            return "takes no empty batch"
        if attention.window and not torch.compiler.is_compiling() and layout.length > records.FAR:
            return f"has no window beyond {records.FAR:,} tokens"
        return super().refuses(attention, layout)


def record_attention(
    recorder: Recorder, layout: Layout, q: Promise, k: Promise, v: Promise, attention: AttentionSpec
) -> tuple[Promise, Promise | None]:
    """The output, packed if padding is skipped; and the maps, if the kernel takes them."""
    window = attention.window
    keys = PADDED if layout.indices is None else PACKED
    q = recorder.regroup(q, keys if layout.skip_padding else PADDED)
    rough = v.view_of is not None and v.view_of[0].rough
    rounds = rough and hardware.MULTIPLIES_BFLOAT16 and not attention.dropout_p
    before, after = (window.before, window.after) if window else (None, None)
    options = graph.Attend(
        heads=attention.heads,
        group=attention.group,
        scale=attention.score_scale,
        before=records.FAR if before is None else min(before, records.FAR),
        after=records.FAR if after is None else min(after, records.FAR),
        dropout_p=attention.dropout_p or 0.0,
        all_real=layout.indices is None,
        operands=records.BFLOAT16 if rounds else records.FLOAT32,
    )
    mask, table = attention.attn_mask, attention.position_bias
    inputs = (
        *[recorder.use(x) for x in (q, recorder.regroup(k, keys), recorder.regroup(v, keys))],
        _by_pair(recorder, None if mask is None else mask.to(torch.uint8)),
        _by_pair(recorder, attention.attn_bias),
        None if table is None else _position_bias(recorder, table),
        recorder.seed() if attention.dropout_p else None,
    )
    out = recorder.record(Promise(q.backend, q.lead, q.width, attention.dtype), options, *inputs)
    return out, _record_maps(recorder, out, attention)


def _record_maps(recorder: Recorder, out: Promise, attention: AttentionSpec) -> Promise | None:
    if (asked := attention.maps) is None or asked.heads == []:
        return None
    heads = rows = None
    if asked.rows is not None:  # these have no backward pass
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        if not 0 < len(asked.rows) <= MOST_ROWS:
            return None
        rows = recorder.input_by_length(ByLength(_rows, (asked.given_rows,)))
    if asked.heads is not None:
        heads = recorder.input_by_length(ByLength(_numbers, (tuple(asked.heads),)))
    chosen = attention.heads if asked.heads is None else len(asked.heads)
    dtype = torch.float32 if asked.average else attention.dtype  # the mean is summed in place
    lead = "batch", 1 if asked.average else chosen, len(asked.rows) if asked.rows else "length"
    maps = Promise(out.backend, lead, width=0, dtype=dtype)
    return recorder.record_maps(maps, graph.Show(chosen, asked.average), out.node, heads, rows)


def _numbers(numbers: Sequence[int] | None, length: int) -> Tensor:
    """The same at any length."""
    return torch.tensor(numbers, device="cpu")


def _rows(rows: Sequence[int], length: int) -> Tensor:
    return _numbers(resolve_indices("rows", rows, length), length)


def _position_bias(recorder: Recorder, table: Tensor) -> int | None:
    shape, (made, source) = (table.shape[0], "distances"), recorder.latest_table or (None, None)
    if made is not table:
        return recorder.input(_flipped(table), shape)
    return recorder.input_by_length(ByLength(_flipped_anew, (source,)), shape, _flipped(table))


def _flipped(table: Tensor) -> Tensor:
    return table.flip(1).float().contiguous()


def _flipped_anew(table: ByLength, length: int) -> Tensor:
    return _flipped(table.make(length))


def _by_pair(recorder: Recorder, pairs: Tensor | None) -> int | None:
    if pairs is None:
        return None
    pairs = pairs if pairs.dtype in (*FLOATS, torch.uint8) else pairs.float()
    shape = 1 if pairs.shape[0] == 1 else "batch", pairs.shape[1], "length", "length"
    return recorder.input(pairs, shape)
