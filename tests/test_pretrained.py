"""Tiny random models of every family give what `transformers` gives."""

import copy
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import prenorm
from prenorm import Select
from prenorm.pretrained import convert
from prenorm.pretrained.blocks import ACTIVATIONS, weights_for
from prenorm.pretrained.families import FAMILIES
from tests.support import mask_of, shaken

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 40, "max_position_embeddings": 64, "pad_token_id": 1}
IMAGE = {**SIZES, "image_size": 12, "patch_size": 4}
TINY = {
    "Bert": {**TEXT, "intermediate_size": 24},
    "Roberta": {**TEXT, "intermediate_size": 24},
    "XLMRoberta": {**TEXT, "intermediate_size": 24},
    "DistilBert": {**TEXT, "hidden_dim": 24},
    "ModernBert": {
        **TEXT,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0),
        "intermediate_size": 24,
        "local_attention": 4,
    },
    "Esm": {
        **TEXT,
        "intermediate_size": 24,
        "position_embedding_type": "rotary",
        "token_dropout": True,
        "mask_token_id": 5,
    },
    "ViT": {**IMAGE, "intermediate_size": 24},
    "Dinov2": {**IMAGE, "mlp_ratio": 2},
    "Whisper": {
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 1),
        "eos_token_id": 2,
        "begin_suppress_tokens": None,
        "d_model": 16,
        "vocab_size": 40,
        "num_mel_bins": 6,
        "max_source_positions": 10,
        "init_std": 0.3,
    },
}
TEXT_FAMILIES = list(TINY)[:6]


def example_with(words):
    """The code in docs/pretrained.md that holds these words."""
    page = (Path(__file__).parents[1] / "docs" / "pretrained.md").read_text()
    return next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if words in code)


def config_of(family, **settings):
    # Weights as large as these make the maps far from uniform, so that a wrong position shows.
    settings = {"initializer_range": 0.3, **TINY[family], **settings}
    return getattr(transformers, f"{family}Config")(attn_implementation="eager", **settings)


def tiny(family, head="Model", **settings):
    return shaken(getattr(transformers, family + head)(config_of(family, **settings)))


def inputs_for(family, side="right", lengths=(11, 6, 2)):
    if family == "Whisper":
        return {"input_features": torch.randn(len(lengths), 6, 20)}
    if family not in TEXT_FAMILIES:
        return {"pixel_values": torch.randn(len(lengths), 3, 12, 12)}
    padding = mask_of(lengths, max(lengths), side)
    ids = torch.randint(6, 40, padding.shape)
    ids[0, 1::3] = 5  # ESM's mask token, which rescales its sequence
    inputs = {"input_ids": ids.masked_fill(padding, 1), "attention_mask": (~padding).long()}
    if family == "Bert":
        inputs["token_type_ids"] = torch.randint(2, padding.shape)
    return inputs


def assert_close(actual, expected, tolerance=1e-4, scale=None):
    scale = float(expected.detach().abs().max()) if scale is None else scale
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def encode(model, inputs, maps=True):
    """The hidden states and maps from `transformers`, with zeros at padding."""
    whisper = model.config.model_type == "whisper"
    out = (model.get_encoder() if whisper else model.base_model)(**inputs, output_attentions=maps)
    attentions = out.attentions or ()
    if whisper or "attention_mask" not in inputs:
        return [out.last_hidden_state, *attentions]
    real = inputs["attention_mask"][..., None]
    return [out.last_hidden_state * real, *(each * real[:, None] for each in attentions)]


def gradients_of(module, model):
    """Our gradients, under the names that their parameters have in the model's trunk."""
    encoder = copy.deepcopy(module.encoder)
    for slot, parameter in zip(encoder.parameters(), module.encoder.parameters(), strict=True):
        slot.data = parameter.grad
    family = module.family
    shell = {name: p.grad for name, p in family.trunk_of(module.shell).named_parameters()}
    return shell | weights_for(family.trunk_of(model), family, encoder)


