"""Everything that prenorm takes from torch's private API.

Each piece is looked up once. Without an essential one, `LACKING` names it and every call runs as
plain formulas. Without an optional one, the next fastest operator runs.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.prune import BasePruningMethod

Function = TypeVar("Function", bound=Callable[..., object])

PLAIN_TENSORS = (Tensor, nn.Parameter)
SEALED = "_sealed"  # marks a part of a snapshot, whose own `forward` only guards its class's
LACKING: list[str] = []


def _optional(path: str, root: object = torch) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def _essential(path: str, root: object = torch) -> Any:
    if (found := _optional(path, root)) is None:
        LACKING.append(path)
    return found


# Modules

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_REGISTRIES = "_modules", "_parameters", "_buffers", *_HOOKS
_GLOBAL_HOOKS = [_essential(f"nn.modules.module._global{name}") for name in _HOOKS]
LACKING += [
    name for name in (*_REGISTRIES, "_compiled_call_impl") if not hasattr(nn.Module(), name)
]


def has_global_hooks() -> bool:
    return any(map(len, _GLOBAL_HOOKS))


def hooks_of(module: nn.Module) -> list[Any]:
    """Those that fire when it is called, or in the backward pass of that call."""
    hooks = [hook for name in _HOOKS for hook in getattr(module, name, {}).values()]
    return [hook for hook in hooks if not _is_idle(hook)]


def has_users_hook(module: nn.Module) -> bool:
    """Apart from those by which FSDP2 gathers the weights."""
    owners = [getattr(hook, "__module__", None) or "" for hook in hooks_of(module)]
    return not all(owner.startswith("torch.distributed.") for owner in owners)


def _is_idle(hook: object) -> bool:
    """`transformers` leaves these behind. They act only within a forward of its own."""
    return getattr(hook, "__name__", None) == "output_capturing_hook"


@contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """For a call that none of the user's hooks is to see."""
    tables = [getattr(module, name, {}) for module in model.modules() for name in _HOOKS]
    entries = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, own in zip(tables, entries, strict=True):
            table.update(own)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook sees its input or output. Pruning's hook touches only the weight."""
    if module._backward_hooks or module._backward_pre_hooks or _has_forward_hook(module):
        return True
    hooks = module._forward_pre_hooks
    return bool(hooks) and not all(isinstance(hook, BasePruningMethod) for hook in hooks.values())


def _has_forward_hook(module: nn.Module) -> bool:
    hooks = module._forward_hooks
    return bool(hooks) and not all(_is_idle(hook) for hook in hooks.values())


def has_own_forward(module: nn.Module) -> bool:
    """Whether one was set on the instance."""
    return "forward" in module.__dict__ and SEALED not in module.__dict__


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else, on plain weights."""
    if (
        _has_forward_hook(module)
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or has_own_forward(module)
    ):
        return False
    for parameter in module._parameters.values():
        if parameter is not None and type(parameter) not in PLAIN_TENSORS:
            return False
    return True


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, with repeats, and at a tenth of the cost."""
    return dict(module.named_children()) if LACKING else module._modules


def set_children(module: nn.Module, **children: nn.Module | None) -> None:
    """Past its `__setattr__`."""
    module._modules.update(children)


def leave_out_of_replicas(module: nn.Module, *names: str) -> None:
    """`nn.DataParallel` copies a module's attributes, which would still refer to the original."""
    vars(module).pop("_replicate_for_data_parallel", None)
    if names:
        vars(module)["_replicate_for_data_parallel"] = functools.partial(_replica, module, names)


def _replica(module: nn.Module, names: Iterable[str]) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    for name in (*names, "_replicate_for_data_parallel"):
        vars(replica).pop(name, None)
    return replica


def tables_of(module: nn.Module) -> Iterable[dict[Any, Any]]:
    """The dictionaries that hold its state: attributes, children, weights and hooks."""
    return vars(module), *(getattr(module, name, {}) for name in _REGISTRIES)


class Convertible(nn.Module):
    """A module that has a say in `.to()`, `.half()` and the like, on it or on any parent."""

    def convert(self, tensors: Callable[[], object]) -> None:
        """Call `tensors()` to have the weights and buffers converted."""
        tensors()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        parent: Any = super()
        self.convert(lambda: parent._apply(fn, recurse))
        return self


