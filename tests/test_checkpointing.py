"""A block that is run again in the backward pass computes what it did the first time."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import prenorm
from prenorm import Encoder, TransformerBlock
from tests.support import assert_all_close, mask_of, results, shaken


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


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("plain_forward", [False, True])
def test_checkpointing_from_outside_keeps_each_call_on_its_route(plain_forward, reentrant):
    block = TransformerBlock(16, 2, 32, dropout=0.3, skip_padding=True)
    x, mask = torch.randn(3, 7, 16), mask_of([7, 3, 0], 7)

    def gradient(wrap):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(1)
        with prenorm.reference() if plain_forward else nullcontext():
            first = wrap(lambda x: block(x, mask)[0], leaf)
        with nullcontext() if plain_forward else prenorm.reference():
            wrap(lambda x: block(x, mask)[0], first).sin().sum().backward()
        return leaf.grad

    replayed = gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    torch.testing.assert_close(replayed, gradient(lambda f, x: f(x)))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_buffers_may_be_refilled_for_a_second_micro_batch(skip_padding, checkpointed, route):
    encoder = shaken(Encoder(2, 16, 2, 32, skip_padding=skip_padding, checkpoint=checkpointed))
    x, masks = torch.randn(3, 7, 16), [mask_of([7, 3, 1], 7), mask_of([1, 7, 3], 7)]

    def gradients(given):
        loss = sum(encoder(x, given(mask))[0].sin().sum() for mask in masks)
        return torch.autograd.grad(loss, [*encoder.parameters()])

    def refilled(mask, buffer=masks[0].clone()):  # noqa: B008
        buffer.numpy()[:] = mask.numpy()  # which autograd cannot notice
        return buffer

    assert_all_close(gradients(refilled), gradients(lambda mask: mask))


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder, _: encoder.eval(),
        lambda encoder, _: setattr(encoder.blocks[0].attn, "window", prenorm.Window(1, 1)),
        lambda encoder, _: encoder.blocks[1].ffn.register_forward_hook(lambda *a: 2 * a[2]),
        lambda encoder, _: encoder.blocks[0].attn.rotary.frequencies.mul_(0.25),
        lambda _, factors: factors.zero_(),
    ],
)
def test_changes_after_the_forward_pass_do_not_reach_its_gradient(change):
    x, mask = torch.randn(3, 7, 16), mask_of([7, 3, 0], 7)

    def gradients(change):
        torch.manual_seed(1)
        encoder, factors = Encoder(2, 16, 2, 32, 0.3, checkpoint=True), torch.rand(2, 2)
        encoder.blocks[0].attn.rotary = prenorm.Rotary(8)
        loss = encoder(x, mask, head_mask=factors)[0].sin().sum()
        change(encoder, factors)
        modes = [module.training for module in encoder.modules()]
        found = torch.autograd.grad(loss, [*encoder.parameters()])
        assert modes == [module.training for module in encoder.modules()]
        return found

    assert_all_close(gradients(change), gradients(lambda *_: None))


def test_checkpointing_under_functional_call():
    encoder, other = (shaken(Encoder(2, 16, 2, 32, checkpoint=True)) for _ in range(2))
    x, weights = torch.randn(3, 7, 16), dict(other.named_parameters())
    outputs = torch.func.functional_call(encoder, weights, x)[0], other(x)[0]
    assert_all_close(*(torch.autograd.grad(o.sin().sum(), [*weights.values()]) for o in outputs))


def test_a_weight_that_is_written_before_the_backward_pass_is_an_error():
    encoder = Encoder(1, 16, 2, 32, checkpoint=True)
    out, _ = encoder(torch.randn(3, 7, 16))
    torch.nn.init.zeros_(encoder.blocks[0].ffn[0].weight)
    with pytest.raises(RuntimeError, match=r"ffn\.0\.weight.*in place"):
        out.sum().backward()
