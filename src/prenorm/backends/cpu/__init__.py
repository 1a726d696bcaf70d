"""The CPU back end. Each operator leaves work that is too small for it to the stock one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.backends.cpu import dropout, matmul
from prenorm.backends.cpu.attention import tiled_attention
from prenorm.backends.operator import needs_grad
from prenorm.backends.stock import Backend, TokenWise, is_below, real_tokens
from prenorm.layout import Layout, compute_dtype
from prenorm.window import Window

# Where each operator starts to repay its overhead, measured on two cores of a Zen 4.
PACK_FROM = 1 << 20  # padded tokens x D x D
TILE_FROM = 1 << 16  # scores in the padded batch; 16 times more where the flash kernel does
FINISH_FROM = 1 << 16  # elements under dropout
LINEAR_FROM = 1 << 19  # elements in the result, unless oneDNN is the faster
TRAIN_FROM = 1 << 24  # multiply-adds in a linear layer whose backward is to run in Python


class Cpu(Backend):
    name = "cpu"

    def layout(self, x: Tensor, mask: Tensor | None, skip_padding: bool, may_pack: bool) -> Layout:
        batch, length, width = x.shape
        layout = Layout(batch, length, mask, skip_padding)
        if mask is None:
            return layout
        if not torch.compiler.is_compiling():
            padding = int(mask.count_nonzero())
            if not padding and may_pack:  # else a hook or a replaced child may be handed the mask
                layout.mask = None
            if not padding or padding * width * width < PACK_FROM:
                return layout
        layout.index, layout.packed = real_tokens(mask), skip_padding and may_pack
        if not torch.compiler.is_compiling():
            _round_up(layout)
        return layout

    def describe(self, x: Tensor, layout: Layout, heads: int) -> dict[str, str]:
        packed = layout.index if layout.packed else None
        rows, weights = x.shape[:2].numel() if packed is None else len(packed), 4 * x.shape[2] ** 2
        operators, training = super().describe(x, layout, heads), torch.is_grad_enabled()
        if matmul.prefers_onednn(rows, weights, compute_dtype(x)) and not (
            training and _too_short_to_train(rows, weights)
        ):
            operators["matmul"] = "oneDNN"
        if _tiled(layout, heads, flash=not training):
            operators["attention"] = "tiles of real tokens"
        return operators

    def dense(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: bool,
        p: float,
        plus: Tensor | None,
    ) -> Tensor:
        if not _own_matmul(x, weight, bias):
            x = F.linear(x, weight, bias)
            if gelu and not x.requires_grad:
                x, gelu = torch.ops.aten.gelu_.default(x), False
            return self.finish(x, gelu, p, plus)
        if p or needs_grad(x, weight, bias, plus) or (plus is not None and plus.dtype != x.dtype):
            return self.finish(matmul.linear(x, weight, bias), gelu, p, plus)
        fused = matmul.fused_linear if torch.compiler.is_compiling() else matmul.product
        return fused(x, weight, bias, gelu, plus)

    def finish(self, x: Tensor, gelu: bool, p: float, plus: Tensor | None) -> Tensor:
        if not (gelu or p) or is_below(x.numel(), FINISH_FROM if p else 2 * LINEAR_FROM):
            return super().finish(x, gelu, p, plus)
        return dropout.finish(x, gelu, p, dropout.draw_seed(p), plus)[0]

    def branch(self, ffn: nn.Sequential, run: TokenWise, x: Tensor, plus: Tensor) -> Tensor:
        """In inference, a piece at a time: the hidden layer then needs no fresh memory."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.numel() < LINEAR_FROM:
            return run(x, plus)
        if any(m.training for m in ffn.modules()) or not compute_dtype(x) == x.dtype == plus.dtype:
            return run(x, plus)
        hidden = max([0, *(getattr(step, "out_features", 0) for step in ffn)])
        return matmul.in_pieces(run, x, plus, plus.shape[-1], hidden)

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
        training = needs_grad(q, k, v)
        if not _tiled(layout, q.shape[-2], flash=not (need_maps or p or window or training)):
            return super().attention(q, k, v, layout, window, p, need_maps)
        before, after = (window.before, window.after) if window else (None, None)
        seed = dropout.draw_seed(p)
        out, maps = tiled_attention(
            q, k, v, layout.mask, seed, layout.skip_padding, before, after, p, need_maps
        )
        return out, maps if need_maps else None


def _tiled(layout: Layout, heads: int, flash: bool) -> bool:
    scores = layout.batch * heads * layout.length**2
    return layout.index is not None or not is_below(scores, TILE_FROM * (16 if flash else 1))


def _own_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    dtype, (outputs, inputs) = x.dtype, weight.shape
    rows, weights = x.numel() // inputs, outputs * inputs
    if is_below(rows * outputs, LINEAR_FROM) and not matmul.prefers_onednn(rows, weights, dtype):
        return False
    if needs_grad(x, weight) and _too_short_to_train(rows, weights):
        return False
    return compute_dtype(x) == dtype == weight.dtype and (bias is None or bias.dtype == dtype)


def _too_short_to_train(rows: int, weights: int) -> bool:
    return is_below(rows * weights, TRAIN_FROM) and 32 * weights < TRAIN_FROM


def _round_up(layout: Layout) -> None:
    """Add up to 3% of spare rows: oneDNN spends 0.5 ms on each matmul shape that is new to it."""
    assert layout.index is not None
    count = len(layout.index)
    layout.spare = -count % min(16, 1 << max(0, count.bit_length() - 6))
    if layout.spare:
        layout.index = torch.cat([layout.index, layout.index[-1:].expand(layout.spare)])
