"""Attention as it is written in the textbook. Every fast route is tested against this."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.layout import Layout
from prenorm.selection import Cut, take
from prenorm.window import Window


def hidden_keys(layout: Layout, window: Window | None, queries: Tensor | None) -> Tensor | None:
    """True where a query may not see a key; broadcasts to (B, H, R, T).

    `queries` holds the (R,) positions of the queries, and is needed only with a window.
    """
    hidden = None if layout.mask is None else layout.mask[:, None, None, :]
    if window is None:
        return hidden
    assert queries is not None
    far = window.hides(queries, torch.arange(layout.length, device=queries.device))[None, None]
    return far if hidden is None else hidden | far


def probabilities(
    q: Tensor, k: Tensor, layout: Layout, window: Window | None, rows: list[int] | None = None
) -> Tensor:
    """softmax(q k^T / sqrt(d)) for the queries at `rows`: (B, H, T, d) twice -> (B, H, R, T)."""
    scores: Tensor = (take(q, 2, rows) * q.shape[-1] ** -0.5) @ k.mT
    queries = take(torch.arange(layout.length, device=q.device), 0, rows) if window else None
    hidden = hidden_keys(layout, window, queries)
    if hidden is None:
        return scores.softmax(-1, dtype=scores.dtype)
    # The lowest finite number, not -inf, keeps a row without any key free of NaN.
    scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    if layout.skip_padding and layout.mask is not None:
        hidden = hidden | take(layout.mask, 1, rows)[:, None, :, None]
    return scores.softmax(-1, dtype=scores.dtype).masked_fill(hidden, 0)


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: Window | None, p: float, cut: Cut
) -> tuple[Tensor, Tensor]:
    """(B, H, T, d) thrice -> the output (B, H, T, d), and the maps that it was computed from."""
    maps = chosen = probabilities(q, k, layout, window)
    if not cut.whole:
        chosen = cut.of(maps)
        maps = maps if cut.average else _put_back(chosen, maps, cut)
    return (F.dropout(maps, p) if p else maps) @ v, chosen


def _put_back(chosen: Tensor, maps: Tensor, cut: Cut) -> Tensor:
    """The same maps, but computed from `chosen`, so that it has a gradient."""
    if any(indices and len(set(indices)) < len(indices) for indices in (cut.heads, cut.rows)):
        return maps  # an entry that was chosen twice has no single gradient
    batch, heads, rows = (torch.arange(size, device=maps.device) for size in maps.shape[:3])
    heads, rows = take(heads, 0, cut.heads), take(rows, 0, cut.rows)
    return maps.index_put((batch[:, None, None], heads[:, None], rows), chosen)
