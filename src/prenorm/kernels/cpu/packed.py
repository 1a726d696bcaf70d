"""A linear layer for inference, whose weight is kept as the product's own panels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.kernels.cpu import hardware, memory
from prenorm.kernels.cpu.graph import PADDED, Dense
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.program import Sizes
from prenorm.kernels.cpu.recorder import FLOATS, Promise, Recorder
from prenorm.runtime.modules import inlinable

_OPERANDS = {
    torch.float32: records.FLOAT32,
    torch.bfloat16: records.BFLOAT16,
    torch.int8: records.BYTE,
}


@inlinable
class PackedLinear(nn.Module):
    """A copy of an `nn.Linear` that multiplies in `dtype`, and returns the original's dtype.

    In int8 the weights have a scale for each channel, and the activations one for each token. No
    scale is shared between tokens, so a sequence does not depend on its neighbours.
    """

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        assert hardware.TARGET is not None
        weight, columns = linear.weight.detach().float(), hardware.TARGET.tile_columns
        self.out_features, self.in_features = weight.shape
        self.operands, self.result = _OPERANDS[dtype], linear.weight.dtype
        self.description = f"{str(dtype).removeprefix('torch.')} on prenorm's CPU kernel"
        self.offset = None if linear.bias is None else linear.bias.detach().float().clone()
        scales = []  # for int8, in the two lanes after the depth
        if dtype == torch.int8:
            weight, steps = quantize_rows(weight, hardware.TARGET.sums_int8_exactly)
            scales = [steps[:, None], (128 * weight.sum(1, keepdim=True)).int().view(torch.float32)]
        weight = F.pad(weight.to(dtype), (0, -self.in_features % (4 // dtype.itemsize)))
        lanes = torch.cat([weight.contiguous().view(torch.float32), *scales], dim=1)
        panels = (
            F.pad(lanes, (0, 0, 0, -self.out_features % columns)).unflatten(0, (-1, columns)).mT
        )
        self.panels = memory.empty(panels.shape, torch.float32).copy_(panels).flatten(0, 1)

    @staticmethod
    def supports(linear: nn.Linear, dtype: torch.dtype) -> bool:
        target = hardware.TARGET
        if target is None or linear.weight.dtype not in FLOATS or hardware.has_matrix_units(dtype):
            return False
        has = {torch.bfloat16: target.multiplies_bfloat16, torch.int8: target.multiplies_int8}
        # A longer sum of bytes could overflow 32 bits.
        short = dtype != torch.int8 or linear.in_features < 1 << 16
        return short and has.get(dtype, dtype == torch.float32)

    def record(self, x: Promise, recorder: Recorder) -> Promise:
        result = Promise(x.backend, x.lead, self.out_features, self.result)
        inputs = recorder.use(x), recorder.input(self.panels), recorder.input(self.offset)
        result.rough = self.operands != records.FLOAT32
        return recorder.record(result, Dense(self.operands, packed=True), *inputs, None, None)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,) or not x.is_cpu:
            raise ValueError(
                f"this frozen layer takes (..., {self.in_features}) on the CPU; "
                f"got {(*x.shape,)} on {x.device}"
            )
        rows = Promise(None, PADDED, self.in_features, self.result)
        rows.tensor, recorder = (
            x.to(self.result),
            Recorder(Sizes(1, x.shape[:-1].numel(), None, None)),
        )
        result = self.record(rows, recorder)
        recorder.run()
        assert result.tensor is not None
        return result.tensor.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.description}"


def quantize_rows(weight: Tensor, full_range: bool) -> tuple[Tensor, Tensor]:
    """int8 weights, and the value of one step in each row.

    Args:
        full_range: else they get 7 bits, for a CPU that sums pairs of products in 16 bits.
    """
    steps = weight.abs().amax(1).clamp(min=1e-30) / (127 if full_range else 63)
    return (weight / steps[:, None]).round().to(torch.int8), steps
