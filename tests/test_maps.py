"""Choosing maps, masking heads, and attributing with them."""

import copy

import pytest
import torch

import prenorm
from prenorm import Encoder, Select, relevance, rollout
from tests.support import assert_all_close, assert_matches_reference, mask_of, shaken


@pytest.fixture(params=[False, True], ids=["computed", "skipped"])
def case(request, route, device):
    encoder = shaken(Encoder(3, 24, 4, 32, skip_padding=request.param, device=device))
    return encoder, torch.randn(3, 9, 24, device=device), mask_of([9, 4, 0], 9, "holes", device)


@pytest.mark.parametrize(
    "choice",
    [
        Select(),
        Select(layers=[-1, 0]),
        Select(heads=[3, -4, 3]),
        Select(rows=[8, 0, -2, 0]),
        Select(average_heads=True),
        Select(layers=[1], heads=[2, 1], rows=range(2, 6)),
        Select(heads=torch.tensor([0, 2]), rows=[4], average_heads=True),
        Select(layers=[]),
        Select(heads=[]),
        Select(rows=[]),
    ],
    ids=str,
)
def test_a_selection_is_that_slice_of_the_whole_maps(case, choice):
    encoder, x, mask = case
    expected, whole = encoder(x, mask, need_weights=True)
    out, maps = encoder(x, mask, need_weights=choice)
    torch.testing.assert_close(out, expected)
    for layer, (got, want) in enumerate(zip(maps, whole, strict=True)):
        if choice.layers is not None and layer not in [i % 3 for i in choice.layers]:
            assert got is None
            continue
        want = want if choice.heads is None else want[:, list(choice.heads)]
        want = want if choice.rows is None else want[:, :, list(choice.rows)]
        torch.testing.assert_close(got, want.mean(1, True) if choice.average_heads else want)
    assert_matches_reference(encoder, x, mask, need_weights=choice)


def test_one_row_of_a_long_input_never_holds_a_whole_map():
    encoder, x = Encoder(2, 8, 2, 8).eval(), torch.randn(1, 4096, 8)
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as trace:
        _, maps = encoder(x, need_weights=Select(layers=[-1], rows=[0]))
    assert maps[1].shape == (1, 2, 1, 4096)
    assert not any(shape.count(4096) > 1 for e in trace.events() for shape in e.input_shapes)


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        (Select(layers=[3]), "layers, -3 to 2"),
        (Select(heads=[-5]), "heads, -4 to 3"),
        (Select(rows=[9]), "rows, -9 to 8"),
    ],
)
def test_an_index_out_of_range_names_the_range(choice, words):
    with pytest.raises(IndexError, match=words):
        Encoder(3, 8, 4, 8)(torch.randn(1, 9, 8), need_weights=choice)


@pytest.mark.parametrize("rows", [3, [0.5], [True, False], torch.tensor([True]), "0"])
def test_indices_are_lists_of_integers(rows):
    with pytest.raises(TypeError, match="list of integers"):
        Select(rows=rows)


def test_a_head_mask_scales_that_heads_columns_of_out(case):
    encoder, x, mask = case
    factors = torch.tensor([[1, 0, 1, 1], [0.5, 1, 1, 0], [1, 1, 2, 1]], device=x.device)
    scaled = copy.deepcopy(encoder)
    with torch.no_grad():
        for block, row in zip(scaled.blocks, factors, strict=True):
            block.attn.out.weight.mul_(row.repeat_interleave(6))
    out, maps = encoder(x, mask, need_weights=True, head_mask=factors)
    expected, expected_maps = scaled(x, mask, need_weights=True)
    assert_all_close([out, *maps], [expected, *expected_maps])
    encoder.blocks[1].attn.register_forward_hook(lambda *_: None)
    assert_all_close([encoder(x, mask, head_mask=factors)[0]], [expected])


