"""The pre-norm Transformer encoder block: fast on padded batches, with its attention in view."""

import importlib
import sys
from types import ModuleType

from prenorm.acceleration.installing import accelerate, restore
from prenorm.attention import MultiHeadSelfAttention
from prenorm.biases import ALiBi, RelativeBias
from prenorm.block import PostNormBlock, TransformerBlock
from prenorm.conversion import from_torch
from prenorm.encoder import Encoder
from prenorm.maps.attribution import relevance, rollout
from prenorm.maps.selection import Select
from prenorm.parts import Gated, LayerScale, Rotary, StochasticDepth, feed_forward
from prenorm.pooling import pool
from prenorm.runtime.context import reference
from prenorm.runtime.explanation import Explanation, explain
from prenorm.serving.freezing import Frozen, freeze
from prenorm.window import Window

__version__ = "0.1.0"

__all__ = [
    "ALiBi",
    "Encoder",
    "Explanation",
    "Frozen",
    "Gated",
    "LayerScale",
    "MultiHeadSelfAttention",
    "PostNormBlock",
    "RelativeBias",
    "Rotary",
    "Select",
    "StochasticDepth",
    "TransformerBlock",
    "Window",
    "accelerate",
    "explain",
    "feed_forward",
    "freeze",
    "from_torch",
    "pool",
    "reference",
    "relevance",
    "restore",
    "rollout",
]

# A pickled model that holds a `Select` names it by this path.
sys.modules["prenorm.selection"] = sys.modules[Select.__module__]


def __getattr__(name: str) -> ModuleType:
    """`prenorm.plot` and `prenorm.pretrained` need extras, so they load on first use."""
    if name in ("plot", "pretrained"):
        return importlib.import_module(f"prenorm.{name}")
    raise AttributeError(f"module 'prenorm' has no attribute {name!r}")
