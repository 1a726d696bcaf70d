"""Our encoder from their layers, and their weights from our encoder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.attention import MultiHeadSelfAttention
from prenorm.block import Block
from prenorm.encoder import Encoder
from prenorm.parts import Gated, LayerScale, Rotary, StochasticDepth
from prenorm.pretrained.table import Family

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_python": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def build_encoder(trunk: Any, family: Family) -> Encoder:
    """An encoder with a copy of the weights of the trunk's layers and final norm."""
    blocks = [_block(trunk, family, number) for number in range(trunk.config.num_hidden_layers)]
    norm = _copy([trunk.get_submodule(family.final_norm)]) if family.final_norm else None
    return Encoder.from_blocks(blocks, norm)


def weights_for(trunk: nn.Module, family: Family, encoder: Encoder) -> dict[str, Tensor]:
    """The encoder's weights under the names that they have in this trunk."""
    sources = {"norm": [family.final_norm]} if family.final_norm else {}
    for number in range(len(encoder.blocks)):
        for ours, theirs in family.parts.items():
            names = [f"{family.layers}.{number}.{name}" for name in theirs.split()]
            sources[f"blocks.{number}.{ours}"] = names
    weights = {
        rope.buffer: encoder.get_buffer(f"blocks.{number}.attn.rotary.frequencies")
        for number, rope in family.ropes.items()
    }
    for ours, names in sources.items():
        for index, name in enumerate(names):
            # Theirs says which parameters exist: Whisper's k has no bias for ours to go to.
            for key, _ in trunk.get_submodule(name).named_parameters():
                stacked = encoder.get_parameter(f"{ours}.{'bias' if key == 'bias' else 'weight'}")
                weights[f"{name}.{key}"] = stacked.detach().chunk(len(names))[index].clone()
    return weights


def _block(trunk: Any, family: Family, number: int) -> Block:
    layer, config = trunk.get_submodule(f"{family.layers}.{number}"), trunk.config
    part = {
        ours: _copy([layer.get_submodule(name) for name in theirs.split()])
        for ours, theirs in family.parts.items()
    }

    def ending(dropout: float, scale: str) -> nn.Module:
        if family.drop_path is None:
            return nn.Dropout(dropout)
        return nn.Sequential(part[scale], StochasticDepth(family.drop_path))

    attn = MultiHeadSelfAttention(
        config.hidden_size,
        config.num_attention_heads,
        family.attention_dropout,
        window=family.windows.get(number),
        post=ending(family.output_dropout, "attn.post.0"),
        device="meta",
    )
    attn.qkv, attn.out = part["attn.qkv"], part["attn.out"]
    if rope := family.ropes.get(number):
        frequencies = trunk.get_buffer(rope.buffer)
        attn.rotary = Rotary(2 * len(frequencies), rope.base, device=frequencies.device)
        attn.rotary.frequencies.copy_(frequencies)
    activation = ACTIVATIONS[family.activation]()
    ffn = nn.Sequential(
        part["ffn.0"],
        Gated(activation) if family.gated else activation,
        nn.Dropout(family.activation_dropout),
        part["ffn.3"],
        ending(family.ffn_dropout, "ffn.4.0"),
    )
    return family.block.from_parts(
        attn=attn, norm1=part["norm1"], norm2=part["norm2"], ffn=ffn, skip_padding=True
    )


def _copy(sources: Sequence[Any]) -> nn.Module:
    """A new module with the weights of these, stacked by rows."""
    source = sources[0]
    copy: nn.Linear | nn.LayerNorm
    if isinstance(source, nn.Linear):
        copy = nn.Linear(source.in_features, len(sources) * source.out_features, device="meta")
    elif isinstance(source, nn.LayerNorm):
        copy = nn.LayerNorm(len(source.weight), source.eps, device="meta")
    elif isinstance(source, nn.Identity):
        return nn.Identity()
    else:
        scale = LayerScale(len(source.lambda1), device="meta")
        scale.weight = _stack([source.lambda1])
        return scale
    copy.weight = _stack([each.weight for each in sources])
    bias = None if source.bias is None else _stack([_bias(each) for each in sources])
    copy.register_parameter("bias", bias)
    return copy


def _bias(module: Any) -> Tensor:
    """Zeros for Whisper's k, which alone has none.

    Training cannot make them matter: a bias on k moves all scores of a query by the same amount.
    """
    bias: Tensor | None = module.bias
    return module.weight.new_zeros(len(module.weight)) if bias is None else bias


def _stack(tensors: Sequence[Tensor]) -> nn.Parameter:
    trains = any(tensor.requires_grad for tensor in tensors)
    return nn.Parameter(torch.cat([tensor.detach() for tensor in tensors]), trains)
