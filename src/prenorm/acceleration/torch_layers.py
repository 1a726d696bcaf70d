"""`nn.TransformerEncoder` and its layer."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from prenorm.acceleration.family import Family
from prenorm.acceleration.forwards import Inputs, TrunkForward
from prenorm.acceleration.state import State
from prenorm.runtime.equivalents import LinearOf
from prenorm.runtime.request import Request


def in_proj(layer: Any) -> nn.Module:
    return LinearOf(layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias)


def out_proj(layer: Any) -> nn.Module:
    """`nn.MultiheadAttention` reads this layer's weights, and does not call it."""
    return LinearOf(layer.self_attn.out_proj.weight, layer.self_attn.out_proj.bias)


class TorchEncoder(Family):
    layers, final_norm = "layers", "norm"
    attention = "self_attn"
    qkv = (in_proj,)
    out = out_proj, "dropout1"
    norm1, norm2 = "norm1", "norm2"
    ffn = "linear1", "activation", "dropout", "linear2", "dropout2"
    off = "self_attn.bias_k", "self_attn.add_zero_attn", "self_attn.k_proj_weight"

    def refuses(self, trunk: Any) -> str | None:
        orders = [layer.self_attn.batch_first for layer in self.layers_of(trunk)]
        return "only some layers are batch-first" if any(orders) != all(orders) else None

    def is_pre_norm(self, layer: Any) -> bool:
        return bool(layer.norm_first)

    def head_size_of(self, attention: Any) -> int:
        return int(attention.embed_dim // attention.num_heads)

    def scale_of(self, trunk: Any, attention: Any) -> None:
        return None


class TorchLayer(TorchEncoder):
    layers, final_norm = "", ""

    def layers_of(self, trunk: Any) -> Sequence[Any]:
        return [trunk]


class TorchForward(TrunkForward):
    def __init__(self, trunk: nn.Module, skip_padding: bool) -> None:
        whole = isinstance(trunk, nn.TransformerEncoder)
        super().__init__(trunk, TorchEncoder() if whole else TorchLayer(), skip_padding)
        self.mask_name = "mask" if whole else "src_mask"

    @property
    def attention(self) -> Any:
        return self.view.family.layers_of(self.module)[0].self_attn

    def refuses(self, inputs: Inputs) -> str | None:
        src, mask = inputs.get("src"), inputs.get(self.mask_name)
        padding, attention = inputs.get("src_key_padding_mask"), self.attention
        if any(name not in self.names for name in inputs):
            return "an argument is unknown"
        if not _is_dense(src) or src.dim() not in (2, 3) or src.shape[-1] != attention.embed_dim:
            return "src is no dense tensor of the layers' width"
        batch, length, _ = self._batch_first(src).shape
        shapes = (length, length), (batch * attention.num_heads, length, length)
        if mask is not None and not _is_mask(mask, *shapes):
            return f"{self.mask_name} has an unknown form"
        if inputs.get("is_causal") and (mask is None or not _is_causal(mask)):
            return "is_causal is set, and the mask is not known to be causal"
        if padding is None:
            return None
        if not _is_mask(padding, (batch, length) if src.dim() == 3 else (length,)):
            return "src_key_padding_mask has an unknown form"
        if padding.is_floating_point() and not _only_hides(padding):
            return "src_key_padding_mask may hold values other than 0 and -inf"
        return None

    def compute(self, state: State, inputs: Inputs) -> Tensor:
        src, mask = inputs["src"], inputs.get(self.mask_name)
        x, padding, request = self._batch_first(src), inputs.get("src_key_padding_mask"), Request()
        if padding is not None:
            padding = padding.bool().reshape(x.shape[:2])
        if mask is not None:
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (x.shape[0], -1))
            request = (
                Request(attn_bias=mask) if mask.is_floating_point() else Request(attn_mask=mask)
            )
        out, _, _ = self.view.run(state, x, padding, self.view.skip_padding, request)
        if src.dim() == 2:
            return out[0]
        return out if self.attention.batch_first else out.transpose(0, 1).contiguous()

    def _batch_first(self, src: Tensor) -> Tensor:
        if src.dim() == 2:
            return src[None]
        return src if self.attention.batch_first else src.transpose(0, 1)

    def example(self) -> Inputs:
        weight = self.attention.out_proj.weight
        src = torch.arange(25 * weight.shape[0]).sin().view(5, 5, -1).to(weight)
        padding = torch.ones(5, 5, dtype=torch.bool, device=weight.device).triu(3)
        # With a mask, torch makes no nested tensor, and so prints no warning about those.
        return {"src": src, self.mask_name: padding & False, "src_key_padding_mask": padding}

    def compared(self, output: Tensor, inputs: Inputs) -> Tensor:
        return self._batch_first(output)[~inputs["src_key_padding_mask"]]

    def prepare_to_freeze(self) -> None:
        """Torch's fused layer would read weights that the snapshot no longer has."""
        super().prepare_to_freeze()
        vars(self.module)["use_nested_tensor"] = False
        for layer in self.view.family.layers_of(self.module):
            vars(layer)["activation_relu_or_gelu"] = 0


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested


def _is_mask(mask: Any, *shapes: tuple[int, ...]) -> bool:
    known = _is_dense(mask) and (mask.dtype == torch.bool or mask.is_floating_point())
    return known and any(mask.shape == shape for shape in shapes)


def _only_hides(mask: Tensor) -> bool:
    """Always False in a compiled graph, which cannot look at the values."""
    if mask.dtype == torch.bool:
        return True
    if torch.compiler.is_compiling() or mask.requires_grad:
        return False
    return bool(((mask == 0) | mask.isneginf()).all())


def _is_causal(mask: Tensor) -> bool:
    """A compiled graph takes the caller's word for it, as torch always does."""
    if torch.compiler.is_compiling():
        return True
    return _only_hides(mask) and torch.equal(mask.bool(), torch.ones_like(mask).bool().triu(1))
