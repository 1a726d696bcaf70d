"""Tiny random models of every family, their inputs, and comparisons with an untouched twin."""

import copy
import re
from pathlib import Path

import torch
import transformers

import prenorm
from tests.support import mask_of, shaken

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": 40, "pad_token_id": 1}
TEXT = {**SIZES, **WORDS, "max_position_embeddings": 64}
BERT = {**TEXT, "intermediate_size": 24}
IMAGE = {**SIZES, "image_size": 12, "patch_size": 4}
ENDS = {"bos_token_id": 0, "eos_token_id": 3}
LLAMA = {**BERT, **ENDS, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
BART = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    **WORDS,
    **dict.fromkeys(["bos_token_id", "decoder_start_token_id"], 1),
    "eos_token_id": 2,
    "d_model": 16,
    "init_std": 0.3,
}
TEXT_MODELS = {
    "Bert": BERT,
    "Roberta": BERT,
    "XLMRoberta": BERT,
    "Camembert": BERT,
    "Electra": {**BERT, "embedding_size": 12},
    "MPNet": BERT,
    "DistilBert": {**TEXT, "hidden_dim": 24},
    "ModernBert": {**BERT, **ENDS, "cls_token_id": 0, "sep_token_id": 0, "local_attention": 4},
    "Esm": {
        **BERT,
        "position_embedding_type": "rotary",
        "token_dropout": True,
        "mask_token_id": 5,
    },
    "T5": {
        **WORDS,
        **{"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
        "decoder_start_token_id": 1,
    },
    "Bart": {**BART, "max_position_embeddings": 64},
    "Llama": LLAMA,
    "Qwen3": LLAMA,
    "CLIPText": {**BERT, **ENDS, "initializer_factor": 2.0},
    "SiglipText": {**BERT, **ENDS},
}
TINY = {
    **TEXT_MODELS,
    "ViT": {**IMAGE, "intermediate_size": 24},
    "Dinov2": {**IMAGE, "mlp_ratio": 2},
    "CLIPVision": {**IMAGE, "intermediate_size": 24, "initializer_factor": 2.0},
    "SiglipVision": {**IMAGE, "intermediate_size": 24},
    "Whisper": {
        **BART,
        **{"begin_suppress_tokens": None, "num_mel_bins": 6, "max_source_positions": 10},
    },
    "Wav2Vec2": {
        **SIZES,
        **{"conv_dim": (6, 6), "conv_kernel": (4, 2), "conv_stride": (2, 2), "vocab_size": 9},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **{"intermediate_size": 24, "mask_time_prob": 0.0, "layerdrop": 0.0},
    },
}
TEXT_FAMILIES = list(TEXT_MODELS)
RATES = {
    "Bert": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "MPNet": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "DistilBert": ["attention_dropout", "dropout"],
    "ModernBert": ["attention_dropout", "mlp_dropout", "embedding_dropout"],
    "Esm": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "Bart": ["attention_dropout", "dropout", "activation_dropout", "encoder_layerdrop"],
    "Llama": ["attention_dropout"],
    "CLIPText": ["attention_dropout"],
    "ViT": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "Dinov2": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "Whisper": ["attention_dropout", "dropout", "activation_dropout", "encoder_layerdrop"],
    "Wav2Vec2": [
        *("attention_dropout", "hidden_dropout", "activation_dropout"),
        *("feat_proj_dropout", "layerdrop"),
    ],
}


def example_with(words, page="pretrained"):
    """The code in a page of the docs that holds these words."""
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text()
    return next(code for code in re.findall(r"```python\n(.*?)```", text, re.S) if words in code)


def config_of(family, **settings):
    # Weights as large as these make the maps far from uniform, so that a wrong position shows.
    settings = {
        "initializer_range": 0.3,
        "attn_implementation": "eager",
        **TINY[family],
        **settings,
    }
    return getattr(transformers, f"{family}Config")(**settings)


def tiny(family, head="Model", **settings):
    return shaken(getattr(transformers, family + head)(config_of(family, **settings)))


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if (name == "p" or name.endswith("dropout")) and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def twins(model, **options):
    """An accelerated copy of the model, and the model."""
    return prenorm.accelerate(copy.deepcopy(model), **options), model


def trunk_of(model):
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def inputs_for(family, side="right", lengths=(11, 6, 2)):
    padding = mask_of(lengths, max(lengths), side)
    if family == "Whisper":
        return {"input_features": torch.randn(len(lengths), 6, 20)}
    if family == "Wav2Vec2":  # as many frames as `lengths` says
        real = ~mask_of([4 * n + 2 for n in lengths], 4 * max(lengths) + 2)
        return {"input_values": torch.randn(real.shape) * real, "attention_mask": real.long()}
    if family not in TEXT_FAMILIES:
        return {"pixel_values": torch.randn(len(lengths), 3, 12, 12)}
    ids = torch.randint(6, 40, padding.shape)
    ids[0, 1::3] = 5  # ESM's mask token, which rescales its sequence
    inputs = {"input_ids": ids.masked_fill(padding, 1), "attention_mask": (~padding).long()}
    if family == "Bert":
        inputs["token_type_ids"] = torch.randint(2, padding.shape)
    return inputs


def real_tokens(model, inputs, hidden):
    """(B, T), True where `hidden` is no padding."""
    mask = inputs.get("attention_mask")
    if mask is None or "input_features" in inputs:
        return torch.ones(hidden.shape[:2], dtype=torch.bool)
    if "input_values" in inputs:
        return model._get_feature_vector_attention_mask(hidden.shape[1], mask)
    return mask == 1


def assert_close(actual, expected, tolerance=1e-4, scale=None):
    scale = float(expected.detach().abs().max()) if scale is None else scale
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_gradients(ours, theirs):
    theirs = {name: p.grad for name, p in theirs.named_parameters()}
    assert any(grad is not None for grad in theirs.values())
    for name, parameter in ours.named_parameters():
        if (want := theirs[name]) is None:
            assert parameter.grad is None, name
        elif re.search(r"(key|k_lin|k_proj|\.k|conv)\.bias", name):
            # Zero in exact arithmetic without rotary positions, so it has no scale of its own.
            weight = theirs.get(name.replace("bias", "weight"), want)
            assert_close(parameter.grad, want, scale=float(weight.abs().max()))
        else:
            assert_close(parameter.grad, want)


def encode(model, inputs, maps=True):
    """The hidden states and maps from `transformers`, with zeros at padding."""
    out = trunk_of(model)(**inputs, output_attentions=maps)
    real = real_tokens(model, inputs, out.last_hidden_state)[..., None]
    return [out.last_hidden_state * real, *(each * real[:, None] for each in out.attentions or ())]


def logits_of(model, inputs):
    out = model(**inputs)
    if "start_logits" in out:
        return torch.stack([out.start_logits, out.end_logits], dim=-1)
    return out.get("pooler_output", out[0])


def assert_fast(model, *args, packed=None, **inputs):
    """That this call runs on our blocks."""
    route = prenorm.explain(model, *args, **inputs)
    assert route.backend not in ("own", "reference"), route
    assert packed is None or route.packed == packed, route


def assert_own(cause, model, *args, **inputs):
    """That this call runs the model's own code, for this reason."""
    route = prenorm.explain(model, *args, **inputs)
    assert route.backend == "own", route
    assert re.search(cause, str(route)), route
