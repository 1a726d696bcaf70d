"""Parts that add to the attention scores by the distance from the query to the key.

Each turns (n,) distances, the key's position less the query's, into (heads, n) biases.
"""

import math

import torch
from torch import Tensor, nn

from prenorm.parts import Device
from prenorm.runtime.checks import check_sizes


class ALiBi(nn.Module):
    """-slope * |distance| (Press, Smith and Lewis, 2022), to the left and to the right alike.

    For H = 2^n heads the slopes are 2^(-8 h / H), for h from 1 to H. Any further heads take
    every other slope of twice as many heads.
    """

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads)
        self.num_heads = num_heads

    def forward(self, distances: Tensor) -> Tensor:
        dtype = torch.promote_types(distances.dtype, torch.float32)
        power = 1 << int(math.log2(self.num_heads))
        heads = torch.arange(1, self.num_heads + 1, dtype=dtype, device=distances.device)
        steps = torch.where(heads <= power, heads, heads - power - 0.5)
        slopes: Tensor = 2 ** (-8 * steps / power)
        return -slopes[:, None] * distances.abs()

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}"


class RelativeBias(nn.Module):
    """A learned bias for each head and bucket of distances, as in T5 and MPNet.

    Half of the buckets are for keys after the query. On each side, half hold one distance each,
    and the rest widen geometrically up to `max_distance`; the last holds all beyond it.
    `weight` is (buckets, heads), as those models store it.
    """

    def __init__(
        self,
        num_heads: int,
        buckets: int = 32,
        max_distance: int = 128,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads, buckets=buckets, max_distance=max_distance)
        if buckets < 4 or max_distance <= buckets // 4:
            raise ValueError(
                "RelativeBias needs at least 4 buckets, and a max_distance of more than a quarter "
                f"of them; got {buckets} and {max_distance}"
            )
        self.num_heads, self.buckets, self.max_distance = num_heads, buckets, max_distance
        self.weight = nn.Parameter(torch.empty(buckets, num_heads, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, distances: Tensor) -> Tensor:
        side, exact, size = self.buckets // 2, self.buckets // 4, distances.abs().long()
        # In float32 whatever the model's dtype, so that no distance changes its bucket with that.
        share = (size.clamp(min=exact).float() / exact).log() / math.log(self.max_distance / exact)
        wide = (exact + (share * (side - exact)).long()).clamp(max=side - 1)
        buckets = torch.where(size < exact, size, wide) + side * (distances > 0)
        precise = torch.promote_types(self.weight.dtype, torch.float32)  # for the gradient's sums
        return self.weight.to(precise).index_select(0, buckets).T

    def extra_repr(self) -> str:
        sizes = f"buckets={self.buckets}, max_distance={self.max_distance}"
        return f"num_heads={self.num_heads}, {sizes}"
