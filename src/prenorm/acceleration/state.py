"""What is known of a trunk between two of its changes."""

from typing import Any, NamedTuple

from torch import nn

from prenorm.kernels.cpu import replay


class Memory(replay.Memory):
    """The recordings of a view, which hold for as long as the whole trunk is unchanged."""

    def __init__(self, whole: nn.Module, sealed: bool, settings: dict[str, Any]) -> None:
        super().__init__(whole, sealed)
        self.settings = settings
        self._kinds: list[Any] = list(set(self._types))  # whose forward may be patched
        self._forwards = [kind.forward for kind in self._kinds]
        self.derived: dict[str, Any] = {}
        """Whatever else holds for that long."""

    def has(self, settings: dict[str, Any]) -> bool:
        try:
            forwards = [kind.forward for kind in self._kinds]
            return self.settings == settings and forwards == self._forwards
        except (RuntimeError, ValueError):  # `==` has met a tensor or an array that was replaced
            return False


class State(NamedTuple):
    """What a look at the trunk has found."""

    refusal: str | None = None
    """Why our blocks cannot run."""
    hook: str | None = None
    """A hook that they could run only on the padded batch."""
    memory: Memory | None = None
