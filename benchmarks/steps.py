"""Turns models into steps to time, once their outputs have been found to agree."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from benchmarks.timing import Step
from benchmarks.workloads import Workload

Model = Callable[[Tensor, Tensor | None], tuple]  # (x, mask) -> (output, maps or None)


class Ours(nn.Module):
    """An encoder, or its blocks called one by one, with `need_weights` fixed."""

    def __init__(self, encoder: nn.Module, need_weights=False, *, one_by_one: bool = False) -> None:
        super().__init__()
        self.encoder, self.need_weights, self.one_by_one = encoder, need_weights, one_by_one
        self.training = encoder.training

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple:
        if not self.one_by_one:
            return self.encoder(x, mask, need_weights=self.need_weights)
        maps = []
        for block in self.encoder.blocks:
            x, weights = block(x, mask, need_weights=self.need_weights)
            maps.append(weights)
        return self.encoder.norm(x), maps if self.need_weights else None


def steps_for(models: Mapping[str, Model], work: Workload, training: bool) -> dict[str, Step]:
    """Inference, or a forward and a backward pass. The mask changes from step to step."""
    x, grad, masks = work.input().requires_grad_(training), work.input(), work.masks()

    def step_for(model: Model) -> Step:
        def infer(number: int) -> None:
            with torch.no_grad():
                model(x, masks[number % len(masks)])

        def train(number: int) -> None:
            out, _maps = model(x, masks[number % len(masks)])
            torch.autograd.grad(out, leaves, grad)

        leaves = [x, *(p for p in model.parameters() if p.requires_grad)] if training else []
        return train if training else infer

    return {name: step_for(model) for name, model in models.items()}


@torch.no_grad()
def check_agreement(models: Mapping[str, Model], work: Workload, tolerance: float | None = None):
    """Raise unless all models, in eval mode, give the first one's results at real tokens."""
    tolerance = tolerance or (1e-4 if work.dtype.itemsize >= 4 else 3e-2)
    x, mask = work.input(), work.masks(1)[0]
    real = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device) if mask is None else ~mask
    expected = None
    for name, model in models.items():
        out, maps = model(x, mask)
        got = [out[real], *(layer.transpose(1, 2)[real] for layer in maps or [])]
        expected = expected or got
        for ours, theirs in zip(got, expected, strict=True):
            error = float((ours - theirs).float().norm() / theirs.float().norm())
            if not error < tolerance:
                raise AssertionError(f"{name} is off by {error:.1e} on {work}")
