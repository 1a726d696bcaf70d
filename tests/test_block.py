"""The block computes what the textbook says, and refuses what it cannot read."""

import math

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, MultiHeadSelfAttention, Select, TransformerBlock
from prenorm.runtime import checks
from tests.support import assert_all_close, mask_of, shaken


def test_basic_check(device):
    block = TransformerBlock(d_model=256, num_heads=8, d_ff=1024, dropout=0.1).to(device)
    mask = torch.zeros(2, 16, dtype=torch.bool, device=device)
    mask[0, -4:] = True
    out, weights = block(torch.randn(2, 16, 256, device=device), padding_mask=mask)
    assert out.shape == (2, 16, 256)
    assert weights.shape == (2, 8, 16, 16)
    assert not out.isnan().any()
    assert not weights.isnan().any()


def test_values_worked_out_by_hand(route):
    """With identity projections, the tokens (1, -1) and (-1, 1) have scores of +-2 / sqrt(2)."""
    block = TransformerBlock(2, 1, 2).eval()
    block.norm1.eps = block.norm2.eps = 1e-12
    with torch.no_grad():
        for linear in (block.attn.qkv, block.attn.out, block.ffn[0], block.ffn[3]):
            linear.weight.copy_(torch.eye(2).repeat(linear.out_features // 2, 1))
            linear.bias.zero_()
    out, weights = block(torch.tensor([[[3.0, 1.0], [0.0, 2.0], [9.0, 1.0]]]), mask_of([2], 3))
    own = 1 / (1 + math.exp(-2 * math.sqrt(2)))
    a, up, down = 2 * own - 1, 0.8413447, -0.1586553  # GELU at 1 and at -1
    expected = [[3 + a + up, 1 - a + down], [-a + down, 2 + a + up], [9 + a + up, 1 - a + down]]
    torch.testing.assert_close(out[0], torch.tensor(expected))
    rows = [[own, 1 - own, 0], [1 - own, own, 0], [own, 1 - own, 0]]
    torch.testing.assert_close(weights[0, 0], torch.tensor(rows))


def test_attention_agrees_with_multihead_attention(route, device):
    theirs = shaken(nn.MultiheadAttention(24, 3, batch_first=True, device=device))
    ours = MultiHeadSelfAttention(24, 3, device=device).eval()
    ours.qkv.load_state_dict({"weight": theirs.in_proj_weight, "bias": theirs.in_proj_bias})
    ours.out.load_state_dict(theirs.out_proj.state_dict())
    x = torch.randn(3, 9, 24, device=device, requires_grad=True)
    mask = mask_of([9, 4, 1], 9, device=device)

    def with_gradients(module, out, maps):
        loss = out.sin().sum() + maps.square().sum()
        return [out, maps, *torch.autograd.grad(loss, [x, *module.parameters()])]

    assert_all_close(
        with_gradients(ours, *ours(x, key_padding_mask=mask)),
        with_gradients(theirs, *theirs(x, x, x, mask, average_attn_weights=False)),
    )


def test_the_children_and_the_state_dict_are_as_documented():
    block = TransformerBlock(8, 2, 16)
    assert [name for name, _ in block.named_children()] == ["attn", "norm1", "norm2", "ffn"]
    assert list(map(type, block.ffn)) == [nn.Linear, nn.GELU, nn.Dropout, nn.Linear, nn.Dropout]
    owners = ["attn.qkv", "attn.out", "norm1", "norm2", "ffn.0", "ffn.3"]
    assert list(block.state_dict()) == [f"{o}.{n}" for o in owners for n in ("weight", "bias")]


def test_each_layer_is_drawn_on_its_own():
    weights = [block.attn.qkv.weight for block in Encoder(4, 8, 2, 16).blocks]
    assert len({weight.sum().item() for weight in weights}) == 4


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_an_encoder_is_its_blocks_in_turn_with_its_own_skip_padding(skip_padding, hooked, route):
    blocks = [shaken(TransformerBlock(8, 2, 16, skip_padding=not skip_padding)) for _ in range(2)]
    encoder = Encoder.from_blocks(blocks, skip_padding=skip_padding)
    if hooked:
        blocks[0].register_forward_hook(lambda *_: None)
    x, mask = torch.randn(2, 5, 8), mask_of([5, 2], 5)
    out, maps = encoder(x, mask, need_weights=True)
    first, first_maps = blocks[0](x, mask, skip_padding=skip_padding)
    second, second_maps = blocks[1](first, mask, skip_padding=skip_padding)
    assert_all_close([out, *maps], [second, first_maps, second_maps])
    assert bool(out[mask].any()) != skip_padding
    assert encoder(x, mask)[1] is None
    assert blocks[0].skip_padding != skip_padding


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: TransformerBlock(10, 3, 16), ValueError, r"10.*divisible.*3"),
        (lambda: TransformerBlock(8, 0, 16), ValueError, r"num_heads.*0"),
        (lambda: TransformerBlock(8, 2, -1), ValueError, r"d_ff.*-1"),
        (lambda: TransformerBlock(8.0, 2, 16), TypeError, r"d_model.*8\.0"),
        (lambda: TransformerBlock(8, 2, 16, 1.5), ValueError, r"dropout.*1\.5"),
        (lambda: Encoder(0, 8, 2, 16), ValueError, r"num_layers.*0"),
        (lambda: Encoder.from_blocks([]), ValueError, "at least one"),
        (
            lambda: Encoder.from_blocks([TransformerBlock(8, 2, 4), TransformerBlock(4, 2, 4)]),
            ValueError,
            r"\[4, 8\]",
        ),
    ],
)
def test_bad_sizes_fail_at_construction(build, error, words):
    with pytest.raises(error, match=words):
        build()


