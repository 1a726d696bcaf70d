"""The pre-norm Transformer encoder block: fast on padded batches, with its attention in view."""

import importlib
from types import ModuleType

from prenorm.attention import MultiHeadSelfAttention
from prenorm.attribution import relevance, rollout
from prenorm.block import PostNormBlock, TransformerBlock
from prenorm.conversion import from_torch
from prenorm.encoder import Encoder
from prenorm.explanation import Explanation, explain
from prenorm.freezing import Frozen, freeze
from prenorm.parts import Gated, LayerScale, Rotary, StochasticDepth, feed_forward
from prenorm.pooling import pool
from prenorm.route import reference
from prenorm.selection import Select
from prenorm.window import Window

__version__ = "0.1.0"

__all__ = [
    "Encoder",
    "Explanation",
    "Frozen",
    "Gated",
    "LayerScale",
    "MultiHeadSelfAttention",
    "PostNormBlock",
    "Rotary",
    "Select",
    "StochasticDepth",
    "TransformerBlock",
    "Window",
    "explain",
    "feed_forward",
    "freeze",
    "from_torch",
    "pool",
    "reference",
    "relevance",
    "rollout",
]


def __getattr__(name: str) -> ModuleType:
    """`prenorm.plot` and `prenorm.pretrained` need extras, so they load on first use."""
    if name in ("plot", "pretrained"):
        return importlib.import_module(f"prenorm.{name}")
    raise AttributeError(f"module 'prenorm' has no attribute {name!r}")
