"""Where a model reads its padding, the result is that of its untouched twin."""

import re

import pytest
import torch
import transformers
from torch import nn

from prenorm import accelerate, explain
from prenorm.acceleration.forwards import TrunkForward
from tests.families import (
    assert_close,
    assert_fast,
    assert_own,
    assert_same_gradients,
    config_of,
    inputs_for,
    logits_of,
    tiny,
    twins,
)


def assert_same_loss(ours, theirs, inputs):
    losses = [model(**inputs).loss for model in (ours, theirs)]
    assert_close(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("at_padding", [False, True])
@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "ForMaskedLM") for family in ("Bert", "MPNet", "ModernBert", "Esm")),
        *((family, "ForTokenClassification") for family in ("DistilBert", "T5", "Qwen3")),
        ("Llama", "ForCausalLM"),
    ],
)
def test_labels_count_wherever_they_stand(family, head, at_padding, side, route):
    model = tiny(family, head, attn_implementation=None, use_cache=False)
    (ours, theirs), inputs = twins(model), inputs_for(family, side)
    labels = torch.randint(2, (3, 11))
    inputs["labels"] = labels if at_padding else labels.where(inputs["attention_mask"] == 1, -100)
    if not at_padding:
        assert_fast(ours, **inputs, packed=True)
    assert_fast(ours, **inputs)
    assert_same_loss(ours, theirs, inputs)


def test_where_a_padded_query_sees_no_key_eager_attention_runs_itself():
    (ours, theirs), inputs = twins(tiny("ModernBert", "ForMaskedLM")), inputs_for("ModernBert")
    assert_fast(ours, **inputs)
    inputs["labels"] = inputs["input_ids"]
    assert_own("padding is read", ours, **inputs)
    assert_same_loss(ours, theirs, inputs)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "family",
    ["Bert", "Roberta", "Electra", "MPNet", "DistilBert", "ModernBert", "Esm", "Llama", "Wav2Vec2"],
)
def test_a_classifier_reads_what_its_twin_reads(family, side):
    ours, theirs = twins(tiny(family, "ForSequenceClassification", attn_implementation=None))
    inputs = inputs_for(family, side) | {"labels": torch.tensor([0, 1, 1])}
    assert_fast(ours, **inputs, packed=True)
    assert_same_loss(ours, theirs, inputs)


