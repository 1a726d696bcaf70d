"""`explain` reports the decisions that a call then follows."""

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, Select, TransformerBlock, explain
from prenorm.kernels.attention import AttentionSpec
from prenorm.kernels.backend import Backend
from prenorm.kernels.stock import Sdpa
from prenorm.runtime import internals
from tests.support import assert_all_close, mask_of, results, shaken


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"need_weights": False},
        {"need_weights": Select(rows=[0])},
        {"need_weights": False, "attn_bias": torch.zeros(128, 128)},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_kernel_that_is_named_is_the_one_that_runs(options, dtype, grad, route, monkeypatch):
    block, x, ran = TransformerBlock(32, 4, 32, dtype=dtype), torch.randn(2, 128, 32).to(dtype), []
    kernel_for = prenorm.runtime.route.Route.kernel_for
    with torch.set_grad_enabled(grad):
        found = explain(block, x, **options)
        monkeypatch.setattr(
            "prenorm.runtime.route.Route.kernel_for",
            lambda *arguments: ran.append(kernel_for(*arguments)) or ran[-1],
        )
        block(x, **options)
    ((kernel, refusals),) = ran
    expected = ["no CPU kernel takes torch.float64"] * (dtype == torch.float64) + refusals
    assert (found.attention, list(found.reasons)) == (kernel.name, expected)


def test_a_kernel_refuses_what_it_does_not_list_and_the_block_stays_packed(tuned, monkeypatch):
    monkeypatch.setattr("prenorm.runtime.route.Cpu", Backend)
    monkeypatch.setattr(Sdpa, "options", ("window",))
    encoder, x, mask = Encoder(1, 8, 2, 8).eval(), torch.randn(2, 5, 8), mask_of([5, 2], 5)
    found = explain(encoder, x, mask, attn_mask=torch.eye(5).bool())
    assert found.packed and found.attention == "softmax written out"
    assert found.reasons == ("scaled_dot_product_attention has no attn_mask",)
    assert explain(encoder, x, mask).reasons == ()
    assert set(AttentionSpec._field_defaults.values()) == {None}


def test_a_model_is_explained_from_its_own_arguments_and_no_block_runs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.encoder = nn.Embedding(9, 8), Encoder(1, 8, 2, 8)

        def forward(self, input_ids, attention_mask):
            return self.encoder(self.words(input_ids), attention_mask == 0)

    model, real = Model(), ~mask_of([5, 2], 5)
    model.encoder.norm.forward = lambda _: pytest.fail("the encoder ran")
    inputs = {"input_ids": torch.ones(2, 5).long(), "attention_mask": real.long()}
    expected = explain(model.encoder, torch.randn(2, 5, 8), ~real)
    assert (expected.tokens, expected.real_tokens) == (10, 7)
    assert explain(model, **inputs) == explain(model, inputs) == expected
    assert (
        explain(model, *inputs.values()) == explain(model, torch.randn(2, 5, 8), ~real) == expected
    )
    assert explain(torch.compile(model, backend="eager"), **inputs) == expected


@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_child_always_runs_compiled(hooked):
    block = TransformerBlock(8, 2, 8)
    block.ffn.compile(backend="eager")
    if hooked:
        block.norm1.register_forward_hook(lambda *_: None)
    called, inner = [], block.ffn._compiled_call_impl
    block.ffn._compiled_call_impl = lambda x: called.append(x) or inner(x)
    block(torch.randn(2, 5, 8))
    assert len(called) == 1


def test_a_torch_that_lacks_a_private_piece_runs_the_formulas(monkeypatch):
    encoder, x, mask = shaken(Encoder(2, 8, 2, 8)), torch.randn(2, 5, 8), mask_of([5, 2], 5)
    expected = results(encoder, x, mask)
    monkeypatch.setattr(internals, "LACKING", [])
    for name in ("_transforms_active", "_dispatch_modes"):
        monkeypatch.setattr(internals, name, internals._essential("_C.gone"))
    monkeypatch.setattr(internals, "_graph_task", None)
    assert explain(encoder, x, mask).reasons == ("this torch lacks _C.gone",)
    assert_all_close(results(encoder, x, mask), expected)
    assert_all_close([prenorm.freeze(encoder)(x, mask)[0]], expected[:1])


def test_this_torch_lacks_nothing():
    assert not internals.LACKING
