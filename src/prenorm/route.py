"""The one place that decides how a call runs: on which back end, packed or padded, fused or not."""

import importlib.util
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as registry
from torch.nn.utils.prune import BasePruningMethod

from prenorm.backends.cpu import Cpu, openmp
from prenorm.backends.operator import refuse_gradients
from prenorm.backends.stock import Backend, Reference
from prenorm.layout import Layout, compute_dtype

CPU, STOCK, REFERENCE = Cpu(), Backend(), Reference()
CUDA_KERNELS = os.environ.get("PRENORM_CUDA_KERNELS") == "1"  # opt-in: they have not run on a GPU

_STOCK_TYPES: set[type] = {nn.Sequential, nn.Linear, nn.LayerNorm, nn.GELU, nn.Dropout}
_PLAIN_TENSORS = (Tensor, nn.Parameter)

Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., object])


class Route(NamedTuple):
    backend: Backend
    layout: Layout
    obstacle: str | None = None
    """What keeps this call from the fastest route, if anything does."""
    untouched: bool = False
    """Whether all children are known to be free of hooks and patches: then none needs a check."""


class Layer(nn.Module):
    """A module that chooses a route when called, or follows that of its parent."""

    frozen = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.frozen:
            return super().__call__(*args, **kwargs)
        if torch.compiler.is_compiling():  # prepacked weights cannot be traced
            return torch.compiler.disable(self._call_frozen)(*args, **kwargs)
        return self._call_frozen(*args, **kwargs)

    def _call_frozen(self, *args: Any, **kwargs: Any) -> Any:
        refuse_gradients(*args, *kwargs.values())
        device = (args[0] if args else kwargs["x"]).device.type
        with torch.no_grad(), torch.autocast(device, enabled=False):
            return super().__call__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if self.frozen and not name.startswith("_"):
            raise RuntimeError(f"cannot set {name} on a frozen module: set it on the original")
        super().__setattr__(name, value)

    def mixers(self) -> Iterable[nn.Module]:
        """The children that look across tokens. Only a stock one can take them packed."""
        return ()

    def reset_parameters(self) -> None:
        """Draw all weights anew, as after `to_empty`."""
        pending = list(self.children())[::-1]
        while pending:
            child = pending.pop()
            if callable(reset := getattr(child, "reset_parameters", None)):
                reset()
            else:
                pending += list(child.children())[::-1]


def choose(module: Layer, x: Tensor, mask: Tensor | None, skip_padding: bool) -> Route:
    if x.is_cpu:
        _settle_threads()
    if obstacle := _pinned(_why_plain, module, x):
        return Route(REFERENCE, REFERENCE.layout(x, mask, skip_padding, False), obstacle)
    backend = CPU if x.is_cpu else _accelerator(x)
    obstacle, untouched = _pinned(_survey, module)
    return Route(backend, backend.layout(x, mask, skip_padding, not obstacle), obstacle, untouched)


def _accelerator(x: Tensor) -> Backend:
    if not (x.is_cuda and CUDA_KERNELS):
        return STOCK
    if reason := _why_no_kernels(x.device, compute_dtype(x)):
        return Backend(caveat=reason)
    from prenorm.backends.cuda import CUDA  # not at the top, as it loads Triton

    return CUDA


def _untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler and of Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


_settle_threads = _untraced(openmp.ask_only_for_what_is_granted)


@_untraced
def _why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA card of compute capability 8.0 or more"
    return "there are no kernels for float64" if dtype == torch.float64 else None


def stock(cls: Class) -> Class:
    """Declare that this exact class may be run without its `__call__`."""
    _STOCK_TYPES.add(cls)
    return cls


def may_bypass(module: nn.Module, route: Route) -> bool:
    """Whether running our own operators in place of `module(x)` can change nothing but speed."""
    if route.untouched:
        return type(module) in _STOCK_TYPES
    return route.backend is not REFERENCE and _pinned(_is_stock_and_untouched, module)


