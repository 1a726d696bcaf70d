"""Through sentence-transformers, `pipeline`, `Trainer`, peft and Captum, beside a twin."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules

from prenorm import accelerate, explain, freeze
from prenorm.acceleration.forwards import TrunkForward
from prenorm.acceleration.views import EncoderView
from tests.families import (
    assert_close,
    assert_fast,
    assert_own,
    assert_same_gradients,
    inputs_for,
    tiny,
    twins,
    without_dropout,
)
from tests.support import operators

peft, datasets, captum = map(pytest.importorskip, ["peft", "datasets", "captum.attr"])

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(35))]
TEXTS = [" ".join(WORDS[5 + start : 7 + start + 5 * start % 13]) for start in range(12)]
SETTINGS = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "optim": "sgd"}


def tokenizer():
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})


@pytest.fixture
def on_our_blocks(monkeypatch):
    """Fails the test unless its accelerated models run on our blocks, and on nothing else."""
    calls, run = [], EncoderView.run

    def counted(self, state, x, padding, *args):
        calls.append(padding is not None)
        return run(self, state, x, padding, *args)

    monkeypatch.setattr(EncoderView, "run", counted)
    monkeypatch.setattr(TrunkForward, "decline", lambda self, reason, _: pytest.fail(reason))
    yield
    assert sum(calls) > 1, "no padded batch but accelerate's own trial"


def folder_of(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def sentence_model(folder, family="Bert", pooling="mean"):
    first = modules.Transformer(folder_of(tiny(family), folder))
    steps = [first, modules.Pooling(16, pooling), modules.Normalize()]
    return SentenceTransformer(modules=steps, device="cpu")


def assert_same(actual, expected):
    """Nested results, whose numbers agree to rounding."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        for got, want in zip(actual, expected, strict=True):
            assert_same(got, want)
    elif isinstance(expected, (str, int, type(None))):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [("Bert", "mean"), ("MPNet", "cls"), ("T5", "max"), ("Qwen3", "lasttoken")],
)
def test_encode_save_and_freeze(family, pooling, on_our_blocks, tmp_path):
    ours, theirs = twins(sentence_model(tmp_path / "base", family, pooling))
    expected = theirs.encode(TEXTS, batch_size=5)
    assert_fast(ours, ours.preprocess(TEXTS), packed=True)
    assert_same(ours.encode(TEXTS, batch_size=5), expected)
    assert_same(ours.encode_query(TEXTS[3]), expected[3])
    assert_same(*(each.encode(TEXTS, output_value="token_embeddings") for each in (ours, theirs)))
    assert_same(freeze(ours).encode(TEXTS), expected)
    assert (freeze(ours, "int8").encode(TEXTS) * expected).sum(1).min() > 0.98
    ours.save(str(tmp_path / "saved"), create_model_card=False)
    saved = SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert (saved.encode(TEXTS, batch_size=5) == expected).all()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_step_that_reads_the_padding_gets_it(when, on_our_blocks, tmp_path):
    theirs, convolution = sentence_model(tmp_path), modules.CNN(16, 16, [3])
    ours = twins(theirs)[0] if when == "after" else copy.deepcopy(theirs)
    for model in (ours, theirs):
        model.insert(1, convolution)
    ours = ours if when == "after" else accelerate(ours)
    assert "CNN may read the padding" in str(explain(ours, ours.preprocess(TEXTS)))
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))


def test_a_sentence_model_is_pickled_compiled_and_adapted(on_our_blocks, tmp_path):
    ours, theirs = twins(sentence_model(tmp_path))
    assert_same(pickle.loads(pickle.dumps(ours)).encode(TEXTS), theirs.encode(TEXTS))
    for model in (ours, theirs):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    assert_fast(ours, ours.preprocess(TEXTS), packed=True)
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))
    torch.compiler.reset()
    ours.compile(backend="eager")
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))


def test_predict(on_our_blocks, tmp_path):
    folder = folder_of(tiny("Bert", "ForSequenceClassification", num_labels=1), tmp_path)
    (ours, theirs), pairs = twins(CrossEncoder(folder)), list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert_fast(ours, ours.preprocess(pairs), packed=True)
    assert_same(ours.predict(pairs), theirs.predict(pairs))
    assert_same(freeze(ours).predict(pairs), theirs.predict(pairs))
    assert_same(ours.rank(TEXTS[0], TEXTS), theirs.rank(TEXTS[0], TEXTS))


