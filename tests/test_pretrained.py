"""What `load` and `convert` return is a view of an accelerated model."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import prenorm
from prenorm import Select
from prenorm.pretrained import convert
from tests.families import (
    TEXT_FAMILIES,
    TINY,
    assert_close,
    assert_same_gradients,
    config_of,
    encode,
    inputs_for,
    logits_of,
    tiny,
)
from tests.support import mask_of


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
    assert_same_gradients(module.shell, model)


@pytest.mark.parametrize("family", TINY)
def test_states_maps_and_gradients_match(family, route):
    model = tiny(family)
    assert_matches(convert(model), model, inputs_for(family, "holes"))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_runs_packed_and_is_zero_at_padding(family, tuned):
    module, inputs = convert(tiny(family)), inputs_for(family, "left")
    padding = inputs["attention_mask"] == 0
    hidden, maps = module(**inputs)
    assert prenorm.explain(module, hidden, padding).packed
    assert maps is None
    assert not hidden[padding].any()


def test_a_model_without_segments_takes_what_its_tokenizer_returns():
    model, inputs = tiny("DistilBert"), inputs_for("Bert")
    assert_matches(convert(model), model, inputs)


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


TEXT_HEADS = "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"
WITH_SPANS = "Bert", "Roberta", "Electra", "MPNet", "DistilBert", "ModernBert"
HEADS = [
    *((family, head) for family in (*WITH_SPANS, "Esm") for head in TEXT_HEADS),
    *((family, "ForQuestionAnswering") for family in WITH_SPANS),
    *((family, "Model") for family in ("Bert", "Roberta", "MPNet", "Esm", "ViT", "Dinov2")),
    *((family, "ForImageClassification") for family in ("ViT", "Dinov2")),
    ("Bert", "ForPreTraining"),
    ("Whisper", "ForAudioClassification"),
]


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        *((family, head, {}) for family, head in HEADS),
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
    assert_same_gradients(module.shell, model)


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
def test_convert_copies_each_weight_once_and_leaves_the_model_alone(family):
    model, inputs = tiny(family).train(), inputs_for(family)
    before, structure = copy.deepcopy(model.state_dict()), repr(model)
    module = convert(model)
    assert not any(child.training for child in module.modules())
    assert sum(p.numel() for p in module.parameters()) == model.num_parameters()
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


def only_the_query(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("query.weight" in name)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.encoder.layer.pop(1),
        lambda model: model.encoder.layer.__setitem__(1, model.encoder.layer[0]),
        lambda model: setattr(model.encoder.layer[1].attention.self, "scaling", 1.0),
        lambda model: setattr(
            model.encoder.layer[1].intermediate, "intermediate_act_fn", nn.ReLU()
        ),
        lambda model: nn.utils.parametrizations.weight_norm(model.encoder.layer[1].output.dense),
        only_the_query,
    ],
)
def test_a_change_to_the_layers_is_kept(alter, when):
    model, inputs = tiny("Bert"), inputs_for("Bert")
    if when == "after":
        module = convert(model)
        with torch.no_grad():
            module(**inputs)
        alter(module.shell)
    alter(model)
    assert_matches(module if when == "after" else convert(model), model, inputs)


@pytest.mark.parametrize("when", ["before", "after"])
def test_without_dropout_two_calls_in_training_agree(when):
    def switch_off(model):
        for part in model.modules():
            if isinstance(part, nn.Dropout):
                part.p = 0.0
        return model

    model, inputs = tiny("Bert"), inputs_for("Bert")
    assert not torch.equal(*(convert(model).train()(**inputs)[0] for _ in range(2)))
    module = convert(switch_off(model)) if when == "before" else switch_off(convert(model))
    assert torch.equal(*(module.train()(**inputs)[0] for _ in range(2)))


def test_the_shells_own_methods_reach_the_blocks():
    module = convert(tiny("Whisper", "ForConditionalGeneration")).train()
    inputs, calls = inputs_for("Whisper"), []
    module.shell.gradient_checkpointing_enable()
    module.encoder.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    module(**inputs)[0].sum().backward()
    assert len(calls) == 2
    module.shell.freeze_encoder()
    assert not any(parameter.requires_grad for parameter in module.encoder.parameters())
    assert not module(**inputs)[0].requires_grad


def test_the_configuration_may_ask_for_states_and_maps():
    model = tiny("ModernBert", output_hidden_states=True, output_attentions=True)
    inputs = inputs_for("ModernBert", lengths=(7, 7))
    result, expected = convert(model)(**inputs), model(**inputs)
    hidden, maps = result
    actual = [hidden, *result.hidden_states, *maps]
    for got, want in zip(actual, [expected[0], *expected[1], *expected[2]], strict=True):
        assert_close(got, want)


def test_a_trainer_is_sent_to_the_shell(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, report_to="none")
    with pytest.raises(TypeError, match=r"Give the Trainer `model\.shell`"):
        transformers.Trainer(convert(tiny("Bert", "ForSequenceClassification")), arguments)


def test_the_encoder_is_called_and_set_as_any_other():
    model, inputs = tiny("Esm"), inputs_for("Esm")
    module, expected = convert(model), model(**inputs, output_hidden_states=True)
    encoder, padding = module.encoder, inputs["attention_mask"] == 0
    assert isinstance(encoder, prenorm.Encoder)
    assert len(list(encoder.parameters())) == len(list(model.encoder.parameters()))
    x, real = expected.hidden_states[0], ~padding
    assert_close(encoder(x, padding)[0][real], expected[0][real])
    assert_close(encoder.hidden_states(x, padding)[1][real], expected.hidden_states[1][real])
    assert_close(encoder.blocks[0](x, padding)[0][real], expected.hidden_states[1][real])
    assert_close(prenorm.freeze(encoder)(x.detach(), padding)[0][real], expected[0][real])
    encoder.checkpoint = True
    assert_matches(module, model, inputs)
    encoder.skip_padding = False
    assert_close(module(**inputs)[0], expected[0])
    encoder.blocks[:1].requires_grad_(False)
    assert not module.shell.encoder.layer[0].output.dense.weight.requires_grad


@pytest.mark.parametrize(
    "name", ["", "blocks.1", "blocks.1.attn", "blocks.1.ffn", "blocks.1.norm2"]
)
def test_a_hook_in_the_encoder_fires_beside_the_maps(name):
    model, inputs, shapes = tiny("Bert"), inputs_for("Bert"), []
    module = convert(model)
    part = module.encoder.get_submodule(name)
    part.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    assert_matches(module, model, inputs)
    assert shapes == [(3, 11, 16)] * 2


@pytest.mark.parametrize(
    "alter",
    [
        lambda module: module.encoder.blocks.pop(1),
        lambda module: module.encoder.blocks.append(nn.Identity()),
        lambda module: setattr(module.encoder, "blocks", module.encoder.blocks[:1]),
        lambda module: setattr(module.encoder.blocks[0], "ffn", nn.Identity()),
        lambda module: setattr(module.encoder.blocks[0].attn, "window", prenorm.Window(1, 1)),
        lambda module: setattr(module, "encoder", prenorm.Encoder(1, 16, 2, 8)),
    ],
)
def test_a_change_that_the_shell_would_not_see_is_refused(alter):
    with pytest.raises(RuntimeError, match=r"view .*`model\.shell`"):
        alter(convert(tiny("Bert")))


@pytest.mark.parametrize("name", ["", "encoder", "encoder.layer.0", "embeddings"])
def test_a_hook_in_the_shell_runs(name):
    def double(module, args, out):
        if not isinstance(out, torch.Tensor):
            out.last_hidden_state = 2 * out.last_hidden_state
        return 2 * out if isinstance(out, torch.Tensor) else out

    model, inputs = tiny("Bert"), inputs_for("Bert")
    model.get_submodule(name).register_forward_hook(double)
    module = convert(model)
    assert_close(module(**inputs)[0], encode(model, inputs)[0])
    if name != "embeddings":
        with pytest.raises(RuntimeError, match=r"need_weights.* has a hook"):
            module(**inputs, need_weights=True)


def test_what_we_cannot_run_is_refused_by_name():
    with pytest.raises(ValueError, match="GPT2Model has nothing to accelerate"):
        convert(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=9)))
    with pytest.raises(ValueError, match="is_decoder is set"):
        convert(tiny("Bert", is_decoder=True))
    with pytest.raises(ValueError, match="auto_map"):
        convert(tiny("Bert", auto_map={"AutoModel": "modeling.Other"}))
    with pytest.raises(ValueError, match="position_embedding_type='relative_key'"):
        convert(tiny("Bert", position_embedding_type="relative_key"))
    with pytest.raises(ValueError, match="apply_spec_augment"):
        convert(tiny("Whisper", apply_spec_augment=True)).train()(**inputs_for("Whisper"))
    with pytest.raises(ValueError, match="use_weighted_layer_sum"):
        model = tiny("Whisper", "ForAudioClassification", use_weighted_layer_sum=True)
        convert(model).head(torch.ones(1, 10, 16))
    with pytest.raises(TypeError, match="got Linear"):
        convert(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="WhisperForCausalLM has nothing"):
        convert(tiny("Whisper", "ForCausalLM"))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("ModernBert", "position_ids"),
        ("Bert", "labels"),
        ("Bert", "padding_mask"),
        ("ModernBert", "output_attentions"),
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
    with pytest.raises(ValueError, match="exactly one"):
        bert(attention_mask=ids)
    with pytest.raises(ValueError, match=r"attention_mask is \(1, 5\).* \(2, 5\)"):
        bert(input_ids=ids, attention_mask=ids[:1])
    with pytest.raises(ValueError, match=r"\(1, 6, 8\).*\(B, 6, 20\)"):
        convert(tiny("Whisper"))(input_features=torch.zeros(1, 6, 8))
    for model in (tiny("DistilBert"), transformers.BertModel(config_of("Bert"), False)):
        with pytest.raises(ValueError, match="num_labels="):
            convert(model).head(torch.ones(2, 5, 16))


def test_without_transformers_the_error_names_the_extra():
    code = "import sys, prenorm; sys.modules['transformers'] = None; prenorm.pretrained"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "prenorm[pretrained]"' in run.stderr
