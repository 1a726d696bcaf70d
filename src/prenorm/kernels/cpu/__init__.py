"""The CPU back end. Each operator leaves work that is too small for it to the stock one."""

from torch import Tensor, nn

from prenorm.kernels import reference
from prenorm.kernels.attention import Attention, Kernel
from prenorm.kernels.backend import Backend, Stream
from prenorm.kernels.cpu import dropout, matmul
from prenorm.kernels.cpu.attention import tiled_attention
from prenorm.runtime.layout import Layout, compute_dtype


class Tiles(Kernel):
    name = "tiles of real tokens"
    options = ("window", "dropout_p", "maps")

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        window, p, whole = attention.window, attention.dropout_p or 0.0, attention.whole_maps
        before, after = (window.before, window.after) if window else (None, None)
        out, maps = tiled_attention(
            q, k, v, layout.mask, dropout.draw_seed(p), layout.skip_padding, before, after, p, whole
        )
        return out, maps if whole else reference.chosen_maps(q, k, attention, layout)


class Cpu(Backend):
    name = "cpu"
    matmul = "oneDNN where it is the faster"
    kernels = (Tiles(), *Backend.kernels)

    @staticmethod
    def worth_finding_tokens(x: Tensor, may_pack: bool) -> bool:
        return may_pack

    def run(self, module: nn.Module, x: Stream) -> Stream:
        x = self.tensor(x)
        if isinstance(module, nn.Linear) and compute_dtype(x) == x.dtype == module.weight.dtype:
            return matmul.linear(x, module.weight, module.bias)
        if isinstance(module, nn.Dropout) and module.training and (p := float(module.p)):
            return dropout.finish(x, False, p, dropout.draw_seed(p), None)[0]
        return super().run(module, x)
