"""`from_torch`: our modules from `nn.TransformerEncoder` and its layer."""

from typing import Any, overload

from torch import nn

from prenorm.attention import MultiHeadSelfAttention
from prenorm.block import Block, PostNormBlock, TransformerBlock
from prenorm.copying import copy_of
from prenorm.encoder import Encoder
from prenorm.runtime.equivalents import FUNCTIONS
from prenorm.runtime.internals import hooks_of


@overload
def from_torch(
    module: nn.TransformerEncoder, *, skip_padding: bool = True, batch_first: bool = False
) -> Encoder: ...
@overload
def from_torch(
    module: nn.TransformerEncoderLayer, *, skip_padding: bool = True, batch_first: bool = False
) -> Block: ...
def from_torch(
    module: nn.Module, *, skip_padding: bool = True, batch_first: bool = False
) -> Encoder | Block:
    """An encoder or a block with a copy of the module's weights, dropout rates and modes.

    Args:
        batch_first: the result always takes (B, T, D). If the module takes (T, B, D), it is
            refused unless this says that you will transpose its input.
    """
    if not isinstance(module, nn.TransformerEncoder):
        _check_layer(module, "the layer", batch_first)
        return _block(copy_of(module), skip_padding)
    _check_unchanged(module, nn.TransformerEncoder, "the encoder", "forward")
    for number, layer in enumerate(module.layers):
        _check_layer(layer, f"layers.{number}", batch_first)
    module = copy_of(module)
    blocks = [_block(layer, skip_padding) for layer in module.layers]
    encoder = Encoder.from_blocks(blocks, module.norm, skip_padding=skip_padding)
    encoder.training = encoder.blocks.training = module.training
    return encoder


def _check_layer(layer: Any, name: str, batch_first: bool) -> None:
    _check_unchanged(layer, nn.TransformerEncoderLayer, name, "forward", "_sa_block", "_ff_block")
    attn, name = layer.self_attn, f"self_attn of {name}"
    _check_unchanged(attn, nn.MultiheadAttention, name, "forward")
    if attn.in_proj_weight is None or attn.bias_k is not None or attn.add_zero_attn:
        raise ValueError(f"{name}: kdim, vdim, add_bias_kv and add_zero_attn are not implemented")
    weights = attn.in_proj_weight, attn.in_proj_bias, attn.out_proj.weight, attn.out_proj.bias
    if not all(weight is None or isinstance(weight, nn.Parameter) for weight in weights):
        raise ValueError(f"{name} has a pruned or parametrized weight; make that permanent first")
    if not (isinstance(layer.activation, nn.Module) or layer.activation in FUNCTIONS):
        raise ValueError(
            f"unknown activation {layer.activation!r}; set layer.activation to an nn.Module"
        )
    if not (attn.batch_first or batch_first):
        raise ValueError(
            "this module takes (T, B, D), and the result would take (B, T, D). Write "
            "from_torch(module, batch_first=True), and call the result on x.transpose(0, 1)."
        )


def _check_unchanged(module: nn.Module, kind: type[nn.Module], name: str, *methods: str) -> None:
    """For the modules that ours stand in for, whose own code and hooks will no longer run."""
    if not isinstance(module, kind) or any(
        getattr(getattr(module, method), "__func__", None) is not getattr(kind, method)
        for method in methods
    ):
        raise TypeError(
            f"{name} must be an nn.{kind.__name__} whose forward is not overridden; "
            f"got {type(module).__name__}"
        )
    if hooks := hooks_of(module):
        raise ValueError(
            f"{name} has a hook, {hooks[0]!r}, which the result would not run. "
            "Remove it first; if it is pruning's, with prune.remove."
        )


def _block(layer: Any, skip_padding: bool) -> Block:
    """A block that takes over the children of `layer`."""
    source, activation = layer.self_attn, layer.activation
    attn = MultiHeadSelfAttention(source.embed_dim, source.num_heads, source.dropout, device="meta")
    attn.qkv.weight, attn.qkv.bias = source.in_proj_weight, source.in_proj_bias
    attn.out.weight, attn.out.bias = source.out_proj.weight, source.out_proj.bias
    attn.train(source.training).post = layer.dropout1
    if not isinstance(activation, nn.Module):
        activation = copy_of(FUNCTIONS[activation]).train(layer.training)
    block = (TransformerBlock if layer.norm_first else PostNormBlock).from_parts(
        attn=attn,
        norm1=layer.norm1,
        norm2=layer.norm2,
        ffn=nn.Sequential(layer.linear1, activation, layer.dropout, layer.linear2, layer.dropout2),
        skip_padding=skip_padding,
    )
    block.training = block.ffn.training = layer.training
    return block
