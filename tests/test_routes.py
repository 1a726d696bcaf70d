"""Every fast route gives the values of the float64 formulas."""

import random

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, MultiHeadSelfAttention, Select, TransformerBlock, Window
from prenorm.kernels import sequences
from tests.support import (
    assert_matches_reference,
    exact_results,
    mask_of,
    operators,
    results,
    shaken,
)


def random_case(seed, device):
    """An encoder of random sizes and parts, and an input of random shape, padding and strides."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads, size = rng.choice([1, 2, 3, 4]), rng.choice([4, 5, 8, 14])
    width, batch, length = heads * size, rng.choice([1, 2, 5, 19]), rng.choice([1, 2, 9, 17, 37])

    def block():
        bias = rng.random() < 0.7
        attn = MultiHeadSelfAttention(
            width,
            heads,
            bias=bias,
            rotary=prenorm.Rotary(size) if size % 2 == 0 and rng.random() < 0.3 else None,
            window=rng.choice([None, None, None, Window(2, 3), Window(0, 0), Window.causal()]),
        )
        activation = rng.choice([None, None, nn.SiLU(), prenorm.Gated(nn.GELU())])
        return rng.choice([TransformerBlock, prenorm.PostNormBlock]).from_parts(
            attn=attn,
            norm1=rng.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=1e-5),
            norm2=nn.LayerNorm(width, bias=bias),
            ffn=prenorm.feed_forward(width, 11, activation=activation, bias=bias),
        )

    encoder = Encoder.from_blocks([block(), block()], skip_padding=rng.random() < 0.6)
    x = rng.choice(
        [
            torch.randn(batch, length, width),
            torch.randn(length, batch, width).transpose(0, 1),
            torch.randn(batch, length, 2 * width)[..., ::2],
            torch.randn(1, length, width).expand(batch, -1, -1),
        ]
    )
    lengths = [rng.randint(0, length) for _ in range(batch)]
    mask = mask_of(lengths, length, rng.choice(["right", "left", "holes"]), device)
    mask = rng.choice([mask, mask, mask, mask.T.contiguous().T, None])
    asked = rng.choice([True, True, False, False, Select(heads=[-1]), Select(rows=[0, -1])])
    return shaken(encoder).to(device), x.to(device), mask, asked


@pytest.mark.parametrize("seed", range(40))
def test_random_encoders_and_inputs(seed, route, device):
    encoder, x, mask, asked = random_case(seed, device)
    before = x.clone()
    assert_matches_reference(encoder, x, mask, need_weights=asked)
    assert torch.equal(x, before)


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_float64_attends_to_each_long_sequence_alone(side, need_weights, monkeypatch):
    encoder, x = shaken(Encoder(1, 64, 4, 8)).double(), torch.randn(4, 150, 64).double()
    encoder.blocks[0].attn = MultiHeadSelfAttention(64, 4, num_kv_heads=2).double().eval()
    calls, run = [], sequences.run
    monkeypatch.setattr(sequences, "run", lambda *given: calls.append(1) or run(*given))
    mask = mask_of([20, 0, 150, 1], 150, side)
    torch.use_deterministic_algorithms(True)
    try:
        assert_matches_reference(encoder, x, mask, need_weights=need_weights)
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(
    ("lengths", "side"),
    [
        ([600, 310, 3], "right"),
        ([300, 150, 0, 40, 41], "holes"),
        ([1 + i % 23 for i in range(300)], "left"),
    ],
)
def test_large_inputs_take_our_kernels(lengths, side, skip_padding, need_weights):
    block = shaken(TransformerBlock(64, 4, 128, skip_padding=skip_padding))
    x, mask = torch.randn(len(lengths), max(lengths), 64), mask_of(lengths, max(lengths), side)
    assert prenorm.explain(block, x, mask).packed == skip_padding
    assert prenorm.explain(block, x, mask).attention == "prenorm's CPU kernel"
    assert_matches_reference(block, x, mask, need_weights=need_weights)


def test_each_forced_route_is_taken(route):
    encoder, x, mask = Encoder(1, 16, 2, 32), torch.randn(3, 7, 16), mask_of([7, 2, 4], 7)
    with operators() as ran:
        results(encoder, x, mask)
    assert prenorm.explain(encoder, x, mask).packed
    assert ("aten::native_layer_norm" in ran) == (route == "stock")


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_error_is_within_four_times_that_of_plain_pytorch(precision, skip_padding, route, device):
    dtype = getattr(torch, precision, torch.float32) if precision != "autocast" else torch.float32
    block = shaken(TransformerBlock(64, 4, 128, skip_padding=skip_padding)).to(device, dtype)
    x, mask = torch.randn(4, 24, 64).to(device, dtype), mask_of([24, 9, 17, 5], 24, device=device)
    exact = exact_results(block, x, mask)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        fast = results(block, x, mask)
        with torch.no_grad():
            inference = block(x, mask, need_weights=False)[0]
        with prenorm.reference():
            plain = results(block, x, mask)
    for got, peer, want in zip(
        [inference, *fast], [plain[0], *plain], [exact[0], *exact], strict=True
    ):
        assert got.dtype == peer.dtype
        assert (got - want).norm() <= 4 * (peer - want).norm()


@pytest.mark.parametrize("skip_padding", [False, True])
def test_gradcheck_with_dropout_and_a_loss_on_the_maps(skip_padding, route):
    block = TransformerBlock(4, 2, 6, dropout=0.3, skip_padding=skip_padding, dtype=torch.float64)
    x, mask = torch.randn(3, 5, 4, dtype=torch.float64), mask_of([5, 0, 3], 5, "holes")

    def call(x, *_parameters):
        torch.manual_seed(1)
        return block(x, mask)

    assert torch.autograd.gradcheck(call, (x.requires_grad_(), *block.parameters()), fast_mode=True)


def test_an_entropy_of_the_maps_has_finite_gradients(route, device):
    block = TransformerBlock(8, 2, 8, skip_padding=True, device=device)
    _, maps = block(torch.randn(3, 6, 8, device=device), mask_of([6, 4, 5], 6, device=device))
    torch.special.entr(maps).sum().backward()
    assert block.attn.qkv.weight.grad.isfinite().all()
    assert block.attn.qkv.weight.grad[:16].abs().sum() > 0


def test_second_derivatives_are_right_or_name_the_way_out(route, device):
    block = shaken(TransformerBlock(8, 2, 8, skip_padding=True, device=device))
    x, mask = (
        torch.randn(2, 5, 8, device=device, requires_grad=True),
        mask_of([5, 2], 5, device=device),
    )

    def curvature():
        loss = block(x, mask, need_weights=False)[0].square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    with prenorm.reference():
        expected = curvature()
    try:
        torch.testing.assert_close(curvature(), expected, rtol=1e-4, atol=1e-4)
    except RuntimeError as error:
        assert "reference()" in str(error)
