"""`freeze`: a snapshot for inference. It is the same forward, with other linear layers in it."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from prenorm.acceleration.views import BlockView
from prenorm.copying import copy_of
from prenorm.encoder import Encoder
from prenorm.kernels.cpu import hardware
from prenorm.kernels.operator import call_without_autocast
from prenorm.layer import Layer, accelerated_in, views_in
from prenorm.runtime import internals, route
from prenorm.serving.graphs import GraphedEncoder, Recorder
from prenorm.serving.guards import refuse, seal
from prenorm.serving.linear import frozen_linear

Precision = Literal["bf16", "int8"] | None

_DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "int8": torch.int8}


def freeze(module: nn.Module, precision: Precision = None) -> "Frozen":
    """An inference-only copy of `module`, called as it is. The original is untouched.

    Args:
        module: a block, an encoder, an accelerated model, or any model that contains them.
        precision: that of the blocks' linear layers; `None` keeps the module's own. The residual
            stream and the norms keep the module's dtype.
    """
    if precision not in (None, "bf16", "int8"):
        raise ValueError(f'precision is None, "bf16" or "int8"; got {precision!r}')
    if isinstance(module, Frozen):
        raise TypeError("this module is frozen already; freeze the original")
    snapshot = copy_of(module).eval().requires_grad_(False)
    for forward in accelerated_in(snapshot):
        forward.prepare_to_freeze()
    layers = [part for part in _parts(snapshot) if isinstance(part, Layer)]
    if not layers:
        raise TypeError(
            f"{type(module).__name__} holds no encoder, block or attention of prenorm. "
            "For a model of another library, write freeze(accelerate(model))."
        )
    like = next(layers[0].parameters())
    device = like.device
    _check_hardware(precision, device)
    done: dict[nn.Module, nn.Module] = {}  # a layer that is shared stays shared

    def frozen(part: Any) -> Any:
        if not (isinstance(part, nn.Linear) and _is_plain(part)):
            return part
        if part not in done:
            done[part] = frozen_linear(part, _DTYPES.get(precision, part.weight.dtype))
        return done[part]

    for layer in layers:
        _replace_linears(layer, frozen)
    for layer in layers:
        if route.CUDA_KERNELS and device.type == "cuda" and type(layer) is Encoder:
            GraphedEncoder.install(layer, Recorder())
    return Frozen(snapshot, like)


class Frozen(nn.Module):
    """What `freeze` returns. It has the attributes of the module that it was made from."""

    def __init__(self, snapshot: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.snapshot, self.device_type = snapshot, like.device.type
        for part in _parts(self.eval()):
            seal(part, torch.empty(0, dtype=like.dtype, device=like.device))
        self._sealed = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # `freeze` has fixed the precision.
        return call_without_autocast(self.device_type, self.snapshot, *args, **kwargs)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing in it ever changes

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("snapshot"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_sealed") and not name.startswith("_"):
            refuse(f"set {name} on")
        super().__setattr__(name, value)


def _check_hardware(precision: Precision, device: torch.device) -> None:
    if device.type == "cuda":
        slow = precision == "bf16" and torch.cuda.get_device_capability(device) < (8, 0)
    elif precision == "int8":
        slow = not (hardware.has_fast_int8() or hardware.has_any("avx2"))
    else:
        slow = precision == "bf16" and device.type == "cpu" and not hardware.has_fast_bf16()
    if slow:
        message = f"this hardware has no {precision} instructions: precision=None is as fast"
        warnings.warn(message, stacklevel=3)


def _parts(model: nn.Module) -> list[nn.Module]:
    return list(nn.ModuleList([model, *views_in(model)]).modules())[1:]


def _replace_linears(parent: nn.Module, replacement: Callable[[Any], Any]) -> None:
    """Only those that we call: other code, such as an adapter's, may read a layer's weight."""
    if isinstance(parent, BlockView):
        return parent.replace_linears(replacement)
    for name, child in list(internals.children_of(parent).items()):
        if type(child) is nn.Sequential:
            _replace_linears(child, replacement)
        elif (new := replacement(child)) is not child:
            setattr(parent, name, new)


def _is_plain(linear: nn.Linear) -> bool:
    """Whether its weight and bias, read now, say all that it does. They may be parametrized."""
    own_forward = type(linear).forward is nn.Linear.forward
    return own_forward and not internals.LACKING and internals.is_untouched(linear)