def test_sentence_transformers_trains(on_our_blocks, tmp_path):
    ours, theirs = twins(without_dropout(sentence_model(tmp_path / "base")))
    pairs = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
    options = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.1, **SETTINGS}
    before = theirs.encode(TEXTS)
    for model in (ours, theirs):
        arguments = SentenceTransformerTrainingArguments(tmp_path, save_strategy="no", **options)
        loss = losses.MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train()
    assert np.abs(theirs.encode(TEXTS) - before).max() > 0.01
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize("frozen", [False, True], ids=["accelerated", "frozen"])
@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("text-classification", "ForSequenceClassification"),
        ("ner", "ForTokenClassification"),
        ("fill-mask", "ForMaskedLM"),
        ("feature-extraction", "Model"),
    ],
)
def test_pipelines(task, head, frozen, on_our_blocks):
    ours, theirs = twins(tiny("Bert", head, attn_implementation="sdpa"))
    texts = [f"{text} [MASK]" for text in TEXTS]
    actual, expected = (
        transformers.pipeline(task, model, tokenizer=tokenizer(), device="cpu")(texts, batch_size=4)
        for model in (freeze(ours) if frozen else ours, theirs)
    )
    if task == "feature-extraction":  # each text comes back with the padding of its batch
        lengths = map(len, tokenizer()(texts).input_ids)
        for got, want, length in zip(actual, expected, lengths, strict=True):
            assert not np.any(got[0][length:])
            del got[0][length:], want[0][length:]
    assert_same(actual, expected)


def test_a_pipeline_of_a_decoder(on_our_blocks):
    def labels(model):
        options = {"tokenizer": tokenizer(), "device": "cpu"}
        return transformers.pipeline("text-classification", model, **options)(TEXTS, batch_size=4)

    assert_same(*map(labels, twins(tiny("Qwen3", "ForSequenceClassification"))))


def examples_for(head):
    for number, text in enumerate(TEXTS):
        example = dict(tokenizer()(text))
        ids = example["input_ids"]
        yield (
            example
            | {
                "ForSequenceClassification": {"labels": number % 2},
                "ForTokenClassification": {"labels": [each % 2 for each in ids]},
                "ForMaskedLM": {"labels": [each if each % 3 else -100 for each in ids]},
                "ForQuestionAnswering": {"start_positions": 1, "end_positions": len(ids) - 2},
            }[head]
        )


def trainer_for(model, head, folder, **options):
    by_token = head in ("ForTokenClassification", "ForMaskedLM")
    collate = "DataCollatorForTokenClassification" if by_token else "DataCollatorWithPadding"
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.1},
        **{"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4},
        **SETTINGS | options,
    )
    examples = datasets.Dataset.from_list([each | {"unused": 0} for each in examples_for(head)])
    collator = getattr(transformers, collate)(tokenizer())
    return transformers.Trainer(model, arguments, collator, examples, examples)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    "head",
    ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"],
)
def test_a_trainer_trains_evaluates_and_resumes(head, checkpointing, on_our_blocks, tmp_path):
    start = tiny("Bert", head, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    options = {"gradient_checkpointing": checkpointing}
    ours, theirs, resumed = trainers = [
        trainer_for(change(copy.deepcopy(start)), head, tmp_path / name, **options)
        for name, change in {"ours": accelerate, "theirs": lambda m: m, "on": accelerate}.items()
    ]
    assert_same(ours.train().training_loss, theirs.train().training_loss)
    resumed.train(str(tmp_path / "ours" / "checkpoint-2"))
    assert_same(*([each.evaluate()["eval_loss"]] for each in trainers[:2]))
    stored, report = type(start).from_pretrained(
        tmp_path / "ours" / "checkpoint-4", output_loading_info=True
    )
    assert not any(report.values())
    expected = theirs.model.state_dict()
    assert not torch.allclose(
        *(m.bert.encoder.layer[0].output.dense.weight for m in (start, stored))
    )
    for model in (ours.model, resumed.model, stored):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-5)


