"""It is an ordinary module: hooks fire, replaced children run, and changed weights take effect."""

import copy
import threading

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, MultiHeadSelfAttention, Select, TransformerBlock, explain
from tests.support import assert_all_close, assert_matches_reference, mask_of, results, shaken


@pytest.fixture
def case(route, device):
    encoder = shaken(Encoder(2, 16, 2, 32, device=device))
    return encoder, torch.randn(3, 7, 16, device=device), mask_of([7, 3, 0], 7, "holes", device)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, device=base.weight.device)
        self.up = nn.Linear(2, base.out_features, device=base.weight.device)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


CHILDREN = ["", ".attn", ".attn.qkv", ".attn.out", ".norm1", ".norm2", ".ffn", ".ffn.0", ".ffn.2"]


@pytest.mark.parametrize("name", ["norm", *(f"blocks.1{child}" for child in CHILDREN)])
def test_a_hook_fires_once_and_sees_padded_tensors(case, name):
    encoder, x, mask = case
    expected, seen = results(encoder, x, mask, need_weights=True), []
    child = encoder.get_submodule(name)
    child.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1]))
    with torch.no_grad():
        encoder(x, mask)
    assert seen == [(3, 7)]
    assert_all_close(results(encoder, x, mask, need_weights=True), expected)
    assert explain(encoder, x, mask).reasons == (f"{name} has a hook",)


def test_a_hook_can_change_the_output(case):
    encoder, x, mask = case
    silenced = copy.deepcopy(encoder)
    for parameter in silenced.blocks[0].ffn[3].parameters():
        nn.init.zeros_(parameter)
    encoder.blocks[0].ffn.register_forward_hook(lambda _, __, out: out * 0)
    assert_all_close([encoder(x, mask)[0]], [silenced(x, mask)[0]])


def test_global_and_backward_hooks_fire(case):
    encoder, x, mask = case
    called, shapes = [], []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
        encoder(x, mask)
    assert set(called) == set(encoder.modules()) - {encoder.blocks}
    encoder.blocks[0].ffn[0].register_full_backward_hook(lambda _, __, g: shapes.append(g[0].shape))
    results(encoder, x, mask)
    assert shapes == [(3, 7, 32)]


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_wrapped_linear_is_used(case, skip_padding):
    encoder, x, mask = case
    encoder.skip_padding = skip_padding
    before, _ = encoder(x, mask)
    packed = explain(encoder, x, mask).packed
    for block in encoder.blocks:
        block.attn.qkv, block.ffn[3] = LowRank(block.attn.qkv), LowRank(block.ffn[3])
    with torch.no_grad():
        assert not torch.allclose(encoder(x, mask)[0], before, atol=1e-2)
    assert explain(encoder, x, mask).packed == packed
    assert_matches_reference(encoder, x, mask)


@pytest.mark.parametrize("change", ["forward", "subclass", "tanh", "longer"])
def test_other_changes_to_a_child_are_honoured(case, change):
    encoder, x, mask = case
    before, ffn = encoder(x, mask)[0], encoder.blocks[0].ffn

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    if change == "forward":
        ffn[1].forward = torch.tanh
    elif change == "subclass":
        ffn[0].__class__ = Doubled
    elif change == "tanh":
        ffn[1].approximate = "tanh"
    else:
        ffn.append(nn.GELU())
    with prenorm.reference():
        expected, _ = encoder(x, mask)
    assert_all_close([encoder(x, mask)[0]], [expected], tolerance=2e-6)
    assert (expected - before).abs().max() > 2e-5


@pytest.mark.parametrize("asked", [True, False, Select(heads=[1], rows=[-1, 0])])
def test_a_replaced_attention_gets_the_padded_input(case, asked):
    encoder, x, mask = case
    expected = results(encoder, x, mask, need_weights=asked)

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, tokens, key_padding_mask=None):
            assert tokens.shape == x.shape
            return self.inner(tokens, key_padding_mask)

    encoder.blocks[0].attn = Wrapper(encoder.blocks[0].attn)
    assert_all_close(results(encoder, x, mask, need_weights=asked), expected)


