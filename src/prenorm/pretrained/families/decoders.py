"""Decoders that serve as embedders: one pass over whole texts, without a cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import modeling_outputs

from prenorm.acceleration.forwards import Inputs
from prenorm.pretrained.families.base import TextTable, tokens_or_embeddings
from prenorm.runtime.equivalents import RotaryOf
from prenorm.window import Window

_FIXED_FREQUENCIES = "default", "linear", "llama3", "yarn"  # the others change with the length


class Llama(TextTable):
    layers, final_norm, read_only = "layers", "norm", ("rotary_emb",)
    attention, dropout = "self_attn", "attention_dropout"
    qkv = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    out = ("self_attn.o_proj",)
    norm1, norm2 = "input_layernorm", "post_attention_layernorm"
    ffn, up = ("mlp.gate_proj", "mlp.act_fn", "mlp.down_proj"), "mlp.up_proj"
    output = modeling_outputs.BaseModelOutputWithPast
    caches = True

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        return tokens_or_embeddings(trunk.embed_tokens, inputs)

    def layers_of(self, trunk: Any) -> Sequence[Any]:
        return list(trunk.layers)[: trunk.config.num_hidden_layers]

    def refuses(self, trunk: Any) -> str | None:
        if (rope := trunk.rotary_emb.rope_type) not in _FIXED_FREQUENCIES:
            return f"rotary_emb is of the type {rope!r}"
        causal = [layer.self_attn.is_causal for layer in self.layers_of(trunk)]
        if getattr(trunk.config, "is_causal", None) is None and not all(causal):
            return "a layer's is_causal is off, and config.is_causal is not set"
        return super().refuses(trunk)

    def scale_of(self, trunk: Any, attention: Any) -> float:
        return float(attention.scaling * trunk.rotary_emb.attention_scaling**2)

    def rotary_of(self, trunk: Any, layer: Any) -> nn.Module:
        return RotaryOf(trunk.rotary_emb.inv_freq)

    def window_of(self, trunk: Any, layer: Any, number: int) -> Window | None:
        return Window.causal() if getattr(trunk.config, "is_causal", True) else None


class Qwen3(Llama):
    q_norm, k_norm = "self_attn.q_norm", "self_attn.k_norm"

    def window_of(self, trunk: Any, layer: Any, number: int) -> Window | None:
        whole, reach = super().window_of(trunk, layer, number), trunk.config.sliding_window
        if trunk.config.layer_types[number] != "sliding_attention":
            return whole
        return Window(reach - 1, 0) if whole else Window(reach, reach)
