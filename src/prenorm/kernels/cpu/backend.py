"""The CPU back end. Each step returns a promise, and all run together when a tensor is needed.

A step that has no kernel runs on torch, after what has been recorded.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels import reference
from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.backend import Backend, ByLength, Stream
from prenorm.kernels.cpu.attention import Native, record_attention
from prenorm.kernels.cpu.graph import PACKED, PADDED, Shape
from prenorm.kernels.cpu.program import Sizes
from prenorm.kernels.cpu.recorder import Promise, Recorder, is_plain
from prenorm.kernels.cpu.replay import Memory
from prenorm.kernels.cpu.steps import MULTIPLIED, Steps
from prenorm.runtime.layout import Layout

# Padded tokens x D x D from which it pays to project keys and values for the real ones alone.
WORTH_TWO_PRODUCTS = 1 << 22


class Cpu(Backend):
    name = "cpu"
    matmul = "prenorm's CPU kernel" if MULTIPLIED else Backend.matmul
    kernels = (Native(), *Backend.kernels)

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.lead = PACKED if layout.packed else PADDED
        self.finished = False
        self.recorder = Recorder(Sizes(layout.batch, layout.length, layout.indices, layout.offsets))
        self.steps = Steps(self.recorder)

    @staticmethod
    def worth_finding_tokens(x: Tensor, may_pack: bool) -> bool:
        return True  # even in a padded stream, the keys are packed

    def restart(self) -> "Cpu":
        return Cpu(self.layout, self.device)

    # Between tensors and promises

    def stream(self, x: Tensor, lead: Shape | None = None) -> Any:
        """A tensor that the kernels cannot read stays a tensor."""
        layout, lead = self.layout, lead or self.lead
        rows: tuple[int, ...] = layout.batch, layout.length
        if lead == PACKED and layout.indices is not None:
            rows = (layout.indices.shape[0],)
        if not (is_plain(x) and 0 < x.dim() - len(rows) <= 2 and x.shape[: len(rows)] == rows):
            return x
        by_head = x.dim() == len(rows) + 2
        promise = Promise(self, lead, x.shape[-1] * (x.shape[-2] if by_head else 1), x.dtype)
        promise.heads, promise.tensor = x.shape[-2] if by_head else None, x.flatten(len(rows))
        return promise

    def materialize(self, x: Any) -> Tensor:
        if not self.finished:
            self.recorder.history = None  # torch or the user's code is about to take part
        self.recorder.run()
        if not isinstance(x, Promise):
            return super().materialize(x)
        whole, start = x.view_of or (x, 0)
        assert whole.tensor is not None, "this value was read after its block had added it"
        tensor = whole.tensor if whole is x else whole.tensor.narrow(-1, start, x.width)
        if x.lead == PACKED and self.lead == PADDED:
            tensor = self.layout.scatter(tensor)
        return tensor if x.heads is None else tensor.unflatten(-1, (x.heads, -1))

    def pack(self, x: Tensor) -> Stream:
        promise = self.stream(x, PADDED)
        if not isinstance(promise, Promise):
            return super().pack(x)
        return self.recorder.regroup(promise, self.lead)

    def finish(self, x: Stream, unpack: bool) -> Tensor:
        if not isinstance(x, Promise):
            return super().finish(x, unpack)
        x = self.recorder.regroup(x, PADDED if unpack else self.lead)
        self.recorder.keep_only(x)
        self.finished = True
        return self.materialize(x)

    def by_length(self, table: ByLength) -> Tensor:
        made = super().by_length(table)
        self.recorder.latest_table = made, table
        return made

    def replay(
        self, memory: Memory, asked: Hashable, x: Tensor, compute: Callable[[], list[Any]]
    ) -> list[Any]:
        """What `compute` returns for the input x: by a recording, if there is one."""
        layout, recorder, width = self.layout, self.recorder, x.shape[-1]
        if not is_plain(x) or layout.is_empty() or self._much_padding(width):
            return compute()
        form = width, x.dtype, self.steps.autocast, layout.indices is None, layout.skip_padding
        key = asked, form, layout.jagged is None
        if recording := memory.recordings.get(key):
            return recording.run(x, recorder.sizes)
        if key in memory.recordings:
            return compute()
        recorder.history = []
        results = compute()
        memory.remember(key, x, results, recorder)
        recorder.history = None
        return results

    def begin_block(self, x: Stream) -> None:
        # With gradients each block is an operator of its own. Its saved tensors are then freed,
        # and its weights' gradients sent to other ranks, before the next one is derived.
        recorder = self.recorder
        after_a_block = any(node.kind == "Dense" for node in recorder.nodes)
        if torch.is_grad_enabled() and after_a_block and isinstance(x, Promise):
            recorder.keep_only(x)
            recorder.run()

    # Steps that work token by token

    def run(self, module: nn.Module, x: Stream) -> Stream:
        result = self.steps.record(module, x) if isinstance(x, Promise) else None
        return self.stream(self.materialize(super().run(module, x))) if result is None else result

    def add(self, x: Promise, branch: Any) -> Any:
        if isinstance(branch, Promise) and x.has_shape_of(branch):
            return self.steps.add(x, branch)
        return self.stream(self.materialize(x) + self.materialize(branch))

    def multiply(self, x: Stream, y: Stream) -> Stream:
        if isinstance(x, Promise) and isinstance(y, Promise) and x.has_shape_of(y):
            return self.steps.multiply(x, y)
        return super().multiply(x, y)

    # Attention

    def split_heads(self, x: Stream, counts: Sequence[int], head_size: int) -> Sequence[Stream]:
        if not isinstance(x, Promise) or x.width != sum(counts) * head_size:
            return [
                self.stream(self.materialize(y)) for y in super().split_heads(x, counts, head_size)
            ]
        width = counts[0] * head_size
        worth_two = len(counts) > 1 and self._much_padding(width)
        two = self.steps.without_padded_keys(x, width) if worth_two else None
        sources = two or [x]
        whole, start, views = sources[0], 0, []
        for count in counts:
            if start == whole.width:
                whole, start = sources[1], 0
            view = Promise(self, whole.lead, count * head_size, whole.dtype)
            view.heads, view.view_of, start = count, (whole, start), start + view.width
            views.append(view)
        return views

    def _much_padding(self, width: int) -> bool:
        layout = self.layout
        if layout.packed or layout.indices is None or torch.compiler.is_compiling():
            return False
        return (layout.batch * layout.length - len(layout.indices)) * width**2 > WORTH_TWO_PRODUCTS

    def run_kernel(
        self, kernel: Kernel, q: Stream, k: Stream, v: Stream, attention: AttentionSpec
    ) -> tuple[Stream, Stream | None]:
        if not isinstance(kernel, Native):
            out, maps = super().run_kernel(kernel, q, k, v, attention)
            return self.stream(self.materialize(out)), maps
        kv_heads = attention.kv_heads or attention.heads
        q, k, v = (
            self._checked(x, heads, attention)
            for x, heads in ((q, attention.heads), (k, kv_heads), (v, kv_heads))
        )
        out, maps = record_attention(self.recorder, self.layout, q, k, v, attention)
        out = self.recorder.regroup(out, self.lead)
        if attention.maps is not None and maps is None:  # chosen rows, by the formulas
            queries, keys = (self.materialize(x).to(attention.dtype) for x in (q, k))
            return out, reference.chosen_maps(queries, keys, attention, self.layout)
        if maps is not None and maps.dtype != attention.dtype:
            return out, self.materialize(maps).to(attention.dtype)
        return out, maps

    def _checked(self, x: Stream, heads: int, attention: AttentionSpec) -> Promise:
        """q, k or v, which a module of the user's may have returned."""
        if not isinstance(x, Promise):
            x = self.stream(self.materialize(x).to(attention.dtype))
        if not isinstance(x, Promise) or (x.heads, x.width) != (heads, heads * attention.head_size):
            raise ValueError(
                f"q_norm, k_norm and rotary must return a plain tensor of the shape that they get, "
                f"(..., {heads}, {attention.head_size}); got {(*self.materialize(x).shape,)}"
            )
        return x
