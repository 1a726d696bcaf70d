"""Modules of other libraries, restated as modules that can be inlined.

An equivalent is made for one call, and holds the original's own weights. So each constructor here
skips that of its base class, which would draw new ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.biases import RelativeBias
from prenorm.parts import LayerScale, QuickGELU, Rotary, StochasticDepth
from prenorm.runtime import internals
from prenorm.runtime.modules import Composite, Runner, inlinable, qualified_name

GELU, GELU_TANH, SILU, RELU = nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU()
QUICK_GELU = QuickGELU()
FUNCTIONS: dict[Callable[..., Tensor], nn.Module] = {F.gelu: GELU, F.silu: SILU, F.relu: RELU}


@inlinable
class LinearOf(nn.Linear):
    def __init__(self, weight: Any, bias: Any) -> None:
        super(nn.Linear, self).__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape


@inlinable
class RMSNormOf(nn.RMSNorm):
    def __init__(self, weight: Any, eps: float) -> None:
        super(nn.RMSNorm, self).__init__()
        self.weight, self.eps, self.normalized_shape = weight, eps, tuple(weight.shape)


@inlinable
class LayerScaleOf(LayerScale):
    def __init__(self, weight: Any) -> None:
        super(LayerScale, self).__init__()
        self.weight = weight


class _Shared:
    """Those made from one tensor are equal, so a replay computes one table for all layers."""

    def source(self) -> object:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.source() == other.source()

    def __hash__(self) -> int:
        return hash(type(self))

    def extra_repr(self) -> str:
        return ""  # the base class would read settings that these lack


@inlinable
class RotaryOf(_Shared, Rotary):
    def __init__(self, frequencies: Tensor) -> None:
        super(Rotary, self).__init__()
        # Not the buffer itself: the compiler cannot trace its registration.
        self.frequencies, self.head_size = frequencies.detach(), 2 * frequencies.shape[0]

    def source(self) -> object:
        return self.frequencies.data_ptr(), self.head_size


class RelativeBiasOf(_Shared, RelativeBias):
    def __init__(self, weight: Any, buckets: int, max_distance: int) -> None:
        super(RelativeBias, self).__init__()
        self.weight, self.buckets, self.max_distance = weight, buckets, max_distance

    def source(self) -> object:
        return id(self.weight), self.buckets, self.max_distance


@inlinable
class LoraOf(Composite):
    """base(x) + scale * B(A(dropout(x))), for each active adapter of a layer of peft's."""

    def __init__(self, layer: Any, adapters: list[str]) -> None:
        super().__init__()
        self.layer, self.adapters = layer, adapters

    def compute(self, x: Any, call: Runner) -> Any:
        layer = self.layer
        out = call(layer.base_layer, x)
        for name in self.adapters:
            update = call(layer.lora_A[name], call(layer.lora_dropout[name], x))
            update = call(layer.lora_B[name], update)
            out = call.combine(torch.add, out, update, alpha=layer.scaling[name])
        return out


def equivalent_of(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """What computes the same as `module` on an input of this dtype; or else `module` itself."""
    restate = _KNOWN.get(qualified_name(type(module)))
    found = restate(module, dtype) if restate and internals.is_untouched(module) else None
    return module if found is None else found


def _gelu(module: Any, dtype: torch.dtype | None) -> nn.Module | None:
    return GELU if module.act is F.gelu else None


def _gelu_tanh(module: Any, dtype: torch.dtype | None) -> nn.Module | None:
    act = module.act
    stock = isinstance(act, functools.partial) and act.func is F.gelu
    return GELU_TANH if stock and act.keywords.get("approximate") == "tanh" else None


def _rms_norm(module: Any, dtype: torch.dtype | None) -> nn.Module | None:
    same = module.weight.dtype == dtype  # else each library has its own idea of the result's dtype
    return RMSNormOf(module.weight, module.variance_epsilon) if same else None


def _drop_path(module: Any, dtype: torch.dtype | None) -> nn.Module:
    return StochasticDepth(module.drop_prob if module.training else 0.0)


def _lora(module: Any, dtype: torch.dtype | None) -> nn.Module | None:
    if module.disable_adapters or module.merged or module.lora_variant:
        return None
    adapters = [name for name in module.active_adapters if name in module.lora_A]
    layers = [module.base_layer, *(module.lora_A[name] for name in adapters)]
    plain = all(type(layer) is nn.Linear and layer.weight.dtype == dtype for layer in layers)
    return LoraOf(module, adapters) if plain else None


_ACTIVATIONS, _MODELS = "transformers.activations", "transformers.models"
_KNOWN: dict[str, Callable[[Any, torch.dtype | None], nn.Module | None]] = {
    f"{_ACTIVATIONS}.GELUActivation": _gelu,
    f"{_ACTIVATIONS}.GELUTanh": _gelu_tanh,
    f"{_ACTIVATIONS}.QuickGELUActivation": lambda module, dtype: QUICK_GELU,
    f"{_ACTIVATIONS}.NewGELUActivation": lambda module, dtype: GELU_TANH,
    f"{_ACTIVATIONS}.SiLUActivation": lambda module, dtype: SILU,
    f"{_MODELS}.t5.modeling_t5.T5LayerNorm": _rms_norm,
    f"{_MODELS}.llama.modeling_llama.LlamaRMSNorm": _rms_norm,
    f"{_MODELS}.qwen3.modeling_qwen3.Qwen3RMSNorm": _rms_norm,
    f"{_MODELS}.dinov2.modeling_dinov2.Dinov2LayerScale": lambda m, dtype: LayerScaleOf(m.lambda1),
    f"{_MODELS}.dinov2.modeling_dinov2.Dinov2DropPath": _drop_path,
    "peft.tuners.lora.layer.Linear": _lora,
}


def is_known(module: nn.Module) -> bool:
    return qualified_name(type(module)) in _KNOWN
