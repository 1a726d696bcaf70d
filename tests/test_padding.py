"""Padding never matters: wherever it stands, and whatever it holds."""

import pytest
import torch

from prenorm import Encoder, MultiHeadSelfAttention, PostNormBlock, TransformerBlock
from tests.support import as_list, assert_all_close, mask_of, results, shaken

pytestmark = pytest.mark.usefixtures("route")


@pytest.fixture(params=[False, True], ids=["computed", "skipped"])
def skip(request):
    return request.param


@pytest.fixture
def encoder(skip, device):
    return shaken(Encoder(2, 16, 2, 32, skip_padding=skip, device=device))


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("lengths", [[5, 0], [7, 3, 6, 1]])
def test_each_sequence_equals_itself_run_alone(encoder, lengths, side, device):
    x, mask = torch.randn(len(lengths), 9, 16, device=device), mask_of(lengths, 9, side, device)
    out, maps = encoder(x, mask, need_weights=True)
    assert out.shape == x.shape  # although every sequence is shorter than T
    for row, real in enumerate(~mask):
        alone, alone_maps = encoder(x[row, real][None], need_weights=True)
        cropped = [layer[row][:, real][:, :, real] for layer in maps]
        assert_all_close([out[row, real], *cropped], [alone[0], *(m[0] for m in alone_maps)])


def test_what_is_exactly_zero(encoder, skip, device):
    x, mask = torch.randn(4, 9, 16, device=device), mask_of([9, 4, 0, 5], 9, "holes", device)
    out, maps = encoder(x, mask, need_weights=True)
    assert not out[mask].any() if skip else out[mask].all()
    asking = ~mask if skip else (~mask).any(1, keepdim=True).expand_as(mask)
    for layer in maps:
        assert not layer.permute(0, 3, 1, 2)[mask].any()
        assert not layer.transpose(1, 2)[~asking].any()
        assert (layer.sum(-1).transpose(1, 2)[asking] - 1).abs().max() < 1e-5


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("kind", [TransformerBlock, PostNormBlock, MultiHeadSelfAttention])
def test_junk_in_the_padding_is_as_zeros(kind, junk, skip, device):
    module = shaken(kind(16, 2) if kind is MultiHeadSelfAttention else kind(16, 2, 32)).to(device)
    x, mask = torch.randn(3, 6, 16, device=device), mask_of([6, 2, 0], 6, "holes", device)

    def on_real_tokens(value):
        filled = x.masked_fill(mask[..., None], value).requires_grad_()
        out, maps = module(filled, mask, skip_padding=skip)
        return [
            out,
            maps,
            *torch.autograd.grad(out[~mask].sin().sum(), [filled, *module.parameters()]),
        ]

    assert_all_close(on_real_tokens(junk), on_real_tokens(0.0), tolerance=1e-6)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(("lengths", "length"), [([5, 0], 5), ([0, 0], 5), ([], 5), ([0, 0], 0)])
def test_empty_input_is_finite_and_keeps_every_parameter_in_the_graph(
    encoder, lengths, length, need_weights, device
):
    x, mask = (
        torch.randn(len(lengths), length, 16, device=device),
        mask_of(lengths, length, device=device),
    )
    for given in (mask, None):
        found = results(encoder.train(), x, given, need_weights=need_weights)
        assert found[0].shape == x.shape
        assert all(tensor.isfinite().all() for tensor in found)
        with torch.no_grad():
            assert encoder.eval()(x, given, need_weights=need_weights)[0].isfinite().all()


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_nan_in_a_real_token_shows_in_its_own_sequence_alone(encoder, need_weights, device):
    x, mask = torch.randn(4, 20, 16, device=device), mask_of([20, 5, 4, 19], 20, device=device)
    with torch.no_grad():
        clean, _ = encoder(x, mask, need_weights=need_weights)
        x[2, 1, 3] = torch.nan
        out, maps = encoder(x, mask, need_weights=need_weights)
    assert out[2, :4].isnan().all()
    assert torch.equal(out[[0, 1, 3]], clean[[0, 1, 3]])
    assert not any(layer[2, :, :, 4:].any() for layer in as_list(maps))


def test_a_mask_that_is_changed_in_place_is_read_again(encoder, device):
    x, mask = torch.randn(2, 6, 16, device=device), mask_of([6, 3], 6, device=device)
    encoder(x, mask)
    mask[0, 2:] = True
    assert_all_close([encoder(x, mask)[0][0, :2]], [encoder(x[:1, :2])[0][0]])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("size", [10, 100, 3000, 15_000, 60_000])
@pytest.mark.parametrize("kind", [TransformerBlock, PostNormBlock, MultiHeadSelfAttention])
def test_large_padding_in_float16_is_as_zeros(kind, size, autocast, device):
    dtype = torch.float32 if autocast else torch.float16
    module = shaken(kind(16, 2) if kind is MultiHeadSelfAttention else kind(16, 2, 32))
    module, x = module.to(device, dtype), torch.randn(3, 6, 16).to(device, dtype)
    mask = mask_of([6, 2, 0], 6, "holes", device)

    def gradients(size):
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            out, _ = module(torch.where(mask[..., None], size * x.sign(), x), mask)
        return torch.autograd.grad(100 * out[~mask].float().sin().sum(), [*module.parameters()])

    assert_all_close(gradients(size), gradients(0), tolerance=1e-6)


def test_a_pre_norm_block_in_float16_computes_large_padding_as_it_is(device):
    block = TransformerBlock(16, 2, 32, device=device, dtype=torch.float16).eval()
    x, mask = torch.full((1, 4, 16), 1000.0).to(device).half(), mask_of([2], 4, device=device)
    assert (block(x, mask)[0] - 1000).abs().max() < 10
