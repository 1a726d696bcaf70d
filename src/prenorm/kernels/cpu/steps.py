"""The steps that work token by token: which of them have a kernel, and which of them fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels.backend import ByLength
from prenorm.kernels.cpu import graph, hardware
from prenorm.kernels.cpu.graph import PACKED, Dense
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.packed import PackedLinear
from prenorm.kernels.cpu.recorder import FLOATS, Promise, Recorder, is_plain
from prenorm.kernels.cpu.rotary import table_of
from prenorm.parts import Gated, LayerScale, QuickGELU, Rotary, StochasticDepth
from prenorm.runtime import modules

MULTIPLIED = {dtype for dtype in FLOATS if not hardware.has_matrix_units(dtype)}
_GELUS = {"none": records.GELU, "tanh": records.GELU_TANH}
_ACTIVATIONS: dict[type, int] = {
    nn.SiLU: records.SILU,
    nn.ReLU: records.RELU,
    QuickGELU: records.QUICK_GELU,
}


class Steps:
    """Each method returns the promise of a step's result, or None if no kernel takes that step."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )

    def record(self, module: nn.Module, x: Promise) -> Promise | None:
        if isinstance(module, nn.Dropout):
            p = float(module.p) if module.training else 0.0
            return self._dropout(x, p) if p else x
        if isinstance(module, nn.Linear):
            return self._linear(x, module.weight, module.bias)
        if isinstance(module, PackedLinear):
            fits = x.heads is None and x.width == module.in_features and not torch.is_grad_enabled()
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
        if not (agree and fits and dtype in MULTIPLIED):
            return None
        operands = (
            records.BFLOAT16
            if dtype == torch.bfloat16 and hardware.MULTIPLIES_BFLOAT16
            else records.FLOAT32
        )
        recorder = self.recorder
        inputs = recorder.use(x), recorder.input(weight), recorder.input(bias), None, None
        result = recorder.record(
            Promise(x.backend, x.lead, outputs, dtype), Dense(operands), *inputs
        )
        self._last_linear = x, weight, bias
        return result

    def _open_dense(self, x: Promise) -> graph.Node | None:
        """The node of x, if that is a `Dense` one whose epilogue can still grow."""
        node = self.recorder.last_step(x)
        return node if node and node.kind == "Dense" and node.inputs[4] is None else None

    def _extend(
        self, x: Promise, node: graph.Node | None, result: Promise, **steps: Any
    ) -> Promise:
        """Record more steps of an epilogue: in `node`, which is that of x, or else in a new one."""
        if node is None:
            options, inputs, record = (
                Dense(),
                (self.recorder.use(x), *[None] * 4),
                self.recorder.record,
            )
        else:
            options, inputs, record = node.options, node.inputs, self.recorder.supersede
        seed, residual = steps.pop("seed", inputs[3]), steps.pop("residual", None)
        return record(result, options._replace(**steps), *inputs[:3], seed, residual)

    def _activate(self, x: Promise, module: nn.Module, gated: bool) -> Promise | None:
        if isinstance(module, nn.GELU):
            kind = _GELUS.get(module.approximate)
        else:
            kind = _ACTIVATIONS.get(type(module))
        if kind is None or x.heads is not None or (gated and x.width % 2):
            return None
        node = None if gated else self._open_dense(x)
        node = None if node is None or node.options.activation or node.options.dropout_p else node
        result = Promise(x.backend, x.lead, x.width // 2 if gated else x.width, x.dtype)
        return self._extend(x, node, result, activation=kind, gated=gated)

    def _dropout(self, x: Promise, p: float) -> Promise | None:
        if x.heads is not None or not 0 < p <= 1:
            return None
        node = self._open_dense(x)
        node = None if node is None or node.options.dropout_p else node
        return self._extend(x, node, x.like(), dropout_p=p, seed=self.recorder.seed())

    def add(self, x: Promise, branch: Promise) -> Promise:
        total = branch.like(dtype=torch.promote_types(x.dtype, branch.dtype))
        self._extend(branch, self._open_dense(branch), total, residual=self.recorder.use(x))
        self.recorder.keep_only(total)  # a block reads nothing from before a sum
        return total

    def multiply(self, x: Promise, y: Promise) -> Promise:
        result, use = x.like(dtype=torch.promote_types(x.dtype, y.dtype)), self.recorder.use
        return self.recorder.record(result, graph.Multiply(), use(x), use(y))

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
        dtype = x.dtype
        if kind == records.SCALE_ONLY and weight is not None:
            dtype = torch.promote_types(dtype, weight.dtype)
        result = x.like(dtype=dtype)
        inputs = recorder.use(x), recorder.input(weight), recorder.input(bias)
        return recorder.record(result, graph.Normalize(kind, size, eps), *inputs)

    def _turn(self, x: Promise, rotary: Rotary) -> Promise | None:
        frequencies, size = rotary.frequencies, rotary.head_size
        fits = x.heads is not None and x.width == x.heads * size and rotary.channels <= size
        if not (fits and is_plain(frequencies)) or frequencies.requires_grad:
            return None
        table = ByLength(table_of, (rotary,))
        shape = "length", 2 * rotary.channels
        inputs = self.recorder.use(x), self.recorder.input_by_length(table, shape)
        return self.recorder.record(x.like(), graph.Turn(size, rotary.interleaved), *inputs)

    def without_padded_keys(self, qkv: Promise, width: int) -> list[Any] | None:
        """The projection as two: q, of this width, everywhere; k and v for real tokens."""
        node = self._open_dense(qkv)
        if node is None or node.inputs[1] is None or node.options != Dense(node.options.operands):
            return None
        x, weight, bias = self._last_linear
        self.recorder.live.pop()
        sizes = width, qkv.width - width
        biases = (None, None) if bias is None else bias.split_with_sizes(sizes)
        sources = x, self.recorder.regroup(x, PACKED)
        return list(map(self._linear, sources, weight.split_with_sizes(sizes), biases))


def _fits(x: Tensor | None, shape: tuple[int, ...]) -> bool:
    return x is None or (x.shape == shape and is_plain(x))
