"""BERT and its kin."""

from typing import Any

from torch import Tensor, nn
from transformers import modeling_outputs

from prenorm.acceleration.family import Steps
from prenorm.acceleration.forwards import Inputs
from prenorm.parts import Gated
from prenorm.pretrained.families.base import TextTable, only
from prenorm.pretrained.families.summed import Summed, SummedFromIds
from prenorm.runtime import equivalents
from prenorm.runtime.equivalents import RelativeBiasOf, RotaryOf
from prenorm.window import Window


class Bert(TextTable):
    layers = "encoder.layer"
    pre_norm = False
    attention, head_size = "attention.self", "attention_head_size"
    qkv = "attention.self.query", "attention.self.key", "attention.self.value"
    out: Steps = "attention.output.dense", "attention.output.dropout"
    norm1, norm2 = "attention.output.LayerNorm", "output.LayerNorm"
    ffn: Steps = (
        "intermediate.dense",
        "intermediate.intermediate_act_fn",
        "output.dense",
        "output.dropout",
    )
    off: tuple[str, ...] = "is_decoder", "attention.self.is_causal"
    output: Any = modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions
    has_cross_attentions = plain_heads = True
    inputs = *TextTable.inputs, "position_ids", "token_type_ids"
    summed: type[Summed] | None = Summed

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        names = [name for name in self.inputs if name != "attention_mask"]
        x: Tensor = trunk.embeddings(**only(inputs, *names))
        return x

    def pooled(self, trunk: Any, inputs: Inputs) -> int | None:
        return 0 if self.has_pooler(trunk) else None

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> dict[str, Tensor | None]:
        if not self.has_pooler(trunk):
            return {"last_hidden_state": hidden}
        return {"last_hidden_state": hidden, "pooler_output": trunk.pooler(hidden)}


class Roberta(Bert):
    summed = SummedFromIds


class Electra(Bert):
    output = modeling_outputs.BaseModelOutputWithPastAndCrossAttentions
    summed = None

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x = super().embed(trunk, inputs)
        return trunk.embeddings_project(x) if hasattr(trunk, "embeddings_project") else x


class DistilBert(Bert):
    layers = "transformer.layer"
    attention = "attention"
    qkv = "attention.q_lin", "attention.k_lin", "attention.v_lin"
    out = ("attention.out_lin",)
    norm1, norm2 = "sa_layer_norm", "output_layer_norm"
    ffn = "ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout"
    off = ("attention.is_causal",)
    output = modeling_outputs.BaseModelOutput
    has_cross_attentions = False
    inputs = *TextTable.inputs, "position_ids"


class MPNet(Bert):
    read_only = ("encoder.relative_attention_bias",)
    attention = "attention.attn"
    qkv = "attention.attn.q", "attention.attn.k", "attention.attn.v"
    out = "attention.attn.o", "attention.dropout"
    norm1 = "attention.LayerNorm"
    off = ()
    output = modeling_outputs.BaseModelOutputWithPooling
    has_cross_attentions = False
    inputs, summed = DistilBert.inputs, SummedFromIds

    def scale_of(self, trunk: Any, attention: Any) -> None:
        return None

    def dropout_of(self, attention: Any) -> float:
        return float(getattr(attention.dropout, "p", 0)) if attention.dropout.training else 0.0

    def position_bias_of(self, trunk: Any) -> nn.Module:
        return RelativeBiasOf(trunk.encoder.relative_attention_bias.weight, 32, 128)

    def as_tuple(self, output: Any) -> tuple[Any, ...]:
        """The pooler's output keeps its place even if there is none."""
        first, *rest = output.to_tuple()
        return (first, *rest) if "pooler_output" in output else (first, None, *rest)


def _gated_activation(layer: Any) -> nn.Module:
    return Gated(equivalents.equivalent_of(layer.mlp.act))


class ModernBert(TextTable):
    layers, final_norm, read_only = "layers", "final_norm", ("rotary_emb",)
    attention, dropout = "attn", "attention_dropout"
    qkv = ("attn.Wqkv",)
    out = "attn.Wo", "attn.out_drop"
    norm1, norm2 = "attn_norm", "mlp_norm"
    ffn = "mlp.Wi", _gated_activation, "mlp.drop", "mlp.Wo"
    wrapped = ("mlp.act",)
    off = ("attn.is_causal",)
    output = modeling_outputs.BaseModelOutput
    plain_heads = True

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x: Tensor = trunk.embeddings(**only(inputs, "input_ids", "inputs_embeds"))
        return x

    def refuses(self, trunk: Any) -> str | None:
        rotary = trunk.rotary_emb
        for kind, rope in rotary.rope_type.items():
            if rope != "default" or getattr(rotary, f"{kind}_attention_scaling") != 1:
                return f"rotary_emb is of the type {rope!r}, or scaled"
        return super().refuses(trunk)

    def scale_of(self, trunk: Any, attention: Any) -> None:
        return None

    def rotary_of(self, trunk: Any, layer: Any) -> nn.Module:
        return RotaryOf(getattr(trunk.rotary_emb, f"{layer.attention_type}_inv_freq"))

    def window_of(self, trunk: Any, layer: Any, number: int) -> Window | None:
        if layer.attention_type != "sliding_attention":
            return None
        return Window(trunk.config.sliding_window, trunk.config.sliding_window)


def _gelu(layer: Any) -> nn.Module:
    return equivalents.GELU


class Esm(Bert):
    final_norm, read_only = "encoder.emb_layer_norm_after", ("rotary_emb",)
    pre_norm = True
    norm1, norm2 = "attention.LayerNorm", "LayerNorm"
    ffn = "intermediate.dense", _gelu, "output.dense", "output.dropout"
    inputs, summed = TextTable.inputs, None

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        """It scales each sequence by its share of masked residues, so it needs the mask."""
        x: Tensor | None = inputs.get("inputs_embeds")
        return trunk.embeddings(**only(inputs, "input_ids", "attention_mask")) if x is None else x

    def scale_of(self, trunk: Any, attention: Any) -> float:
        turned = 1 if trunk.rotary_emb is None else trunk.rotary_emb.attention_scaling**2
        return float(turned * attention.scaling * attention.attention_head_size**-0.5)

    def rotary_of(self, trunk: Any, layer: Any) -> nn.Module | None:
        turns = layer.attention.self.position_embedding_type == "rotary"
        return RotaryOf(trunk.rotary_emb.inv_freq) if turns else None
