"""`nn.TransformerEncoder` and its layer, with their own arguments."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prenorm import accelerate, explain, freeze, restore
from prenorm.layer import views_in
from tests.support import assert_all_close, mask_of, python, shaken, with_gradients

PADDING = mask_of([7, 3, 5], 7)
CAUSAL = nn.Transformer.generate_square_subsequent_mask(7)


def encoder(norm=True, **options):
    layer = nn.TransformerEncoderLayer(16, 2, 24, **{"batch_first": True} | options)
    final = nn.LayerNorm(16) if norm else None
    return shaken(nn.TransformerEncoder(layer, 2, final, enable_nested_tensor=False))


def assert_matches(theirs, x, *args, real=1, backend="cpu", ours=None, **kwargs):
    ours = accelerate(copy.deepcopy(theirs)) if ours is None else ours
    assert explain(ours, x, *args, **kwargs).backend == backend
    actual, expected = (
        with_gradients(lambda x, model=model: [model(x, *args, **kwargs) * real], [x], model)
        for model in (ours, theirs)
    )
    assert_all_close(actual, expected)
    with torch.no_grad():
        assert_all_close([ours(x, *args, **kwargs)], expected[:1])


@pytest.mark.parametrize("whole", [True, False], ids=["encoder", "layer"])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_outputs_and_gradients_match(whole, batch_first, norm_first):
    model = encoder(batch_first=batch_first, norm_first=norm_first)
    model, x, real = model if whole else model.layers[0], torch.randn(3, 7, 16), ~PADDING[..., None]
    if not batch_first:
        x, real = x.transpose(0, 1), real.transpose(0, 1)
    assert_matches(model, x)
    assert_matches(model, x, None, PADDING, real=real)
    assert_matches(model, torch.randn(7, 16), None, PADDING[1], real=~PADDING[1, :, None])
    ours = accelerate(model)
    assert explain(ours, x, src_key_padding_mask=PADDING).packed
    assert ours(x).is_contiguous()


@pytest.mark.parametrize(
    "options",
    [{"activation": "gelu"}, {"activation": F.silu}, {"activation": nn.Tanh()}, {"bias": False}],
    ids=str,
)
def test_options(options):
    assert_matches(encoder(norm=False, **options), torch.randn(3, 7, 16))


def test_each_kind_of_mask():
    model, x, real = encoder(), torch.randn(3, 7, 16), ~PADDING[..., None]
    additive = torch.zeros(3, 7).masked_fill(PADDING, -torch.inf)
    some = (torch.rand(6, 7, 7) < 0.5).index_fill(2, torch.tensor([0]), False)
    assert_matches(model, x, some)
    assert_matches(model, x, some[0], PADDING, real=real)
    assert_matches(model, x, torch.randn(6, 7, 7), additive, real=real)
    assert_matches(model, x, mask=CAUSAL, is_causal=True)
    assert_matches(model, x, CAUSAL, additive, True, real=real)


def test_other_calls_run_torchs_own_code():
    model, x = encoder(), torch.randn(3, 7, 16)
    ours = accelerate(copy.deepcopy(model))
    for options in (
        {"src_key_padding_mask": torch.randn(3, 7)},
        {"mask": torch.randn(7, 7), "is_causal": True},
    ):
        assert explain(ours, x, **options).backend == "own"
        assert torch.equal(ours(x, **options), model(x, **options))
    with pytest.raises(RuntimeError, match="is_causal"):
        ours(x, is_causal=True)
    with pytest.raises((AssertionError, RuntimeError)):
        ours(x, src_key_padding_mask=PADDING.T)
    for each in (ours, model):
        each.layers[1].activation = torch.sin
    assert "activation is a function" in str(explain(ours, x))
    assert torch.equal(ours(x), model(x))


@pytest.mark.parametrize("name", ["dropout", "dropout1", "dropout2", "self_attn"])
def test_each_dropout_falls_where_it_does_in_torch(name):
    model = encoder(dropout=0.0).train()
    setattr(getattr(model.layers[1], name), "dropout" if name == "self_attn" else "p", 1.0)
    assert_matches(model, torch.randn(3, 7, 16))


def test_a_change_takes_effect_at_the_next_call():
    model, x = encoder(), torch.randn(3, 7, 16)
    ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(model))))
    assert_matches(model, x, ours=ours)
    for each in (ours, model):
        each.layers[0].norm_first, each.norm = True, None
    assert_matches(model, x, ours=ours)


def test_a_whole_transformer_gets_the_memory_at_its_padding():
    model = shaken(nn.Transformer(16, 2, 2, 1, 24, batch_first=True))
    assert_matches(
        model, torch.randn(3, 7, 16), torch.randn(3, 4, 16), src_key_padding_mask=PADDING
    )


def test_an_encoder_of_accelerated_layers():
    layer = shaken(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True))
    theirs, ours = nn.TransformerEncoder(layer, 2), nn.TransformerEncoder(accelerate(layer), 2)
    x, real = torch.randn(3, 7, 16), ~PADDING[..., None]
    assert_matches(theirs, x, None, PADDING, real=real, ours=ours)
    assert_matches(theirs, x, None, PADDING, real=real, ours=accelerate(ours))
    assert all("forward" not in vars(part) for part in restore(ours).modules())


@torch.no_grad()
def test_a_snapshot_freezes_the_attention_too():
    model, x = nn.TransformerEncoder(encoder().layers[0], 2).eval(), torch.randn(3, 7, 16)
    frozen, bias = freeze(accelerate(copy.deepcopy(model))), torch.randn(3, 7)
    assert_all_close([frozen(x)], [model(x)])
    assert sum(type(part).__name__ == "PackedLinear" for part in views_in(frozen)[0].modules()) == 8
    with torch.enable_grad():  # else torch's fused layer takes a float mask for a boolean one
        expected = model(x, src_key_padding_mask=bias)
    assert_all_close([frozen(x, src_key_padding_mask=bias)], [expected])


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    model, x, real = encoder(batch_first=False), torch.randn(7, 3, 16), ~PADDING.T[..., None]
    compiled = torch.compile(accelerate(copy.deepcopy(model)), fullgraph=True, backend="aot_eager")
    assert_matches(model, x, CAUSAL.bool(), PADDING, real=real, ours=compiled)


def test_it_needs_no_transformers():
    script = """
import sys, torch, prenorm
sys.modules["transformers"] = None
layer = prenorm.accelerate(torch.nn.TransformerEncoderLayer(16, 2, 24))
print(prenorm.explain(layer, torch.ones(3, 2, 16)).backend)
"""
    assert python("-c", script).stdout.strip() == "cpu"
