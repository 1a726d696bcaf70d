"""What the table of a family holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from prenorm.block import Block
from prenorm.pretrained.heads import Step
from prenorm.window import Window


class Rope(NamedTuple):
    base: float
    buffer: str
    """Where the trunk keeps the frequencies. A checkpoint's own may be rounded."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one configuration of a `transformers` model maps onto our blocks.

    The *trunk* is the part of that model that runs from the embeddings to the final norm.
    """

    block: type[Block]
    embed: Callable[..., tuple[Tensor, Tensor | None]]
    """(trunk, **inputs) -> (B, T, D) and the padding mask. Its keywords are the model's inputs."""
    trunk: str = ""
    """Its name in the base model, if it is only a part of that."""
    layers: str
    final_norm: str | None = None
    parts: Mapping[str, str]
    """Each child of our block that has weights: the children of their layer, stacked in order."""
    activation: str
    gated: bool = False
    attention_dropout: float
    """On the probabilities."""
    output_dropout: float
    """After the attention."""
    activation_dropout: float = 0.0
    ffn_dropout: float
    """After the feed-forward."""
    drop_path: float | None = None
    """A rate, zero too, means that each branch ends in layer scale and stochastic depth instead."""
    ropes: Mapping[int, Rope] = field(default_factory=dict)
    windows: Mapping[int, Window] = field(default_factory=dict)
    heads: Mapping[str, tuple[Step, ...]]
    """By the end of the class's name. The first classifier is the one that `num_labels` makes."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Settings of which we implement these values alone."""

    def trunk_of(self, model: Any) -> nn.Module:
        base: nn.Module = model.base_model
        return getattr(base, self.trunk, base)

    @property
    def replaced(self) -> list[str]:
        """The children of the trunk that our encoder stands in for."""
        return [self.layers, self.final_norm] if self.final_norm else [self.layers]
