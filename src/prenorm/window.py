"""Which keys a query may see, by distance."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """The query at position i sees the keys from `i - before` to `i + after`, both included.

    `None` leaves that side open. Positions are those of the padded input.
    """

    before: int | None
    after: int | None

    def __post_init__(self) -> None:
        for name, side in (("before", self.before), ("after", self.after)):
            if side is not None and (type(side) is not int or side < 0):
                raise ValueError(f"each side of a window is an int >= 0, or None; got {self}")
            if side is not None and side >= 1 << 31:  # as good as open, and sums would overflow
                object.__setattr__(self, name, None)

    @classmethod
    def causal(cls) -> "Window":
        """Each token sees itself and all that came before."""
        return cls(before=None, after=0)

    def hides(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Positions (..., R) and (..., C) -> (..., R, C), True where the key is out of reach."""
        queries, keys = queries.unsqueeze(-1), keys.unsqueeze(-2)
        early = torch.zeros_like(queries) if self.before is None else queries - self.before
        hidden = keys < early
        return hidden if self.after is None else hidden | (keys > queries + self.after)

    def reach(self, queries: slice, length: int) -> slice:
        """The keys that any of a run of queries may see, in a sequence of this length."""
        start = 0 if self.before is None else max(0, queries.start - self.before)
        return slice(
            start, length if self.after is None else min(length, queries.stop + self.after)
        )
