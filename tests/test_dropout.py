"""Dropout has the right rate and scale, is independent, and can be replayed."""

import pytest
import torch
from torch import nn

from prenorm import Encoder, MultiHeadSelfAttention, TransformerBlock
from prenorm.kernels.cpu.backend import Cpu
from prenorm.runtime.layout import Layout
from tests.support import mask_of, operators


def dropped(p, count=1 << 21):
    cpu = Cpu(Layout(1, count // 512), torch.device("cpu"))
    with operators() as ran:
        out = cpu.unpack(cpu.run(nn.Dropout(p), cpu.stream(torch.ones(1, count // 512, 512))))
    assert "aten::bernoulli_" not in ran
    return out.flatten()


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate_and_scale(p):
    out = dropped(p)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert abs((out == 0).double().mean() - p) < 4 * (p * (1 - p) / len(out)) ** 0.5 + 2**-16


def test_a_rate_of_one_drops_everything():
    assert not dropped(1.0).any()


def test_draws_are_independent_of_their_neighbours_and_of_other_calls():
    first, second = dropped(0.5) - 1, dropped(0.5) - 1
    others = [second, *(first.roll(lag) for lag in (1, 2, 3, 4, 16, 64, 512, 513, 1 << 18))]
    assert all((first * other).mean().abs() < 4 / len(first) ** 0.5 for other in others)


def test_attention_drops_each_probability_on_its_own(route, device):
    """With equal scores and one-hot values, the output is the dropout mask itself."""
    attn = MultiHeadSelfAttention(64, 2, dropout=0.25, bias=False, device=device)
    with torch.no_grad():
        attn.qkv.weight.zero_()[128:] = attn.out.weight.copy_(torch.eye(64))
    x = torch.eye(32, device=device).repeat(16, 1, 2)
    kept = attn(x, need_weights=False)[0].detach() * 32 * 0.75
    torch.testing.assert_close(kept, kept.round().clamp(0, 1))
    assert abs(kept.mean() - 0.75) < 0.01
    centred = (kept - 0.75).unflatten(-1, (2, 32))
    for dim in range(4):  # sequences, queries, heads, keys
        assert (centred * centred.roll(1, dim)).mean().abs() < 0.006


def test_maps_are_the_probabilities_before_dropout(route, device):
    block = TransformerBlock(16, 2, 32, dropout=0.5, device=device)
    x, mask = torch.randn(2, 7, 16, device=device), mask_of([7, 3], 7, device=device)
    (out, maps), (quiet, quiet_maps) = block(x, mask), block.eval()(x, mask)
    torch.testing.assert_close(maps, quiet_maps)
    torch.testing.assert_close(maps.sum(-1), torch.ones_like(maps[..., 0]))
    assert not torch.allclose(out, quiet)


def test_dropout_follows_manual_seed(route, device):
    encoder, x = Encoder(2, 16, 2, 32, device=device), torch.randn(2, 7, 16, device=device)

    def run(seed):
        torch.manual_seed(seed)
        return encoder(x)[0]

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
