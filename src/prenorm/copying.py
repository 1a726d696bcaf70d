"""A copy of a model for `freeze` and `from_torch`, where `deepcopy` alone fails or misleads."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from prenorm.runtime.internals import hooks_of

Module = TypeVar("Module", bound=nn.Module)


def copy_of(model: Module) -> Module:
    """`deepcopy`, but it takes pruned layers, and hooks still report to their owners."""
    modules = list(model.modules())
    inside = set(map(id, modules))
    copied: dict[int, Any] = {}
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # which `deepcopy` refuses
                copied[id(value)] = value.detach().clone()
        for hook in hooks_of(module):
            if id(getattr(hook, "__self__", hook)) not in inside:
                copied[id(hook)] = hook
    return copy.deepcopy(model, copied)
