"""Attention on PyTorch's own operators, for the padded batch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.utils.checkpoint import checkpoint

from prenorm.kernels import reference
from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.operator import needs_grad, refuse_second_derivative
from prenorm.maps.selection import take
from prenorm.runtime import internals
from prenorm.runtime.layout import Layout

MOST_SCORES = 1 << 26  # that a mask or a bias covers at once: 256 MiB in float32
CUDNN_DEVICE = "cuda"


class Sdpa(Kernel):
    name = "scaled_dot_product_attention"
    options = (
        *("kv_heads", "scale", "window", "dropout_p", "maps"),
        *("attn_mask", "attn_bias", "position_bias"),
    )

    def refuses(self, attention: AttentionSpec, layout: Layout) -> str | None:
        if attention.whole_maps:
            return "returns no maps"
        if layout.is_empty():
            return "takes no empty batch"
        return super().refuses(attention, layout)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        keys, values = (reference.keys_by_head(x, attention, layout) for x in (k, v))
        attend = functools.partial(_attend_rows, attention, layout, reference.by_head(q, layout))
        if len(pieces := _pieces(attention, layout, q)) == 1:
            out = attend(keys, values, None)
        else:
            if needs_grad(q, k, v, *attention):  # else each piece's mask would be kept
                # The backward pass reads these, when the caller may have refilled them.
                copies = [x.clone() if isinstance(x, Tensor) else x for x in attention]
                again = functools.partial(
                    _attend_rows, AttentionSpec._make(copies), *attend.args[1:]
                )
                attend = functools.partial(checkpoint, again, use_reentrant=False)
            out = torch.cat([attend(keys, values, rows) for rows in pieces], dim=2)
        if out.requires_grad and not torch.compiler.is_compiling():
            out.register_hook(refuse_second_derivative)
        return layout.pack(out.transpose(1, 2)), reference.chosen_maps(q, k, attention, layout)


class Unfused(reference.Formulas):
    """The formulas, returning a copy of the maps: on no fast route is the output made from them."""

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, attention: AttentionSpec, layout: Layout
    ) -> tuple[Tensor, Tensor | None]:
        out, maps = super().run(q, k, v, attention, layout)
        return out, maps.clone() if maps is not None and maps.requires_grad else maps


def _pieces(attention: AttentionSpec, layout: Layout, q: Tensor) -> list[slice | None]:
    """Runs of queries, such that memory is linear in T where the operator's would be quadratic."""
    by_distance = attention.window is not None or attention.position_bias is not None
    unfused = q.is_cpu and attention.dropout_p is not None
    if torch.compiler.is_compiling() or not (by_distance or unfused):
        return [None]
    length = layout.length
    step = max(1, MOST_SCORES // (layout.batch * attention.heads * length))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _attend_rows(
    attention: AttentionSpec, layout: Layout, q: Tensor, k: Tensor, v: Tensor, rows: slice | None
) -> Tensor:
    """(B, H, T, d) thrice -> the output (B, H, rows, d)."""
    columns = None
    if rows is not None and attention.window is not None:
        columns = attention.window.reach(rows, layout.length)
    bias, hidden = reference.bias_and_mask(attention, layout, q.device, None, rows, columns)
    sees_no_key = mask = None
    if hidden is not None:
        if bias is not None and layout.skip_padding and layout.mask is not None:
            hidden = hidden | take(layout.mask, 1, rows)[:, None, :, None]
        sees_no_key = hidden.all(
            -1, keepdim=True
        )  # for these, some of the operator's kernels return NaN
        mask = ~hidden | sees_no_key
    if bias is not None and hidden is not None and sees_no_key is not None:
        mask = torch.where(hidden, -torch.inf, bias).masked_fill(sees_no_key, 0)
        if q.element_size() < mask.element_size():  # with its largest entry at 0, a row fits
            mask = mask - mask.detach().amax(-1, keepdim=True)
        mask = mask.to(q.dtype)
    q, k, v = take(q, 2, rows), take(k, 2, columns), take(v, 2, columns)
    out = _sdpa(q, k, v, mask, attention)
    return out if sees_no_key is None else out * ~sees_no_key


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, attention: AttentionSpec) -> Tensor:
    """On sm_90 the operator prefers cuDNN, which builds a plan for each new shape.

    The switches for that hold for every thread, so this calls the operator's other kernels by name.
    """
    kernel, p, scale = None, attention.dropout_p or 0.0, attention.score_scale
    if q.device.type == CUDNN_DEVICE and all(x.stride(-1) == 1 for x in (q, k, v)):
        masked, drops = mask is not None, attention.dropout_p is not None
        grad = needs_grad(q, k, v, mask)
        kernel = _instead_of_cudnn(q.device, q.dtype, attention.head_size, masked, drops, grad)
    out: Tensor
    if kernel == "flash":
        out = internals.sdpa_flash(q, k, v, p, scale=scale)[0]
    elif kernel == "efficient":
        bias = None if mask is None else _aligned_bias(mask, q)
        out = internals.sdpa_efficient(q, k, v, bias, grad, p, scale=scale)[0]
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, p, scale=scale)
    return out


@internals.constant_when_compiled
def _instead_of_cudnn(
    device: torch.device, dtype: torch.dtype, head_size: int, masked: bool, drops: bool, grad: bool
) -> str | None:
    """The kernel to call; None if cuDNN cannot run, or no other can. It obeys the user's switches.

    Torch is asked about a small example, as the compiler cannot trace the question. cuDNN takes no
    head size that the others would have to pad.
    """
    x = torch.empty(1, 1, 64, head_size, device=device, dtype=dtype, requires_grad=grad)
    mask = x.new_empty(1, 1, 64, 64) if masked else None
    is_causal = grouped = False
    example = cuda.SDPAParams(x, x, x, mask, 0.5 if drops else 0.0, is_causal, grouped)
    if not cuda.can_use_cudnn_attention(example):
        return None
    if internals.sdpa_flash is not None and not masked and cuda.can_use_flash_attention(example):
        return "flash"
    if internals.sdpa_efficient is not None and cuda.can_use_efficient_attention(example):
        return "efficient"
    return None


def _aligned_bias(mask: Tensor, q: Tensor) -> Tensor:
    """The mask as the memory-efficient kernel takes it: additive, in rows of whole 16 bytes."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -torch.inf)
    columns = mask.shape[-1]
    padded = F.pad(mask.contiguous(), (0, 8 - columns % 8))
    return padded[..., :columns].expand(*q.shape[:3], columns)
