"""Runs a block's token-wise children: fused where they are stock, and called where they are not."""

import torch
from torch import Tensor, nn

from prenorm.layout import compute_dtype
from prenorm.parts import StochasticDepth
from prenorm.route import REFERENCE, Route, may_bypass


def run(module: nn.Module, x: Tensor, route: Route, plus: Tensor | None = None) -> Tensor:
    """module(x), or plus + module(x)."""
    steps = _steps(module, route)[::-1]
    while steps:
        step, stock = steps.pop()
        if not stock:
            x = step(x)
        elif isinstance(step, StochasticDepth):
            x = step.drop(x, route.layout)
        elif isinstance(step, nn.LayerNorm):
            x = _add_layer_norm(x, None, step, route)[1]
        else:
            # Linear, GELU, Dropout and the residual, in this order, are a single operator.
            linear = step if isinstance(step, nn.Linear) else None
            if linear is None:
                steps.append((step, stock))
            gelu = _pop(steps, nn.GELU) is not None
            dropout = _pop(steps, nn.Dropout)
            p = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
            last, plus = (None, plus) if steps else (plus, None)
            if linear is None:
                x = route.backend.finish(x, gelu, p, last)
            else:
                x = route.backend.dense(x, linear.weight, linear.bias, gelu, p, last)
    return x if plus is None else plus + x


def add_norm(x: Tensor, branch: Tensor, norm: nn.Module, route: Route) -> tuple[Tensor, Tensor]:
    """x + branch, and the norm of that sum."""
    if isinstance(norm, nn.LayerNorm) and may_fuse(norm, route):
        return _add_layer_norm(x, branch, norm, route)
    x = x + branch
    return x, run(norm, x, route)


def may_fuse(module: nn.Module, route: Route) -> bool:
    return route.backend is not REFERENCE and may_bypass(module, route)


def _steps(module: nn.Module, route: Route) -> list[tuple[nn.Module, bool]]:
    """The modules to run in turn, each with whether the back end may stand in for it."""
    stock = may_fuse(module, route)
    if stock and isinstance(module, nn.Sequential):
        return [step for child in module for step in _steps(child, route)]
    return [(module, stock and not (isinstance(module, nn.GELU) and module.approximate != "none"))]


def _pop(steps: list[tuple[nn.Module, bool]], kind: type) -> nn.Module | None:
    return steps.pop()[0] if steps and steps[-1][1] and isinstance(steps[-1][0], kind) else None


def _add_layer_norm(
    x: Tensor, branch: Tensor | None, norm: nn.LayerNorm, route: Route
) -> tuple[Tensor, Tensor]:
    weight = norm.weight
    if branch is None and weight is not None and weight.dtype != x.dtype:
        widened = weight.dtype == torch.float32 and x.element_size() == 2
        if not widened and compute_dtype(x) == x.dtype:
            raise TypeError(f"x is {x.dtype} and the weights are {weight.dtype}; convert one")
    return route.backend.add_norm(x, branch, norm)
