"""What is known of a trunk between two of its changes."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from prenorm.kernels.cpu import replay


class Memory(replay.Memory):
    """The recordings of a view, which hold for as long as the whole trunk is unchanged."""

    def __init__(self, whole: nn.Module, settings: dict[str, Any]) -> None:
        super().__init__(whole)
        self.settings = settings
        self.derived: dict[str, Any] = {}
        """Whatever else holds for that long."""

    def has(self, settings: dict[str, Any]) -> bool:
        try:
            return self.settings == settings
        except (RuntimeError, ValueError):  # `==` has met a tensor or an array that was replaced
            return False


class SnapshotMemory(Memory):
    def _locate(self) -> list[list[Any]]:
        """A snapshot refuses casts, so addresses are enough. That takes a quarter of the time."""
        return [list(map(Tensor.data_ptr, self._weights))]


class State(NamedTuple):
    """What a look at the trunk has found."""

    refusal: str | None = None
    """Why our blocks cannot run."""
    hook: str | None = None
    """A hook that they could run only on the padded batch."""
    memory: Memory | None = None
