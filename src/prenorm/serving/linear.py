"""A snapshot's linear layers: ours where we have a kernel, and else on torch's libraries."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.kernels.cpu import hardware, library
from prenorm.kernels.cpu.packed import PackedLinear, quantize_rows
from prenorm.runtime import internals


def frozen_linear(linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
    """A copy that multiplies in `dtype`, and returns the original's dtype."""
    on_cpu, dtype = linear.weight.is_cpu, dtype if linear.weight.numel() else torch.float32
    if on_cpu and not library.why_unavailable():
        # Where half precision is not multiplied as such, widening the weight once is the fastest.
        widened = dtype.itemsize == 2 and not hardware.has_matrix_units(dtype)
        for operands in (dtype, torch.float32) if widened else (dtype,):
            if PackedLinear.supports(linear, operands):
                return PackedLinear(linear, operands)
    if dtype == torch.int8:
        if not (on_cpu and internals.onednn_int8_pack and internals.onednn_int8_linear):
            raise ValueError(
                f'precision="int8" needs a CPU with AVX2, or a torch with oneDNN; '
                f"this is on {linear.weight.device}"
            )
        return OneDnnInt8(linear)
    prepacks = on_cpu and internals.onednn_pack and internals.onednn_linear
    if prepacks and dtype == torch.bfloat16 and hardware.has_fast_bf16():
        return OneDnnLinear(linear, dtype)
    return FrozenLinear(linear, dtype)


class FrozenLinear(nn.Module):
    """On the stock operator."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.dtype, self.result = dtype, linear.weight.dtype  # of the product, and of the output
        self.description = str(dtype).removeprefix("torch.")
        self.matrix = linear.weight.detach().to(dtype).contiguous()
        self.offset = None if linear.bias is None else linear.bias.detach().to(dtype).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.out_features, dtype=self.result)
        return self.multiply(x.to(self.dtype)).to(self.result)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix, self.offset)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.description}"


class OneDnnLinear(FrozenLinear):
    """The weight in oneDNN's blocked layout, which spares it a reordering at every call."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(linear, dtype)
        self.description += " on oneDNN"
        self.matrix = internals.onednn_pack(self.matrix)

    def multiply(self, x: Tensor) -> Tensor:
        out: Tensor = internals.onednn_linear(x, self.matrix, self.offset, "none", [], "")
        return out


class OneDnnInt8(FrozenLinear):
    """With the scales of `PackedLinear`: one for each channel, and one for each token."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, torch.float32)
        self.description = "int8 on oneDNN"
        integers, self.steps = quantize_rows(self.matrix, _onednn_sums_exactly())
        self.matrix = internals.onednn_int8_pack(integers, None)

    def multiply(self, x: Tensor) -> Tensor:
        steps = x.abs().amax(-1, keepdim=True).clamp_(min=1e-35).div_(127)
        # Adding 2^23 rounds a float32 to an integer, which then stands in its lowest bits. This is
        # several times faster than a cast. 128 is the zero point.
        integers = (x / steps).add_(2.0**23 + 128).view(torch.int32).to(torch.uint8)
        out = _int8_product(integers, self.matrix, self.steps).mul_(steps)
        return out if self.offset is None else out.add_(self.offset)


def _int8_product(x: Tensor, packed: Tensor, steps: Tensor) -> Tensor:
    """(x - 128) (steps * weight)^T."""
    activations, weight = (x, 1.0, 128), (packed, steps, torch.zeros_like(steps, dtype=torch.long))
    unscaled = 1.0, 0, torch.float32
    no_epilogue: tuple[str, list[float], str] = "none", [], ""
    out: Tensor = internals.onednn_int8_linear(*activations, *weight, None, *unscaled, *no_epilogue)
    return out


@functools.cache
def _onednn_sums_exactly() -> bool:
    """Tried, as oneDNN can be told to leave instructions unused that the CPU has."""
    with torch.device("cpu"):
        weight = internals.onednn_int8_pack(torch.full((16, 64), 127, dtype=torch.int8), None)
        x, steps = torch.full((16, 64), 255, dtype=torch.uint8), torch.ones(16, dtype=torch.float32)
    return bool((_int8_product(x, weight, steps) == 64 * 127 * 127).all())
