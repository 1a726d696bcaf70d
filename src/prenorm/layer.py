"""What an encoder, a block and an attention have in common: the way into a call and out of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.kernels.backend import Stream
from prenorm.kernels.cpu import replay
from prenorm.kernels.cpu.backend import Cpu
from prenorm.maps.selection import Select
from prenorm.runtime import checks, internals, route
from prenorm.runtime.call import Call
from prenorm.runtime.context import Intercepted, interception
from prenorm.runtime.layout import compute_dtype
from prenorm.runtime.request import Request

ACCELERATED = "_accelerated"  # where a module keeps the forward that `accelerate` gave it


class Layer(nn.Module):
    """A module that starts a `Call` when it is called, or joins its parent's when inlined."""

    d_model: int | None
    remembers = True  # whether it keeps recordings of its own

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Any]:
        """Its formula: the output, and the maps or a list of them. `call(m, x)` is `m(x)`."""
        raise NotImplementedError

    def _run(
        self,
        x: Tensor,
        padding_mask: Tensor | None,
        skip_padding: bool,
        request: Request,
        memory: replay.Memory | None = None,
    ) -> list[Any]:
        """The output, then the maps of each attention or `None`.

        Args:
            memory: one that the caller has just checked.
        """
        plain = (
            request.head_mask is None and request.attn_mask is None and request.attn_bias is None
        )
        may_replay = (
            plain
            and (self.remembers or memory is not None)
            and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or internals.LACKING)
        )
        if may_replay and memory is None:
            memory = replay.memory_of(self)
        call = self._start(x, padding_mask, skip_padding, request, surveyed=memory is not None)
        x = call.clean(x, self._normalizes_first)

        def compute() -> list[Any]:
            out, maps = self.compute(call.start(x), call)
            return [call.finish(out), *map(call.maps, maps if isinstance(maps, list) else [maps])]

        if not (may_replay and isinstance(call.backend, Cpu)) or call.route.why_padded:
            out, *maps = compute()
        else:
            memory = memory or replay.Memory(self, sealed=internals.SEALED in vars(self))
            out, *maps = call.backend.replay(memory, request.need_weights, x, compute)
        return [call.wrap(out), *maps]

    def _start(
        self,
        x: Tensor,
        padding_mask: Tensor | None,
        skip_padding: bool,
        request: Request,
        surveyed: bool = False,
    ) -> Call:
        """Check the arguments, and choose the route."""
        checks.check_input(x, padding_mask, self.d_model)
        checks.check_attn_mask(request.attn_mask)
        checks.check_attn_bias(request.attn_bias)
        chosen = route.choose(self, x, padding_mask, skip_padding, surveyed)
        call = Call(chosen, request, compute_dtype(x))
        if interception.active:
            raise Intercepted(self, call, x)
        if request.need_weights is not False:
            checks.check_maps_fit(x, call.layout, self._maps_asked(request.need_weights))
        return call

    def _maps_asked(
        self, need_weights: bool | Select
    ) -> Iterable[tuple[bool | Select, int | None]]:
        """For each attention inside: what is asked of it, and its number of heads if known."""
        return [(need_weights, getattr(self, "num_heads", None))]

    def _normalizes_first(self) -> bool:
        """Whether every matmul reads a normalized input."""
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
        if name in self.__dict__.get(internals.SEALED, ()):
            raise RuntimeError(f"cannot set {name} on a frozen module: set it on the original")
        super().__setattr__(name, value)


def first_layer(module: nn.Module) -> Layer | None:
    """The module itself, or the first encoder, block or attention that it holds."""
    if isinstance(module, Layer):
        return module
    found = [each for each in module.modules() if isinstance(each, Layer)]
    return found[0] if found else None


def accelerated_in(model: nn.Module) -> list[Any]:
    """The forwards that `accelerate` has set in it."""
    return [vars(each)[ACCELERATED] for each in model.modules() if ACCELERATED in vars(each)]


def views_in(model: nn.Module) -> list[Any]:
    """The encoders that run its accelerated parts. They are none of its children."""
    return [each.view for each in accelerated_in(model) if getattr(each, "view", None)]
