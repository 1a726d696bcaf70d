"""`load` and `save`, on folders of tiny models."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from prenorm.pretrained import convert, load, save
from tests.families import (
    RATES,
    TINY,
    assert_close,
    config_of,
    encode,
    example_with,
    inputs_for,
    logits_of,
    tiny,
    without_dropout,
)

CHECKPOINTS = [
    *((family, "Model", {}) for family in TINY),
    *((family, "ForMaskedLM", {}) for family in ("Bert", "Roberta", "ModernBert", "Esm")),
    ("Bert", "ForMultipleChoice", {}),
    ("DistilBert", "ForSequenceClassification", {}),
    ("ViT", "ForImageClassification", {"qkv_bias": False}),
    ("Dinov2", "ForImageClassification", {"use_swiglu_ffn": True}),
    ("Whisper", "ForConditionalGeneration", {}),
    ("Whisper", "ForAudioClassification", {}),
]


def read_back(model, folder):
    loaded, report = type(model).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    return loaded


def train(module, loss):
    optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=0.03)
    module.train()
    for _ in range(5):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    module.eval()


@pytest.mark.parametrize(("family", "head", "settings"), CHECKPOINTS, ids=str)
def test_a_round_trip_changes_no_bit(family, head, settings, tmp_path):
    model = tiny(family, head, **settings)
    model.save_pretrained(tmp_path / "theirs")
    save(load(tmp_path / "theirs"), tmp_path / "ours")
    theirs, ours = (
        safetensors.torch.load_file(tmp_path / folder / "model.safetensors")
        for folder in ("theirs", "ours")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours").architectures == [
        family + head
    ]


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("Bert", "ForMaskedLM"),
        ("ModernBert", "ForMaskedLM"),
        ("Esm", "ForSequenceClassification"),
        ("Dinov2", "ForImageClassification"),
        ("Whisper", "ForAudioClassification"),  # its k has no bias for ours to be saved in
    ],
)
def test_fine_tuned_weights_reach_transformers(family, head, tmp_path):
    model, inputs = tiny(family, head), inputs_for(family, lengths=(9, 9))
    model.save_pretrained(tmp_path)
    module = load(tmp_path)
    train(module, lambda: module.head(module(**inputs)[0]).sin().sum())
    save(module, tmp_path)
    logits = module.head(module(**inputs)[0])
    assert not torch.allclose(logits, logits_of(model, inputs), atol=0.01)
    assert_close(logits, logits_of(read_back(model, tmp_path), inputs))


def test_a_model_without_its_pooler_is_saved(tmp_path):
    model, inputs = transformers.BertModel(config_of("Bert"), False).eval(), inputs_for("Bert")
    save(convert(model), tmp_path)
    assert_close(load(tmp_path)(**inputs)[0], encode(model, inputs)[0])


def test_load_makes_a_new_head_and_keeps_the_encoder(tmp_path):
    model, inputs = tiny("Bert", "ForMaskedLM"), inputs_for("Bert")
    model.save_pretrained(tmp_path)
    for options, shape in [
        ({"num_labels": 5}, (3, 5)),
        ({"id2label": {0: "a", 1: "b", 2: "c"}}, (3, 3)),  # in place of the five just saved
        ({"num_labels": 4, "architecture": "BertForTokenClassification"}, (3, 11, 4)),
    ]:
        module = load(tmp_path, **options)
        hidden, _ = module(**inputs)
        assert_close(hidden, encode(model, inputs)[0])
        assert module.head(hidden).shape == shape
        save(module, tmp_path)
    assert_close(load(tmp_path, num_labels=4).head(hidden), module.head(hidden))


@pytest.mark.parametrize("family", [family for family in TINY if family != "Wav2Vec2"])
def test_load_takes_a_dtype(family, tmp_path):
    model, inputs = tiny(family), inputs_for(family)
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path, dtype=torch.float64)(**inputs)[0].float(), encode(model, inputs)[0])
    half = load(tmp_path, dtype=torch.bfloat16)
    assert half(**inputs)[0].dtype == torch.bfloat16
    save(half, tmp_path / "half")
    torch.testing.assert_close(load(tmp_path / "half").state_dict(), half.state_dict())


def test_a_setting_can_be_overridden(tmp_path):
    tiny("Bert", is_decoder=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is_decoder"):
        load(tmp_path)
    module = load(tmp_path, is_decoder=False, output_hidden_states=True)
    assert len(module(**inputs_for("Bert")).hidden_states) == 3


def test_an_unknown_family_is_refused_before_its_weights_are_read(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'gpt2' is not implemented"):
        load(tmp_path)


def test_load_refuses_to_draw_encoder_weights_at_random(tmp_path):
    tiny("Bert").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks .*encoder\.layer\.2"):
        load(tmp_path, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"lacks .*word_embeddings"):
        load(tmp_path, num_labels=2, vocab_size=50)
    with pytest.raises(ValueError, match='architecture="BertModel"'):
        load(tmp_path, architecture="ViTModel")


def store_without(model, part, folder):
    model.save_pretrained(folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in stored.items() if part not in key}
    assert len(kept) < len(stored)
    safetensors.torch.save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("options", [{}, {"num_labels": 3}], ids=str)
@pytest.mark.parametrize(
    ("family", "head", "part"),
    [
        ("Bert", "Model", "embeddings.LayerNorm"),
        ("Bert", "ForMaskedLM", "word_embeddings"),
        ("ModernBert", "ForMaskedLM", "embeddings.norm"),
        ("ViT", "ForImageClassification", "cls_token"),
        ("Dinov2", "Model", "position_embeddings"),
        ("Whisper", "ForAudioClassification", "conv2"),
        ("Whisper", "Model", "encoder.embed_positions"),
    ],
)
def test_only_a_head_may_be_new(family, head, part, options, tmp_path):
    store_without(tiny(family, head), part, tmp_path)
    with pytest.raises(ValueError, match=r"lacks .* Only a head may be new"):
        load(tmp_path, **options)


@pytest.mark.parametrize("head", ["Model", "ForConditionalGeneration"])
def test_a_decoder_is_no_head(head, tmp_path):
    store_without(tiny("Whisper", head), "decoder.layers.1.fc1", tmp_path)
    with pytest.raises(ValueError, match=r"lacks .*decoder\.layers\.1"):
        load(tmp_path)


def test_a_new_classifier_excuses_no_other_change_of_shape(tmp_path):
    tiny("Dinov2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"position_embeddings.*\[1, 10, 16\] and not \[1, 5, 16"):
        load(tmp_path, num_labels=3, image_size=8)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("Bert", "BertForMultipleChoice"),
        ("DistilBert", "DistilBertForMaskedLM"),
        ("ModernBert", "ModernBertForMaskedLM"),
        ("Esm", "EsmForMaskedLM"),
        ("ViT", "ViTForMaskedImageModeling"),
        ("Whisper", "WhisperForAudioClassification"),
    ],
)
def test_every_kind_of_head_may_be_new(family, architecture, tmp_path):
    model, inputs = tiny(family), inputs_for(family)
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path, architecture=architecture)(**inputs)[0], encode(model, inputs)[0])


def test_frequencies_that_are_not_stored_are_computed(tmp_path):
    model, inputs = tiny("Esm"), inputs_for("Esm")
    store_without(model, "inv_freq", tmp_path)
    assert_close(load(tmp_path)(**inputs)[0], encode(model, inputs)[0])


@pytest.mark.parametrize(
    ("head", "part"), [("Model", "pooler"), ("ForSequenceClassification", "classifier")]
)
def test_a_random_head_runs_only_if_it_was_asked_for(head, part, tmp_path):
    model, inputs = tiny("Bert", head), inputs_for("Bert")
    store_without(model, part, tmp_path)
    module = load(tmp_path)
    hidden, _ = module(**inputs)
    assert_close(hidden, encode(model, inputs)[0])
    with pytest.raises(ValueError, match=f'lacks {part}.*architecture="Bert{head}"'):
        module.head(hidden)
    logits = load(tmp_path, architecture=f"Bert{head}").head(hidden)
    assert logits.shape == logits_of(model, inputs).shape


def test_lora_trains_merges_and_saves(tmp_path):
    model, inputs = tiny("Bert", "ForSequenceClassification"), inputs_for("Bert")
    config = peft.LoraConfig(target_modules=["query", "value"], modules_to_save=["classifier"])
    adapted = peft.get_peft_model(convert(model), config)
    train(adapted, lambda: adapted.head(adapted(**inputs)[0]).sin().sum())
    hidden, _ = adapted(**inputs)
    logits = adapted.head(hidden)
    assert not torch.allclose(hidden, encode(model, inputs)[0], atol=0.01)
    with pytest.raises(TypeError, match="merge_and_unload"):
        save(adapted, tmp_path)
    with pytest.raises(ValueError, match="Merge adapters"):
        save(adapted.get_base_model(), tmp_path)
    save(adapted.merge_and_unload(), tmp_path)
    assert_close(read_back(model, tmp_path)(**inputs).logits, logits)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "ForSequenceClassification") for family in ("DistilBert", "ModernBert", "Bert")),
        ("Roberta", "ForQuestionAnswering"),
        ("Whisper", "ForAudioClassification"),
    ],
)
def test_the_documented_adapter_holds_the_whole_new_head(family, head, tmp_path):
    def new():
        return load(tmp_path, architecture=family + head)

    tiny(family, "Model" if family == "Whisper" else "ForMaskedLM").save_pretrained(tmp_path)
    scope, inputs = {"peft": peft, "model": new()}, inputs_for(family, lengths=(9, 9))
    exec(example_with("LoraConfig").split("...")[0], scope)
    adapted = scope["adapted"]
    train(adapted, lambda: adapted.head(adapted(**inputs)[0]).sin().sum())
    logits = adapted.head(adapted(**inputs)[0])
    adapted.save_pretrained(tmp_path / "adapter")
    save(adapted.merge_and_unload(), tmp_path / "merged")
    for twin in (
        peft.PeftModel.from_pretrained(new(), tmp_path / "adapter"),
        load(tmp_path / "merged"),
    ):
        assert_close(twin.head(twin(**inputs)[0]), logits)


def layer(module):
    return module.shell.base_model.encoder.layer[1]


@pytest.mark.parametrize(
    "alter",
    [
        lambda module: parametrizations.weight_norm(module.encoder.blocks[0].attn.out),
        lambda module: parametrizations.weight_norm(module.shell.classifier),
        lambda module: prune.l1_unstructured(layer(module).output.dense, "weight", 0.5),
        lambda module: module.shell.bert.encoder.layer.pop(1),
        lambda module: setattr(layer(module).intermediate, "intermediate_act_fn", nn.GELU("tanh")),
        lambda module: setattr(module.shell, "classifier", nn.Linear(16, 7)),
        lambda module: setattr(layer(module).attention.self, "attention_head_size", 4),
        lambda module: setattr(layer(module).attention.self, "scaling", 1.0),
        lambda module: setattr(module.config, "num_attention_heads", 4),
        lambda module: setattr(layer(module).attention.self.dropout, "p", 0.5),
        lambda module: setattr(module.encoder.blocks[1].norm1, "eps", 0.1),
        lambda module: setattr(module.shell.get_input_embeddings(), "max_norm", 1.0),
        lambda module: module.shell.bert.embeddings.position_ids.add_(1),
    ],
)
def test_save_refuses_what_transformers_would_load_differently(alter, tmp_path):
    module = convert(tiny("Bert", "ForSequenceClassification"))
    alter(module)
    with pytest.raises(ValueError, match="could not load"):
        save(module, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "alter", "cause"),
    [
        ("ModernBert", lambda m: m.encoder.blocks[0].attn.rotary.frequencies.mul_(0.5), "inv_freq"),
        ("Esm", lambda m: setattr(m.shell.esm.embeddings, "token_dropout", False), "token_dropout"),
    ],
)
def test_save_names_a_setting_that_it_cannot_store(family, alter, cause, tmp_path):
    module = convert(tiny(family, "ForSequenceClassification"))
    alter(module)
    with pytest.raises(ValueError, match=cause):
        save(module, tmp_path)


def test_frequencies_are_saved_where_the_checkpoint_has_a_place_for_them(tmp_path):
    module, inputs = convert(tiny("Esm")), inputs_for("Esm")
    module.shell.rotary_emb.inv_freq.mul_(0.5)
    save(module, tmp_path)
    assert_close(load(tmp_path)(**inputs)[0], module(**inputs)[0])


@pytest.mark.parametrize("family", RATES)
def test_changed_dropout_is_saved(family, tmp_path):
    rates = dict.fromkeys((name for name in RATES[family] if "layerdrop" not in name), 0.25)
    module, inputs = convert(tiny(family, **rates)), inputs_for(family)
    save(without_dropout(module), tmp_path)
    loaded = load(tmp_path).train()
    assert_close(loaded(**inputs)[0], module(**inputs)[0])


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ModernBert", "Esm"])
def test_what_changes_no_result_does_not_stop_a_save(family, tmp_path):
    module, inputs = convert(tiny(family, "ForSequenceClassification")), inputs_for(family)
    module.encoder.checkpoint, module.encoder.blocks[0].skip_padding = True, False
    module.shell.gradient_checkpointing_enable()
    module.shell.base_model.note = "mine"
    if family != "Esm":
        module.config.num_labels, module.shell.classifier = 7, nn.Linear(16, 7)
    random_state = torch.get_rng_state()
    save(module.half().float().train(), tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(load(tmp_path)(**inputs)[0], module.eval()(**inputs)[0])


def test_a_parametrization_made_permanent_is_saved(tmp_path):
    model, inputs = tiny("Bert"), inputs_for("Bert")
    module = convert(model)
    query = layer(module).attention.self.query
    parametrize.register_parametrization(query, "weight", nn.Tanh())
    parametrize.remove_parametrizations(query, "weight")
    save(module, tmp_path)
    assert_close(encode(read_back(model, tmp_path), inputs)[0], module(**inputs)[0])
