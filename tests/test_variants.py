"""The parts for other models, and `from_torch`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import prenorm
from prenorm import (
    Encoder,
    Gated,
    LayerScale,
    MultiHeadSelfAttention,
    Rotary,
    StochasticDepth,
    TransformerBlock,
    Window,
    feed_forward,
    from_torch,
)
from tests.support import assert_all_close, assert_matches_reference, mask_of, results, shaken


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "relu", nn.PReLU()], ids=str)
def test_from_torch_gives_the_same_outputs_and_gradients(norm_first, bias, activation, route):
    layer = nn.TransformerEncoderLayer(24, 3, 40, 0.0, activation, norm_first=norm_first, bias=bias)
    theirs = nn.TransformerEncoder(layer, 2, nn.LayerNorm(24) if bias else None, False)
    ours = from_torch(shaken(theirs).train(), skip_padding=False, batch_first=True)
    x, mask = torch.randn(3, 9, 24, requires_grad=True), mask_of([9, 4, 1], 9, "left")

    def with_gradients(module, out):
        """Each parameter is known by its values, as the two modules name them differently."""
        parameters = sorted(module.parameters(), key=lambda p: p.flatten().tolist())
        return [out, *torch.autograd.grad(out.sin().sum(), [x, *parameters])]

    expected = theirs(x.transpose(0, 1), src_key_padding_mask=mask).transpose(0, 1)
    assert_all_close(with_gradients(ours, ours(x, mask)[0]), with_gradients(theirs, expected))


def test_from_torch_copies_and_keeps_the_dropout_after_the_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 1.0, batch_first=True, norm_first=True).double()
    block, x = from_torch(shaken(layer).train()), torch.randn(2, 3, 8, dtype=torch.float64)
    assert torch.equal(block(x)[0], x)
    assert list(block.state_dict()) == list(TransformerBlock(8, 2, 16).state_dict())
    assert not {p.data_ptr() for p in block.parameters()} & {
        p.data_ptr() for p in layer.parameters()
    }
    assert not any(module.training for module in from_torch(layer.eval()).modules())


def test_from_torch_refuses_what_it_would_get_wrong():
    class Custom(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return x

    for module in (Custom(8, 2), nn.Linear(8, 8)):
        with pytest.raises(TypeError, match=type(module).__name__):
            from_torch(module)
    with pytest.raises(ValueError, match="activation"):
        from_torch(nn.TransformerEncoderLayer(8, 2, activation=lambda x: x))


def test_from_torch_refuses_a_time_first_module_unless_told():
    layer = nn.TransformerEncoderLayer(64, 4, 128)
    for module in (layer, nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)):
        with pytest.raises(ValueError, match=r"\(T, B, D\).*batch_first=True"):
            from_torch(module)


def test_from_torch_keeps_pruning_hooks_and_modes_of_the_children_that_it_takes_over():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
    prune.l1_unstructured(layer.linear1, "weight", amount=0.5)
    layer.norm2.register_forward_hook(lambda _, __, out: 2 * out)
    for child in layer.children():
        child.eval()
    block = from_torch(layer)
    assert block.training
    assert_all_close([block(x)[0]], [layer(x)])
    assert torch.equal(block.ffn[0].weight_mask, layer.linear1.weight_mask)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda e: prune.identity(e.layers[1].self_attn, "in_proj_weight"), "layers.1.*prune"),
        (lambda e: prune.identity(e.layers[0].self_attn.out_proj, "weight"), "layers.0.*pruned"),
        (lambda e: parametrizations.weight_norm(e.layers[0].self_attn.out_proj), "parametrized"),
        (lambda e: e.layers[1].register_forward_hook(print), "layers.1 has a hook"),
        (lambda e: e.register_forward_pre_hook(print), "the encoder has a hook"),
        (lambda e: setattr(e.layers[0], "forward", print), "layers.0.*overridden"),
        (lambda e: setattr(e, "forward", print), "the encoder.*overridden"),
    ],
)
def test_from_torch_refuses_by_name_what_it_would_leave_behind(change, words):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    change(encoder)
    with pytest.raises((TypeError, ValueError), match=words):
        from_torch(encoder)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("window", [Window(2, 1), Window.causal(), Window(0, None)], ids=str)
def test_a_window_counts_positions_of_the_padded_input(window, skip_padding, route, device):
    attn = MultiHeadSelfAttention(8, 2, window=window, device=device).eval()
    x, mask = torch.randn(3, 12, 8, device=device), mask_of([12, 5, 6], 12, "holes", device)
    _, maps = attn(x, mask, skip_padding=skip_padding)
    before, after = (12 if side is None else side for side in (window.before, window.after))
    seen = torch.ones(12, 12, device=device).tril(after).triu(-before).bool() & ~mask[:, None]
    assert torch.equal(maps[:, 0] > 0, seen & ~mask[..., None] if skip_padding else seen)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_window_that_holds_only_padding_is_finite(need_weights, route, device):
    attn = MultiHeadSelfAttention(8, 2, window=Window(1, 1), device=device).eval()
    x, mask = torch.randn(2, 20, 8, device=device), mask_of([3, 4], 20, device=device)
    assert all(t.isfinite().all() for t in results(attn, x, mask, need_weights=need_weights))
    assert_matches_reference(attn, x, mask, need_weights=need_weights)


def test_a_window_never_reads_distant_tokens():
    attn, x = MultiHeadSelfAttention(8, 2, window=Window(4, 4)).eval(), torch.randn(1, 2000, 8)
    x[0, 0] = x[0, -1] = torch.nan  # even with a weight of 0, these would show
    x.requires_grad_()
    out, _ = attn(x, need_weights=False)
    out[:, 500:1500].sum().backward()
    assert out[:, 200:-200].isfinite().all() and x.grad[:, 400:-400].isfinite().all()


def test_rotary_worked_out_by_hand():
    x = torch.tensor([1.0, 2.0, 0.0, 0.0]).expand(1, 4, 1, 4)
    expected = [math.cos(3), 2 * math.cos(0.3), math.sin(3), 2 * math.sin(0.3)]
    torch.testing.assert_close(Rotary(4, base=100)(x)[0, 3, 0], torch.tensor(expected))


def test_rotary_frequencies_survive_a_cast_to_half_precision():
    assert torch.equal(Rotary(16).bfloat16().frequencies, Rotary(16).frequencies)


def test_a_hook_on_rotary_fires_and_changes_nothing(route):
    attn, shapes = MultiHeadSelfAttention(8, 2, rotary=Rotary(4)).eval(), []
    x, mask = torch.randn(2, 6, 8), mask_of([6, 3], 6, "left")
    expected = attn(x, mask, skip_padding=True)
    attn.rotary.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
    assert_all_close(attn(x, mask, skip_padding=True), expected)
    assert shapes == [(2, 6, 2, 4)] * 2


def test_gated_and_layer_scale():
    x = torch.randn(5, 8)
    torch.testing.assert_close(Gated(nn.SiLU())(x), F.silu(x[:, :4]) * x[:, 4:])
    torch.testing.assert_close(LayerScale(8, 0.5)(x), x / 2)
    ffn = feed_forward(8, 6, activation=Gated(nn.GELU()), bias=False)
    assert [tuple(p.shape) for p in ffn.parameters()] == [(12, 8), (8, 6)]


def test_stochastic_depth_drops_whole_sequences(route, device):
    attn = MultiHeadSelfAttention(8, 2, dropout=0.0, post=StochasticDepth(0.25), device=device)
    x = torch.randn(400, 5, 8, device=device)
    mask = mask_of([1 + i % 5 for i in range(400)], 5, device=device)
    out, full = attn(x, mask, skip_padding=True)[0], attn.eval()(x, mask, skip_padding=True)[0]
    kept = out.flatten(1).any(1)
    torch.testing.assert_close(out, full * kept[:, None, None] / 0.75)
    assert 0.67 < kept.float().mean() < 0.83
    with pytest.raises(ValueError, match="whole sequences"):
        attn.post(x[0])


def test_a_block_from_parts(route, device):
    block = TransformerBlock.from_parts(
        attn=MultiHeadSelfAttention(8, 2, rotary=Rotary(4), post=LayerScale(8, 0.5)),
        norm1=nn.Identity(),
        norm2=nn.RMSNorm(8, eps=1e-6),
        ffn=feed_forward(8, 6).extend([LayerScale(8, 2.0), StochasticDepth(0.1)]),
    )
    x, mask = torch.randn(2, 6, 8, device=device), mask_of([6, 3], 6, "holes", device)
    encoder = shaken(Encoder.from_blocks([block])).to(device)
    middle = x + block.attn(x, mask)[0]
    assert_all_close([block(x, mask)[0]], [middle + block.ffn(block.norm2(middle))])
    assert_matches_reference(encoder, x, mask, need_weights=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Window(-1, 2),
        lambda: Rotary(5),
        lambda: StochasticDepth(2),
        lambda: MultiHeadSelfAttention(8, 2, rotary=Rotary(8)),
    ],
)
def test_bad_parts_fail_at_construction(build):
    with pytest.raises(ValueError, match=r"\d"):
        build()


def test_a_huge_window_is_an_open_one():
    assert Window(2, 2**63 - 1) == Window(2, None)


@pytest.mark.parametrize("kind", [TransformerBlock, prenorm.PostNormBlock])
@pytest.mark.parametrize(
    "ffn", [nn.Identity, nn.GELU, lambda: nn.Sequential(nn.SiLU(), nn.Linear(8, 8))]
)
def test_fusing_leaves_a_value_that_is_read_twice_as_it_is(kind, ffn):
    def block():
        norms = {"norm1": nn.Linear(8, 8), "norm2": nn.Sequential(nn.GELU(), nn.Linear(8, 8))}
        return kind.from_parts(attn=MultiHeadSelfAttention(8, 2), ffn=ffn(), **norms)

    encoder = Encoder.from_blocks([block(), block()]).eval()
    assert_matches_reference(encoder, torch.randn(2, 5, 8), mask_of([5, 2], 5))
