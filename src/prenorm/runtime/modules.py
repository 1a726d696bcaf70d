"""What may be done with the modules inside a block: run them inline, or hand them packed tokens.

To *inline* a module is to compute what it would, on the back end's operators, without calling it.
"""

from typing import TypeVar

from torch import nn

from prenorm.runtime import internals

Class = TypeVar("Class", bound=type)

_INLINED: set[type] = {
    *(nn.Sequential, nn.Identity, nn.Linear, nn.Dropout),
    *(nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.SiLU, nn.ReLU),
}


def inlined(cls: Class) -> Class:
    """Declare that instances of this exact class may be inlined."""
    _INLINED.add(cls)
    return cls


def can_inline(module: nn.Module) -> bool:
    """Whether inlining it can change nothing but the speed."""
    return type(module) in _INLINED and internals.is_untouched(module)


def why_padded(root: nn.Module) -> str | None:
    """Why something inside `root` must see the stream as (B, T, D), if anything must.

    This runs at every call, and a short call takes a millisecond: hence one flat loop.
    """
    parents = [root]
    for parent in parents:
        for child in internals.children_of(parent).values():
            if child is None:
                continue
            if internals.is_watched(child):
                return f"{_name_of(child, root)} has a hook"
            if internals.children_of(child):
                parents.append(child)
    return None


def _name_of(child: nn.Module, root: nn.Module) -> str:
    return next(str(name) for name, module in root.named_modules() if module is child)
