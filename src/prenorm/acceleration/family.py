"""What the table of a family holds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from prenorm.window import Window

Step = str | Callable[[Any], nn.Module | None]
"""The path from a layer to a module, an activation function or a dropout rate. Or a function that
makes a module from the layer, for a step that the layer writes in its forward."""
Steps = tuple[Step, ...]


class Family:
    """Where the parts of our blocks are in a model. A subclass is the table of one family.

    The *trunk* is the module whose forward is replaced. All is read from it anew at each call.
    """

    # Paths from the trunk
    layers: str
    final_norm: str | None = None
    layerdrop: str | None = None
    """The rate at which whole layers are left out in training."""
    read_only: tuple[str, ...] = ()
    """Modules whose tensors we read, and which we never call."""

    # Paths from a layer
    attention: str
    qkv: Steps
    """One projection for all three, or one for each."""
    q_norm: str | None = None
    k_norm: str | None = None
    out: Steps
    """From the heads' outputs to the sum."""
    norm1: str
    norm2: str
    ffn: Steps
    up: str | None = None
    """In a gated feed-forward, the layer whose output multiplies that of the activation."""
    wrapped: tuple[str, ...] = ()
    """The modules that a step of the second kind calls."""
    off: tuple[str, ...] = ()
    """Settings that we lack: each must be false or None."""

    # Attributes of a layer's attention
    head_size = "head_dim"
    scale = "scaling"
    dropout = "dropout"

    pre_norm = True
    clamps_float16 = False
    """Whether a layer keeps its float16 output finite."""

    def layers_of(self, trunk: Any) -> Sequence[Any]:
        return list(find(trunk, self.layers))

    def settings_of(self, trunk: Any) -> dict[str, Any]:
        """A copy of those that are kept outside its modules."""
        return {}

    def refuses(self, trunk: Any) -> str | None:
        """A setting of the whole trunk that we lack."""
        return None

    def is_pre_norm(self, layer: Any) -> bool:
        return self.pre_norm

    def head_size_of(self, attention: Any) -> int:
        return int(getattr(attention, self.head_size))

    def scale_of(self, trunk: Any, attention: Any) -> float | None:
        """The factor on the scores. None stands for the usual one."""
        return float(getattr(attention, self.scale))

    def dropout_of(self, attention: Any) -> float:
        """The rate on the probabilities, in the attention's present mode."""
        rate = getattr(attention, self.dropout)
        return float(getattr(rate, "p", rate)) if attention.training else 0.0

    def rotary_of(self, trunk: Any, layer: Any) -> nn.Module | None:
        return None

    def position_bias_of(self, trunk: Any) -> nn.Module | None:
        return None

    def window_of(self, trunk: Any, layer: Any, number: int) -> Window | None:
        return None


def find(root: Any, path: str) -> Any:
    for name in path.split("."):
        root = getattr(root, name)
    return root
