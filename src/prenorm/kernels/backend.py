"""The interface of a back end, written on PyTorch's own operators. The others refine it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from prenorm.kernels import sequences
from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.reference import Formulas
from prenorm.kernels.stock import Sdpa, Unfused
from prenorm.parts import Positional
from prenorm.runtime.layout import Layout

# Below this many multiply-adds in one D x D projection of the padded batch, an accelerator waits
# for its launches, and packing would only add a sync. From arithmetic on an H100's rates.
WORTH_A_SYNC = 1 << 29


class Stream(Protocol):
    """A tensor, or a back end's promise of one. A promise lets it fuse a step with the next."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __add__(self, other: Any, /) -> "Stream": ...


class ByLength(NamedTuple):
    """`function(*arguments, length)`: a tensor that depends on nothing else of a call."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    owner: object = None
    """Equal tables are made once in a replay. This sets one apart whose function may be random."""

    def make(self, length: int) -> Tensor:
        return self.function(*self.arguments, length)


class Backend:
    """Runs the steps of one call."""

    name = "stock"
    matmul = "torch's"
    kernels: Sequence[Kernel] = (Sdpa(), Unfused())
    """For attention, the fastest first."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    @staticmethod
    def worth_finding_tokens(x: Tensor, may_pack: bool) -> bool:
        """Whether to list the real tokens of this padded input, which waits for the device."""
        return may_pack and (x.is_cpu or not (is_small(x) or _capturing(x)))

    def restart(self) -> "Backend":
        """A back end for the same call that shares no unfinished step with this one."""
        return self

    def begin_block(self, x: Stream) -> None:
        """Told before each block of an encoder, with its input."""

    def stream(self, x: Tensor) -> Stream:
        """A tensor in the stream's layout, in the form that this back end's steps return."""
        return x

    def materialize(self, x: Any) -> Tensor:
        """Compute what has been promised."""
        tensor: Tensor = x
        return tensor

    def pack(self, x: Tensor) -> Stream:
        """(B, T, D) -> the stream."""
        return self.stream(self.layout.pack(x))

    def unpack(self, x: Stream) -> Tensor:
        """The stream -> (B, T, D)."""
        return self.layout.unpack(self.materialize(x))

    def finish(self, x: Stream, unpack: bool) -> Tensor:
        """The result of a call: nothing else but its maps is read after it."""
        return self.unpack(x) if unpack else self.materialize(x)

    def by_length(self, table: ByLength) -> Tensor:
        """Make it for this call."""
        return table.make(self.layout.length)

    def run(self, module: nn.Module, x: Stream) -> Stream:
        """`module(x)`, for a token-wise module that may be inlined."""
        if isinstance(module, Positional):
            return module.compute(self.materialize(x), self.layout)
        out: Tensor = module.forward(self.materialize(x))
        return out

    def multiply(self, x: Stream, y: Stream) -> Stream:
        """Element by element, as in a gate."""
        return self.stream(self.materialize(x) * self.materialize(y))

    def split_heads(self, x: Stream, counts: Sequence[int], head_size: int) -> Sequence[Stream]:
        """(..., sum(counts) * d) -> (..., count, d) for each count."""
        heads: Tensor = self.materialize(x).unflatten(-1, (sum(counts), head_size))
        return heads.split_with_sizes(counts, -2)

    def run_kernel(
        self, kernel: Kernel, q: Stream, k: Stream, v: Stream, attention: AttentionSpec
    ) -> tuple[Stream, Stream | None]:
        """The heads' outputs side by side, (..., H * d), and the maps."""
        # Under autocast, a norm or a rotary part may have handed back float32.
        q, k, v = (self.materialize(x).to(attention.dtype) for x in (q, k, v))
        if self.name == "stock" and sequences.pays(q, attention, self.layout):
            out, maps = sequences.run(kernel, q, k, v, attention, self.layout)
        else:
            out, maps = kernel.run(q, k, v, attention, self.layout)
        return out.flatten(-2), maps


class Reference(Backend):
    """The plain formulas: padded, twice differentiable, and open to every tracer and transform."""

    name = "reference"
    kernels = (Formulas(),)


def is_small(x: Tensor) -> bool:
    """Always False in a compiled graph, where a test of size would cause recompiles."""
    return not torch.compiler.is_compiling() and x.numel() * x.shape[-1] < WORTH_A_SYNC


def _capturing(x: Tensor) -> bool:
    """A CUDA graph that is being recorded cannot wait for the number of real tokens."""
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )
