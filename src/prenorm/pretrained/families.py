"""The families: for each, a table of its names and settings in `transformers`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prenorm.block import PostNormBlock, TransformerBlock
from prenorm.pretrained import embeddings
from prenorm.pretrained.heads import first, first_and_mean_of_rest, from_first, mean, relu
from prenorm.pretrained.table import Family, Rope
from prenorm.window import Window


def bert(config: Any) -> Family:
    return Family(
        block=PostNormBlock,
        embed=embeddings.segmented_text,
        layers="encoder.layer",
        parts={
            "attn.qkv": "attention.self.query attention.self.key attention.self.value",
            "attn.out": "attention.output.dense",
            "norm1": "attention.output.LayerNorm",
            "norm2": "output.LayerNorm",
            "ffn.0": "intermediate.dense",
            "ffn.3": "output.dense",
        },
        activation=config.hidden_act,
        attention_dropout=config.attention_probs_dropout_prob,
        output_dropout=config.hidden_dropout_prob,
        ffn_dropout=config.hidden_dropout_prob,
        heads={
            "Model": (from_first, "pooler"),
            "ForSequenceClassification": (from_first, "bert.pooler", "dropout", "classifier"),
            "ForTokenClassification": ("dropout", "classifier"),
            "ForQuestionAnswering": ("qa_outputs",),
            "ForMaskedLM": ("cls",),
            "ForPreTraining": ("cls.predictions",),
        },
        only={"position_embedding_type": ("absolute",)},
    )


def roberta(config: Any) -> Family:
    return replace(
        bert(config),
        heads={
            "Model": (from_first, "pooler"),
            "ForSequenceClassification": (from_first, "classifier"),
            "ForTokenClassification": ("dropout", "classifier"),
            "ForQuestionAnswering": ("qa_outputs",),
            "ForMaskedLM": ("lm_head",),
        },
    )


def distilbert(config: Any) -> Family:
    return Family(
        block=PostNormBlock,
        embed=embeddings.text,
        layers="transformer.layer",
        parts={
            "attn.qkv": "attention.q_lin attention.k_lin attention.v_lin",
            "attn.out": "attention.out_lin",
            "norm1": "sa_layer_norm",
            "norm2": "output_layer_norm",
            "ffn.0": "ffn.lin1",
            "ffn.3": "ffn.lin2",
        },
        activation=config.activation,
        attention_dropout=config.attention_dropout,
        output_dropout=0.0,
        ffn_dropout=config.dropout,
        heads={
            "ForSequenceClassification": (first, "pre_classifier", relu, "dropout", "classifier"),
            "ForTokenClassification": ("dropout", "classifier"),
            "ForQuestionAnswering": ("dropout", "qa_outputs"),
            "ForMaskedLM": ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        },
    )


def modernbert(config: Any) -> Family:
    kinds, local = config.layer_types, Window(config.sliding_window, config.sliding_window)
    pooling = {"cls": first, "mean": mean}[config.classifier_pooling]
    return Family(
        block=TransformerBlock,
        embed=embeddings.text,
        layers="layers",
        final_norm="final_norm",
        parts={
            "attn.qkv": "attn.Wqkv",
            "attn.out": "attn.Wo",
            "norm1": "attn_norm",
            "norm2": "mlp_norm",
            "ffn.0": "mlp.Wi",
            "ffn.3": "mlp.Wo",
        },
        activation=config.hidden_activation,
        gated=True,
        attention_dropout=config.attention_dropout,
        output_dropout=config.attention_dropout,
        activation_dropout=config.mlp_dropout,
        ffn_dropout=0.0,
        ropes={
            layer: Rope(config.rope_parameters[kind]["rope_theta"], f"rotary_emb.{kind}_inv_freq")
            for layer, kind in enumerate(kinds)
        },
        windows={layer: local for layer, kind in enumerate(kinds) if kind == "sliding_attention"},
        heads={
            "ForSequenceClassification": (pooling, "head", "drop", "classifier"),
            "ForTokenClassification": ("head", "drop", "classifier"),
            "ForQuestionAnswering": ("head", "drop", "classifier"),
            "ForMaskedLM": ("head", "decoder"),
        },
        only={f"rope_parameters.{kind}.rope_type": ("default",) for kind in kinds},
    )


def esm(config: Any) -> Family:
    rotary = range(config.num_hidden_layers if config.position_embedding_type == "rotary" else 0)
    return Family(
        block=TransformerBlock,
        embed=embeddings.protein,
        layers="encoder.layer",
        final_norm="encoder.emb_layer_norm_after",
        parts={
            "attn.qkv": "attention.self.query attention.self.key attention.self.value",
            "attn.out": "attention.output.dense",
            "norm1": "attention.LayerNorm",
            "norm2": "LayerNorm",
            "ffn.0": "intermediate.dense",
            "ffn.3": "output.dense",
        },
        activation="gelu",
        attention_dropout=config.attention_probs_dropout_prob,
        output_dropout=config.hidden_dropout_prob,
        ffn_dropout=config.hidden_dropout_prob,
        ropes=dict.fromkeys(rotary, Rope(config.rope_theta, "rotary_emb.inv_freq")),
        heads={
            "Model": (from_first, "pooler"),
            "ForSequenceClassification": (from_first, "classifier"),
            "ForTokenClassification": ("dropout", "classifier"),
            "ForMaskedLM": ("lm_head",),
        },
        only={"position_embedding_type": ("rotary", "absolute"), "is_folding_model": (False,)},
    )


def vit(config: Any) -> Family:
    return Family(
        block=TransformerBlock,
        embed=embeddings.fixed_size_image,
        layers="layers",
        final_norm="layernorm",
        parts={
            "attn.qkv": "attention.q_proj attention.k_proj attention.v_proj",
            "attn.out": "attention.o_proj",
            "norm1": "layernorm_before",
            "norm2": "layernorm_after",
            "ffn.0": "mlp.fc1",
            "ffn.3": "mlp.fc2",
        },
        activation=config.hidden_act,
        attention_dropout=config.attention_probs_dropout_prob,
        output_dropout=config.hidden_dropout_prob,
        ffn_dropout=config.hidden_dropout_prob,
        heads={"Model": ("pooler",), "ForImageClassification": (first, "classifier")},
    )


def dinov2(config: Any) -> Family:
    swiglu = config.use_swiglu_ffn
    return Family(
        block=TransformerBlock,
        embed=embeddings.image,
        layers="encoder.layer",
        final_norm="layernorm",
        parts={
            "attn.qkv": "attention.q_proj attention.k_proj attention.v_proj",
            "attn.out": "attention.o_proj",
            "attn.post.0": "layer_scale1",
            "norm1": "norm1",
            "norm2": "norm2",
            "ffn.0": "mlp.gate_proj mlp.up_proj" if swiglu else "mlp.fc1",
            "ffn.3": "mlp.down_proj" if swiglu else "mlp.fc2",
            "ffn.4.0": "layer_scale2",
        },
        activation="silu" if swiglu else config.hidden_act,
        gated=swiglu,
        attention_dropout=config.attention_probs_dropout_prob,
        output_dropout=0.0,
        ffn_dropout=0.0,
        drop_path=config.drop_path_rate,
        heads={"Model": (first,), "ForImageClassification": (first_and_mean_of_rest, "classifier")},
    )


def whisper(config: Any) -> Family:
    return Family(
        block=TransformerBlock,
        embed=embeddings.speech,
        trunk="encoder",
        layers="layers",
        final_norm="layer_norm",
        parts={
            "attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attn.out": "self_attn.out_proj",
            "norm1": "self_attn_layer_norm",
            "norm2": "final_layer_norm",
            "ffn.0": "fc1",
            "ffn.3": "fc2",
        },
        activation=config.activation_function,
        attention_dropout=config.attention_dropout,
        output_dropout=config.dropout,
        activation_dropout=config.activation_dropout,
        ffn_dropout=config.dropout,
        heads={"ForAudioClassification": ("projector", mean, "classifier")},
        only={
            "encoder_layerdrop": (0,),
            "apply_spec_augment": (False,),
            "use_weighted_layer_sum": (False,),
        },
    )


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "distilbert": distilbert,
    "modernbert": modernbert,
    "esm": esm,
    "vit": vit,
    "dinov2": dinov2,
    "whisper": whisper,
}
