"""The CUDA back end: flash attention, and Triton kernels around it. Importing it loads Triton."""

import torch
from torch import Tensor, nn

from prenorm.kernels.backend import Backend, Stream, is_small
from prenorm.kernels.cuda import launch
from prenorm.kernels.cuda.fusing import Epilogue
from prenorm.kernels.cuda.kernels import Flash, Triton
from prenorm.kernels.cuda.layout import CudaLayout
from prenorm.kernels.cuda.norm import cuda_add_norm
from prenorm.runtime.layout import Layout


class Cuda(Backend):
    """On small inputs the host sets the pace, and Triton's launches cost more than they save."""

    name = "cuda"
    kernels = (Flash(), Triton(), *Backend.kernels)

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(CudaLayout.of(layout, device), device)

    def stream(self, x: Tensor) -> Epilogue:
        return Epilogue(x)

    def materialize(self, x: Stream) -> Tensor:
        return x.compute() if isinstance(x, Epilogue) else super().materialize(x)

    def run(self, module: nn.Module, x: Stream) -> Stream:
        promise = x if isinstance(x, Epilogue) else Epilogue(super().materialize(x))
        large, width = not is_small(promise.x), promise.x.shape[-1]
        if large and isinstance(module, nn.GELU) and module.approximate == "none":
            return Epilogue(promise.compute(), gelu=True)
        if large and isinstance(module, nn.Dropout):
            return promise.then_dropout(float(module.p) if module.training else 0.0)
        fits = large and width <= launch.WIDEST
        if fits and isinstance(module, nn.LayerNorm) and module.normalized_shape == (width,):
            return Epilogue(self._norm(module, promise))
        return Epilogue(self.materialize(super().run(module, x)))

    def _norm(self, norm: nn.LayerNorm, promise: Epilogue) -> Tensor:
        """With the addition before it, where that is all that is still to be done."""
        x, residual = promise.as_sum()
        widen = torch.is_autocast_enabled("cuda")  # which runs a LayerNorm in float32
        total, out = cuda_add_norm(x, residual, norm.weight, norm.bias, norm.eps, widen)
        if residual is not None:
            promise.result = total
        return out
