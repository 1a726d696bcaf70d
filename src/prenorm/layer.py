"""What an encoder, a block and an attention have in common: the way into a call."""

import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from prenorm.maps.selection import Select
from prenorm.runtime import checks, route
from prenorm.runtime.call import Call
from prenorm.runtime.layout import compute_dtype
from prenorm.runtime.request import Request


class Intercepted(BaseException):
    """Carries a call that is about to start out to `explain`, past the user's `except` clauses."""

    def __init__(self, layer: "Layer", call: Call, x: Tensor) -> None:
        self.layer, self.call, self.x = layer, call, x


class _Interception(threading.local):
    def __init__(self) -> None:
        self.active = False


interception = _Interception()


class Layer(nn.Module):
    """A module that starts a `Call` when it is called, or joins its parent's when inlined."""

    d_model: int | None
    frozen = False

    def start(
        self, x: Tensor, padding_mask: Tensor | None, skip_padding: bool, request: Request
    ) -> Call:
        """Check the arguments, and choose the route."""
        checks.check_input(x, padding_mask, self.d_model)
        checks.check_attn_mask(request.attn_mask)
        checks.check_attn_bias(request.attn_bias)
        call = Call(route.choose(self, x, padding_mask, skip_padding), request, compute_dtype(x))
        if interception.active:
            raise Intercepted(self, call, x)
        if request.need_weights is not False:
            checks.check_maps_fit(x, call.layout, self.maps_asked(request.need_weights))
        return call

    def maps_asked(self, need_weights: bool | Select) -> Iterable[tuple[bool | Select, int | None]]:
        """For each attention inside: what is asked of it, and its number of heads if known."""
        return [(need_weights, getattr(self, "num_heads", None))]

    def normalizes_first(self) -> bool:
        """Whether the stream passes a norm before each matmul, so that it may be large."""
        return False

    def reset_parameters(self) -> None:
        """Draw all weights anew, as after `to_empty`."""
        pending = list(self.children())[::-1]
        while pending:
            child = pending.pop()
            if callable(reset := getattr(child, "reset_parameters", None)):
                reset()
            else:
                pending += list(child.children())[::-1]

    def __setattr__(self, name: str, value: Any) -> None:
        if self.frozen and not name.startswith("_"):
            raise RuntimeError(f"cannot set {name} on a frozen module: set it on the original")
        super().__setattr__(name, value)


def first_layer(module: nn.Module) -> Layer | None:
    """The module itself, or the first encoder, block or attention that it holds."""
    if isinstance(module, Layer):
        return module
    found = [part for part in module.modules() if isinstance(part, Layer)]
    return found[0] if found else None
