"""Small parts from which variants of the block are put together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from prenorm.runtime.checks import check_rate, check_sizes
from prenorm.runtime.internals import Convertible
from prenorm.runtime.layout import Layout
from prenorm.runtime.modules import inlinable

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


@inlinable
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


@inlinable
class QuickGELU(nn.Module):
    """x * sigmoid(1.702 x), as in CLIP."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


@inlinable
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


@inlinable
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


@inlinable
class Rotary(Positional, Convertible):
    """Rotary positions: the i-th pair of a head's channels turns by `position * frequencies[i]`.

    Args:
        head_size: the width d of a head.
        base: `frequencies[i]` is `base ** (-2 i / channels)`.
        channels: how many of the first channels turn; by default all.
        interleaved: pair channel 2 i with 2 i + 1, and not i with i + channels / 2.
        frequencies: one for each pair, in place of `base` and `channels`.

    `frequencies` is a buffer, so a checkpoint can set its own. It stays in float32 when the model
    is cast to half precision.
    """

    frequencies: Tensor
    interleaved = False  # as class attributes, these serve modules that 0.1.0 pickled
    given_frequencies: tuple[float, ...] | None = None

    def __init__(
        self,
        head_size: int,
        base: float = 10_000.0,
        *,
        channels: int | None = None,
        interleaved: bool = False,
        frequencies: Tensor | Sequence[float] | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        if getattr(frequencies, "requires_grad", False):
            raise ValueError("frequencies are not learned; pass frequencies.detach()")
        if frequencies is not None:
            given = torch.as_tensor(frequencies, device="cpu")
            if given.dim() != 1 or channels not in (None, 2 * len(given)):
                raise ValueError(
                    f"frequencies holds one number for each pair of channels; got {(*given.shape,)}"
                )
            self.given_frequencies, channels = tuple(given.tolist()), 2 * len(given)
        channels = head_size if channels is None else channels
        check_sizes(head_size=head_size, channels=channels)
        if channels % 2 or channels > head_size or not base > 0:
            raise ValueError(
                "Rotary turns an even number of channels, up to the head size, and needs base > 0; "
                f"got {channels} of {head_size}, and {base}"
            )
        self.head_size, self.base, self.interleaved = head_size, base, interleaved
        empty = torch.empty(channels // 2, device=device, dtype=torch.float32)
        self.register_buffer("frequencies", empty)
        self.reset_parameters()

    @property
    def channels(self) -> int:
        return 2 * self.frequencies.shape[0]

    def reset_parameters(self) -> None:
        if self.given_frequencies is None:
            steps = torch.arange(0, self.channels, 2, device=self.frequencies.device).float()
            self.frequencies.copy_(1 / self.base ** (steps / self.channels))
        else:
            self.frequencies.copy_(self.frequencies.new_tensor(self.given_frequencies))

    def angles(self, length: int, dtype: torch.dtype) -> Tensor:
        """(T, pairs), in at least float32."""
        precise = torch.promote_types(dtype, torch.float32)
        positions = torch.arange(length, device=self.frequencies.device, dtype=precise)
        return positions[:, None] * self.frequencies

    def compute(self, x: Tensor, layout: Layout) -> Tensor:
        """Turn queries or keys, (..., H, d)."""
        angles = self.angles(layout.length, x.dtype)
        cos, sin = (layout.per_position(f(angles)).unsqueeze(-2) for f in (torch.cos, torch.sin))
        axis = -1 if self.interleaved else -2  # along which the two channels of a pair lie
        pairs = x[..., : self.channels].unflatten(-1, (-1, 2) if self.interleaved else (2, -1))
        a, b = pairs.unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
        if self.channels == self.head_size:
            return turned
        return torch.cat([turned, x[..., self.channels :]], dim=-1)

    def convert(self, tensors: Callable[[], object]) -> None:
        exact = self.frequencies
        tensors()
        if self.frequencies.element_size() < 4:  # an error here is multiplied by the position
            self.frequencies = exact.to(self.frequencies.device)

    def extra_repr(self) -> str:
        source = f"base={self.base}" if self.given_frequencies is None else "given frequencies"
        pairs = f"channels={self.channels}, interleaved={self.interleaved}"
        return f"head_size={self.head_size}, {source}, {pairs}"
