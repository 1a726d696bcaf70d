"""What may be done with the modules inside a block: run them inline, or hand them packed tokens.

To *inline* a module is to compute what it would, on the back end's operators, without calling it.
"""

from typing import TypeVar

from torch import nn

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
            given_tokens = token_wise and (known or name != "attn")  # another attn gets (B, T, D)
            if given_tokens and not known and _mixes_tokens(child):
                return f"{_name_of(child, root)} does not work token by token"
            if internals.children_of(child):
                parents.append((child, given_tokens))
    return None


def _mixes_tokens(module: nn.Module) -> bool:
    """On packed tokens these would run without an error, and take all sequences for one."""
    # DropPath and StochasticDepth, as other libraries write them, draw once for each row.
    per_sequence = type(module).__name__.endswith(("DropPath", "StochasticDepth"))
    return per_sequence or isinstance(module, _MIXERS)


def _name_of(child: nn.Module, root: nn.Module) -> str:
    return next(str(name) for name, module in root.named_modules() if module is child)
