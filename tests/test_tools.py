"""PyTorch's own tools, each with the plain call from its docs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import prenorm
from prenorm import Encoder, explain
from tests.support import (
    assert_all_close,
    assert_matches_reference,
    mask_of,
    results,
    shaken,
    variant,
)


@pytest.fixture
def case(route, device):
    encoder = shaken(Encoder(2, 16, 2, 32, device=device))
    return encoder, torch.randn(3, 7, 16, device=device), mask_of([7, 3, 0], 7, "holes", device)


def test_lora_trains_merges_and_saves_in_the_packed_layout(tuned, tmp_path):
    peft = pytest.importorskip("peft")
    base, x, mask = shaken(Encoder(2, 16, 2, 32)), torch.randn(3, 7, 16), mask_of([7, 3, 0], 7)
    config = peft.LoraConfig(r=2, target_modules=["qkv", "out", "ffn.0", "ffn.3"])
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    assert explain(model, x, mask).packed
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    model(x, mask)[0].sin().sum().backward()
    optimizer.step()
    tuned_out, _ = model(x, mask)
    assert not torch.allclose(tuned_out, base(x, mask)[0], atol=1e-2)
    model.save_pretrained(tmp_path)
    with prenorm.reference():
        reloaded, _ = peft.PeftModel.from_pretrained(base, tmp_path)(x, mask)
    assert_all_close([reloaded, model.merge_and_unload()(x, mask)[0]], [tuned_out] * 2)


def test_parametrize(case):
    encoder, x, mask = case
    linear = parametrizations.weight_norm(encoder.blocks[0].attn.qkv)
    before, _ = encoder(x, mask)
    with torch.no_grad():
        linear.parametrizations.weight.original0.mul_(3)
    assert not torch.allclose(encoder(x, mask)[0], before, atol=1e-2)
    assert explain(encoder, x, mask).reasons == ()
    assert_matches_reference(encoder, x, mask)


def test_prune(case):
    encoder, x, mask = case
    expected = copy.deepcopy(encoder)
    linear = prune.l1_unstructured(encoder.blocks[0].ffn[0], "weight", amount=0.5)
    with torch.no_grad():
        linear.weight_orig.mul_(2)
        expected.blocks[0].ffn[0].weight.mul_(2 * linear.weight_mask)
    out, _ = encoder(x, mask)
    assert_all_close([out], [expected(x, mask)[0]])
    out.sin().sum().backward()
    assert torch.equal(linear.weight_orig.grad != 0, linear.weight_mask.bool())
    assert explain(encoder, x, mask).reasons == ()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_per_sample_gradients(case, checkpoint):
    encoder, x, mask = case
    encoder.checkpoint = checkpoint

    def loss(parameters, x, mask):
        return torch.func.functional_call(encoder, parameters, (x[None], mask[None]))[0].sin().sum()

    parameters = dict(encoder.named_parameters())
    grads = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(parameters, x, mask)
    for row in range(3):
        expected = torch.autograd.grad(loss(parameters, x[row], mask[row]), [*parameters.values()])
        assert_all_close([grad[row] for grad in grads.values()], expected)


def test_forward_mode(case):
    encoder, x, mask = case
    tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        out, _ = encoder(forward_ad.make_dual(x, tangent), mask)
        slope = forward_ad.unpack_dual(out.sin().sum()).tangent
    (grad,) = torch.autograd.grad(encoder(x.requires_grad_(), mask)[0].sin().sum(), x)
    assert_all_close([slope], [(grad * tangent).sum()])


def test_inference_mode_and_training_after_it(case):
    encoder, x, mask = case
    with torch.inference_mode():
        out, maps = encoder(x, mask, need_weights=True)
    assert_all_close([out, *maps], results(encoder, x, mask, need_weights=True)[:3])


@pytest.mark.parametrize("build", [lambda: Encoder(2, 16, 2, 32), variant])
def test_meta_then_to_empty_and_reset_parameters(build):
    with torch.device("meta"):
        encoder = build()
        assert encoder(torch.empty(2, 5, 16), torch.empty(2, 5).bool())[0].shape == (2, 5, 16)
    for tensor in encoder.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(1)
    encoder.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(encoder.state_dict(), build().state_dict())


def test_a_default_device_does_not_reach_cpu_inputs(route):
    encoder, x, mask = shaken(variant()), torch.randn(3, 7, 16), mask_of([7, 3, 0], 7, "holes")
    expected = encoder(x, mask, need_weights=True)
    with torch.device("meta"):
        torch.testing.assert_close(encoder(x, mask, need_weights=True), expected)


@pytest.mark.parametrize("build", [lambda: Encoder(2, 16, 2, 32), variant])
def test_deepcopy_pickle_and_safetensors(build, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    encoder, x, mask = shaken(build()), torch.randn(3, 7, 16), mask_of([7, 3, 0], 7)
    expected, _ = encoder(x, mask)
    files.save_file(encoder.state_dict(), tmp_path / "weights")
    loaded = build().eval()
    loaded.load_state_dict(files.load_file(tmp_path / "weights"))
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder)), loaded):
        assert torch.equal(twin(x, mask)[0], expected)


def test_flop_counter(case):
    encoder, x, mask = case
    with FlopCounterMode(display=False) as counter:
        encoder(x, mask)
    per_token = 2 * (4 * 16 * 16 + 2 * 16 * 32) + 4 * 7 * 16
    assert counter.get_total_flops() == 2 * 21 * per_token


def test_calls_from_several_threads(case):
    encoder, x, _ = case
    masks = [mask_of([7, i % 8, i % 5], 7, "holes", x.device) for i in range(24)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda mask: results(encoder, x, mask, need_weights=True), masks))
    for mask, got in zip(masks, found, strict=True):
        assert_all_close(got, results(encoder, x, mask, need_weights=True))


def test_deterministic_mode(route):
    encoder, x, mask = Encoder(2, 16, 2, 32), torch.randn(3, 7, 16), mask_of([7, 3, 0], 7, "holes")

    def run():
        torch.manual_seed(1)
        return results(encoder, x, mask, need_weights=True)

    expected = run()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(), run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_all_close(first, expected)


def test_weights_with_odd_strides(route):
    encoder, x = shaken(Encoder(1, 16, 2, 32)), torch.randn(2, 5, 16)
    linear = encoder.blocks[0].ffn[0]
    linear.weight = nn.Parameter(torch.randn(32, 32)[:, ::2] / 4)
    linear.bias = nn.Parameter(torch.randn(64)[::2])
    assert_matches_reference(encoder, x)
