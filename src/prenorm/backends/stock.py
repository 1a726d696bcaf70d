"""The back end on PyTorch's public operators. It runs anywhere, and the others refine it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._library import fake_impl

from prenorm import formulas
from prenorm.backends.operator import needs_grad, operator, refuse_second_derivative
from prenorm.layout import Layout
from prenorm.selection import Cut, take
from prenorm.window import Window

TokenWise = Callable[[Tensor, Tensor | None], Tensor]

# Below this many multiply-adds in one D x D projection of the padded batch, an accelerator waits
# for its launches, and packing would only add a sync. From arithmetic on an H100's rates.
WORTH_A_SYNC = 1 << 29


class Backend:
    """The interface of every back end.

    q, k and v are (B, T, H, d), or (N, H, d) when packed. The queries are in the layout of the
    stream. Keys and values may be packed even when the queries are not.
    """

    name = "stock"

    def __init__(self, caveat: str | None = None) -> None:
        self.caveat = caveat  # for `explain`: why this back end stands in for a faster one

    def layout(self, x: Tensor, mask: Tensor | None, skip_padding: bool, may_pack: bool) -> Layout:
        """Lay out one call. This is the only place that may wait for the device."""
        layout = Layout(x.shape[0], x.shape[1], mask, skip_padding)
        small = is_below(x.numel() * x.shape[2], WORTH_A_SYNC)
        if mask is not None and skip_padding and may_pack and not small and not _capturing(x):
            layout.index, layout.packed = real_tokens(mask), True
        return layout

    def describe(self, x: Tensor, layout: Layout, heads: int) -> dict[str, str]:
        """For `explain`: the operators that this call uses."""
        return {"matmul": "stock", "attention": "stock, on the padded batch"}

    def dense(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: bool,
        p: float,
        plus: Tensor | None,
    ) -> Tensor:
        """plus + dropout(gelu(x weight^T + bias)), each step but the product being optional."""
        return self.finish(F.linear(x, weight, bias), gelu, p, plus)

    def finish(self, x: Tensor, gelu: bool, p: float, plus: Tensor | None) -> Tensor:
        """plus + dropout(gelu(x)), each step being optional."""
        x = F.gelu(x) if gelu else x
        x = F.dropout(x, p) if p else x
        return x if plus is None else plus + x

    def branch(self, ffn: nn.Sequential, run: TokenWise, x: Tensor, plus: Tensor) -> Tensor:
        """`run(x, plus)`, which is plus + ffn(x). A back end may take the tokens in pieces."""
        return run(x, plus)

    def add_norm(
        self, x: Tensor, branch: Tensor | None, norm: nn.LayerNorm
    ) -> tuple[Tensor, Tensor]:
        """x + branch, and the norm of that sum."""
        x = x if branch is None else x + branch
        return x, torch.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)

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
        """The output, shaped like q, and the (B, H, T, T) maps if they are needed."""
        packed, maps = q.dim() == 3, None
        q, k, v = heads_first(q, layout), heads_first(k, layout), heads_first(v, layout)
        # On a CPU the fused operator has no dropout, and the formulas have second derivatives.
        if need_maps or not q.numel() or (q.is_cpu and (p or needs_grad(q, k, v))):
            out, maps = formulas.attention(q, k, v, layout, window, p, Cut())
        else:
            out = _fused_attention(q, k, v, layout, window, p)
        out = out.transpose(1, 2)
        return layout.pack(out) if packed else out, maps if need_maps else None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
        window: Window | None,
        p: float,
        cut: Cut | None,
    ) -> tuple[Tensor, Tensor | None]:
        """`attention`, with the part of the maps that `cut` names."""
        out, maps = self.attention(q, k, v, layout, window, p, cut is not None and cut.whole)
        if cut is None or cut.whole:
            return out, maps

        def maps_of(heads: list[int] | None) -> Tensor:
            queries, keys = take(q, -2, heads), take(k, -2, heads)
            if cut.rows is None and heads != []:
                _, maps = self.attention(queries, keys, keys, layout, window, 0.0, True)
                assert maps is not None
                return maps
            queries, keys = heads_first(queries, layout), heads_first(keys, layout)
            return formulas.probabilities(queries, keys, layout, window, cut.rows)

        if not cut.average:
            return out, maps_of(cut.heads)
        # Head by head, so that the memory is that of the result.
        first, *others = cut.heads or range(q.shape[-2])
        total = maps_of([first]).to(torch.promote_types(q.dtype, torch.float32), copy=True)
        for head in others:
            total += maps_of([head])
        return out, total.div_(1 + len(others)).to(q.dtype)


class Reference(Backend):
    """The plain formulas: padded, twice differentiable, and open to every tracer and transform."""

    name = "reference"

    def layout(self, x: Tensor, mask: Tensor | None, skip_padding: bool, may_pack: bool) -> Layout:
        return Layout(x.shape[0], x.shape[1], mask, skip_padding)

    def describe(self, x: Tensor, layout: Layout, heads: int) -> dict[str, str]:
        return {"matmul": "stock", "attention": "softmax written out"}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
        window: Window | None,
        p: float,
        cut: Cut | None,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = (heads_first(tensor, layout) for tensor in (q, k, v))
        out, maps = formulas.attention(q, k, v, layout, window, p, cut or Cut())
        return out.transpose(1, 2), None if cut is None else maps


def is_below(size: int, threshold: int) -> bool:
    """A test of size that is always False in a compiled graph, where it would cause recompiles."""
    return not torch.compiler.is_compiling() and size < threshold


def real_tokens(mask: Tensor) -> Tensor:
    """`b * T + t` for each real token, in order."""
    return real_index(mask) if torch.compiler.is_compiling() else _find_real(mask)


def _find_real(mask: Tensor) -> Tensor:
    return mask.logical_not().flatten().nonzero().flatten()


def _fake_real_index(mask: Tensor) -> Tensor:
    # Without `fullgraph`, `new_dynamic_size` refuses, and the graph would break in each frame from
    # here up. This is what it does when it agrees.
    size = fake_impl.allocate_size(torch.library.get_ctx()._shape_env)
    return mask.new_empty(size, dtype=torch.long)


@operator(_fake_real_index)
def real_index(mask: Tensor) -> Tensor:
    return _find_real(mask).clone()


def heads_first(x: Tensor, layout: Layout) -> Tensor:
    """(N, H, d) or (B, T, H, d) -> (B, H, T, d)."""
    return (layout.unpack(x) if x.dim() == 3 else x).transpose(1, 2)


def _capturing(x: Tensor) -> bool:
    """A CUDA graph that is being recorded cannot wait for the number of real tokens."""
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: Window | None, p: float
) -> Tensor:
    queries = torch.arange(layout.length, device=q.device) if window else None
    hidden = formulas.hidden_keys(layout, window, queries)
    allowed = blind = None
    if hidden is not None:
        allowed = ~hidden
        if not q.is_cpu:  # a row without any key is zero there, but undefined on some accelerators
            blind = hidden.all(-1, keepdim=True)
            allowed |= blind
    out = F.scaled_dot_product_attention(q, k, v, allowed, p)
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(refuse_second_derivative)
    return out if blind is None else out * ~blind
