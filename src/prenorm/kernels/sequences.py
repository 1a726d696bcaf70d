"""Runs a stock attention kernel on one sequence at a time, so that it computes no padding."""

import torch
from torch import Tensor

from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.runtime.layout import Layout

WORTH_A_CALL = 1 << 19  # multiply-adds of padding in a sequence's scores, on average (Zen 5)


def pays(q: Tensor, attention: AttentionSpec, layout: Layout) -> bool:
    """Only where nothing but the maps depends on positions. A GPU would wait for the launches."""
    if not (q.is_cpu and layout.packed) or torch.compiler.is_compiling():
        return False
    if layout.offsets is None or not len(q):
        return False
    placed = attention.window, attention.attn_mask, attention.attn_bias, attention.position_bias
    if any(each is not None for each in placed) or (attention.maps and not attention.whole_maps):
        return False
    padding = layout.length**2 - float(layout.offsets.diff().square().sum()) / layout.batch
    return padding * attention.heads * attention.head_size > WORTH_A_CALL


def run(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
) -> tuple[Tensor, Tensor | None]:
    """As `Kernel.run`, on a packed stream."""
    assert layout.offsets is not None and layout.indices is not None
    sizes = [size for size in layout.offsets.diff().tolist() if size]
    sequences = zip(*(x[None].split_with_sizes(sizes, 1) for x in (q, k, v)), strict=True)
    results = [kernel.run(q, k, v, attention, Layout(1, q.shape[1])) for q, k, v in sequences]
    out = torch.cat([out for out, _ in results], dim=1)[0]
    if attention.maps is None:
        return out, None
    heads, length = attention.heads, layout.length
    values = torch.cat([maps[0].flatten(1) for _, maps in results if maps is not None], dim=1)
    # The place of each pair of tokens in the first head's map.
    positions = layout.indices % length
    rows = ((layout.indices - positions) * heads + positions) * length
    pairs = zip(rows.split_with_sizes(sizes), positions.split_with_sizes(sizes), strict=True)
    places = torch.cat([(starts[:, None] + keys).flatten() for starts, keys in pairs])
    planes = torch.arange(heads, device=places.device)[:, None] * length**2
    maps = values.new_zeros(layout.batch * heads * length**2).index_put_((planes + places,), values)
    return out, maps.view(layout.batch, heads, length, length)
