"""Small parts from which variants of the block are put together."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from prenorm.runtime.checks import check_rate, check_sizes
from prenorm.runtime.internals import Convertible
from prenorm.runtime.layout import Layout
from prenorm.runtime.modules import inlined

Device = torch.device | str | int | None


def feed_forward(
    d_model: int,
    d_ff: int,
    dropout: float = 0.1,
    *,
    activation: nn.Module | None = None,
    bias: bool = True,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> nn.Sequential:
    """Linear, activation, Dropout, Linear, Dropout. The activation is exact GELU unless given.

    With a `Gated` activation the first layer has `2 * d_ff` outputs.
    """
    check_sizes(d_model=d_model, d_ff=d_ff)
    check_rate("dropout", dropout)
    width = 2 * d_ff if isinstance(activation, Gated) else d_ff
    return nn.Sequential(
        nn.Linear(d_model, width, bias, device, dtype),
        nn.GELU() if activation is None else activation,
        nn.Dropout(dropout),
        nn.Linear(d_ff, d_model, bias, device, dtype),
        nn.Dropout(dropout),
    )


class Gated(nn.Module):
    """activation(first half) * second half: (..., 2 F) -> (..., F).

    `Gated(nn.GELU())` is GeGLU, and `Gated(nn.SiLU())` is SwiGLU.
    """

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        # A strided GELU is several times slower than the copy; an in-place activation needs it too.
        out: Tensor = self.activation(gate.clone(memory_format=torch.contiguous_format)) * value
        return out


class LayerScale(nn.Module):
    """x * weight, with one learned factor for each channel, starting at `initial`."""

    def __init__(
        self,
        d_model: int,
        initial: float = 1e-5,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model)
        self.initial = initial
        self.weight = nn.Parameter(torch.empty(d_model, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.initial)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Positional(nn.Module):
    """A part that needs to know where each token stands: its sequence, or its position."""

    def forward(self, x: Tensor) -> Tensor:
        """For a padded batch, (B, T, ...)."""
        return self.compute(x, Layout(x.shape[0], x.shape[1]))

    def compute(self, x: Tensor, layout: Layout) -> Tensor:
        """For the stream of any layout."""
        raise NotImplementedError


@inlined
class StochasticDepth(Positional):
    """In training, zeroes each sequence with probability `p`, and scales the others to match."""

    def __init__(self, p: float) -> None:
        super().__init__()
        check_rate("p", p)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 3:
            raise ValueError(
                f"StochasticDepth drops whole sequences, so it needs (B, T, D); got {(*x.shape,)}. "
                "In a block that packs its tokens, put it directly in an nn.Sequential."
            )
        return super().forward(x)

    def compute(self, x: Tensor, layout: Layout) -> Tensor:
        if not self.training or not self.p:
            return x
        return x * layout.per_sequence(nn.functional.dropout(x.new_ones(layout.batch, 1), self.p))

    def extra_repr(self) -> str:
        return f"p={self.p}"


@inlined
class Rotary(Positional, Convertible):
    """Rotary positions: channels i and i + d/2 of a head turn by `position * frequencies[i]`.

    `frequencies[i]` is `base ** (-2 i / d)`. It is a buffer, so a checkpoint can set its own, and
    it stays in float32 when the model is cast to half precision.
    """

    frequencies: Tensor

    def __init__(self, head_size: int, base: float = 10_000.0, *, device: Device = None) -> None:
        super().__init__()
        check_sizes(head_size=head_size)
        if head_size % 2 or not base > 0:
            raise ValueError(
                f"Rotary needs an even head_size and base > 0; got {head_size}, {base}"
            )
        self.head_size, self.base = head_size, base
        self.register_buffer(
            "frequencies", torch.empty(head_size // 2, device=device, dtype=torch.float32)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        steps = torch.arange(
            0, self.head_size, 2, dtype=torch.float32, device=self.frequencies.device
        )
        self.frequencies.copy_(1 / self.base ** (steps / self.head_size))

    def compute(self, x: Tensor, layout: Layout) -> Tensor:
        """Turn queries or keys, (..., H, d)."""
        precise = torch.promote_types(x.dtype, torch.float32)
        angles = (
            torch.arange(layout.length, device=x.device, dtype=precise)[:, None] * self.frequencies
        )
        cos, sin = angles.cos(), angles.sin()
        table = torch.stack([cos, cos, -sin, sin], dim=1).view(layout.length, 2, self.head_size)
        table = layout.per_position(table)
        swapped = torch.cat(x.chunk(2, dim=-1)[::-1], dim=-1)
        return torch.addcmul(x * table[:, :1], swapped, table[:, 1:]).to(x.dtype)

    def convert(self, tensors: Callable[[], object]) -> None:
        exact = self.frequencies
        tensors()
        if self.frequencies.element_size() < 4:  # an error here is multiplied by the position
            self.frequencies = exact.to(self.frequencies.device)

    def extra_repr(self) -> str:
        return f"head_size={self.head_size}, base={self.base}"