@pytest.mark.parametrize(
    ("x", "mask", "error", "words"),
    [
        (torch.zeros(3, 5, 8), torch.zeros(3, 5), TypeError, r"float32.*attention_mask == 0"),
        (torch.zeros(3, 5, 8), torch.ones(3, 5).long(), TypeError, r"int64.*attention_mask == 0"),
        (torch.zeros(3, 5, 8), [[False] * 5] * 3, TypeError, "list"),
        (torch.zeros(3, 5, 8), torch.zeros(1, 5).bool(), ValueError, r"\(3, 5\).*\(1, 5\)"),
        (torch.zeros(3, 5, 8), torch.zeros(3, 1).bool(), ValueError, r"\(3, 5\).*\(3, 1\)"),
        (torch.zeros(3, 5, 8), torch.zeros(3, 5, device="meta").bool(), ValueError, "meta.*cpu"),
        (torch.zeros(5, 8), None, ValueError, r"\(5, 8\).*x\[None\]"),
        (torch.zeros(3, 5, 7), None, ValueError, r"\(B, T, 8\).*\(3, 5, 7\)"),
        (torch.zeros(3, 5, 8).long(), None, TypeError, "int64"),
    ],
)
def test_bad_inputs_fail_at_the_call(x, mask, error, words):
    for module in (TransformerBlock(8, 2, 16), Encoder(1, 8, 2, 16), MultiHeadSelfAttention(8, 2)):
        with pytest.raises(error, match=words):
            module(x, mask)


def test_an_input_of_another_dtype_is_refused():
    with pytest.raises(TypeError, match=r"float64.*float32"):
        TransformerBlock(8, 2, 16)(torch.zeros(3, 5, 8).double())


def test_maps_larger_than_the_memory_are_refused_beforehand():
    x = torch.zeros(1, 1, 8).expand(64, 100_000, 8)
    with pytest.raises(MemoryError, match=r"5,120\.0 GB.*need_weights=False.*Select"):
        TransformerBlock(8, 2, 16)(x)


def test_an_encoder_counts_the_maps_of_all_its_layers(monkeypatch):
    monkeypatch.setattr(checks, "memory_of", lambda _: 3 * 2 * 10 * 10 * 4)
    encoder, x = Encoder(4, 8, 2, 16), torch.randn(1, 10, 8)
    with pytest.raises(MemoryError):
        encoder(x, need_weights=True)
    assert encoder(x, need_weights=Select(layers=[0, 1, 2]))[1][2].shape == (1, 2, 10, 10)


def test_pool(device):
    hidden = torch.tensor([[torch.nan, 2.0, 4.0], [1.0, 2.0, 6.0], [5.0, 5.0, 5.0]], device=device)
    hidden, mask = hidden[..., None], mask_of([2, 3, 0], 3, "left", device)
    assert prenorm.pool(hidden, mask).flatten().tolist() == [3, 3, 0]
    assert prenorm.pool(hidden, mask, "first").flatten().tolist() == [2, 1, 0]
    assert prenorm.pool(hidden[1:]).flatten().tolist() == [3, 5]
    assert prenorm.pool(hidden[:, :0], how="first").flatten().tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="max"):
        prenorm.pool(hidden, mask, "max")
