"""Turns a Python function into one operator, for autograd and for `torch.compile` alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("prenorm", "FRAGMENT")


def operator(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as `prenorm::<its name>`, without a derivative.

    The compiler does not look inside it, and takes the shapes of its results from `fake`.
    Autocast is off inside, for the device of the first argument. Arguments are positional.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, _without_autocast(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"prenorm::{name}", fake, lib=_LIBRARY)
        return cast(Function, getattr(torch.ops.prenorm, name).default)

    return register


def differentiable(
    fake: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[[Function], Function]:
    """Like `operator`, with `save(ctx, inputs, output)` and `backward(ctx, *grads)`.

    Eager calls go around the dispatcher, whose autograd layer costs three times as much.
    """

    def register(function: Function) -> Function:
        registered: Any = operator(fake)(function)
        direct = _without_autocast(function)

        def backward_once(ctx: Any, *grads: Tensor | None) -> Any:
            refuse_second_derivative()
            return backward(ctx, *grads)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = direct(*inputs)
            save(ctx, inputs, output)
            return output

        torch.library.register_autograd(registered, backward_once, setup_context=save, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_once)}
        node: Any = type(f"prenorm_{function.__name__}", (torch.autograd.Function,), methods)

        @functools.wraps(function)
        def call(*inputs: Any) -> Any:
            if torch.compiler.is_compiling():
                return registered(*inputs)
            return node.apply(*inputs) if needs_grad(*inputs) else direct(*inputs)

        return cast(Function, call)

    return register


def needs_grad(*inputs: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in inputs
    )


def refuse_second_derivative(*_: object) -> None:
    """Call this in a backward pass, where grad mode is on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "prenorm's fast operators have no second derivative (create_graph=True). "
            "Run the forward pass inside `with prenorm.reference():`."
        )


def call_without_autocast(
    device: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Entering the context is not free, so it is entered only where autocast is on."""
    if not torch.is_autocast_enabled(device):
        return function(*args, **kwargs)
    with torch.autocast(device, enabled=False):
        return function(*args, **kwargs)


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        device = inputs[0].device.type if isinstance(inputs[0], Tensor) else "cpu"
        return call_without_autocast(device, function, *inputs)

    return call