def test_a_subclassed_block_runs_its_own_forward(case):
    encoder, x, mask = case

    class Bypassed(TransformerBlock):
        def forward(self, x, padding_mask=None, *, need_weights=True):
            return x, None

    shorter = Encoder.from_blocks(encoder.blocks[:1], encoder.norm)
    encoder.blocks[1].__class__ = Bypassed
    assert_all_close([encoder(x, mask)[0]], [shorter(x, mask)[0]])


@pytest.mark.parametrize("how", ["fused", "plain", "data"])
def test_changed_weights_take_effect_at_the_next_call(case, how):
    encoder, x, mask = case
    with torch.no_grad():
        before, _ = encoder(x, mask)
    if how == "data":
        encoder.blocks[0].ffn[0].weight.data.mul_(3)
    else:
        encoder(x, mask)[0].sin().sum().backward()
        torch.optim.AdamW(encoder.parameters(), 0.05, fused=how == "fused").step()
    with torch.no_grad():
        assert not torch.allclose(encoder(x, mask)[0], before, atol=1e-2)
    assert_matches_reference(encoder, x, mask)


def test_outputs_may_be_written_to(case):
    encoder, x, mask = case
    out, maps = encoder.blocks[0](x, mask)
    out.mul_(2).sum().backward()
    assert not out._is_view()
    assert maps.detach().clamp_(max=0.1).max() <= 0.1


