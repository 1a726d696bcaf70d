"""`accelerate` and `restore`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from prenorm.acceleration.forwards import Forward, TrunkForward
from prenorm.acceleration.holders import why_unskipped
from prenorm.acceleration.survey import class_of
from prenorm.acceleration.torch_layers import TorchForward
from prenorm.kernels.operator import call_without_autocast
from prenorm.layer import accelerated_in
from prenorm.runtime import internals
from prenorm.serving.freezing import Frozen

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, skip_padding: bool = True) -> Model:
    """Make the encoders inside `model` run on our blocks, in place, and return it.

    It keeps its class, its call, its modules and its parameters. A call that our blocks cannot run
    takes the model's own code, and `explain` says why.

    Args:
        model: a `transformers` model, a `SentenceTransformer`, a `CrossEncoder`, a `peft` model, an
            `nn.TransformerEncoder` or its layer, or any module that holds them.
        skip_padding: leave out the padding that nothing in `model` reads, and return zeros there.
    """
    _check(model, "accelerate")
    before = _remove_all(model)
    try:
        forwards = _plan(model, skip_padding)
    except BaseException:
        for forward in before:
            forward.install()
        raise
    for forward in forwards:
        forward.install()
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    _check(model, "restore")
    _remove_all(model)
    return model


def _check(model: object, action: str) -> None:
    if not isinstance(model, nn.Module):
        hint = f"; write {action}(pipeline.model)" if hasattr(model, "model") else ""
        raise TypeError(f"{action} takes an nn.Module; got {type(model).__name__}{hint}")
    if any(isinstance(module, Frozen) for module in model.modules()):
        raise TypeError(f"cannot {action} a frozen module: {action} the original, then freeze it")


def _remove_all(model: nn.Module) -> list[Forward]:
    forwards = accelerated_in(model)
    for forward in forwards:
        forward.remove()
    return forwards


def _plan(model: nn.Module, skip_padding: bool) -> list[Forward]:
    forwards: dict[nn.Module, Forward] = {}
    refusals = []
    for forward, holders in _trunks(model, [], skip_padding):
        trunk = forward.module
        if trunk not in forwards and (refusal := _try(forward)):
            refusals.append(f"In its {type(trunk).__name__}, {refusal}.")
            continue
        first = forwards.setdefault(trunk, forward)  # it may have several holders
        assert isinstance(first, TrunkForward)
        if skip_padding and (reason := why_unskipped(holders, forward)):
            first.view.skip_padding, first.why_unskipped = False, reason
        forwards |= {head.module: head for head in forward.heads_among(holders)}
    if not forwards:
        known = (
            "It holds no nn.TransformerEncoder, and no model of a family that prenorm knows. "
            "A subclass that overrides a method does not count."
        )
        raise ValueError(
            f"{type(model).__name__} has nothing to accelerate. {' '.join(refusals) or known}"
        )
    return list(forwards.values())


def _trunks(
    module: nn.Module, holders: list[nn.Module], skip_padding: bool
) -> Iterator[tuple[TrunkForward, list[nn.Module]]]:
    """Each trunk's forward, and the modules above it."""
    kind = class_of(module)
    forward: TrunkForward | None = None
    if kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer):
        forward = TorchForward(module, skip_padding)
    elif kind.__module__.startswith("transformers.models."):
        from prenorm.pretrained.trunks import forward_for  # not at the top: it needs the extra

        forward = forward_for(module, skip_padding)
    if forward is not None:
        yield forward, holders
        return
    for child in module.children():
        yield from _trunks(child, [*holders, module], skip_padding)


def _try(forward: TrunkForward) -> str | None:
    """Why it cannot be accelerated. Raises if it can, and then gives another result."""
    trunk = forward.module
    if internals.has_own_forward(trunk):
        return "the forward has been replaced"
    weight = next(trunk.parameters())
    if any(each.is_meta or hasattr(each, "device_mesh") for each in trunk.parameters()):
        return None  # no values to compare, or none without the other ranks
    with internals.without_hooks(trunk), _evaluating(trunk):
        if refusal := forward.view.state().refusal:
            return refusal
        inputs = forward.example()
        ours, theirs = (
            forward.compared(call_without_autocast(weight.device.type, run), inputs).double()
            for run in (lambda: forward.run(inputs), lambda: forward.original(**inputs))
        )
    error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    rounds_coarsely = weight.element_size() < 4 or not weight.is_cpu  # a GPU may use TF32
    if theirs.isfinite().all() and not error <= (0.1 if rounds_coarsely else 1e-3):
        raise ValueError(
            f"cannot accelerate {type(trunk).__name__}: on a small input, prenorm's blocks differ "
            f"from its own code by {error:.1%}. That code may have been patched."
        )
    return None


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