def test_a_last_token_that_is_found_by_its_id_may_be_padding():
    model = tiny("Qwen3", "ForSequenceClassification", attn_implementation="sdpa", pad_token_id=0)
    (ours, theirs), inputs = twins(model), inputs_for("Qwen3")
    assert_close(ours(**inputs).logits, theirs(**inputs).logits)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_close(ours(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("summary", ["first", "mean", "last"])
def test_multiple_choice(summary):
    ours, theirs = twins(tiny("Electra", "ForMultipleChoice", summary_type=summary))
    inputs = inputs_for("Electra", "holes", (11, 3, 5, 7))
    inputs = {name: value.view(2, 2, 11) for name, value in inputs.items()}
    assert_fast(ours, **inputs, packed=summary == "first")
    assert_close(ours(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("head", ["ForCTC", "ForXVector", "ForAudioFrameClassification"])
def test_speech_heads_that_go_over_all_frames(head):
    sizes = {"tdnn_dim": (4, 4), "tdnn_kernel": (2, 1), "tdnn_dilation": (1, 1)}
    (ours, theirs), inputs = twins(tiny("Wav2Vec2", head, **sizes)), inputs_for("Wav2Vec2")
    assert re.search(f"{head} (reads|may read) the padding", str(explain(ours, **inputs)))
    torch.testing.assert_close(
        ours(**inputs).logits, theirs(**inputs).logits, rtol=1e-3, atol=1e-4, equal_nan=True
    )


SPANS = ["Bert", "Roberta", "MPNet", "DistilBert", "ModernBert", "Llama"]


@pytest.mark.parametrize("skip_padding", [True, False])
@pytest.mark.parametrize("family", SPANS)
def test_an_answer_gets_no_probability_in_the_padding(family, skip_padding):
    model = tiny(family, "ForQuestionAnswering", attn_implementation=None)
    (ours, theirs), inputs = twins(model, skip_padding=skip_padding), inputs_for(family)
    assert_fast(ours, **inputs, packed=skip_padding)
    alone = theirs(**{name: value[1:2, :6] for name, value in inputs.items()})
    for got, want in zip(ours(**inputs, return_dict=False), alone.values(), strict=True):
        assert_close(got[1:2, :6].log_softmax(1), want.log_softmax(1))
        assert not got[1, 6:].exp().any()


@pytest.mark.parametrize("family", SPANS)
def test_the_loss_of_a_span_is_the_twins(family):
    ours, theirs = twins(tiny(family, "ForQuestionAnswering", attn_implementation=None))
    ends = {"start_positions": torch.tensor([3, 0, 1]), "end_positions": torch.tensor([5, 9, 99])}
    inputs = inputs_for(family) | ends
    assert_fast(ours, **inputs)
    assert_close(ours(**inputs).loss, theirs(**inputs).loss)
    assert not ours(**inputs).end_logits[1, 6:].exp().any()


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = tiny("Bert")

    def forward(self, **inputs):
        return self.bert(**inputs).last_hidden_state.mean(1)


def test_a_module_of_the_users_gets_its_padding_until_the_encoder_is_named():
    (ours, theirs), inputs = twins(Mean()), inputs_for("Bert")
    assert "accelerate only the BertModel inside" in str(explain(ours, **inputs))
    assert_fast(ours, **inputs, packed=False)
    assert_close(ours(**inputs), theirs(**inputs))
    accelerate(ours.bert)
    assert_fast(ours, **inputs, packed=True)


class MeanOfAll(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)


@pytest.mark.parametrize(
    ("family", "head", "name"),
    [("Bert", "Model", "pooler"), ("Roberta", "ForSequenceClassification", "classifier")],
)
def test_so_does_a_pooler_or_a_head_that_was_replaced(family, head, name):
    (ours, theirs), inputs = twins(tiny(family, head)), inputs_for(family)
    assert_fast(ours, **inputs, packed=True)
    for model in (ours, theirs):
        setattr(model, name, MeanOfAll())
    assert "may read the padding" in str(explain(ours, **inputs))
    assert_close(logits_of(ours, inputs), logits_of(theirs, inputs))


def test_a_container_reads_nothing():
    models = accelerate(nn.ModuleDict({"text": tiny("Bert"), "images": tiny("ViT")}))
    assert_fast(models["text"], **inputs_for("Bert"), packed=True)
    assert_fast(models["images"], **inputs_for("ViT"))


@pytest.mark.parametrize("family", ["T5", "Bart", "Whisper"])
def test_a_decoder_generates_and_trains_behind_the_encoder(family, monkeypatch):
    monkeypatch.setattr(TrunkForward, "decline", lambda self, reason, _: pytest.fail(reason))
    ours, theirs = twins(tiny(family, "ForConditionalGeneration"))
    inputs, options = inputs_for(family), {"max_new_tokens": 5, "return_dict_in_generate": True}
    labels = torch.randint(3, 40, (3, 4))
    assert_fast(ours, **inputs, labels=labels, packed=family != "Whisper")
    for beams in (1, 2):
        got, want = (
            model.generate(**inputs, **options, num_beams=beams, output_logits=True)
            for model in (ours, theirs)
        )
        assert torch.equal(got["sequences"], want["sequences"])
        assert_close(torch.stack(got["logits"]), torch.stack(want["logits"]))
    assert_same_loss(ours, theirs, inputs | {"labels": labels})


def test_a_language_model_head_on_bert_reads_its_labels():
    inputs = inputs_for("Bert")
    assert_same_loss(*twins(tiny("Bert", "LMHeadModel")), inputs | {"labels": inputs["input_ids"]})


@pytest.mark.parametrize("place", ["trunk", "pooler"])
def test_a_hook_after_the_layers_may_read_the_padding(place):
    def pool_all(module, given, output):
        output["pooler_output"] = output.last_hidden_state.mean(1)

    models, inputs = twins(tiny("Bert", "ForSequenceClassification")), inputs_for("Bert")
    for model in models:
        if place == "trunk":
            model.bert.register_forward_hook(pool_all)
        else:
            model.bert.pooler.register_forward_pre_hook(lambda _, x: x[0].mean(1, keepdim=True))
    assert_close(*(logits_of(model, inputs) for model in models))
    assert_fast(models[0], **inputs, packed=False)


def test_a_subclass_counts_as_its_base_until_it_overrides_a_method():
    class Renamed(transformers.RobertaForSequenceClassification):
        def describe(self):
            return "mine"

    class Mean(Renamed):
        def forward(self, **inputs):
            return self.roberta(**inputs).last_hidden_state.mean(1)

    ours, theirs = twins(Renamed(config_of("Roberta")).eval())
    inputs = inputs_for("Roberta", "left")
    assert_fast(ours, **inputs, packed=True)
    assert_close(logits_of(ours, inputs), logits_of(theirs, inputs))
    ours.__class__ = theirs.__class__ = Mean
    assert_close(ours(**inputs), theirs(**inputs))


@torch.no_grad()
def test_a_class_that_is_patched_later_runs(monkeypatch):
    (ours, theirs), inputs = twins(tiny("Bert")), inputs_for("Bert")
    ours(**inputs)
    monkeypatch.setattr(type(ours.encoder.layer[0].output), "forward", lambda self, x, skip: skip)
    assert_own("has been patched", ours, **inputs)
    assert_close(ours(**inputs)[0], theirs(**inputs)[0])
