"""The encoders of T5 and BART. Their decoders run their own code."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import modeling_outputs

from prenorm.acceleration.forwards import Inputs
from prenorm.pretrained.families.base import Table, TextTable, tokens_or_embeddings
from prenorm.runtime.equivalents import RelativeBiasOf

_ATTENTION, _FFN = "layer.0.SelfAttention", "layer.1.DenseReluDense"


class T5(TextTable):
    layers, final_norm = "block", "final_layer_norm"
    read_only = (f"block.0.{_ATTENTION}.relative_attention_bias",)
    attention, head_size = _ATTENTION, "key_value_proj_dim"
    qkv = f"{_ATTENTION}.q", f"{_ATTENTION}.k", f"{_ATTENTION}.v"
    out = f"{_ATTENTION}.o", "layer.0.dropout"
    norm1, norm2 = "layer.0.layer_norm", "layer.1.layer_norm"
    ffn = f"{_FFN}.wi", f"{_FFN}.act", f"{_FFN}.dropout", f"{_FFN}.wo", "layer.1.dropout"
    off = "is_decoder", f"{_ATTENTION}.is_causal", "layer.2"
    output = modeling_outputs.BaseModelOutputWithPastAndCrossAttentions
    has_cross_attentions = True

    def fits(self, trunk: Any) -> bool:
        return not trunk.is_decoder

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x: Tensor = trunk.dropout(tokens_or_embeddings(trunk.embed_tokens, inputs))
        return x

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> dict[str, Tensor | None]:
        return {"last_hidden_state": trunk.dropout(hidden)}

    def refuses(self, trunk: Any) -> str | None:
        if not trunk.block[0].layer[0].SelfAttention.has_relative_attention_bias:
            return "the first layer has no relative bias"
        if any(weight.dtype == torch.float16 for weight in trunk.final_layer_norm.parameters()):
            return "in float16, T5 clamps its sums and keeps some layers in float32"
        return super().refuses(trunk)

    def position_bias_of(self, trunk: Any) -> nn.Module:
        first = trunk.block[0].layer[0].SelfAttention
        sizes = first.relative_attention_num_buckets, first.relative_attention_max_distance
        return RelativeBiasOf(first.relative_attention_bias.weight, *sizes)


class GatedT5(T5):
    ffn, up = (f"{_FFN}.wi_0", *T5.ffn[1:]), f"{_FFN}.wi_1"

    def fits(self, trunk: Any) -> bool:
        return super().fits(trunk) and bool(trunk.config.is_gated_act)


class BartLayers(Table):
    """Whisper's are the same, with the norms first."""

    layers, layerdrop = "layers", "layerdrop"
    attention = "self_attn"
    qkv = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    out = "self_attn.out_proj", "dropout"
    norm1, norm2 = "self_attn_layer_norm", "final_layer_norm"
    ffn = "fc1", "activation_fn", "activation_dropout", "fc2", "dropout"
    off = ("self_attn.is_causal",)
    clamps_float16 = True
    output = modeling_outputs.BaseModelOutput


class Bart(BartLayers, TextTable):
    pre_norm = False

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x = tokens_or_embeddings(trunk.embed_tokens, inputs)
        x = trunk.layernorm_embedding(x + trunk.embed_positions(x[..., 0]))
        return F.dropout(x, trunk.dropout, trunk.training)
