"""What a snapshot refuses. Each part refuses for itself, as the user's code can reach any part."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from prenorm.kernels.cpu.packed import PackedLinear
from prenorm.kernels.operator import call_without_autocast, needs_grad
from prenorm.layer import Layer
from prenorm.runtime import internals
from prenorm.serving.linear import FrozenLinear

_AS_IT_IS = nullcontext()
_SETTINGS = (
    *("training", "skip_padding", "checkpoint", "d_model", "norm", "dropout", "window", "scale"),
    *(
        "num_heads",
        "num_kv_heads",
        "head_size",
        "q_norm",
        "k_norm",
        "rotary",
        "position_bias",
        "post",
    ),
)


def seal(part: nn.Module, like: Tensor) -> None:
    """Guard one module of a snapshot, whose weights have the dtype and the device of `like`."""

    def train(mode: bool = True) -> nn.Module:
        return refuse("train") if mode else part

    def requires_grad_(requires_grad: bool = True) -> nn.Module:
        return train(requires_grad)

    def check_conversion(convert: Callable[[Tensor], Tensor]) -> None:
        probe = convert(like)
        if (probe.dtype, probe.device) != (like.dtype, like.device):
            refuse("move or cast")

    part.register_load_state_dict_pre_hook(functools.partial(refuse, "load weights into"))
    part.register_state_dict_pre_hook(functools.partial(refuse, "save"))
    internals.replace_conversion(part, check_conversion)
    own = vars(part)
    own.update(
        train=train,
        requires_grad_=requires_grad_,
        __reduce_ex__=functools.partial(refuse, "pickle"),
    )
    for name in ("save", "save_pretrained", "push_to_hub"):  # they write files before any weight
        if hasattr(type(part), name) and hasattr(type(part), "save_pretrained"):
            own[name] = functools.partial(refuse, "save")
    if hasattr(part, "reset_parameters"):
        own["reset_parameters"] = functools.partial(refuse, "reset")
    if isinstance(part, (Layer, FrozenLinear, PackedLinear)):
        if "forward" not in own:  # else it is the user's, and calls the class's
            own[internals.SEALED] = {*_SETTINGS, *dict(part.named_children())}
        for name in ("forward", "hidden_states", "run"):
            if hasattr(part, name):
                own[name] = _for_inference(getattr(part, name), like.device.type)


def refuse(action: str, /, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"cannot {action} a frozen module: {action} the original, then freeze it")


def refuse_gradients(*inputs: object) -> None:
    """A snapshot's operators have no derivative, and cannot be traced."""
    if needs_grad(*inputs) or internals.under_transform():
        raise RuntimeError(
            "a frozen module has no gradient, but its input asks for one: "
            "call it under torch.no_grad(), or use the original"
        )
    if internals.is_exporting():
        raise RuntimeError("a frozen module cannot be traced or exported: use the original")


def _for_inference(method: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        refuse_gradients(*args, *kwargs.values())
        with torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS:
            return call_without_autocast(device_type, method, *args, **kwargs)

    @functools.wraps(method)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(run) if compiling else run)(*args, **kwargs)

    return eagerly
