"""Dropout has the right rate and scale, is independent, and can be replayed."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import prenorm
from prenorm import Encoder, MultiHeadSelfAttention, TransformerBlock
from prenorm.kernels.cpu import Cpu
from prenorm.runtime.layout import Layout
from tests.support import assert_all_close, mask_of, operators, results, shaken


def dropped(p, count=1 << 21):
    with operators() as ran:
        out = Cpu(Layout(1, count), torch.device("cpu")).run(torch.nn.Dropout(p), torch.ones(count))
    assert "aten::bernoulli_" not in ran
    return out


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate_and_scale(p):
    out = dropped(p)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert abs((out == 0).double().mean() - p) < 4 * (p * (1 - p) / len(out)) ** 0.5 + 2**-16


def test_a_rate_of_one_drops_everything():
    assert not dropped(1.0).any()


def test_draws_are_independent_of_their_neighbours_and_of_other_calls():
    first, second = dropped(0.5) - 1, dropped(0.5) - 1
    others = [second, *(first.roll(lag) for lag in (1, 2, 3, 4, 64, 1 << 18))]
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


@pytest.mark.parametrize("plain_forward", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_checkpointing_replays_the_draws_and_the_route(plain_forward, hooked, route, device):
    encoder = shaken(Encoder(2, 16, 2, 32, dropout=0.3, device=device)).train()
    x, mask = torch.randn(3, 7, 16, device=device), mask_of([7, 3, 0], 7, device=device)
    if hooked:
        encoder.blocks[1].register_forward_hook(lambda *_: None)

    def gradients(checkpointed):
        encoder.checkpoint = checkpointed
        torch.manual_seed(1)
        with prenorm.reference() if plain_forward else nullcontext():
            out, maps = encoder(x, mask, need_weights=True)
        with nullcontext() if plain_forward else prenorm.reference():
            return torch.autograd.grad(
                out.sin().sum() + maps[0].square().sum(), [*encoder.parameters()]
            )

    assert_all_close(gradients(True), gradients(False), tolerance=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_outside(reentrant, route, device):
    block = TransformerBlock(16, 2, 32, dropout=0.3, skip_padding=True, device=device)
    x, mask = torch.randn(3, 7, 16, device=device), mask_of([7, 3, 0], 7, device=device)

    def gradient(wrap):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(1)
        wrap(lambda x: block(x, mask, need_weights=False)[0], leaf).sin().sum().backward()
        return leaf.grad

    replayed = gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    torch.testing.assert_close(replayed, gradient(lambda f, x: f(x)))


def test_checkpointing_keeps_less():
    def saved(checkpointed):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            results(Encoder(3, 16, 2, 32, checkpoint=checkpointed), torch.randn(4, 50, 16))
        return sum(sizes)

    assert saved(True) < saved(False) / 4


def test_checkpointing_survives_a_hook_that_is_removed_before_the_backward(route):
    encoder = shaken(Encoder(2, 16, 2, 32, checkpoint=True))
    x, mask = torch.randn(3, 7, 16), mask_of([7, 3, 0], 7)

    def gradients(out):
        return torch.autograd.grad(out.sin().sum(), [*encoder.parameters()])

    with encoder.blocks[0].ffn[0].register_forward_hook(lambda *_: None):
        hooked, _ = encoder(x, mask)
    assert_all_close(gradients(hooked), gradients(encoder(x, mask)[0]))