def test_a_trainer_in_mixed_precision_gives_the_model_back(on_our_blocks, tmp_path):
    head = "ForSequenceClassification"
    ours, theirs = twins(without_dropout(tiny("Bert", head)))
    trainers = [trainer_for(model, head, tmp_path, bf16=True) for model in (ours, theirs)]
    assert abs(trainers[0].train().training_loss - trainers[1].train().training_loss) < 0.03
    trainers[0].accelerator.unwrap_model(ours, keep_fp32_wrapper=False)
    inputs = inputs_for("Bert")
    assert_fast(ours, **inputs, packed=True)
    theirs = tiny("Bert", head)
    theirs.load_state_dict(ours.state_dict())
    assert_close(ours.eval()(**inputs).logits, theirs(**inputs).logits)
    trainers[0].accelerator.state._reset_state(True)


ADAPTERS = {
    "lora": peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False),
    "all": peft.LoraConfig(
        task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False
    ),
    "dropout": peft.LoraConfig(
        task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False, lora_dropout=1.0
    ),
    "dora": peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, use_dora=True),
    "ia3": peft.IA3Config(task_type="SEQ_CLS", init_ia3_weights=False),
    "prompt": peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "method"),
    [*(("Bert", method) for method in ADAPTERS), ("Roberta", "lora"), ("Qwen3", "lora")],
)
def test_peft(family, method, when, on_our_blocks, tmp_path):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, copy.deepcopy(ADAPTERS[method])).train()

    base = without_dropout(tiny(family, "ForSequenceClassification"))
    theirs, ours = adapted(copy.deepcopy(base)), copy.deepcopy(base)
    ours = accelerate(adapted(ours)) if when == "before" else adapted(accelerate(ours))
    inputs = inputs_for(family) | {"labels": torch.tensor([0, 1, 1])}
    assert_fast(ours, **inputs, packed=None if method == "prompt" else True)
    with operators() as ran:
        ours(**inputs).loss.backward()
    assert "RunGraphBackward" in ran
    theirs(**inputs).loss.backward()
    assert_same_gradients(ours, theirs)
    with torch.no_grad():
        logits = ours.eval()(**inputs).logits
        assert_close(logits, theirs.eval()(**inputs).logits)
        ours.save_pretrained(tmp_path)
        assert_close(
            peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)(**inputs).logits, logits
        )
        if method != "prompt":
            with ours.disable_adapter():
                assert_close(ours(**inputs).logits, base(**inputs).logits)
            assert_close(freeze(ours)(**inputs).logits, logits)
            assert_close(ours.merge_and_unload()(**inputs).logits, logits)


def test_lora_runs_on_our_matmul_and_mixed_batches_on_pefts_code():
    config = peft.LoraConfig(target_modules=["q_lin", "v_lin"], init_lora_weights=False)
    ours, theirs = twins(peft.get_peft_model(tiny("DistilBert"), config).eval())
    inputs = inputs_for("DistilBert")
    with operators() as ran:
        ours(**inputs)[0].sum().backward()
    assert not {"aten::addmm", "aten::mm"} & ran
    inputs["adapter_names"] = ["default", "__base__", "default"]
    assert_own("has a hook", ours, **inputs)
    assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])


@pytest.mark.parametrize(
    "path", ["embeddings", "encoder.layer.0", "encoder.layer.1.intermediate.dense"]
)
def test_captum_on_a_layer(path):
    inputs, found = inputs_for("Bert"), []
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for model in twins(tiny("Bert", "ForSequenceClassification")):

        def logits(ids, mask, model=model):
            return model(ids, mask).logits

        layer, options = (
            model.bert.get_submodule(path),
            {"additional_forward_args": mask, "target": 0},
        )
        integrated = captum.LayerIntegratedGradients(logits, layer)
        product = captum.LayerGradientXActivation(logits, layer)
        found.append(
            [
                integrated.attribute(ids, ids * 0, n_steps=4, **options),
                product.attribute(ids, **options),
            ]
        )
    for got, want in zip(*found, strict=True):
        assert_close(got, want)