def test_autocast_keeps_the_packed_route_and_its_own_dtypes(tuned, device):
    attn, encoder = MultiHeadSelfAttention(16, 2).to(device), Encoder(1, 16, 2, 32).to(device)
    x, mask = torch.randn(3, 7, 16, device=device), mask_of([7, 3, 0], 7, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert explain(encoder, x, mask).packed
        assert [tensor.dtype for tensor in attn(x, mask)] == [torch.bfloat16] * 2
        out, _ = encoder(x, mask)
    out.sum().backward()
    assert {out.dtype, *(p.grad.dtype for p in encoder.parameters())} == {torch.float32}


def test_reference_holds_in_its_own_thread_alone():
    block, x, seen = TransformerBlock(8, 2, 8), torch.randn(1, 2, 8), []
    with prenorm.reference():
        thread = threading.Thread(target=lambda: seen.append(explain(block, x).backend))
        thread.start()
        thread.join()
        assert explain(block, x).backend == "reference"
    assert seen == [explain(block, x).backend] == ["cpu"]


def test_explain_says_what_is_slower_and_why():
    encoder, x, mask = (
        Encoder(2, 256, 4, 64),
        torch.randn(4, 300, 256),
        mask_of([300, 9, 9, 9], 300),
    )
    assert explain(encoder, x, mask).reasons == ()
    assert "packed: 327 of 1,200 tokens are real" in str(explain(encoder, x, mask))
    assert "skip_padding=False" in str(explain(TransformerBlock(256, 4, 64), x, mask))
    encoder.blocks[1].ffn[0].register_forward_hook(lambda *_: None)
    found = explain(nn.Sequential(encoder), x, mask)
    assert [block.packed for block in found.blocks] == [True, False]
    assert "blocks.1.ffn.0 has a hook" in str(found)
    with pytest.raises(TypeError, match="Linear"):
        explain(nn.Linear(2, 2), x)


def test_an_activation_may_work_in_place(route):
    block = shaken(TransformerBlock(16, 2, 32))
    block.ffn[1] = nn.ReLU(inplace=True)
    assert_matches_reference(block, torch.randn(1, 7, 16))


def test_a_vectorized_jacobian(route):
    block, x = shaken(TransformerBlock(8, 2, 8)), torch.randn(1, 5, 8)
    fast, slow = (
        torch.autograd.functional.jacobian(lambda x: block(x)[0][0, 0], x, vectorize=vectorize)
        for vectorize in (True, False)
    )
    assert_all_close([fast], [slow])


def test_torchs_attention_may_stand_in_for_ours(route):
    class Theirs(nn.MultiheadAttention):
        def forward(self, x, key_padding_mask):
            return super().forward(x, x, x, key_padding_mask.clone())

    block, x = TransformerBlock(8, 2, 8, skip_padding=True), torch.randn(3, 6, 8)
    block.attn = Theirs(8, 2, batch_first=True)
    for mask in (mask_of([6, 2, 3], 6), mask_of([6, 6, 6], 6)):
        torch.testing.assert_close(block(x, mask)[1].sum(-1), (~mask).float()[:, None])


@pytest.mark.parametrize("asked", [True, Select(rows=[-1, 0])])
def test_an_encoder_skips_the_padding_of_a_subclass_that_knows_nothing_of_it(asked):
    class Plain(TransformerBlock):
        def forward(self, x, padding_mask=None, *, need_weights=True):
            return super().forward(x, padding_mask, need_weights=need_weights)

    block, x, mask = shaken(TransformerBlock(8, 2, 8)), torch.randn(2, 6, 8), mask_of([6, 2], 6)
    expected = results(Encoder.from_blocks([block]), x, mask, need_weights=asked)
    block.__class__ = Plain
    assert_all_close(results(Encoder.from_blocks([block]), x, mask, need_weights=asked), expected)
    block.skip_padding = True
    with pytest.raises(ValueError, match="build the block with skip_padding=False"):
        Encoder.from_blocks([block], skip_padding=False)(x, mask)


@pytest.mark.parametrize("lengths", [[1100] * 4, [1100, 5, 0, 9]])
def test_large_results_are_ordinary_tensors(lengths):
    block, x = TransformerBlock(256, 2, 8, skip_padding=True), torch.randn(4, 1100, 256)
    with torch.no_grad():
        results = block(x, mask_of(lengths, 1100, "left"))
    for result in results:
        before = result.clone()
        assert torch.equal(result.resize_(2, *before.shape)[0], before)
    assert not before[mask_of(lengths, 1100, "left")[:, None].expand(-1, 2, -1)].any()


class Uniform(nn.Module):
    """An attention as the manual describes one: four heads that see all real keys alike."""

    def forward(self, x, key_padding_mask=None, head_mask=None):
        weights = (~key_padding_mask / (~key_padding_mask).sum(1, keepdim=True))[:, None, None]
        heads = weights @ x.unflatten(-1, (4, -1)).transpose(1, 2)
        heads = heads if head_mask is None else heads * head_mask[:, None, None]
        out = heads.transpose(1, 2).flatten(2).expand_as(x)
        return out, weights.expand(-1, 4, x.shape[1], -1)


@pytest.mark.parametrize("build", [Uniform, lambda: MultiHeadSelfAttention(8, 4)])
def test_a_block_has_the_heads_of_the_attention_that_it_holds(build, route):
    swapped, x, mask = TransformerBlock(8, 2, 8), torch.randn(2, 5, 8), mask_of([5, 2], 5)
    swapped.attn = build()
    built = TransformerBlock.from_parts(**dict(swapped.named_children()))
    for block in (swapped, built):
        encoder = shaken(Encoder.from_blocks([TransformerBlock(8, 2, 8), block]))
        assert explain(encoder, x, mask).packed
        assert block(x, mask, need_weights=Select(heads=[3]))[1].shape == (2, 1, 5, 5)
        factors = torch.tensor([[1.0, 1, 9, 9], [1, 1, 1, 0]])  # the first block has two heads
        out, _ = encoder(x, mask, need_weights=Select(layers=[1], heads=[3]), head_mask=factors)
        expected, _ = block(encoder.blocks[0](x, mask)[0], mask, head_mask=factors[1])
        assert_all_close([out[~mask]], [expected[~mask]])
        assert not torch.allclose(out, encoder(x, mask)[0])


def test_a_feed_forward_that_looks_across_tokens_never_sees_them_packed(route):
    class Convolution(nn.Conv1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    encoder, x, mask = Encoder(2, 8, 2, 8), torch.randn(3, 5, 8), mask_of([5, 2, 4], 5)
    encoder.blocks[0].ffn.append(Convolution(8, 8, 3, padding=1))
    assert_matches_reference(shaken(encoder), x, mask)
    found = explain(encoder, x, mask)
    assert found.reasons[0] == "blocks.0.ffn.5 does not work token by token"
    assert [block.packed for block in found.blocks] == [False, True]


def test_an_attention_that_returns_no_pair_is_refused():
    class Bare(nn.Module):
        def forward(self, x, key_padding_mask):
            return x

    block = TransformerBlock(8, 2, 8)
    block.attn = Bare()
    with pytest.raises(TypeError, match=r"Bare must return \(output, weights"):
        block(torch.randn(2, 3, 8))
