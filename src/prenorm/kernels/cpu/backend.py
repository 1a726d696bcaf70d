"""The CPU back end: which steps have a kernel, and which of them fuse.

Each step returns a promise. Whatever has no kernel runs on torch, after what has been recorded.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels import reference
from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.backend import Backend, Stream
from prenorm.kernels.cpu import graph, hardware
from prenorm.kernels.cpu.graph import PACKED, PADDED, Dense, Shape
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.packed import PackedLinear
from prenorm.kernels.cpu.program import Sizes
from prenorm.kernels.cpu.recorder import FLOATS, Promise, Recorder
from prenorm.kernels.cpu.replay import Memory
from prenorm.parts import Gated, LayerScale, Rotary, StochasticDepth
from prenorm.runtime import internals, modules
from prenorm.runtime.layout import Layout

_MULTIPLIED = {dtype for dtype in FLOATS if not hardware.has_matrix_units(dtype)}
_HAS_BFLOAT16 = bool(hardware.TARGET and hardware.TARGET.multiplies_bfloat16)

# Padded tokens x D x D from which it pays to project keys and values for the real ones alone.
WORTH_TWO_PRODUCTS = 1 << 22


class Native(Kernel):
    """`Cpu.run_kernel` records it."""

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


class Cpu(Backend):
    name = "cpu"
    matmul = "prenorm's CPU kernel" if _MULTIPLIED else Backend.matmul
    kernels = (Native(), *Backend.kernels)

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.lead = PACKED if layout.packed else PADDED
        self.autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self.finished = False
        self.recorder = Recorder(Sizes(layout.batch, layout.length, layout.indices, layout.offsets))

    @staticmethod
    def worth_finding_tokens(x: Tensor, may_pack: bool) -> bool:
        return True  # even in a padded stream, the keys are packed

    def restart(self) -> "Cpu":
        return Cpu(self.layout, self.device)

    # Between tensors and promises

    def stream(self, x: Tensor, lead: Shape | None = None) -> Any:
        """A tensor that the kernels cannot read stays a tensor."""
        layout, lead = self.layout, lead or self.lead
        rows: Any = (layout.batch, layout.length) if lead == PADDED else layout.indices.shape  # type: ignore[union-attr]
        if (
            not _is_plain(x)
            or not len(rows) < x.dim() <= len(rows) + 2
            or x.shape[: len(rows)] != rows
        ):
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
        return self._regroup(promise, self.lead)

    def finish(self, x: Stream) -> Tensor:
        if not isinstance(x, Promise):
            return super().finish(x)
        x = self._regroup(x, PADDED)
        self.recorder.keep_only(x)
        self.finished = True
        return self.materialize(x)

    def replay(
        self, memory: Memory, asked: Hashable, x: Stream, compute: Callable[[], list[Tensor | None]]
    ) -> list[Tensor | None]:
        """What `compute` returns for the stream x: by a recording, if there is one."""
        layout, recorder = self.layout, self.recorder
        if not isinstance(x, Promise) or layout.is_empty() or self._much_padding(x.width):
            return compute()
        tensor = recorder.inputs[0] if x.tensor is None else x.tensor
        form = x.width, x.dtype, self.autocast, layout.indices is None, layout.skip_padding
        key = asked, form, layout.jagged is None
        if recording := memory.recordings.get(key):
            return recording.run(tensor, recorder)
        if key in memory.recordings:
            return compute()
        recorder.history = []
        results = compute()
        memory.remember(key, tensor, results, recorder)
        recorder.history = None
        return results

    def begin_block(self, x: Stream) -> None:
        # With gradients each block is an operator of its own. Its saved tensors are then freed,
        # and its weights' gradients sent to other ranks, before the next one is derived.
        recorder = self.recorder
        if torch.is_grad_enabled() and isinstance(x, Promise) and len(recorder.nodes) > 2:
            recorder.keep_only(x)
            recorder.run()

    def _like(
        self, x: Promise, lead: Shape | None = None, dtype: torch.dtype | None = None
    ) -> Promise:
        result = Promise(self, lead or x.lead, x.width, dtype or x.dtype)
        result.heads = x.heads
        return result

    def _regroup(self, x: Promise, lead: Shape) -> Promise:
        if x.lead == lead:
            return x
        return self.recorder.record(self._like(x, lead), graph.Regroup(), self.recorder.use(x))

    # Steps that work token by token

    def run(self, module: nn.Module, x: Stream) -> Stream:
        result = self._record(module, x) if isinstance(x, Promise) else None
        return self.stream(self.materialize(super().run(module, x))) if result is None else result

    def _record(self, module: nn.Module, x: Promise) -> Promise | None:
        if isinstance(module, nn.Dropout):
            p = float(module.p) if module.training else 0.0
            return self._dropout(x, p) if p else x
        if isinstance(module, nn.Linear):
            return self._linear(x, module.weight, module.bias)
        if isinstance(module, PackedLinear):
            fits = x.heads is None and x.width == module.in_features
            return module.record(x, self.recorder) if fits else None
        if isinstance(module, nn.LayerNorm):
            shape = module.normalized_shape
            return self._norm(x, records.LAYER_NORM, shape, module.weight, module.bias, module.eps)
        if isinstance(module, nn.RMSNorm):
            eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
            return self._norm(
                x, records.RMS_NORM, module.normalized_shape, module.weight, None, eps
            )
        if isinstance(module, LayerScale):
            return self._norm(x, records.SCALE_ONLY, module.weight.shape, module.weight, None, 0.0)
        if isinstance(module, Rotary):
            return self._turn(x, module)
        if isinstance(module, Gated):
            inner = module.activation
            return self._activate(x, inner, gated=True) if modules.can_inline(inner) else None
        if isinstance(module, StochasticDepth):
            return None if module.training and module.p else x
        return x if isinstance(module, nn.Identity) else self._activate(x, module, gated=False)

    def _linear(self, x: Promise, weight: Tensor, bias: Tensor | None) -> Promise | None:
        dtype, outputs = self.autocast or x.dtype, weight.shape[0]
        agree = self.autocast or (weight.dtype == dtype and (bias is None or bias.dtype == dtype))
        fits = _fits(weight, (outputs, x.width)) and _fits(bias, (outputs,)) and x.heads is None
        if not (agree and fits and dtype in _MULTIPLIED):
            return None
        operands = (
            records.BFLOAT16 if dtype == torch.bfloat16 and _HAS_BFLOAT16 else records.FLOAT32
        )
        recorder = self.recorder
        inputs = recorder.use(x), recorder.input(weight), recorder.input(bias), None, None
        result = recorder.record(Promise(self, x.lead, outputs, dtype), Dense(operands), *inputs)
        self._last_linear = result, x, weight, bias
        return result

    def _open_dense(self, x: Promise) -> graph.Node | None:
        """The node of x, if that is a `Dense` one whose epilogue can still grow."""
        node = self.recorder.last_step(x)
        return node if node and node.kind == "Dense" and node.inputs[4] is None else None

    def _new_dense(self, x: Promise, result: Promise) -> graph.Node:
        self.recorder.record(result, Dense(), self.recorder.use(x), None, None, None, None)
        return self.recorder.nodes[-1]

    def _activate(self, x: Promise, module: nn.Module, gated: bool) -> Promise | None:
        if isinstance(module, nn.GELU):
            kind = _GELUS.get(module.approximate)
        else:
            kind = _ACTIVATIONS.get(type(module))
        if kind is None or x.heads is not None or (gated and x.width % 2):
            return None
        node = self._open_dense(x)
        if gated or node is None or node.options.activation or node.options.dropout_p:
            source, x = x, Promise(self, x.lead, x.width // 2 if gated else x.width, x.dtype)
            node = self._new_dense(source, x)
        return self.recorder.rewrite(
            x, node.options._replace(activation=kind, gated=gated), node.inputs
        )

    def _dropout(self, x: Promise, p: float) -> Promise | None:
        if x.heads is not None or not 0 < p <= 1:
            return None
        node = self._open_dense(x)
        if node is None or node.options.dropout_p:
            source, x = x, self._like(x)
            node = self._new_dense(source, x)
        inputs = *node.inputs[:3], self._seed(), None
        return self.recorder.rewrite(x, node.options._replace(dropout_p=p), inputs)

    def _seed(self) -> int | None:
        """One draw from torch's generator, which `manual_seed` and checkpointing control."""
        return self.recorder.input(torch.randint(1 << 62, (1,), device="cpu"))

    def add(self, x: Promise, branch: Any) -> Stream:
        if not isinstance(branch, Promise) or (x.width, x.heads) != (branch.width, branch.heads):
            fallback: Stream = self.stream(self.materialize(x) + self.materialize(branch))
            return fallback
        node = None if branch is x else self._open_dense(branch)
        total: Promise = branch
        if node is None:
            self.recorder.use(x)
            node = self._new_dense(branch, total := self._like(branch))
        total.dtype = torch.promote_types(x.dtype, branch.dtype)
        self.recorder.rewrite(total, node.options, (*node.inputs[:4], self.recorder.use(x)))
        self.recorder.keep_only(total)  # a block reads nothing from before a sum
        return total

    def _norm(
        self,
        x: Promise,
        kind: int,
        shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> Promise | None:
        size, recorder = x.width // (x.heads or 1), self.recorder
        if tuple(shape) != (size,) or not (_fits(weight, (size,)) and _fits(bias, (size,))):
            return None
        scales = kind == records.SCALE_ONLY and weight is not None
        result = self._like(x, dtype=torch.promote_types(x.dtype, weight.dtype) if scales else None)  # type: ignore[union-attr]
        inputs = recorder.use(x), recorder.input(weight), recorder.input(bias)
        return recorder.record(result, graph.Normalize(kind, size, eps), *inputs)

    def _turn(self, x: Promise, rotary: Rotary) -> Promise | None:
        frequencies, size = rotary.frequencies, rotary.head_size
        fits = x.heads is not None and x.width == x.heads * size and rotary.channels <= size
        if not (fits and _is_plain(frequencies)) or frequencies.requires_grad:
            return None
        table = functools.partial(_table_of, rotary)
        shape = "length", 2 * rotary.channels
        inputs = self.recorder.use(x), self.recorder.input_for_length(table, shape)
        return self.recorder.record(self._like(x), graph.Turn(size, rotary.interleaved), *inputs)

    # Attention

    def split_heads(self, x: Stream, counts: Sequence[int], head_size: int) -> Sequence[Stream]:
        if not isinstance(x, Promise) or x.width != sum(counts) * head_size:
            return [
                self.stream(self.materialize(y)) for y in super().split_heads(x, counts, head_size)
            ]
        sources = self._without_padded_keys(x, counts[0] * head_size) or [x]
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

    def _without_padded_keys(self, qkv: Promise, width: int) -> list[Any] | None:
        """In a padded stream every position asks, but only real tokens need a key and a value."""
        node = self._open_dense(qkv) if self._much_padding(width) else None
        if node is None or node.inputs[1] is None or node.options != Dense(node.options.operands):
            return None
        _, x, weight, bias = self._last_linear
        self.recorder.live.pop()
        sizes = width, qkv.width - width
        biases = (None, None) if bias is None else bias.split_with_sizes(sizes)
        sources = x, self._regroup(x, PACKED)
        return list(map(self._linear, sources, weight.split_with_sizes(sizes), biases))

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
        out, maps = self._record_attention(q, k, v, attention)
        if attention.maps is not None and maps is None:  # a few rows, which the formulas compute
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

    def _record_attention(
        self, q: Promise, k: Promise, v: Promise, attention: AttentionSpec
    ) -> tuple[Promise, Promise | None]:
        layout, recorder, window, part = (
            self.layout,
            self.recorder,
            attention.window,
            attention.maps,
        )
        keys = PADDED if layout.indices is None else PACKED
        q = self._regroup(q, keys if layout.skip_padding else PADDED)
        before, after = (window.before, window.after) if window else (None, None)
        options = graph.Attend(
            heads=attention.heads,
            group=attention.group,
            scale=attention.score_scale,
            before=records.FAR if before is None else min(before, records.FAR),
            after=records.FAR if after is None else min(after, records.FAR),
            dropout_p=attention.dropout_p or 0.0,
            all_real=layout.indices is None,
        )
        mask, table = attention.attn_mask, attention.position_bias
        inputs = (
            *[recorder.use(x) for x in (q, self._regroup(k, keys), self._regroup(v, keys))],
            self._by_pair(None if mask is None else mask.to(torch.uint8)),
            self._by_pair(attention.attn_bias),
            recorder.input(
                None if table is None else table.flip(1).float(), (attention.heads, "distances")
            ),
            self._seed() if attention.dropout_p else None,
        )
        out = recorder.record(Promise(self, q.lead, q.width, attention.dtype), options, *inputs)
        maps = None
        if part is not None and part.rows is None and part.heads != []:
            heads = None
            if part.heads is not None:
                numbers = torch.tensor(part.heads, device="cpu")
                heads = recorder.input_for_length(lambda _: numbers)
            chosen = attention.heads if part.heads is None else len(part.heads)
            dtype = (
                torch.float32 if part.average else attention.dtype
            )  # the mean is summed in place
            maps = Promise(self, ("batch", 1 if part.average else chosen), 0, dtype)
            recorder.record_maps(maps, graph.Show(chosen, part.average), out.node, heads)
        return self._regroup(out, self.lead), maps

    def _by_pair(self, pairs: Tensor | None) -> int | None:
        if pairs is None:
            return None
        pairs = pairs if pairs.dtype in (*FLOATS, torch.uint8) else pairs.float()
        shape = 1 if pairs.shape[0] == 1 else "batch", pairs.shape[1], "length", "length"
        return self.recorder.input(pairs, shape)


_GELUS = {"none": records.GELU, "tanh": records.GELU_TANH}
_ACTIVATIONS: dict[type, int] = {nn.SiLU: records.SILU, nn.ReLU: records.RELU}


def _is_plain(x: Tensor) -> bool:
    """Whether the kernels can read it at its address."""
    dense = x.layout == torch.strided and not x.is_nested
    return type(x) in internals.PLAIN_TENSORS and x.is_cpu and dense and x.dtype in FLOATS


def _fits(x: Tensor | None, shape: tuple[int, ...]) -> bool:
    return x is None or (x.shape == shape and _is_plain(x))


def _table_of(rotary: Rotary, length: int) -> Tensor:
    """A table of at least this length."""
    if torch.compiler.is_compiling():
        return _rotary_table(rotary.frequencies, length, rotary.interleaved)
    frequencies, rows = tuple(rotary.frequencies.tolist()), 1 << (length - 1).bit_length()
    return _cached_rotary_table(frequencies, rows, rotary.interleaved)


def _rotary_table(frequencies: Tensor, length: int, interleaved: bool) -> Tensor:
    """For each position: the cosine of each turning channel, then the factor on its partner."""
    angles = torch.arange(length, dtype=torch.float32, device="cpu")[:, None] * frequencies.float()
    cos, sin, axis = angles.cos(), angles.sin(), 2 if interleaved else 1
    both = [torch.stack(pair, axis).flatten(1) for pair in ((cos, cos), (-sin, sin))]
    return torch.cat(both, dim=1)


@functools.lru_cache(maxsize=4)  # by the frequencies' values, so that a change is seen
def _cached_rotary_table(frequencies: tuple[float, ...], length: int, interleaved: bool) -> Tensor:
    with torch.inference_mode(False):
        return _rotary_table(
            torch.tensor(frequencies, dtype=torch.float32, device="cpu"), length, interleaved
        )