def test_head_importance_is_one_backward_pass(case):
    encoder, x, mask = case
    factors = torch.ones(3, 4, device=x.device, requires_grad=True)
    encoder(x, mask, head_mask=factors)[0].sin().sum().backward()
    weights = [block.attn.out.weight for block in encoder.blocks]
    expected = torch.stack([(w * w.grad).view(24, 4, 6).sum((0, 2)) for w in weights])
    assert_all_close([factors.grad], [expected])


def test_a_head_mask_of_the_wrong_kind_is_refused():
    encoder, x = Encoder(3, 8, 4, 8), torch.randn(1, 2, 8)
    with pytest.raises(ValueError, match=r"\(3, 4\).*\(4,\)"):
        encoder(x, head_mask=torch.ones(4))
    with pytest.raises(TypeError, match="factors"):
        encoder.blocks[0](x, head_mask=torch.ones(4).bool())


def test_the_reference_has_gradients_with_respect_to_the_maps(case):
    encoder, x, mask = case

    def gradient(choice):
        with prenorm.reference():
            out, maps = encoder(x, mask, need_weights=choice)
        return torch.autograd.grad(out[0, 0, 0], maps[1])[0]

    whole = gradient(True)
    assert whole.any()
    torch.testing.assert_close(
        gradient(Select(heads=[2], rows=[3, 0])), whole[:, [2]][:, :, [3, 0]]
    )


def test_rollout_worked_out_by_hand():
    first = torch.tensor([[[1.0, 0.0], [1.0, 0.0]], [[0.0, 1.0], [1.0, 0.0]]])[None]
    second = torch.tensor([[0.0, 1.0], [0.0, 1.0]]).expand(1, 2, 2, 2)
    # With the identity: [[.75, .25], [.5, .5]], and then [[.5, .5], [0, 1]].
    expected = torch.tensor([[[0.625, 0.375], [0.5, 0.5]]])
    torch.testing.assert_close(rollout([first, second]), expected)
    torch.testing.assert_close(rollout([first], heads="max")[0, 0], torch.tensor([2 / 3, 1 / 3]))
    torch.testing.assert_close(rollout([first], heads="min")[0, 0], torch.tensor([1.0, 0.0]))


def test_attributions_ignore_padding_and_leave_no_grad(case):
    encoder, x, mask = case

    def both(x, mask):
        with prenorm.reference():
            out, maps = encoder(x, mask, need_weights=True)
        return rollout(maps, mask), relevance(maps, prenorm.pool(out, mask)[:, 3], mask)

    real = ~mask[1]
    for padded, alone in zip(both(x, mask), both(x[1:2, real], None), strict=True):
        torch.testing.assert_close(padded[1][real][:, real], alone[0])
        assert not padded[mask].any()
        assert not padded.mT[mask].any()
    assert all(parameter.grad is None for parameter in encoder.parameters())


def test_relevance_worked_out_by_hand():
    maps = torch.tensor([[[[0.25, 0.75], [0.5, 0.5]]]], requires_grad=True)
    score = (maps * torch.tensor([[4.0, -1.0], [0.0, 3.0]])).sum()
    assert relevance([maps], score).tolist() == [[[2.0, 0.0], [0.0, 2.5]]]


def test_attributions_refuse_what_they_cannot_use(tuned):
    encoder, x = Encoder(2, 8, 2, 8), torch.randn(1, 5, 8)
    for choice in (Select(layers=[0]), Select(rows=[0])):
        with pytest.raises(ValueError, match="whole"):
            rollout(encoder(x, need_weights=choice)[1])
    out, maps = encoder(x, need_weights=True)
    with pytest.raises(ValueError, match=r"reference\(\)"):
        relevance(maps, out.sum())


@pytest.mark.parametrize("length", [8, 128])
def test_outside_the_reference_the_output_never_depends_on_the_maps(length, route, device):
    encoder, x = Encoder(2, 8, 2, 8, device=device), torch.randn(1, length, 8, device=device)
    out, maps = encoder(x, need_weights=True)
    with pytest.raises(ValueError, match=r"reference\(\)"):
        relevance(maps, out.sin().sum())
    maps[0].retain_grad()
    maps[1].detach().zero_()
    out.sin().sum().backward()
    assert maps[0].grad is None