def assert_matches(module, model, inputs):
    """Hidden states, maps and the gradients of a loss on both, each to 1e-4 of its scale."""
    hidden, maps = module(**inputs, need_weights=True)
    actual, expected = [hidden, *maps], encode(model, inputs)
    probes = [torch.randn_like(tensor) for tensor in expected]
    for owner, outputs in ((module, actual), (model, expected)):
        owner.zero_grad()
        torch.autograd.backward(outputs, probes)
    for got, want in zip(actual, expected, strict=True):
        assert_close(got, want)
    with torch.no_grad():
        assert_close(module(**inputs)[0], expected[0])

    ours = gradients_of(module, model)
    theirs = {name: p.grad for name, p in module.family.trunk_of(model).named_parameters()}
    for name, want in theirs.items():
        if want is None:
            assert ours[name] is None
        elif name.endswith(("key.bias", "k_lin.bias", "k_proj.bias")):
            # Zero in exact arithmetic without rotary positions, so it has no scale of its own.
            scale = float(theirs[name.replace("bias", "weight")].abs().max())
            assert_close(ours[name], want, scale=scale)
        else:
            assert_close(ours[name], want)


def test_every_family_has_a_tiny_model():
    assert {config_of(family).model_type for family in TINY} == set(FAMILIES)


