"""The CPU's attention kernel: what it refuses, and how it is recorded."""

import torch
from torch import Tensor

from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.cpu import graph, hardware
from prenorm.kernels.cpu.graph import PACKED, PADDED
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.recorder import FLOATS, Promise, Recorder
from prenorm.runtime.layout import Layout

_HAS_BFLOAT16 = bool(hardware.TARGET and hardware.TARGET.multiplies_bfloat16)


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
    """The output, packed if padding is skipped; and the maps, unless rows are chosen."""
    window = attention.window
    keys = PADDED if layout.indices is None else PACKED
    q = recorder.regroup(q, keys if layout.skip_padding else PADDED)
    rounds = recorder.rounds and _HAS_BFLOAT16 and not attention.dropout_p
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
        recorder.input(
            None if table is None else table.flip(1).float(), (attention.heads, "distances")
        ),
        recorder.seed() if attention.dropout_p else None,
    )
    out = recorder.record(Promise(q.backend, q.lead, q.width, attention.dtype), options, *inputs)
    return out, _record_maps(recorder, out, attention)


def _record_maps(recorder: Recorder, out: Promise, attention: AttentionSpec) -> Promise | None:
    asked, heads = attention.maps, None
    if asked is None or asked.rows is not None or asked.heads == []:
        return None
    if asked.heads is not None:
        numbers = torch.tensor(asked.heads, device="cpu")
        heads = recorder.input_for_length(lambda _: numbers)
    chosen = attention.heads if asked.heads is None else len(asked.heads)
    dtype = torch.float32 if asked.average else attention.dtype  # the mean is summed in place
    maps = Promise(out.backend, ("batch", 1 if asked.average else chosen), width=0, dtype=dtype)
    return recorder.record_maps(maps, graph.Show(chosen, asked.average), out.node, heads)


def _by_pair(recorder: Recorder, pairs: Tensor | None) -> int | None:
    if pairs is None:
        return None
    pairs = pairs if pairs.dtype in (*FLOATS, torch.uint8) else pairs.float()
    shape = 1 if pairs.shape[0] == 1 else "batch", pairs.shape[1], "length", "length"
    return recorder.input(pairs, shape)
