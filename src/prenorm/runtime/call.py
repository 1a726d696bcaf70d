"""`Call`: what a block's formula is written with. It runs each child in the best way it can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels.attention import AttentionSpec
from prenorm.kernels.backend import Stream
from prenorm.runtime import checks, equivalents, external, internals, modules
from prenorm.runtime.request import Request
from prenorm.runtime.route import Route


class Call(modules.Runner):
    """One call of an encoder, a block or an attention: its route, and what was asked of it."""

    def __init__(self, route: Route, request: Request, dtype: torch.dtype) -> None:
        self.route, self.request = route, request
        self.backend, self.layout = route.backend, route.backend.layout
        self.dtype = dtype  # of the matmuls

    def asking(self, request: Request) -> "Call":
        """The same call, for a block that is asked for something else."""
        return Call(self.route, request, self.dtype)

    def restarted(self) -> "Call":
        """The same call, for a block that may be run twice."""
        return Call(self.route._replace(backend=self.backend.restart()), self.request, self.dtype)

    def enter(self, x: Tensor, normalized: Callable[[], bool]) -> Stream:
        """The caller's input -> the stream."""
        return self.start(self.clean(x, normalized))

    def clean(self, x: Tensor, normalized: Callable[[], bool]) -> Tensor:
        """The values of the caller's input, with nothing harmful left in its padding.

        Args:
            normalized: tells whether every matmul reads a normalized input.
        """
        layout = self.layout
        if layout.jagged is not None:
            return x.values() if layout.packed else layout.scatter(x.values())
        if layout.packed or layout.mask is None:
            return x
        if layout.skip_padding:
            return layout.zero_padding(x)
        return self._zero_overflowing_padding(x, layout.mask, normalized())

    def start(self, x: Tensor) -> Stream:
        """What `clean` returns -> the stream."""
        return self.backend.pack(x) if self.layout.jagged is None else self.backend.stream(x)

    def _zero_overflowing_padding(self, x: Tensor, mask: Tensor, normalized: bool) -> Tensor:
        """Zero each padded row whose values, or their squares, could overflow.

        Its infinities would reach the weights' gradients as 0 x inf. A norm squares in float32;
        without one, rows are multiplied in the dtype of the matmuls.
        """
        precise = torch.promote_types(x.dtype, torch.float32)
        largest_value = min(torch.finfo(x.dtype).max, torch.finfo(self.dtype).max)
        largest_square = torch.finfo(precise).max if normalized else largest_value
        size = torch.linalg.vector_norm(x.detach(), dim=-1, dtype=precise)
        safe = size < min(largest_value, largest_square**0.5) / 2
        if x.is_cpu and self.route.may_inline and not torch.compiler.is_compiling() and safe.all():
            return x
        return x.masked_fill((mask & ~safe).unsqueeze(-1), 0)

    def leave(self, x: Stream) -> Tensor:
        """The stream -> the caller's output."""
        return self.wrap(self.finish(x))

    def finish(self, x: Stream) -> Tensor:
        """The stream -> the values of the caller's output."""
        layout = self.layout
        out = self.backend.finish(x, unpack=layout.jagged is None)
        if layout.packed:
            return out
        return layout.zero_padding(out) if layout.jagged is None else layout.gather(out)

    def wrap(self, values: Tensor) -> Tensor:
        """What `finish` returns -> the caller's output."""
        jagged = self.layout.jagged
        return values if jagged is None else internals.jagged_like(jagged, values)

    def maps(self, weights: Stream | None) -> Tensor | None:
        """The maps of a layer, as the caller gets them."""
        return None if weights is None else self.backend.materialize(weights)

    def can_inline(self, module: nn.Module) -> bool:
        return self.route.may_inline and modules.can_inline(module)

    def can_inline_block(self, block: nn.Module) -> bool:
        """Where one block must run padded, all are called: each then packs if it can."""
        return self.can_inline(block) and not self.route.why_padded

    def __call__(self, module: nn.Module | None, x: Stream) -> Stream:
        """`module(x)`, for a module that works token by token. `None` leaves x as it is."""
        if module is None:
            return x
        if not self.can_inline(module):
            same = equivalents.equivalent_of(module, x.dtype) if self.route.may_inline else module
            if same is module:
                return self.backend.stream(module(self.backend.materialize(x)))
            module = same
        if isinstance(module, modules.Composite):
            out: Stream = module.compute(x, self)
            return out
        if isinstance(module, nn.Sequential):
            for step in module:
                x = self(step, x)
            return x
        if isinstance(module, (nn.LayerNorm, nn.RMSNorm, nn.Linear)):
            checks.check_dtype(x.dtype, module.weight, self.dtype)
        return self.backend.run(module, x)

    def multiply(self, x: Stream, y: Stream) -> Stream:
        return self.backend.multiply(x, y)

    def combine(self, function: Callable[..., Tensor], *inputs: Any, **options: Any) -> Stream:
        return self.backend.stream(function(*map(self.backend.materialize, inputs), **options))

    def positional(self, module: nn.Module | None, x: Stream) -> Stream:
        """`module(x)`, for a module that must be given (B, T, ...) unless it is inlined."""
        if module is None or self.can_inline(module):
            return self(module, x)
        return self.backend.pack(module(self.backend.unpack(x)))

    def attend(self, attn: Any, x: Stream) -> tuple[Stream, Stream | None]:
        """The output and the maps of a block's `attn`."""
        if self.can_inline(attn):
            out, weights = attn.compute(x, self)
            if self.route.why_padded:  # a hook may see the padded rows, so zero them
                out = self.backend.stream(self.layout.zero_padding(self.backend.materialize(out)))
            return out, weights
        out, weights = external.call_attention(
            attn, self.backend.unpack(x), self.layout, self.request
        )
        return self.backend.pack(out), weights

    def block(self, block: Any, x: Stream) -> tuple[Stream, Stream | None]:
        """The output and the maps of one of an encoder's blocks."""
        if self.can_inline_block(block):
            self.backend.begin_block(x)
            out, weights = block.compute(x, self)
            return out, weights
        out, weights = external.call_block(block, self.backend.unpack(x), self.layout, self.request)
        return self.backend.pack(out), weights

    def split_heads(self, qkv: Sequence[Stream], attention: AttentionSpec) -> Sequence[Stream]:
        """The output of one projection, or of three -> q, k and v, each (..., heads, d)."""
        kv_heads = attention.kv_heads or attention.heads
        counts, size = (attention.heads, kv_heads, kv_heads), attention.head_size
        if len(qkv) == 1:
            return self.backend.split_heads(qkv[0], counts, size)
        pairs = zip(qkv, counts, strict=True)
        return [self.backend.split_heads(x, (count,), size)[0] for x, count in pairs]

    def attend_heads(
        self, q: Stream, k: Stream, v: Stream, attention: AttentionSpec
    ) -> tuple[Stream, Stream | None]:
        """The heads' outputs, side by side and times the head mask, and the maps."""
        kernel, _ = self.route.kernel_for(attention)
        out, weights = self.backend.run_kernel(kernel, q, k, v, attention)
        if (factors := self.request.head_mask) is not None:
            heads = self.backend.materialize(out).unflatten(-1, (attention.heads, -1))
            factors = factors.to(heads).unsqueeze(-1)
            factors = factors if factors.dim() == 2 else self.layout.per_sequence(factors)
            out = self.backend.stream((heads * factors).flatten(-2))
        return out, weights
