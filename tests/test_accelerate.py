"""An accelerated model stays what it was, follows each change, and else runs its own code."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from transformers.models.bert import modeling_bert

import prenorm
from prenorm import accelerate, explain, freeze, restore
from prenorm.kernels.cpu.steps import Steps
from tests.families import (
    TINY,
    assert_close,
    assert_fast,
    assert_own,
    assert_same_gradients,
    encode,
    inputs_for,
    tiny,
    trunk_of,
    twins,
    without_dropout,
)
from tests.support import operators


@pytest.fixture
def inputs():
    return inputs_for("Bert")


def assert_same_states(ours, theirs, inputs):
    assert_close(encode(ours, inputs, False)[0], encode(theirs, inputs, False)[0])


def test_the_model_keeps_its_class_its_modules_and_its_call(inputs):
    def anatomy():
        parts = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
        calls = [inspect.signature(each.forward) for each in (model, model.bert)]
        modes = [part.training for part in model.modules()]
        names = [(name, id(part), type(part)) for name, part in parts]
        return names, calls, modes, list(model.state_dict()), repr(model), model.config.to_dict()

    model = tiny("Bert", "ForSequenceClassification").train()
    before, classes, state = anatomy(), dict(vars(type(model.bert))), torch.get_rng_state()
    assert accelerate(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert_fast(model, **inputs, packed=True)
    model(**inputs)
    assert anatomy() == before
    assert dict(vars(type(model.bert))) == classes


def test_restore_leaves_no_trace_and_accelerate_can_be_repeated(inputs):
    model = tiny("Bert", "ForSequenceClassification")
    expected, names = model(**inputs).logits, [set(vars(part)) for part in model.modules()]
    accelerate(accelerate(model), skip_padding=False)
    assert_fast(model, **inputs, packed=False)
    assert restore(restore(model)) is model
    assert [set(vars(part)) for part in model.modules()] == names
    assert torch.equal(model(**inputs).logits, expected)
    with pytest.raises(TypeError, match="is not accelerated"):
        explain(model, **inputs)


def test_restore_reaches_a_forward_that_has_been_wrapped_since(inputs):
    ours, theirs = twins(tiny("Bert"))
    inner = ours.forward
    ours.forward = lambda **inputs: inner(**inputs)
    assert torch.equal(restore(ours)(**inputs)[0], theirs(**inputs)[0])


def test_skip_padding_false_gives_the_padding_too(inputs):
    ours, theirs = twins(tiny("Bert"), skip_padding=False)
    assert_close(ours(**inputs)[0], theirs(**inputs)[0])


@torch.no_grad()
@pytest.mark.parametrize(
    "family",
    ["Bert", "MPNet", "ModernBert", "Esm", "T5", "Bart", "Dinov2", "CLIPText", "SiglipVision"],
)
def test_inference_is_recorded_once_as_one_native_call(family, monkeypatch):
    (ours, theirs), other = twins(tiny(family)), inputs_for(family, lengths=(3, 14))
    trunk_of(ours)(**inputs_for(family))
    monkeypatch.setattr(Steps, "record", None)
    assert_same_states(ours, theirs, other)


def layer(model):
    return model.encoder.layer[1]


def prune_a_head(model):
    attention = layer(model).attention
    for name in ("query", "key", "value"):
        whole, half = getattr(attention.self, name), nn.Linear(16, 8)
        half.load_state_dict({key: value[:8] for key, value in whole.state_dict().items()})
        setattr(attention.self, name, half)
    attention.output.dense.weight.data = attention.output.dense.weight.data[:, :8].clone()


CHANGES = {
    "weight": lambda model: layer(model).output.dense.weight.mul_(2),
    "data": lambda model: setattr(layer(model).output.dense.bias, "data", torch.ones(16)),
    "child": lambda model: setattr(layer(model).output, "LayerNorm", nn.RMSNorm(16)),
    "scale": lambda model: setattr(layer(model).attention.self, "scaling", 1.0),
    "eps": lambda model: setattr(layer(model).output.LayerNorm, "eps", 0.5),
    "function": lambda m: setattr(layer(m).intermediate.intermediate_act_fn, "act", torch.sin),
    "fewer layers": lambda model: setattr(model.encoder, "layer", model.encoder.layer[:1]),
    "more layers": lambda model: model.encoder.layer.append(copy.deepcopy(layer(model))),
    "heads": prune_a_head,
    "pruning": lambda model: prune.l1_unstructured(layer(model).output.dense, "weight", 0.5),
    "embeddings": lambda model: setattr(model.embeddings, "LayerNorm", nn.Identity()),
    "positions": lambda model: model.embeddings.position_ids.add_(1),
    "max_norm": lambda model: setattr(model.embeddings.word_embeddings, "max_norm", 0.5),
    "embeddings hook": lambda m: m.embeddings.register_forward_hook(lambda _, x, out: 2 * out),
    "float64": lambda model: model.double(),
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change, inputs):
    ours, theirs = twins(tiny("Bert"))
    for model in (ours, theirs):
        model(**inputs)
        CHANGES[change](model)
    assert_fast(ours, **inputs, packed=True)
    assert_same_states(ours, theirs, inputs)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("ModernBert", lambda model: setattr(model.config, "local_attention", 8)),
        ("ModernBert", lambda model: model.rotary_emb.full_attention_inv_freq.mul_(3)),
        ("Llama", lambda model: setattr(model.rotary_emb, "inv_freq", torch.ones(3))),
        ("Llama", lambda model: setattr(model.config, "is_causal", False)),
        ("Llama", lambda model: setattr(model.config, "num_hidden_layers", 1)),
        ("Llama", lambda model: setattr(model, "norm", nn.Identity())),
        ("MPNet", lambda model: model.encoder.relative_attention_bias.weight.data.mul_(5)),
    ],
)
def test_so_does_a_change_outside_the_layers(family, change):
    (ours, theirs), inputs = twins(tiny(family)), inputs_for(family)
    before = ours(**inputs)[0]
    for model in (ours, theirs):
        change(model)
    assert_fast(ours, **inputs)
    assert not torch.allclose(ours(**inputs)[0], before, atol=1e-3)
    assert_same_states(ours, theirs, inputs)


class Rolled(nn.Linear):
    def forward(self, x):
        return super().forward(x).roll(1, 1)


class OwnOutput(modeling_bert.BertOutput):
    def forward(self, x, residual):
        return 2 * super().forward(x, residual)


def hook(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (hook("encoder"), "encoder has a hook"),
        (hook("encoder.layer.1"), r"encoder\.layer\.1 has a hook"),
        (hook("encoder.layer.1.attention.self"), r"1\.attention\.self has a hook"),
        (hook("encoder.layer.1.output.dense"), r"1\.output\.dense has a hook"),
        (lambda m: setattr(layer(m).output.dense, "__class__", Rolled), "Rolled, which may not"),
        (lambda m: setattr(layer(m).output, "__class__", OwnOutput), "output is a OwnOutput"),
        (lambda m: setattr(layer(m).output, "forward", lambda x, y: y), "forward of its own"),
        (lambda m: setattr(layer(m).attention.self, "is_causal", True), "is_causal is set"),
        (lambda m: setattr(m.config, "is_decoder", True), "is_decoder is set"),
    ],
)
def test_what_our_blocks_cannot_run_takes_the_models_own_code(change, cause, inputs):
    ours, theirs = twins(tiny("Bert", use_cache=False))
    for model in (ours, theirs):
        with torch.no_grad():
            model(**inputs)
        change(model)
    assert_own(cause, ours, **inputs)
    assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])


def test_a_hook_sees_no_trial_run_and_its_removal_brings_the_speed_back(inputs):
    model, calls = tiny("Bert"), []
    handle = layer(model).register_forward_hook(lambda *_: calls.append(1))
    model.embeddings.register_forward_hook(lambda *_: calls.append(0))
    accelerate(model)(**inputs, output_hidden_states=True)  # which leaves hooks of its own behind
    assert calls == [0, 1]
    handle.remove()
    assert_fast(model, **inputs, packed=True)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_own("global", model, **inputs)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"attention_mask": torch.randn(3, 1, 11, 11)}, r"attention_mask is \(3, 1, 11, 11\)"),
        ({"output_hidden_states": [1]}, "chooses layers"),
        ({"encoder_hidden_states": torch.ones(3, 2, 16)}, "encoder_hidden_states"),
        ({"is_causal": True}, "is_causal"),
    ],
)
def test_so_does_a_call_of_an_unknown_form(more, cause, inputs):
    ours, theirs = twins(tiny("Bert"))
    assert_own(cause, ours, **inputs | more)
    assert torch.equal(ours(**inputs | more)[0], theirs(**inputs | more)[0])


def test_bad_arguments_get_the_models_own_errors(inputs):
    ours, _ = twins(tiny("Bert"))
    with pytest.raises(ValueError, match="exactly one"):
        ours(attention_mask=inputs["attention_mask"])
    with pytest.raises(TypeError, match="multiple values"):
        ours(inputs["input_ids"], **inputs)
    for ids in (
        torch.full((1, 3), 40),
        torch.full((1, 3), -1),
        torch.ones(1, 65, dtype=torch.long),
    ):
        with pytest.raises((IndexError, RuntimeError)), torch.no_grad():
            ours(ids)


def test_a_cache_is_filled_if_asked_for_and_cannot_be_used_if_not():
    (ours, theirs), ids = twins(tiny("Llama")), torch.randint(40, (2, 6))
    assert_own("cache", ours, ids, use_cache=True)
    cache = ours(ids[:, :5], use_cache=True).cache
    assert_close(ours(ids[:, 5:], cache=cache)[0], theirs(ids)[0][:, 5:])
    with pytest.raises(AttributeError, match="use_cache=True"):
        ours(ids[:, 5:], cache=ours(ids[:, :5]).cache)
    language_model, _ = twins(tiny("Llama", "ForCausalLM"))
    assert language_model(ids).cache.get_seq_length() == 6


def test_a_model_that_differs_is_refused_by_name_and_left_as_it_was(monkeypatch):
    model = tiny("Bert", "ForMaskedLM").train()
    monkeypatch.setattr(modeling_bert, "apply_chunking_to_forward", lambda *given: given[-1])
    with pytest.raises(ValueError, match=r"BertModel.* differ from its own code"):
        accelerate(model)
    assert all(part.training and "forward" not in vars(part) for part in model.modules())


def test_so_is_one_with_nothing_to_accelerate():
    with pytest.raises(ValueError, match=r"Linear has nothing to accelerate"):
        accelerate(nn.Linear(2, 2))
    model = tiny("Bert")
    layer(model).output.__class__ = OwnOutput
    with pytest.raises(ValueError, match=r"BertModel, encoder\.layer\.1\.output is a OwnOutput"):
        accelerate(model)
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="'dynamic'"):
        accelerate(tiny("Llama", rope_parameters=dynamic))
    with pytest.raises(TypeError, match=r"takes an nn\.Module; got str"):
        accelerate("bert-base-uncased")
    with pytest.raises(TypeError, match="frozen"):
        accelerate(freeze(accelerate(tiny("Bert"))))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_runs_on_its_own_weights(duplicate, inputs):
    ours, theirs = twins(tiny("Bert", "ForSequenceClassification"))
    with torch.no_grad():
        ours(**inputs)
        twin = duplicate(ours)
        for parameter in ours.parameters():
            parameter.zero_()
        assert_fast(twin, **inputs, packed=True)
        assert_close(twin(**inputs).logits, theirs(**inputs).logits)


@torch.no_grad()
def test_quantized_layers_run_on_packed_tokens(inputs):
    torchao = pytest.importorskip("torchao.quantization")
    ours, theirs = twins(tiny("Bert"))
    for model in (ours, theirs):
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    assert_fast(accelerate(ours), **inputs, packed=True)
    assert_same_states(ours, theirs, inputs)


@torch.no_grad()
def test_a_configuration_may_hold_tensors(inputs):
    ours, theirs = twins(tiny("Bert"))
    for _ in range(2):
        ours.config.class_weights = torch.rand(3)
        assert_same_states(ours, theirs, inputs)


def test_a_replica_for_data_parallel_does_not_run_the_original():
    replica = twins(tiny("Bert"))[0]._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "T5", "Qwen3"])
def test_half_precision_is_as_exact_as_the_twin(family):
    (ours, theirs), inputs = twins(tiny(family)), inputs_for(family)
    exact = encode(theirs, inputs, False)[0]

    def errors():
        assert_fast(trunk_of(ours), **inputs, packed=True)
        states = [encode(model, inputs, False)[0] for model in (ours, theirs)]
        assert states[0].dtype == states[1].dtype
        return [(each - exact).norm() for each in states]

    with torch.autocast("cpu"):
        our_error, their_error = errors()
    assert our_error <= 4 * their_error
    ours.to(torch.bfloat16), theirs.to(torch.bfloat16)
    our_error, their_error = errors()
    assert our_error <= 4 * their_error


def test_a_model_on_the_meta_device_is_accelerated_once_it_has_weights(inputs):
    theirs = tiny("Bert")
    ours = accelerate(copy.deepcopy(theirs).to("meta")).to_empty(device="cpu")
    ours.load_state_dict(theirs.state_dict())
    for name, buffer in ours.named_buffers():
        buffer.copy_(theirs.get_buffer(name))
    assert_fast(ours, **inputs)
    assert_same_states(ours, theirs, inputs)


def test_functional_call_and_vmap(inputs):
    ours, theirs = twins(tiny("Bert", "ForSequenceClassification"))
    weights = {name: 1.5 * weight.detach() for name, weight in theirs.named_parameters()}

    def gradients(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, (row[None],)).logits.sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, inputs["input_ids"])

    logits = [torch.func.functional_call(m, weights, (), inputs).logits for m in (ours, theirs)]
    assert_close(*logits)
    assert_close(
        *(gradients(m)["bert.encoder.layer.0.output.dense.weight"] for m in (ours, theirs))
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_each_block_twice(reentrant, inputs):
    ours, theirs = twins(without_dropout(tiny("Bert", "ForMaskedLM")).train())
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    losses = []
    for model in (ours, theirs):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        losses.append(model(**inputs, labels=labels).loss)
    assert_fast(ours, **inputs, labels=labels, packed=True)
    with operators() as ran:
        losses[0].backward()
    assert {"RunGraph", "RunGraphBackward"} <= ran
    losses[1].backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    ("family", "head"),
    [("Bert", "ForSequenceClassification"), ("MPNet", "ForMaskedLM"), ("Qwen3", "Model")],
)
def test_it_compiles_as_one_graph_that_follows_the_model(family, head):
    torch.compiler.reset()
    ours, theirs = twins(tiny(family, head, attn_implementation=None))
    compiled, inputs = torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs_for(family)
    if head == "ForSequenceClassification":  # it reads the padding at position 0
        inputs = inputs_for(family, "left") | {"labels": torch.tensor([0, 1, 1])}
    if head == "ForMaskedLM":
        inputs["labels"] = inputs["input_ids"]
    real = inputs["attention_mask"][..., None] if head == "Model" else 1
    with operators() as ran:
        results = [(model(**inputs)[0] * real).sin().sum() for model in (compiled, theirs)]
    assert any(name.startswith("prenorm::") for name in ran)
    assert_close(*results)
    torch.autograd.backward(results)
    assert_same_gradients(ours, theirs)
    if family == "Bert":
        layer(ours.bert).attention.self.scaling = layer(theirs.bert).attention.self.scaling = 2.0
        assert_close(compiled(**inputs).logits, theirs(**inputs).logits)


def test_it_exports(inputs):
    ours, theirs = twins(tiny("Bert", "ForSequenceClassification"))
    exported, left = torch.export.export(ours, (), inputs).module(), inputs_for("Bert", "left")
    assert_close(exported(**left).logits, theirs(**left).logits)


def test_threads_do_not_share_what_a_task_reads():
    (ours, theirs), batches = twins(tiny("Bert", "ForTokenClassification")), []
    for number in range(16):
        batch = inputs_for("Bert")
        batches.append(batch | ({"labels": batch["input_ids"] % 2} if number % 2 else {}))

    def run(model, batch):
        with torch.no_grad():
            out = model(**batch)
        return out.loss if "labels" in batch else out.logits[batch["attention_mask"] == 1]

    with ThreadPoolExecutor(4) as threads:
        for batch, got in zip(batches, threads.map(run, [ours] * 16, batches), strict=True):
            assert_close(got, run(theirs, batch))


@pytest.mark.parametrize("family", TINY)
def test_a_snapshot_runs_on_frozen_layers_and_keeps_its_own_code(family):
    (ours, theirs), inputs = twins(tiny(family)), inputs_for(family)
    frozen = freeze(trunk_of(ours))
    assert explain(frozen, **inputs).matmul.startswith("frozen")
    assert not explain(trunk_of(ours), **inputs).matmul.startswith("frozen")
    expected = trunk_of(theirs)(**inputs)[0]
    real = (hidden := frozen(**inputs)[0]).any(-1)
    assert_close(hidden[real], encode(theirs, inputs, False)[0][real])
    assert_own("chooses layers", frozen, **inputs, output_hidden_states=[0])
    assert_close(frozen(**inputs, output_hidden_states=[0])[0], expected)


def test_a_snapshot_refuses_what_others_do(inputs):
    frozen = freeze(twins(tiny("Bert"))[0], "int8")
    with pytest.raises(RuntimeError, match="no gradient"):
        frozen(inputs_embeds=torch.randn(1, 4, 16, requires_grad=True))
    for action in (frozen.train, frozen.encoder.train, frozen.state_dict):
        with pytest.raises(RuntimeError, match="frozen module"):
            action()
    with pytest.raises(TypeError, match=r"freeze\(accelerate\(model\)\)"):
        freeze(tiny("Bert"))


def test_the_reference_holds_inside_an_accelerated_model(inputs):
    ours, theirs = twins(tiny("Bert"))
    with prenorm.reference():
        assert explain(ours, **inputs).backend == "reference"
        assert_same_states(ours, theirs, inputs)


def test_a_registered_attention_is_the_users_own(inputs):
    transformers.AttentionInterface.register("mine", modeling_bert.eager_attention_forward)
    ours, _ = twins(tiny("Bert"))
    ours.set_attn_implementation("mine")
    assert_own("'mine'", ours, **inputs)


def test_a_snapshot_refuses_to_be_saved_before_it_writes_anything(tmp_path):
    frozen = prenorm.freeze(prenorm.accelerate(tiny("Bert", "ForMaskedLM")))
    for part in (frozen, frozen.bert):
        with pytest.raises(RuntimeError, match="cannot save a frozen module"):
            part.save_pretrained(save_directory=tmp_path)
    assert not list(tmp_path.iterdir())