def replace_conversion(module: nn.Module, check: Callable[[Callable[..., Tensor]], None]) -> None:
    """Make `.to()` and the like call `check(conversion)` on this module, and do nothing else."""

    def apply(fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        check(fn)
        return module

    vars(module)["_apply"] = apply


# Autograd and dispatch

_transforms_active = _essential("_C._are_functorch_transforms_active")
_dispatch_modes = _essential("_C._len_torch_dispatch_stack")
_graph_task = _optional("_C._current_graph_task_id")
_essential("_current_level", forward_ad)


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return not LACKING and (_transforms_active() or forward_ad._current_level >= 0)


def under_dispatch_mode() -> bool:
    return not torch.compiler.is_compiling() and bool(_dispatch_modes())


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is running, if it is running one."""
    task = -1 if _graph_task is None or torch.compiler.is_compiling() else _graph_task()
    return None if task < 0 else task


def has_memory(tensor: Tensor) -> bool:
    """One that `vmap` has batched has none of its own, nor has a sparse or a prepacked one."""
    try:
        return tensor.data_ptr() >= 0
    except RuntimeError:
        return False


def version_of(tensor: Tensor) -> int:
    """A count that rises when the tensor is written in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def is_jagged_in_length(nested: Tensor) -> bool:
    """Whether its second dimension is the one that varies."""
    return getattr(nested, "_ragged_idx", 1) == 1


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor of these values, with the offsets and the cached lengths of another."""
    lengths = {
        f"{end}_seqlen": getattr(nested, f"_maybe_{end}_seqlen", None) for end in ("min", "max")
    }
    return torch.nested.nested_tensor_from_jagged(values, nested.offsets(), **lengths)


# The compiler


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler and of Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


_is_tracing = _optional("jit.is_tracing")


@constant_when_compiled
def is_exporting() -> bool:
    """By torch.export or jit.trace. If traced, `is_exporting` is true under compile in 2.11."""
    return bool(torch.compiler.is_exporting() or (_is_tracing and _is_tracing()))


def is_traced(x: Tensor) -> bool:
    """Whether no branch may depend on its values."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    return is_exporting() or under_transform()


assume: Callable[[bool], None] = _optional("_check") or (lambda condition: None)
"""Tells the compiler a fact about a size that depends on the data. It is checked at run time."""


def register_constant(kind: type) -> None:
    """Let `torch.export` take instances of this class as arguments."""
    if register := _optional("utils._pytree.register_constant"):
        register(kind)


def specialized(number: Any) -> Any:
    """Its value, for which the graph that is being compiled then holds alone."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # it loads SymPy

    return guard_scalar(number)


def unknown_size() -> Any:
    """In a fake operator, a size that depends on the data."""
    context = torch.library.get_ctx()
    allocate, shapes = (
        _optional("_library.fake_impl.allocate_size"),
        _optional("_shape_env", context),
    )
    # Without `fullgraph` the public way refuses, and the graph breaks in every frame above.
    return allocate(shapes) if allocate and shapes else context.new_dynamic_size()


# Operators, each None where this build lacks it

_ONEDNN = bool(torch.backends.mkldnn.is_available())
onednn_linear: Any = _optional("ops.mkldnn._linear_pointwise") if _ONEDNN else None
onednn_pack: Any = _optional("ops.mkldnn._reorder_linear_weight") if _ONEDNN else None
onednn_int8_linear: Any = _optional("ops.onednn.qlinear_pointwise") if _ONEDNN else None
onednn_int8_pack: Any = _optional("ops.onednn.qlinear_prepack") if _ONEDNN else None
flash_forward = _optional("ops.aten._flash_attention_forward")
flash_backward = _optional("ops.aten._flash_attention_backward")
sdpa_flash = _optional("ops.aten._scaled_dot_product_flash_attention")
sdpa_efficient = _optional("ops.aten._scaled_dot_product_efficient_attention")

EXTENSION: str | None = _optional("_C.__file__")
"""The shared library through which torch's native dependencies can be found."""
