"""Joins steps into one Triton kernel, by putting each off until its result is needed."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from prenorm.kernels.cuda import dropout, launch


@dataclass
class Epilogue:
    """The promise of residual + dropout(gelu(x)), each step being optional."""

    x: Tensor
    gelu: bool = False
    dropout_p: float = 0.0
    residual: Tensor | None = None
    result: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return launch.sum_dtype(self.x, self.residual)

    def then_dropout(self, p: float) -> "Epilogue":
        if self.dropout_p or self._closed():
            return Epilogue(self.compute(), dropout_p=p)
        return Epilogue(self.x, self.gelu, p)

    def __add__(self, branch: "Epilogue") -> "Epilogue":
        residual = self.compute()
        if branch._closed() or residual.shape != branch.x.shape:
            return Epilogue(residual + branch.compute())
        return Epilogue(branch.x, branch.gelu, branch.dropout_p, residual)

    def as_sum(self) -> tuple[Tensor, Tensor | None]:
        """Two terms that are still to be added, or the result and None."""
        if self.gelu or self.dropout_p or self.result is not None:
            return self.compute(), None
        return self.x, self.residual

    def compute(self) -> Tensor:
        if self.result is not None:
            return self.result
        if (seed := dropout.draw_seed(self.x, self.dropout_p)) is not None:
            out = dropout.cuda_epilogue(self.x, self.gelu, self.dropout_p, seed, self.residual)
        else:
            out = F.gelu(self.x) if self.gelu else self.x
            out = out if self.residual is None else self.residual + out
        self.result = out
        return out

    def _closed(self) -> bool:
        """Whether no further step can join."""
        return self.residual is not None or self.result is not None
