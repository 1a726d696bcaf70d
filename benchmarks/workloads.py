"""The shapes that are timed, and their batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import DEVICE
from prenorm import Encoder

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


class Workload(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    real: float | None = 0.4
    """The share of the tokens that are real. None for no mask at all."""
    side: str = "right"
    """Where the padding is: "right", "left" or "holes"."""
    layers: int = 6 if ON_GPU else 2
    dtype: torch.dtype = DTYPE

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} x {self.width}, {self.heads} heads"

    def encoder(self, **options) -> Encoder:
        torch.manual_seed(0)
        sizes = self.layers, self.width, self.heads, 4 * self.width
        return Encoder(*sizes, device=DEVICE, dtype=self.dtype, **options)

    def input(self) -> Tensor:
        return torch.randn(self.batch, self.length, self.width, device=DEVICE, dtype=self.dtype)

    def lengths(self, seed: int) -> Tensor:
        """One full sequence; the others log-normal, and scaled to give the share of real tokens."""
        generator = torch.Generator().manual_seed(seed)
        if self.real is None or self.batch == 1:
            return torch.full((self.batch,), round(self.length * (self.real or 1)))
        draws = (0.55 * torch.randn(self.batch - 1, generator=generator)).exp()
        draws *= (self.real * self.batch - 1) * self.length / draws.sum()
        others = draws.round().clamp(min(2, self.length), self.length).long()
        lengths = torch.cat([torch.tensor([self.length]), others])
        return lengths[torch.randperm(self.batch, generator=generator)]

    def masks(self, count: int = 64) -> list[Tensor | None]:
        """A different mask for each step."""
        if self.real is None:
            return [None]
        masks = [torch.arange(self.length) >= self.lengths(seed)[:, None] for seed in range(count)]
        if self.side == "left":
            masks = [mask.flip(1) for mask in masks]
        if self.side == "holes":
            masks = [mask.gather(1, torch.rand(mask.shape).argsort(1)) for mask in masks]
        return [mask.to(DEVICE) for mask in masks]

    def useful_flops(self, training: bool) -> float:
        """Those of the matmuls on real tokens, averaged over the masks."""
        lengths = torch.stack([self.lengths(seed) for seed in range(64)]).double()
        per_layer = (24 * self.width**2 * lengths + 4 * self.width * lengths**2).sum(1).mean()
        return float(per_layer) * self.layers * (3 if training else 1)


WORKLOADS = {
    "tiny": Workload(2, 16, 256, 8, real=28 / 32),
    "small": Workload(128 if ON_GPU else 32, 128, 256, 8),
    "base": Workload(32 if ON_GPU else 8, 512, 768, 12),
    "long": Workload(8, 2048, 768, 12) if ON_GPU else Workload(8, 1024, 256, 4),
    "vit": Workload(64 if ON_GPU else 8, 197, 768, 12, real=None),
}
SERVED = {  # single requests
    "query": Workload(1, 12, 384, 12, real=None, layers=6),
    "passage": Workload(1, 128, 384, 12, real=None, layers=6),
    "speech": Workload(1, 1500, 384, 6, real=None),
}
