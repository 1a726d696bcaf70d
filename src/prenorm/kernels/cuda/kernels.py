"""The two CUDA kernels for attention: what each refuses, and how it is called."""

import torch
from torch import Tensor

from prenorm.kernels import reference
from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.cuda import dropout, flash, tiles
from prenorm.kernels.cuda.attention import cuda_attention
from prenorm.kernels.cuda.layout import CudaLayout
from prenorm.kernels.cuda.maps import cuda_maps
from prenorm.runtime.layout import Layout
from prenorm.window import Window


class Triton(Kernel):
    name = "Triton attention"
    options = ("window", "dropout_p", "maps")

    def refuses(self, attention: AttentionSpec, layout: Layout) -> str | None:
        if layout.is_empty():
            return "takes no empty batch"
        if attention.head_size > tiles.LARGEST_HEAD:
            return f"takes heads of at most {tiles.LARGEST_HEAD}"
        return super().refuses(attention, layout)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        assert isinstance(layout, CudaLayout)
        queries, keys, values = q.flatten(0, -3), layout.key_rows(k), layout.key_rows(v)
        geometry = layout.geometry(attention.window)
        out, lse = self.attend(queries, keys, values, attention, layout)
        if attention.whole_maps:
            return out.view(q.shape), cuda_maps(queries, keys, lse.detach(), *geometry)
        return out.view(q.shape), reference.chosen_maps(q, k, attention, layout)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: CudaLayout
    ) -> tuple[Tensor, Tensor]:
        """(rows, H, d) thrice -> the output, and the log-sum-exp of each query's scores."""
        p = attention.dropout_p or 0.0
        return cuda_attention(
            q, k, v, dropout.draw_seed(q, p), p, *layout.geometry(attention.window)
        )


class Flash(Triton):
    """PyTorch's flash attention for the output, and the Triton kernel for the maps."""

    name = "flash attention"

    def refuses(self, attention: AttentionSpec, layout: Layout) -> str | None:
        assert isinstance(layout, CudaLayout)
        window, p, size = attention.window, attention.dropout_p, attention.head_size
        if not (flash.AVAILABLE and flash.enabled()):
            return "is switched off, or not in this build of torch"
        if attention.dtype not in (torch.float16, torch.bfloat16):
            return "needs float16 or bf16"
        if size % 8 or size > 192:  # above it, the backward needs more shared memory than some have
            return "needs a head size that is a multiple of 8, up to 192"
        if layout.keys.starts is None or layout.batch >= 1 << 16:  # an axis of its grid
            return "needs packed keys, and fewer than 65,536 sequences"
        if layout.queries.starts is None:
            return "cannot skip the padded queries of a padded stream"
        # It measures a window in rows, not in positions. Only "no later token" is the same in both.
        aligned = layout.packed or layout.mask is None
        if window is not None and not (aligned and window == Window.causal()):
            return "has no window but a causal one on packed tokens"
        # It draws for itself. Inside our operator, a compiled checkpoint would not replay that.
        if p and (torch.compiler.is_compiling() or not 0 < flash.rate(p) < 1):
            return "has no dropout when compiled, or at this rate"
        return super().refuses(attention, layout)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: CudaLayout
    ) -> tuple[Tensor, Tensor]:
        queries, keys = layout.queries.starts, layout.keys.starts
        assert queries is not None and keys is not None
        p, causal = attention.dropout_p or 0.0, attention.window is not None
        return flash.cuda_flash(q, k, v, queries, keys, layout.length, p, causal)[:2]