def _is_stock_and_untouched(module: nn.Module) -> bool:
    return _is_stock(module) and _is_untouched(module) and not _global_hooks()


def is_plain_linear(linear: nn.Linear) -> bool:
    """Whether its weight and bias, read now, say all that it does. They may be parametrized."""
    return type(linear).forward is nn.Linear.forward and _is_untouched(linear)


class _State(threading.local):  # a ContextVar would break a compiled graph
    def __init__(self) -> None:  # as class attributes, a compiled graph would miss their changes
        self.reference = False
        self.decisions: dict[object, Any] | None = None


_state = _State()


@contextmanager
def reference() -> Iterator[None]:
    """Inside this context, in this thread, everything runs as plain PyTorch formulas.

    Use it for second derivatives, for gradients with respect to the maps, and to check a result.
    """
    before, _state.reference = _state.reference, True
    try:
        yield
    finally:
        _state.reference = before


def repeatable(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, such that a second run takes the routes of the first, as checkpointing needs.

    By the backward pass, `reference()` may have ended, or a hook may have been removed.
    """
    decisions: dict[object, Any] = {}

    def run(*arguments: Any) -> Result:
        before, _state.decisions = _state.decisions, decisions
        try:
            return function(*arguments)
        finally:
            _state.decisions = before

    return run


def _pinned(decide: Callable[..., Result], module: nn.Module, *arguments: Any) -> Result:
    if (decisions := _state.decisions) is None:
        return decide(module, *arguments)
    if (decide, module) not in decisions:
        decisions[decide, module] = decide(module, *arguments)
    return cast(Result, decisions[decide, module])


def under_transform() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _why_plain(_: Layer, x: Tensor) -> str | None:
    if _state.reference:
        return "the call is inside reference()"
    if under_transform():
        return "a torch.func transform or forward-mode AD is active"
    if _exporting():
        return "the module is being exported"
    if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if type(x) not in _PLAIN_TENSORS or x.is_meta:
        return "the input is a meta tensor, or of a tensor subclass"
    return None


@_untraced
def _exporting() -> bool:
    """By torch.export or jit.trace. If traced, `is_exporting` is true under compile in 2.11."""
    return torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None


def _survey(root: Layer) -> tuple[str | None, bool]:
    """What keeps a call from packing, and whether every child of a stock class is untouched.

    This runs at every call, and a short call takes a millisecond: hence one flat loop.
    """
    if _global_hooks():
        return "a global module hook is registered", False
    untouched = True
    parents: list[nn.Module] = [root]
    for parent in parents:
        for mixer in parent.mixers() if isinstance(parent, Layer) else ():
            if not _is_stock(mixer):
                return f"{_name_of(mixer, root)} was replaced, wrapped or subclassed", False
        for child in parent._modules.values():
            if child is None:
                continue
            if not _is_untouched(child):
                if _has_hooks(child):
                    return f"{_name_of(child, root)} has a hook", False
                untouched = False
            if child._modules:
                parents.append(child)
    return None, untouched


def _name_of(child: nn.Module, root: nn.Module) -> str:
    return next(str(name) for name, module in root.named_modules() if module is child)


def _is_untouched(module: nn.Module) -> bool:
    """No hook of any kind, no `forward` of its own, and plain tensors for weights."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    ):
        return False
    for parameter in module._parameters.values():
        if parameter is not None and type(parameter) not in _PLAIN_TENSORS:
            return False
    return True


def _is_stock(module: nn.Module) -> bool:
    return (
        type(module) in _STOCK_TYPES
        and "forward" not in module.__dict__
        and module._compiled_call_impl is None
    )


def _has_hooks(module: nn.Module) -> bool:
    """Whether a hook could see this module's tensors. Pruning's hook touches only the weight."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    hooks = module._forward_pre_hooks
    return bool(hooks) and not all(isinstance(hook, BasePruningMethod) for hook in hooks.values())


def _global_hooks() -> bool:
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )
