"""BERT's embeddings, norm(word + segment + position), in few operators and on real tokens alone."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.acceleration.survey import package_of
from prenorm.runtime import internals

_RUN = 256  # tokens. Their sums stay in the L2 cache: on Zen 5, twice as fast as all at once.
_CHILDREN = {
    **dict.fromkeys(["word_embeddings", "position_embeddings"], nn.Embedding),
    **{"token_type_embeddings": nn.Embedding, "LayerNorm": nn.LayerNorm, "dropout": nn.Dropout},
}


class Summed:
    """Holds the tensors and the settings of an embeddings module, and so only until it changes."""

    def __init__(self, module: Any) -> None:
        self.words, self.places = (
            _lookup(module.word_embeddings),
            _lookup(module.position_embeddings),
        )
        segments = getattr(module, "token_type_embeddings", None)
        self.segments = None if segments is None else _lookup(segments)
        norm, dropout = module.LayerNorm, module.dropout
        self.norm = norm.normalized_shape, norm.weight, norm.bias, norm.eps
        self.dropout = dropout.p if dropout.training else 0.0
        self.module, self.position_ids = module, module.position_ids

    @classmethod
    def of(cls, module: nn.Module, package: str) -> Self | None:
        """None unless the module and its children are as the family builds them."""
        children = internals.children_of(module)
        plain = (
            package_of(type(module)) == package
            and all(type(child) is _CHILDREN.get(name) for name, child in children.items())
            and _CHILDREN.keys() - children.keys() <= {"token_type_embeddings"}
            and all(map(internals.is_untouched, module.modules()))
            and all(getattr(child, "max_norm", None) is None for child in children.values())
            and not any(getattr(child, "scale_grad_by_freq", False) for child in children.values())
        )
        return cls(module) if plain else None

    def positions(self, ids: Tensor) -> Tensor:
        positions: Tensor = self.position_ids[:, : ids.shape[1]]
        return positions

    def embed(self, ids: Tensor, segments: Tensor | None, skipped: Tensor | None) -> Tensor:
        """(B, T) -> (B, T, D), with arbitrary values where `skipped` is True."""
        positions, shape = self.positions(ids), ids.shape
        if self.segments and segments is None:
            segments = self.module.token_type_ids[0, positions]
        if skipped is None or not ids.is_cpu:  # an accelerator would have to wait for the count
            return self._sum(ids, segments, positions)
        real, out = skipped.logical_not().flatten().nonzero()[:, 0], None
        # With gradients, each run would have a gradient as large as the whole vocabulary.
        for run in (real,) if torch.is_grad_enabled() else real.split(_RUN):
            kinds = None if segments is None else segments.expand(shape).take(run)
            x = self._sum(ids.take(run), kinds, positions.expand(shape).take(run))
            out = x.new_empty(shape.numel(), x.shape[1]) if out is None else out
            out.index_copy_(0, run, x)
        assert out is not None
        return out.view(*shape, -1)

    def _sum(self, ids: Tensor, segments: Any, positions: Tensor) -> Tensor:
        x = self.words(ids)
        if self.segments:
            x += self.segments(segments)
        x += self.places(positions)
        x = torch.layer_norm(x, *self.norm)
        return F.dropout(x, self.dropout) if self.dropout else x


class SummedFromIds(Summed):
    """RoBERTa's and MPNet's, which count the tokens whose id is not the padding's."""

    def positions(self, ids: Tensor) -> Tensor:
        pad = self.module.padding_idx
        counts: Tensor = ids != pad
        positions: Tensor = counts.cumsum(1).mul_(counts).add_(pad)
        return positions


def _lookup(table: nn.Embedding) -> Callable[[Tensor], Tensor]:
    weight, sparse = table.weight, table.sparse
    pad = -1 if table.padding_idx is None else table.padding_idx
    return lambda ids: torch.embedding(weight, ids, pad, False, sparse)
