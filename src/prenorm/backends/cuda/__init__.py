"""The CUDA back end: flash attention, and Triton kernels around it. Importing it loads Triton."""

import torch
from torch import Tensor, nn

from prenorm.backends import stock
from prenorm.backends.cuda import dropout, flash, launch, tiles
from prenorm.backends.cuda.attention import cuda_attention
from prenorm.backends.cuda.layout import CudaLayout, lay_out
from prenorm.backends.cuda.maps import cuda_maps
from prenorm.backends.cuda.norm import cuda_add_norm
from prenorm.backends.stock import Backend, is_below
from prenorm.layout import Layout, compute_dtype
from prenorm.window import Window


class Cuda(Backend):
    name = "cuda"

    def layout(self, x: Tensor, mask: Tensor | None, skip_padding: bool, may_pack: bool) -> Layout:
        if not x.numel():
            return Layout(x.shape[0], x.shape[1], mask, skip_padding)
        # Keys are worth packing whenever the stream would be, so ask as if padding were skipped.
        index = super().layout(x, mask, True, may_pack).index
        if index is not None and is_below(x.shape[0] * x.shape[1] - index.shape[0], 1):
            mask = index = None
        return lay_out(x, mask, skip_padding, index)

    def describe(self, x: Tensor, layout: Layout, heads: int) -> dict[str, str]:
        operators, size = super().describe(x, layout, heads), x.shape[2] // heads
        if not isinstance(layout, CudaLayout) or size > tiles.LARGEST_HEAD:
            return operators
        if flash.takes(layout, size, compute_dtype(x), None, 0.0):
            return operators | {"attention": "flash; Triton in a local window"}
        return operators | {"attention": "Triton"}

    def finish(self, x: Tensor, gelu: bool, p: float, plus: Tensor | None) -> Tensor:
        # Without dropout, a block asks for one step at a time, and there is nothing to fuse.
        seed = dropout.draw_seed(x, p) if _fusable(x, plus) else None
        if seed is None:
            return super().finish(x, gelu, p, plus)
        return dropout.cuda_finish(x, gelu, p, seed, plus)

    def add_norm(
        self, x: Tensor, branch: Tensor | None, norm: nn.LayerNorm
    ) -> tuple[Tensor, Tensor]:
        width = x.shape[-1]
        if not _fusable(x, branch) or norm.normalized_shape != (width,) or width > launch.WIDEST:
            return super().add_norm(x, branch, norm)
        widen = torch.is_autocast_enabled("cuda")  # which runs a LayerNorm in float32
        total, out = cuda_add_norm(x, branch, norm.weight, norm.bias, norm.eps, widen)
        return x if branch is None else total, out

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
        window: Window | None,
        p: float,
        need_maps: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if not isinstance(layout, CudaLayout) or q.shape[-1] > tiles.LARGEST_HEAD:
            return super().attention(q, k, v, layout, window, p, need_maps)
        if layout.index is not None and k.dim() == 4:  # from a `qkv` that had to be called whole
            k, v = layout.pack(k), layout.pack(v)
        # A replaced `rotary` may hand back float32 under autocast.
        shape, dtype = q.shape, compute_dtype(v)
        q, k, v = (x.flatten(0, -3).to(dtype) for x in (q, k, v))
        queries, keys = layout.queries, layout.keys
        before, after = (window.before, window.after) if window else (None, None)
        geometry = *queries[:2], *keys[:2], layout.batch, layout.length, before, after
        if flash.takes(layout, shape[-1], dtype, window, p):
            assert queries.starts is not None and keys.starts is not None
            out, lse, _ = flash.cuda_flash(
                q, k, v, queries.starts, keys.starts, layout.length, p, window is not None
            )
        else:
            out, lse = cuda_attention(q, k, v, dropout.draw_seed(q, p), p, *geometry)
        return out.view(shape), cuda_maps(q, k, lse.detach(), *geometry) if need_maps else None


def _fusable(x: Tensor, other: Tensor | None) -> bool:
    """On small inputs the host sets the pace, and a Triton launch costs it more than it saves."""
    small = is_below(x.numel() * x.shape[-1], stock.WORTH_A_SYNC)
    return not small and (other is None or other.shape == x.shape)


CUDA = Cuda()
