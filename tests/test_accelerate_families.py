"""An accelerated model of each family gives what its untouched twin gives."""

import pytest
import torch
import transformers

from prenorm import accelerate
from prenorm.kernels.cpu import openmp
from prenorm.layer import views_in
from prenorm.pretrained.families import TABLES
from prenorm.runtime.call import Call
from tests.families import (
    RATES,
    TEXT_FAMILIES,
    TINY,
    assert_close,
    assert_fast,
    assert_own,
    assert_same_gradients,
    config_of,
    encode,
    inputs_for,
    real_tokens,
    tiny,
    trunk_of,
    twins,
)
from tests.support import shaken

ALL = {"output_hidden_states": True, "output_attentions": True}


def assert_matches(model, inputs):
    """Each field of the output, with zeros at padding, and the gradient of each weight."""
    ours, theirs = map(trunk_of, twins(model))
    with torch.no_grad():
        actual, expected = ours(**inputs, **ALL), theirs(**inputs, **ALL)
        replayed = [ours(**inputs).last_hidden_state for _ in range(2)]
    real = real_tokens(model, inputs, expected.last_hidden_state)[..., None]
    assert_fast(ours, **inputs, packed=not real.all())
    assert (type(actual), list(actual)) == (type(expected), list(expected))
    states = [actual.last_hidden_state, *replayed, *actual.hidden_states]
    for got, want in zip(states, [expected[0]] * 3 + [*expected.hidden_states], strict=True):
        assert_close(got, want * real)
        assert not (got * ~real).any()
    for got, want in zip(actual.attentions, expected.attentions, strict=True):
        assert_close(got * real[:, None], want * real[:, None])
    for name in {"pooler_output", "extract_features"} & set(expected):
        assert_close(actual[name], expected[name])

    probe = torch.randn_like(expected[0]) * real
    for each in (ours, theirs):
        each.zero_grad()
        each(**inputs)[0].backward(probe)
    assert_same_gradients(ours, theirs)


def test_every_table_has_a_tiny_model():
    trunks = {type(views_in(twins(tiny(family))[0])[0].trunk).__name__ for family in TINY}
    assert trunks == set(TABLES)


