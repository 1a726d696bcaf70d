"""`freeze`: a snapshot for inference. It is the same forward, with other linear layers in it."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

import torch
from torch import Tensor, nn

from prenorm import route
from prenorm.backends.cpu import hardware
from prenorm.backends.frozen import FrozenLinear, Int8Linear, PrepackedLinear
from prenorm.backends.operator import needs_grad
from prenorm.encoder import Encoder
from prenorm.graphs import GraphedEncoder, Recorder

Precision = Literal["bf16", "int8"] | None

for _kind in (FrozenLinear, PrepackedLinear, Int8Linear):
    route.stock(_kind)


def freeze(module: nn.Module, precision: Precision = None) -> "Frozen":
    """An inference-only copy of `module`, called as it is. The original is untouched.

    Args:
        module: a block, an encoder, a pretrained model, or any model that contains them.
        precision: that of the blocks' linear layers; `None` keeps the module's own. The residual
            stream, the norms and the softmax keep the module's dtype.
    """
    if precision not in (None, "bf16", "int8"):
        raise ValueError(f'precision is None, "bf16" or "int8"; got {precision!r}')
    if isinstance(module, Frozen):
        raise TypeError("this module is frozen already; freeze the original")
    snapshot = copy.deepcopy(module, _computed_weights(module)).eval().requires_grad_(False)
    layers = [child for child in snapshot.modules() if isinstance(child, route.Layer)]
    if not layers:
        raise TypeError(f"{type(module).__name__} holds no encoder, block or attention of prenorm")
    like = next(layers[0].parameters()).new_empty(0)
    device = like.device
    _check_hardware(precision, device)
    done: dict[nn.Module, nn.Module] = {}  # a layer that is shared stays shared
    for layer in layers:
        _freeze_linears(layer, precision, done)
    for part in (snapshot, *layers):
        part.register_load_state_dict_pre_hook(_refusal("load weights into"))
        part.register_state_dict_pre_hook(_refusal("save"))
        if route.CUDA_KERNELS and device.type == "cuda" and type(part) is Encoder:
            GraphedEncoder.install(part, Recorder())
    return Frozen(snapshot.eval(), like)


def _computed_weights(module: nn.Module) -> dict[int, Any]:
    """Copies of the tensors that `deepcopy` refuses, such as the weight of a pruned layer."""
    values = (value for child in module.modules() for value in vars(child).values())
    return {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf}


def _refusal(action: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"cannot {action} a frozen module: {action} the original, then freeze it"
        )

    return refuse


class Frozen(nn.Module):
    """What `freeze` returns. It has the attributes of the module that it was made from."""

    def __init__(self, snapshot: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.snapshot, self.training = snapshot, False
        self._like = like  # empty, with the dtype and the device of the weights

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # prepacked weights cannot be traced
            return torch.compiler.disable(self._run)(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if needs_grad(*args, *kwargs.values()) or route.under_transform():
            raise RuntimeError(
                "a frozen module has no gradient, but its input asks for one: "
                "call it under torch.no_grad(), or use the original"
            )
        device = self._like.device.type
        if torch.is_autocast_enabled(device):  # the precision was fixed by `freeze`
            with torch.autocast(device, enabled=False):
                return self._run(*args, **kwargs)
        with torch.no_grad():
            return self.snapshot(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return _refusal("train")() if mode else self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(self._like)
        if (probe.dtype, probe.device) != (self._like.dtype, self._like.device):
            _refusal("move or cast")()
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refusal("pickle")()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing in it ever changes

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._modules["snapshot"], name)


def _check_hardware(precision: Precision, device: torch.device) -> None:
    if precision == "int8" and (device.type != "cpu" or not Int8Linear.supported()):
        raise ValueError(
            f'precision="int8" needs a CPU and a torch with oneDNN; this is on {device}'
        )
    if device.type == "cuda":
        slow = precision == "bf16" and torch.cuda.get_device_capability(device) < (8, 0)
    elif precision == "int8":
        slow = not (hardware.has_fast_int8() or hardware.has_any("avx2"))
    else:
        slow = precision == "bf16" and device.type == "cpu" and not hardware.has_fast_bf16()
    if slow:
        message = f"this hardware has no {precision} instructions: precision=None will be faster"
        warnings.warn(message, stacklevel=3)


def _freeze_linears(
    parent: nn.Module, precision: Precision, done: dict[nn.Module, nn.Module]
) -> None:
    """Only those that we call: other code, such as an adapter's, may read a layer's weight."""
    for name, child in list(parent._modules.items()):
        if type(child) is nn.Sequential:
            _freeze_linears(child, precision, done)
        elif isinstance(child, nn.Linear) and route.is_plain_linear(child):
            if child not in done:
                done[child] = _frozen(child, precision)
            parent._modules[name] = done[child]
    match list(parent._modules.values()):
        case [FrozenLinear() as first, nn.GELU(), nn.Dropout(), FrozenLinear() as second, *_]:
            first.result = second.dtype  # the hidden layer need not be widened in between


def _frozen(linear: nn.Linear, precision: Precision) -> FrozenLinear:
    if precision == "int8":
        return Int8Linear(linear)
    dtype = torch.bfloat16 if precision == "bf16" else linear.weight.dtype
    prepack = linear.weight.is_cpu and PrepackedLinear.supports(dtype)
    return (PrepackedLinear if prepack else FrozenLinear)(linear, dtype)
