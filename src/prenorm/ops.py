"""Runs a block's token-wise children: fused where they are stock, and called where they are not."""

import torch
from torch import Tensor, nn

from prenorm.backends.frozen import FrozenLinear
from prenorm.layout import compute_dtype
from prenorm.parts import StochasticDepth
from prenorm.route import Route, may_bypass

_LINEARS = (nn.Linear, FrozenLinear)


def run(module: nn.Module, x: Tensor, route: Route, plus: Tensor | None = None) -> Tensor:
    """module(x), or plus + module(x)."""
    if not may_bypass(module, route):
        x = module(x)
    elif isinstance(module, _LINEARS):
        return _dense(module, x, route, False, 0.0, plus)
    elif isinstance(module, nn.LayerNorm):
        _check_dtype(x, module.weight)
        _, x = route.backend.add_norm(x, None, module)
    elif isinstance(module, nn.Sequential):
        if plus is None or route.obstacle:  # a hook must fire once, on the whole input
            return _run_chain(list(module), x, route, plus)
        return route.backend.branch(
            module, lambda x, plus: _run_chain(list(module), x, route, plus), x, plus
        )
    elif isinstance(module, nn.Dropout):
        return route.backend.finish(x, False, _rate(module), plus)
    elif isinstance(module, StochasticDepth):
        x = module.drop(x, route.layout)
    else:
        x = module(x)
    return x if plus is None else plus + x


def add_norm(x: Tensor, branch: Tensor, norm: nn.Module, route: Route) -> tuple[Tensor, Tensor]:
    """x + branch, and the norm of that sum."""
    if isinstance(norm, nn.LayerNorm) and may_bypass(norm, route):
        return route.backend.add_norm(x, branch, norm)
    x = x + branch
    return x, run(norm, x, route)


def _run_chain(steps: list[nn.Module], x: Tensor, route: Route, plus: Tensor | None) -> Tensor:
    """A linear layer takes in the GELU and the dropout that follow it, and the last one `plus`."""
    while steps:
        step = steps.pop(0)
        if not (isinstance(step, _LINEARS) and may_bypass(step, route)):
            x = run(step, x, route, None if steps else plus)
        else:
            gelu, p = False, 0.0
            if steps and _is_exact_gelu(steps[0]) and may_bypass(steps[0], route):
                gelu = True
                del steps[0]
            if steps and isinstance(steps[0], nn.Dropout) and may_bypass(steps[0], route):
                p = _rate(steps[0])
                del steps[0]
            x = _dense(step, x, route, gelu, p, None if steps else plus)
        if not steps:
            return x
    return x if plus is None else plus + x


def _dense(
    linear: nn.Linear | FrozenLinear,
    x: Tensor,
    route: Route,
    gelu: bool,
    p: float,
    plus: Tensor | None,
) -> Tensor:
    if isinstance(linear, FrozenLinear):
        return linear.dense(x, gelu, plus)  # a frozen module is never in training: p is 0
    return route.backend.dense(x, linear.weight, linear.bias, gelu, p, plus)


def _is_exact_gelu(module: nn.Module) -> bool:
    return isinstance(module, nn.GELU) and module.approximate == "none"


def _rate(dropout: nn.Dropout) -> float:
    return float(dropout.p) if dropout.training else 0.0


def _check_dtype(x: Tensor, weight: Tensor | None) -> None:
    """The norm's own message for this mistake names neither dtype."""
    if weight is None or weight.dtype == x.dtype or compute_dtype(x) != x.dtype:
        return
    if weight.dtype != torch.float32 or x.element_size() != 2:
        raise TypeError(f"x is {x.dtype} and the weights are {weight.dtype}; convert one of them")