@pytest.mark.parametrize("family", TINY)
def test_states_maps_and_gradients_match(family, route):
    model = tiny(family)
    assert_matches(model, inputs_for(family))
    if family in TEXT_FAMILIES and family != "CLIPText":  # whose pooling would find no key
        assert_matches(model, inputs_for(family, "left"))
        assert_matches(model, inputs_for(family, "holes"))


ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    {
        **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16},
        **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
]
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
ACTIVATIONS = "gelu_python", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish", "mish"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("Bert", {"hidden_act": name}) for name in ACTIVATIONS),
        ("Bert", {"layer_norm_eps": 0.1}),
        ("Electra", {"embedding_size": 16}),
        ("ModernBert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("ModernBert", {"num_hidden_layers": 4, "global_attn_every_n_layers": 2, "norm_eps": 0.1}),
        ("ModernBert", {"hidden_activation": "mish"}),
        ("Esm", {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
        ("T5", {"feed_forward_proj": "gated-gelu"}),
        ("Bart", {"scale_embedding": True}),
        *(("Llama", {"rope_parameters": {"rope_theta": 100.0, **rope}}) for rope in ROPES),
        ("Llama", {"is_causal": False, "attention_bias": True, "mlp_bias": True}),
        ("Llama", {"tie_last_hidden_states": False}),
        ("Qwen3", SLIDING),
        ("Qwen3", {**SLIDING, "is_causal": False}),
        ("CLIPText", {"eos_token_id": 2}),
        ("ViT", {"qkv_bias": False, "head_dim": 4}),
        ("Dinov2", {"use_swiglu_ffn": True}),
        ("Dinov2", {"qkv_bias": False, "layerscale_value": 0.1, "drop_path_rate": 0.5}),
        ("SiglipVision", {"vision_use_head": False}),
        ("Whisper", {"activation_function": "relu", "scale_embedding": True}),
        ("Wav2Vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
    ],
    ids=str,
)
def test_settings_are_followed(family, settings):
    assert_matches(tiny(family, **settings), inputs_for(family))


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_a_batch_of_many_tokens(family, route):
    assert_matches(tiny(family), inputs_for(family, "holes", [50, 3, 41] * 7))


@pytest.mark.parametrize("family", ["MPNet", "T5"])
def test_far_distances_fall_into_the_same_buckets(family):
    model = tiny(family, max_position_embeddings=200)
    assert_matches(model, inputs_for(family, lengths=(150, 40)))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_the_mask_is_optional_and_embeddings_stand_in_for_ids(family):
    model, inputs = tiny(family), inputs_for(family)
    assert_matches(model, {"input_ids": inputs.pop("input_ids")})
    if not family.endswith("Text"):
        width = model.get_input_embeddings().embedding_dim
        assert_matches(model, {**inputs, "inputs_embeds": torch.randn(3, 11, width)})


@pytest.mark.parametrize("family", [f for f in TEXT_FAMILIES if f not in ("T5", "Bart")])
def test_position_ids(family):
    model = tiny(family)
    inputs = {**inputs_for(family), "position_ids": torch.randint(2, 30, (3, 11))}
    if family not in ("ModernBert", "Esm", "Llama", "Qwen3"):
        assert_matches(model, inputs)
        del inputs["attention_mask"]
    ours, _ = twins(model)
    assert_own("position_ids", ours, **inputs)
    assert torch.equal(ours(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("options", [{}, ALL], ids=["plain", "all"])
@pytest.mark.parametrize("family", TINY)
def test_tuples_have_the_same_entries(family, options):
    def shapes(value):
        return [shapes(each) for each in value] if isinstance(value, tuple) else value.shape

    ours, theirs = map(trunk_of, twins(tiny(family, use_cache=False)))
    inputs = {**inputs_for(family), **options, "return_dict": False}
    assert shapes(ours(**inputs)) == shapes(theirs(**inputs))


def test_a_tuple_keeps_the_place_of_mpnets_missing_pooler():
    ours, _ = twins(shaken(transformers.MPNetModel(config_of("MPNet"), add_pooling_layer=False)))
    out = ours(**inputs_for("MPNet"), return_dict=False, output_hidden_states=True)
    assert out[1] is None
    assert len(out[2]) == 3


def test_the_configuration_may_ask_for_the_outputs():
    ours, theirs = twins(tiny("Bert", **ALL, return_dict=False))
    inputs = inputs_for("Bert")
    assert len(ours(**inputs)) == len(theirs(**inputs)) == 5


def test_sdpa_models_return_their_maps_too():
    (ours, _), inputs = twins(model := tiny("Bert")), inputs_for("Bert")
    ours.set_attn_implementation("sdpa")
    with torch.no_grad():
        assert_close(ours(**inputs, output_attentions=True).attentions[1], encode(model, inputs)[2])


def test_the_output_has_a_gradient_in_each_state_and_map():
    inputs, gradients = inputs_for("ModernBert", lengths=(9, 9)), []
    for model in twins(tiny("ModernBert")):
        out = model(**inputs, **ALL)
        inner = [*out.hidden_states, *out.attentions]
        out = model(**inputs, output_hidden_states=True), out
        gradients.append(
            torch.autograd.grad(out[0][0].sin().sum(), out[0].hidden_states)
            + torch.autograd.grad(out[1][0].sin().sum(), inner)
        )
    for got, want in zip(*gradients, strict=True):
        assert_close(got, want)


def test_other_image_sizes_and_masked_patches():
    pixels = {"pixel_values": torch.randn(2, 3, 20, 8)}
    for family in ("ViT", "CLIPVision", "SiglipVision"):
        assert_matches(tiny(family), {**pixels, "interpolate_pos_encoding": True})
    assert_matches(tiny("Dinov2"), {**pixels, "bool_masked_pos": torch.rand(2, 10) < 0.5})


@pytest.mark.parametrize(("family", "rate"), [(f, r) for f in RATES for r in RATES[f]])
def test_each_dropout_falls_where_it_does_in_transformers(family, rate):
    # At a rate of 1 training is deterministic, and the biases show where the zeros fell.
    biases = {"attention_bias": True, "mlp_bias": True} if family in ("ModernBert", "Llama") else {}
    ours, theirs = twins(tiny(family, **{**dict.fromkeys(RATES[family], 0.0), rate: 1.0}, **biases))
    inputs = inputs_for(family)
    assert_close(encode(ours.train(), inputs, False)[0], encode(theirs.train(), inputs, False)[0])


@pytest.mark.parametrize(
    "place", ["layer.0.SelfAttention", "layer.0.dropout", "layer.1.DenseReluDense.dropout"]
)
def test_t5_drops_in_each_place(place):
    (ours, theirs), inputs = twins(tiny("T5", dropout_rate=0.0).train()), inputs_for("T5")
    for model in (ours, theirs):
        part = model.encoder.block[1].get_submodule(place)
        setattr(part, "p" if place.endswith("dropout") else "dropout", 1.0)
    assert_close(encode(ours, inputs, False)[0], encode(theirs, inputs, False)[0])


@torch.no_grad()
def test_layerdrop_and_drop_path_draw_anew_at_each_call():
    still = dict.fromkeys(RATES["Bart"], 0.0)
    for family, settings in (
        ("Bart", {**still, "encoder_layerdrop": 0.5}),
        ("Dinov2", {"drop_path_rate": 0.5}),
    ):
        ours, inputs = trunk_of(twins(tiny(family, **settings))[0]).train(), inputs_for(family)
        assert_fast(ours, **inputs)
        assert len({float(ours(**inputs)[0].sin().sum()) for _ in range(30)}) >= 4


@pytest.mark.parametrize("family", ["MPNet", "ModernBert", "T5", "Qwen3", "Dinov2", "Wav2Vec2"])
def test_checkpointing_repeats_the_dropout(family):
    rates = {"attention_dropout": 0.2, "drop_path_rate": 0.5, "hidden_dropout_prob": 0.2}
    models, inputs = twins(accelerate(tiny(family, **rates)).train()), inputs_for(family)
    views_in(models[0])[0].checkpoint = True
    for model in models:
        torch.manual_seed(0)
        trunk_of(model)(**inputs)[0].sin().sum().backward()
    assert_same_gradients(*models)


def test_whisper_stays_finite_in_float16():
    model, inputs = tiny("Whisper").half(), inputs_for("Whisper")
    with torch.no_grad():
        for layer in model.encoder.layers:
            layer.fc2.bias[0] = 60_000
    ours, _ = twins(model)
    features = inputs["input_features"].half()
    assert_fast(ours.encoder, features)
    actual, expected = (each.encoder(features)[0] for each in (ours, model))
    assert expected.isfinite().all()
    assert_close(actual, expected, tolerance=4e-3)


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_both_towers_in_one_model(name):
    towers = {f"{side.lower()}_config": TINY[name + side] for side in ("Text", "Vision")}
    model = shaken(
        getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**towers))
    )
    inputs = inputs_for(f"{name}Text") | inputs_for(f"{name}Vision")
    ours, _ = twins(model)
    assert_fast(ours.text_model, inputs["input_ids"], inputs["attention_mask"], packed=True)
    assert_fast(ours.vision_model, inputs["pixel_values"])
    assert_close(ours(**inputs).logits_per_text, model(**inputs).logits_per_text)


@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert", "Llama", "Qwen3"])
def test_a_repeated_call_is_one_native_call(family, monkeypatch):
    model, launches, run = accelerate(tiny(family)), [], openmp.run_on_team
    inputs = inputs_for(family)
    with torch.no_grad():
        expected = model(**inputs)[0]
        monkeypatch.setattr(openmp, "run_on_team", lambda *given: launches.append(run(*given)))
        monkeypatch.setattr(Call, "attend", None)
        assert torch.equal(model(**inputs)[0], expected) and len(launches) == 1