@pytest.mark.parametrize("family", TINY)
def test_states_maps_and_gradients_match(family, route):
    model = tiny(family)
    module = convert(model)
    for side in ("right", "left", "holes") if family in TEXT_FAMILIES else ("right",):
        assert_matches(module, model, inputs_for(family, side))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("Bert", {"hidden_act": name}) for name in ACTIVATIONS),
        ("Bert", {"layer_norm_eps": 0.1}),
        ("ModernBert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("ModernBert", {"num_hidden_layers": 4, "global_attn_every_n_layers": 2, "norm_eps": 0.1}),
        ("Esm", {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
        ("ViT", {"qkv_bias": False}),
        ("Dinov2", {"use_swiglu_ffn": True}),
        ("Dinov2", {"qkv_bias": False, "layerscale_value": 0.1}),
        ("Whisper", {"activation_function": "relu", "scale_embedding": True}),
    ],
    ids=str,
)
def test_settings_are_followed(family, settings):
    model = tiny(family, **settings)
    assert_matches(convert(model), model, inputs_for(family))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_runs_packed_and_is_zero_at_padding(family, tuned):
    module, inputs = convert(tiny(family)), inputs_for(family, "left")
    padding = inputs["attention_mask"] == 0
    hidden, maps = module(**inputs)
    assert prenorm.explain(module, hidden, padding).packed
    assert maps is None
    assert not hidden[padding].any()


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_the_attention_mask_is_optional(family):
    model = tiny(family)
    assert_matches(convert(model), model, {"input_ids": inputs_for(family)["input_ids"]})


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ModernBert"])
def test_embeddings_can_stand_in_for_ids(family):
    model, inputs = tiny(family), inputs_for(family)
    del inputs["input_ids"]
    assert_matches(convert(model), model, {**inputs, "inputs_embeds": torch.randn(3, 11, 16)})


def test_a_model_without_segments_takes_what_its_tokenizer_returns():
    model, inputs = tiny("DistilBert"), inputs_for("Bert")
    assert_matches(convert(model), model, inputs)


def test_other_image_sizes_and_masked_patches():
    pixels = {"pixel_values": torch.randn(2, 3, 20, 8)}
    vit, dino = tiny("ViT"), tiny("Dinov2")
    assert_matches(convert(vit), vit, {**pixels, "interpolate_pos_encoding": True})
    assert_matches(convert(dino), dino, {**pixels, "bool_masked_pos": torch.rand(2, 10) < 0.5})


def test_rounded_frequencies_come_from_the_checkpoint():
    model = tiny("Esm")
    model.rotary_emb.inv_freq.mul_(1.01)
    assert_matches(convert(model), model, inputs_for("Esm"))


def test_a_window_that_holds_only_padding_has_finite_gradients(route):
    module = convert(tiny("ModernBert")).train()
    hidden, _ = module(**inputs_for("ModernBert", lengths=(20, 1, 0)))
    hidden.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_whisper_ignores_the_attention_mask_and_skips_a_padding_mask(route):
    model, inputs = tiny("Whisper"), inputs_for("Whisper")
    module, frames = convert(model), (~mask_of((8, 8, 8), 20)).long()
    assert_matches(module, model, {**inputs, "attention_mask": frames})

    hidden, _ = module(**inputs, padding_mask=frames[:, ::2] == 0)
    first = model.encoder.layers[0]
    first.register_forward_pre_hook(lambda _, args: (args[0][:, :4], *args[1:]))
    assert_close(hidden[:, :4], model.encoder(**inputs).last_hidden_state)
    assert not hidden[:, 4:].any()


def test_whispers_encoder_converts_alone():
    model, inputs = tiny("Whisper"), inputs_for("Whisper")
    assert_close(convert(model.encoder)(**inputs)[0], encode(model, inputs)[0])


def test_selections_and_head_masks_reach_the_encoder():
    model, inputs = tiny("Bert"), inputs_for("Bert")
    module = convert(model)
    model.encoder.layer[0].attention.output.dense.weight.data[:, 8:] = 0
    asked, factors = Select(layers=[1], rows=[0]), torch.tensor([[1.0, 0.0], [1.0, 1.0]])
    hidden, maps = module(**inputs, need_weights=asked, head_mask=factors)
    expected = encode(model, inputs)
    assert_close(hidden, expected[0])
    assert_close(maps[1], expected[2][:, :, :1])
    assert maps[0] is None


RATES = {
    "Bert": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "DistilBert": ["attention_dropout", "dropout"],
    "ModernBert": ["attention_dropout", "mlp_dropout", "embedding_dropout"],
    "Esm": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "ViT": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "Dinov2": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "Whisper": ["attention_dropout", "dropout", "activation_dropout"],
}


@pytest.mark.parametrize(("family", "rate"), [(f, r) for f in RATES for r in RATES[f]])
def test_each_dropout_falls_where_it_does_in_transformers(family, rate):
    # At a rate of 1 training is deterministic, and the biases show where the zeros fell.
    biases = {"attention_bias": True, "mlp_bias": True} if family == "ModernBert" else {}
    model = tiny(family, **{**dict.fromkeys(RATES[family], 0.0), rate: 1.0}, **biases)
    inputs = inputs_for(family)
    assert_close(convert(model).train()(**inputs)[0], encode(model.train(), inputs)[0])


def test_drop_path_carries_over():
    module = convert(tiny("Dinov2", drop_path_rate=0.25))
    rates = [m.p for m in module.modules() if isinstance(m, prenorm.StochasticDepth)]
    assert rates == [0.25] * 4


def heads_of(family):
    config = config_of(family)
    return [(family, head, {}) for head in FAMILIES[config.model_type](config).heads]


def logits_of(model, inputs):
    out = model(**inputs)
    if "start_logits" in out:
        return torch.stack([out.start_logits, out.end_logits], dim=-1)
    return out.get("pooler_output", out[0])


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        *(case for family in TINY for case in heads_of(family)),
        ("ModernBert", "ForSequenceClassification", {"classifier_pooling": "mean"}),
    ],
    ids=str,
)
def test_heads_give_the_logits_and_train(family, head, settings):
    model, inputs = tiny(family, head, **settings), inputs_for(family)
    module = convert(model)
    actual, expected = module.head(module(**inputs)[0]), logits_of(model, inputs)
    if actual.dim() == 3:
        actual, expected = (logits[inputs["attention_mask"] == 1] for logits in (actual, expected))
    assert_close(actual, expected)
    torch.autograd.backward([actual, expected], [torch.randn_like(actual)] * 2)
    for name, parameter in module.shell.named_parameters():  # tied embeddings among them
        if (want := model.get_parameter(name).grad) is not None:
            assert_close(parameter.grad, want)


@pytest.mark.parametrize("family", ["Roberta", "ModernBert", "Esm"])
def test_a_classifier_reads_the_first_real_token(family):
    model = tiny(family, "ForSequenceClassification")
    module, inputs = convert(model), inputs_for(family, "left")
    alone = model(input_ids=inputs["input_ids"][1:2, -6:]).logits
    assert_close(module.head(module(**inputs)[0])[1:2], alone)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ModernBert"])
