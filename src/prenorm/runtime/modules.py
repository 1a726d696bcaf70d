"""What may be done with the modules inside a block: run them inline, or hand them packed tokens.

To *inline* a module is to compute what it would, on the back end's operators, without calling it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from prenorm.runtime import internals

Class = TypeVar("Class", bound=type)

_INLINABLE: set[type] = {
    *(nn.Sequential, nn.Identity, nn.Linear, nn.Dropout),
    *(nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.SiLU, nn.ReLU),
}
_MIXERS = (
    *(nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.RNNBase, nn.MultiheadAttention),
    *(nn.AvgPool1d, nn.MaxPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d, nn.Dropout1d),
    *(nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.GroupNorm),
)


class Runner:
    """Runs the steps of a `Composite` on plain tensors. `Call` runs them on a back end."""

    def __call__(self, module: nn.Module | None, x: Any) -> Any:
        return x if module is None else module(x)

    def multiply(self, x: Any, y: Any) -> Any:
        return x * y

    def combine(self, function: Callable[..., Tensor], *inputs: Any, **options: Any) -> Any:
        """A function of torch's that works token by token."""
        return function(*inputs, **options)


class Composite(nn.Module):
    """A token-wise module that is written as steps, so that each of them can be inlined."""

    def compute(self, x: Any, call: Runner) -> Any:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Any:
        return self.compute(x, Runner())


@internals.constant_when_compiled
def qualified_name(kind: type) -> str:
    """By this, a class of another library is known without importing that."""
    return f"{kind.__module__}.{kind.__name__}"


def inlinable(cls: Class) -> Class:
    """Declare that instances of this exact class may be inlined."""
    _INLINABLE.add(cls)
    return cls


def can_inline(module: nn.Module) -> bool:
    """Whether inlining it can change nothing but the speed."""
    return type(module) in _INLINABLE and internals.is_untouched(module)


def why_padded(root: nn.Module) -> str | None:
    """Why something inside `root` must see the stream as (B, T, D), if anything must.

    This runs at every call, and a short call takes a millisecond: hence one flat loop.
    """
    parents = [(root, True)]
    for parent, token_wise in parents:
        for name, child in internals.children_of(parent).items():
            if child is None:
                continue
            if internals.is_watched(child):
                return f"{_name_of(child, root)} has a hook"
            known = type(child) in _INLINABLE
            # Another attn gets (B, T, D). A view's layer is not called, and has its own survey.
            given_tokens = token_wise and (known or name != "attn") and not _is_viewed(parent, name)
            if given_tokens and not known and _mixes_tokens(child):
                return f"{_name_of(child, root)} does not work token by token"
            if internals.children_of(child):
                parents.append((child, given_tokens))
    return None


def _is_viewed(parent: nn.Module, name: str) -> bool:
    return name == "layer" and type(parent) in _INLINABLE and not isinstance(parent, nn.Sequential)


def _mixes_tokens(module: nn.Module) -> bool:
    """On packed tokens these would run without an error, and take all sequences for one."""
    # DropPath and StochasticDepth, as other libraries write them, draw once for each row.
    per_sequence = type(module).__name__.endswith(("DropPath", "StochasticDepth"))
    return per_sequence or isinstance(module, _MIXERS)


def _name_of(child: nn.Module, root: nn.Module) -> str:
    return next(str(name) for name, module in root.named_modules() if module is child)
