"""Linear layers for inference, which keep their weight in the form that is fastest to multiply."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.kernels.cpu import hardware, matmul, memory
from prenorm.runtime import internals
from prenorm.serving.guards import refuse_gradients

_WORTH_A_CALL = 1 << 20  # multiply-adds; measured on two cores of a Zen 4


class FrozenLinear(nn.Module):
    """A copy of an `nn.Linear` that multiplies in `dtype`, on the stock operator."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.dtype, self.result = dtype, linear.weight.dtype  # of the product, and of the output
        self.description = str(dtype).removeprefix("torch.")
        self.matrix = linear.weight.detach().to(dtype).contiguous()
        self.offset = None if linear.bias is None else linear.bias.detach().to(dtype).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return self.dense(x, False, None)

    def dense(self, x: Tensor, gelu: bool, plus: Tensor | None) -> Tensor:
        """plus + gelu(x weight^T + bias), each step but the product being optional."""
        refuse_gradients(x)
        if x.dtype == self.dtype == self.result and (plus is None or plus.dtype == x.dtype):
            return self.multiply(x, gelu, plus)
        out = self.multiply(x.to(self.dtype), gelu, None)
        if plus is None:
            return out.to(self.result)
        return (plus + out).to(torch.promote_types(plus.dtype, self.result))

    def multiply(self, x: Tensor, gelu: bool, plus: Tensor | None) -> Tensor:
        """`dense`, with everything in `self.dtype`."""
        out = F.linear(x, self.matrix, self.offset)
        out = F.gelu(out) if gelu else out
        return out if plus is None else out.add_(plus)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.description}"


class PrepackedLinear(FrozenLinear):
    """The weight in oneDNN's blocked layout, which spares it a reordering at every call."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(linear, dtype)
        self.description += ", prepacked for oneDNN"
        self.packed = internals.onednn_pack(self.matrix)
        # The stock operator is the faster on a small product, for which oneDNN's call costs too
        # much; and with AVX2 alone, from a few hundred rows on (173 to 150 GFLOP/s on a Zen 3).
        avx2 = hardware.has_any("avx2") and not hardware.has_any("avx512_f")
        weights = self.matrix.numel()
        least = 1 if 8 * weights >= _WORTH_A_CALL else _WORTH_A_CALL // weights
        self.rows = range(least, 256 if avx2 else sys.maxsize)
        if self.rows == range(1, sys.maxsize):
            del self.matrix

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not (internals.onednn_pack and internals.onednn_linear):
            return False
        return dtype == torch.float32 or (dtype == torch.bfloat16 and hardware.has_fast_bf16())

    def multiply(self, x: Tensor, gelu: bool, plus: Tensor | None) -> Tensor:
        rows = x.numel() // self.in_features
        if rows in self.rows:
            return matmul.onednn(x, self.packed, self.offset, gelu, plus)
        if not rows:
            return x.new_empty(*x.shape[:-1], self.out_features)
        return super().multiply(x, gelu, plus)


class Int8Linear(FrozenLinear):
    """int8 weights with a scale for each channel; activations with a scale for each token.

    No scale is shared between tokens, so a sequence does not depend on its neighbours.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, torch.float32)
        self.description = "int8 on oneDNN"
        # Without VNNI, pairs of products are summed in 16 bits, and 8-bit weights would overflow.
        steps = self.matrix.abs().amax(1).clamp(min=1e-30) / (
            127 if hardware.has_fast_int8() else 63
        )
        integers = (self.matrix / steps[:, None]).round().to(torch.int8)
        self.scales = steps / 127  # with the constant part of the activations' scale
        self.packed = internals.onednn_int8_pack(integers, None)
        self.zero_points = torch.zeros(self.out_features, dtype=torch.long, device="cpu")
        # Adding 2^23 rounds a float32 to an integer, which then stands in its lowest bits. This is
        # several times faster than a cast. 128 is the zero point.
        self.shift = steps.new_tensor(2.0**23 + 128)
        del self.matrix

    @staticmethod
    def supported() -> bool:
        return bool(internals.onednn_int8_pack and internals.onednn_int8_linear)

    def multiply(self, x: Tensor, gelu: bool, plus: Tensor | None) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.out_features)
        return matmul.in_pieces(
            lambda x, plus: self._at_once(x, gelu, plus), x, plus, self.out_features
        )

    def _at_once(self, x: Tensor, gelu: bool, plus: Tensor | None) -> Tensor:
        scratch = torch.abs(x, out=memory.empty(x.shape, x.dtype))
        largest = scratch.amax(-1, keepdim=True)
        # A row of zeros gives arbitrary integers, and its scale of 0 makes them zeros again.
        torch.addcdiv(self.shift, x, largest, value=127, out=scratch)
        integers = scratch.view(torch.int32).to(torch.uint8)
        weight = self.packed, self.scales, self.zero_points
        out: Tensor = internals.onednn_int8_linear.default(
            integers, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        if self.offset is None:
            out.mul_(largest)
        else:
            torch.addcmul(self.offset, out, largest, out=out)
        if gelu:
            torch.ops.aten.gelu_.default(out)
        return out if plus is None else out.add_(plus)
