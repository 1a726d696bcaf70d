"""What a thread can be inside of: `reference()`, and the dry run of `explain`."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.runtime import internals

_REMEMBERED = 256  # calls of one module whose backward pass may still be to come


class _State(threading.local):  # a ContextVar would break a compiled graph
    def __init__(self) -> None:  # as class attributes, a compiled graph would miss their changes
        self.active = False
        self.backward_pass: int | None = None  # the one in which the context was entered


_state = _State()
_reference_calls: weakref.WeakKeyDictionary[nn.Module, dict[int, None]] = (
    weakref.WeakKeyDictionary()
)


@contextmanager
def reference() -> Iterator[None]:
    """Inside this context, in this thread, everything runs as plain PyTorch formulas.

    Use it for second derivatives, for gradients with respect to the maps, and to check a result.
    """
    before = _state.active, _state.backward_pass
    _state.active, _state.backward_pass = True, internals.backward_pass()
    try:
        yield
    finally:
        _state.active, _state.backward_pass = before


def inside_reference(module: nn.Module, x: Tensor) -> bool:
    """Whether this call is inside `reference()`, or repeats one that was.

    Activation checkpointing repeats a call in the backward pass, when the context may have ended
    or begun. On another route, dropout would draw differently. Checkpointing also restores the
    random generator, so its state tells which call is being repeated.
    """
    if torch.compiler.is_compiling():
        return _state.active
    calls, backward_pass = _reference_calls.get(module), internals.backward_pass()
    active = _state.active and _state.backward_pass == backward_pass
    if not (active or calls):
        return False
    calls, key = _reference_calls.setdefault(module, {}), _generator_state(x.device)
    if backward_pass is not None:
        return active or key in calls
    calls.pop(key, None)
    if active:
        calls[key] = None
        for old in list(calls)[:-_REMEMBERED]:
            calls.pop(old, None)
    return active


def _generator_state(device: torch.device) -> int:
    if device.type == "cpu":
        return hash(torch.get_rng_state().numpy().tobytes())
    return hash(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())


class Intercepted(BaseException):
    """Carries a call that is about to start out to `explain`, past the user's `except` clauses."""

    def __init__(self, layer: nn.Module, call: Any, x: Tensor) -> None:
        self.layer, self.call, self.x = layer, call, x


class Declined(BaseException):
    """Tells `explain` why an accelerated model is about to run its own code."""


class _Interception(threading.local):
    def __init__(self) -> None:
        self.active = False
        self.note: str | None = None  # why an accelerated model computes its padding


interception = _Interception()