def test_an_answer_gets_no_probability_in_the_padding(family):
    model, inputs = tiny(family, "ForQuestionAnswering"), inputs_for(family, lengths=(40, 6, 0))
    module = convert(model)
    scores = module.head(module(**inputs)[0]).log_softmax(1)
    alone = logits_of(model, {name: value[1:2, :6] for name, value in inputs.items()})
    assert_close(scores[1:2, :6], alone.log_softmax(1))
    assert not scores[1, 6:].exp().any()
    assert scores.isfinite().all()


@pytest.mark.parametrize("head", ["ForQuestionAnswering", "ForSequenceClassification"])
def test_a_head_that_looks_along_the_sequence_must_know_the_padding(head):
    module = convert(tiny("ModernBert", head, classifier_pooling="mean"))
    inputs = inputs_for("ModernBert")
    expected = module.head(module(**inputs)[0])
    module.encoder.skip_padding = False
    hidden, _ = module(**inputs)
    with pytest.raises(ValueError, match="attention_mask == 0"):
        module.head(hidden)
    actual = module.head(hidden, inputs["attention_mask"] == 0)
    assert_close(actual.softmax(1), expected.softmax(1))


def test_a_token_head_takes_chosen_tokens():
    model, inputs = tiny("Bert", "ForMaskedLM"), inputs_for("Bert")
    module, chosen = convert(model), inputs["input_ids"] == 5
    assert_close(module.head(module(**inputs)[0][chosen]), model(**inputs).logits[chosen])


def test_whispers_decoder_runs_on_our_hidden_states():
    model, inputs = tiny("Whisper", "ForConditionalGeneration"), inputs_for("Whisper")
    module, text = convert(model), torch.randint(3, 40, (3, 5))
    ours = module.shell(encoder_outputs=(module(**inputs)[0],), labels=text)
    assert_close(ours.logits, model(**inputs, labels=text).logits)


@pytest.mark.parametrize("family", TINY)
def test_the_shell_does_not_run_without_its_layers(family):
    with pytest.raises(RuntimeError, match="have moved"):
        convert(tiny(family)).shell(**inputs_for(family))


@pytest.mark.parametrize("family", TINY)
def test_convert_copies_each_weight_once_and_leaves_the_model_alone(family):
    model, inputs = tiny(family).train(), inputs_for(family)
    before, structure = copy.deepcopy(model.state_dict()), repr(model)
    module = convert(model)
    assert not any(child.training for child in module.modules())
    k_biases = 2 * 16 if family == "Whisper" else 0
    assert sum(p.numel() for p in module.parameters()) == model.num_parameters() + k_biases
    module(**inputs)
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert model.training
    assert repr(model) == structure
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_frozen_weights_stay_frozen():
    model = tiny("Bert")
    model.encoder.layer[0].requires_grad_(False)
    first, second = convert(model).encoder.blocks
    assert not any(parameter.requires_grad for parameter in first.parameters())
    assert all(parameter.requires_grad for parameter in second.parameters())


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("Bert", "is_decoder", True),
        ("Bert", "is_causal", True),
        ("Bert", "add_cross_attention", True),
        ("Bert", "position_embedding_type", "relative_key"),
        ("Bert", "pruned_heads", {0: [1]}),
        ("Bert", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("Bert", "auto_map", {"AutoModel": "modeling.Other"}),
        ("Roberta", "position_embedding_type", "alibi"),
        ("ModernBert", "rope_parameters", {"full_attention": YARN, "sliding_attention": YARN}),
        ("Esm", "position_embedding_type", "relative_key_query"),
        ("Esm", "is_folding_model", True),
        ("ViT", "head_dim", 4),
        ("Whisper", "encoder_layerdrop", 0.1),
        ("Whisper", "apply_spec_augment", True),
        ("Whisper", "use_weighted_layer_sum", True),
    ],
    ids=str,
)
def test_a_setting_that_we_lack_is_refused_by_name(family, setting, value):
    model = tiny(family)
    setattr(model.config, setting, value)
    with pytest.raises(ValueError, match=f"{setting}.* is not implemented"):
        convert(model)


