"""One record describes an attention, and a kernel either runs that record or says why not.

To add an option, give the record a field with a default, and teach it to `reference.py`. Every
other kernel refuses it until it lists the field among its `options`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from prenorm.maps.selection import MapSlice
from prenorm.runtime.layout import Layout
from prenorm.window import Window


class AttentionSpec(NamedTuple):
    """dropout(softmax(scale q k^T + biases)) v for each head, over the keys that a query sees."""

    heads: int
    head_size: int
    dtype: torch.dtype

    # The options: a default of None means that there is nothing to do.
    kv_heads: int | None = None
    """If fewer than `heads`: query head h reads key and value head `h // group`."""
    scale: float | None = None
    """If not `head_size ** -0.5`."""
    window: Window | None = None
    attn_mask: Tensor | None = None
    """(B or 1, H or 1, T, T), True where a query may not see a key."""
    attn_bias: Tensor | None = None
    """(B or 1, H or 1, T, T), added to the scaled scores. -inf hides a key."""
    position_bias: Tensor | None = None
    """(H, 2 T - 1), added likewise: entry `T - 1 + key - query`, by their positions."""
    dropout_p: float | None = None
    maps: MapSlice | None = None
    """Which of the probabilities to return."""

    @property
    def score_scale(self) -> float:
        return float(self.head_size**-0.5) if self.scale is None else self.scale

    @property
    def group(self) -> int:
        """How many query heads share one key and value head."""
        return self.heads // (self.kv_heads or self.heads)

    @property
    def whole_maps(self) -> bool:
        return self.maps is not None and self.maps.whole


_OPTIONS = tuple(AttentionSpec._field_defaults)


class Kernel:
    """One way to compute an `AttentionSpec`."""

    name: str
    options: tuple[str, ...] = _OPTIONS
    """Those that it implements."""

    def refuses(self, attention: AttentionSpec, layout: Layout) -> str | None:
        """Why it cannot run this attention, as the rest of a sentence that starts with its name."""
        for option in _OPTIONS:
            if option not in self.options and getattr(attention, option) is not None:
                return f"has no {option}"
        return None

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        """q (..., H, d), k and v (..., kv_heads, d) -> the output, like q, and the maps.

        The leading dimensions are the stream's: (N,) or (B, T). Maps are (B, heads, rows, T).
        """
        raise NotImplementedError
