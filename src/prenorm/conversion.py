"""`from_torch`: our modules from `nn.TransformerEncoder` and its layer."""

import copy
from collections.abc import Callable
from typing import overload

import torch.nn.functional as F
from torch import Tensor, nn

from prenorm.attention import MultiHeadSelfAttention
from prenorm.block import Block, PostNormBlock, TransformerBlock
from prenorm.encoder import Encoder

_ACTIVATIONS: dict[Callable[..., Tensor], type[nn.Module]] = {
    F.relu: nn.ReLU,
    F.gelu: nn.GELU,
    F.silu: nn.SiLU,
}


@overload
def from_torch(module: nn.TransformerEncoder, *, skip_padding: bool = True) -> Encoder: ...
@overload
def from_torch(module: nn.TransformerEncoderLayer, *, skip_padding: bool = True) -> Block: ...
def from_torch(module: nn.Module, *, skip_padding: bool = True) -> Encoder | Block:
    """An encoder or a block with a copy of the module's weights, dropout rates and mode.

    The result is always batch-first: it takes (B, T, D) whatever `batch_first` was, and is called
    as `ours(x, padding_mask)`. If the module took (T, B, D), pass `x.transpose(0, 1)`.
    """
    if type(module).forward is nn.TransformerEncoder.forward:
        assert isinstance(module, nn.TransformerEncoder)
        blocks = [_block(layer, skip_padding) for layer in copy.deepcopy(module.layers)]
        encoder = Encoder.from_blocks(blocks, copy.deepcopy(module.norm), skip_padding=skip_padding)
        return encoder.train(module.training)
    return _block(copy.deepcopy(module), skip_padding).train(module.training)


def _block(layer: nn.Module, skip_padding: bool) -> Block:
    """A block that takes over the children of `layer`."""
    stock = nn.TransformerEncoderLayer
    methods = ("forward", "_sa_block", "_ff_block")
    if not isinstance(layer, stock) or any(
        getattr(layer, name).__func__ is not getattr(stock, name) for name in methods
    ):
        raise TypeError(
            "from_torch takes an nn.TransformerEncoder or an nn.TransformerEncoderLayer with its "
            f"own forward; got {type(layer).__name__}"
        )
    activation = layer.activation
    if not isinstance(activation, nn.Module):
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"unknown activation {activation!r}; set layer.activation to an nn.Module"
            )
        activation = _ACTIVATIONS[activation]()
    return (TransformerBlock if layer.norm_first else PostNormBlock).from_parts(
        attn=_attention(layer.self_attn, post=layer.dropout1),
        norm1=layer.norm1,
        norm2=layer.norm2,
        ffn=nn.Sequential(layer.linear1, activation, layer.dropout, layer.linear2, layer.dropout2),
        skip_padding=skip_padding,
    )


def _attention(source: nn.MultiheadAttention, post: nn.Module) -> MultiHeadSelfAttention:
    if type(source) is not nn.MultiheadAttention or source.in_proj_weight is None:
        raise TypeError(f"self_attn must be a plain nn.MultiheadAttention; got {source}")
    if source.bias_k is not None or source.add_zero_attn:
        raise ValueError("add_bias_kv and add_zero_attn are not implemented")
    attn = MultiHeadSelfAttention(
        source.embed_dim, source.num_heads, source.dropout, post=post, device="meta"
    )
    attn.qkv.weight, attn.qkv.bias = source.in_proj_weight, source.in_proj_bias
    attn.out.weight, attn.out.bias = source.out_proj.weight, source.out_proj.bias
    return attn