def test_an_unknown_family_or_activation_is_refused_by_name():
    with pytest.raises(ValueError, match="'electra' is not implemented"):
        convert(transformers.ElectraModel(transformers.ElectraConfig(**TINY["Bert"])))
    with pytest.raises(ValueError, match="'mish' is not implemented"):
        convert(tiny("Bert", hidden_act="mish"))
    with pytest.raises(TypeError, match="got Linear"):
        convert(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="WhisperForCausalLM has no"):
        convert(tiny("Whisper", "ForCausalLM"))


@pytest.mark.parametrize(
    "alter",
    [
        lambda layers: layers.pop(1),
        lambda layers: setattr(layers[1].intermediate, "intermediate_act_fn", nn.ReLU()),
        lambda layers: setattr(layers[1].output, "forward", lambda x, residual: residual),
        lambda layers: setattr(layers[1].attention.self, "scaling", 1.0),
        lambda layers: setattr(layers[1].output.dropout, "p", 0.0),
        lambda layers: nn.utils.parametrizations.weight_norm(layers[1].output.dense),
    ],
)
def test_altered_layers_are_refused(alter):
    model = tiny("Bert")
    alter(model.encoder.layer)
    with pytest.raises(ValueError, match=r"altered: encoder\.layer\.1"):
        convert(model)


@pytest.mark.parametrize(
    ("name", "register"),
    [
        ("encoder.layer.1.attention.self.value", "register_forward_hook"),
        ("encoder.layer.0", "register_forward_pre_hook"),
        ("encoder.layer.0.output", "register_full_backward_hook"),
        ("encoder.layer.0.output.dense.weight", "register_hook"),
        ("encoder", "register_forward_hook"),
        ("rotary_emb", "register_forward_hook"),
    ],
)
def test_a_hook_that_would_no_longer_run_is_refused(name, register):
    model, inputs = tiny("Esm"), inputs_for("Esm")
    expected = encode(model, inputs)[0]  # this leaves the hooks of `transformers` itself behind
    handle = getattr(operator.attrgetter(name)(model), register)(lambda *_: None)
    with pytest.raises(ValueError, match=f"hook on model.{name},"):
        convert(model)
    handle.remove()
    assert_close(convert(model)(**inputs)[0], expected)


def test_a_hook_on_the_embeddings_carries_over():
    model, inputs = tiny("Bert"), inputs_for("Bert")
    model.embeddings.register_forward_hook(lambda module, args, out: 2 * out)
    assert_close(convert(model)(**inputs)[0], encode(model, inputs)[0])


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("Bert", "position_ids"),
        ("Bert", "labels"),
        ("Bert", "padding_mask"),
        ("ModernBert", "output_attentions"),
        ("Esm", "inputs_embeds"),
        ("ViT", "attention_mask"),
        ("Whisper", "decoder_input_ids"),
    ],
)
def test_an_input_that_we_lack_is_refused_by_name(family, name):
    with pytest.raises(TypeError, match=f"input {name} is not implemented"):
        convert(tiny(family))(**inputs_for(family), **{name: torch.zeros(3, 11)})


def test_bad_inputs_say_what_to_write():
    bert, ids = convert(tiny("Bert")), torch.ones(2, 5, dtype=torch.long)
    with pytest.raises(TypeError, match="return_tensors"):
        bert(input_ids=[[2, 3]])
    with pytest.raises(TypeError, match="exactly one"):
        bert(attention_mask=ids)
    with pytest.raises(ValueError, match=r"attention_mask .* \(2, 5\).* got \(1, 5\)"):
        bert(input_ids=ids, attention_mask=ids[:1])
    with pytest.raises(ValueError, match=r"\(B, 6, 20\).*padding_mask="):
        convert(tiny("Whisper"))(input_features=torch.zeros(1, 6, 8))
    for model in (tiny("DistilBert"), transformers.BertModel(config_of("Bert"), False)):
        with pytest.raises(ValueError, match="num_labels="):
            convert(model).head(torch.ones(2, 5, 16))


def test_without_transformers_the_error_names_the_extra():
    code = "import sys, prenorm; sys.modules['transformers'] = None; prenorm.pretrained"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "prenorm[pretrained]"' in run.stderr
