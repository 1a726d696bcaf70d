"""`torch.compile`: one graph, no recompiles, and the eager values."""

import pytest
import torch
from torch._dynamo.utils import counters

import prenorm
from prenorm import Encoder, Select, TransformerBlock
from tests.support import assert_all_close, mask_of, operators, results, shaken, variant

BATCHES = [([9, 4, 0], 9), ([3, 30, 11, 12, 2], 31), ([0, 0], 5), ([6, 6], 6), ([1, 0], 7)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def hooked():
    encoder = Encoder(2, 16, 2, 32)
    encoder.blocks[1].attn.register_forward_hook(lambda _, __, out: (out[0] * 2, out[1]))
    return encoder


MODULES = {
    "block": lambda: TransformerBlock(16, 2, 32),
    "encoder": lambda: Encoder(2, 16, 2, 32),
    "checkpointed": lambda: Encoder(2, 16, 2, 32, checkpoint=True),
    "variant": variant,
    "hooked": hooked,
}


def compare_on_changing_batches(module, compiled, device, **options):
    for lengths, length in BATCHES:
        x = torch.randn(len(lengths), length, 16, device=device)
        mask = mask_of(lengths, length, "holes", device)
        assert_all_close(results(compiled, x, mask, **options), results(module, x, mask, **options))


@pytest.mark.parametrize(
    ("name", "need_weights"),
    [
        *((name, True) for name in MODULES),
        ("encoder", False),
        ("encoder", Select(layers=[-1], rows=[0, -1])),
        ("encoder", Select(average_heads=True)),
    ],
    ids=str,
)
def test_one_graph_serves_every_batch(name, need_weights, device):
    module = shaken(MODULES[name]()).to(device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    compare_on_changing_batches(module, compiled, device, need_weights=need_weights)


@pytest.mark.parametrize("name", ["block", "encoder"])
def test_there_is_no_break_without_fullgraph_either(name, device):
    module = shaken(MODULES[name]()).to(device)
    compiled = torch.compile(module, backend="aot_eager", dynamic=True)
    compare_on_changing_batches(module, compiled, device)
    assert not counters["graph_break"]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_inductor_keeps_the_tuned_operators(fullgraph):
    encoder = shaken(Encoder(1, 16, 2, 32))
    compiled = torch.compile(encoder, fullgraph=fullgraph, dynamic=True)
    compare_on_changing_batches(encoder, compiled, "cpu", need_weights=True)
    x, mask = torch.randn(3, 9, 16), mask_of([9, 4, 0], 9)
    torch.compiler.reset()
    with torch.no_grad():
        assert_all_close([compiled(x, mask)[0]], [encoder(x, mask)[0]])
        with operators() as ran:
            compiled(x, mask)
    assert {"prenorm::tiled_attention", "prenorm::linear"} <= ran


@pytest.mark.parametrize("checkpoint", [False, True])
def test_compiled_dropout_has_the_gradient_of_its_own_draws(checkpoint):
    encoder = Encoder(2, 8, 2, 8, dropout=0.4, checkpoint=checkpoint, dtype=torch.float64)
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True)
    x, mask = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True), mask_of([5, 3], 5)

    def call(x):
        torch.manual_seed(1)
        return compiled(x, mask)[0]

    step = 1e-6 * torch.randn_like(x)
    (slope,) = torch.autograd.grad(call(x).sin().sum(), x)
    rise = call(x + step).sin().sum() - call(x - step).sin().sum()
    assert rise.item() == pytest.approx(2 * (slope * step).sum().item(), rel=1e-6)
    assert not torch.equal(compiled(x, mask)[0], compiled(x, mask)[0])


@torch._dynamo.config.patch(error_on_recompile=False)
def test_compiled_under_autocast_and_under_reference():
    encoder, x, mask = shaken(Encoder(1, 16, 2, 32)), torch.randn(2, 5, 16), mask_of([5, 3], 5)
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        assert_all_close(results(compiled, x, mask), results(encoder, x, mask), tolerance=2e-2)
    compiled(x, mask)
    with prenorm.reference(), operators() as ran:
        compiled(x, mask)
    assert not any(name.startswith("prenorm") for name in ran)


def samples():
    def leaf(*shape):
        return torch.randn(*shape, requires_grad=True)

    def data(*shape):
        return torch.randn(*shape)

    mask, seed, keep = mask_of([4, 2], 4), torch.tensor(7), torch.ones(24, dtype=torch.uint8)
    settings = mask, seed, True, 1, None, 0.2
    return {
        "real_places": (mask,),
        "linear": (leaf(2, 3, 4), leaf(5, 4), leaf(5)),
        "fused_linear": (data(6, 4), data(5, 4), None, True, data(6, 5)),
        "weight_gradient": (data(6, 5), data(6, 4)),
        "finish": (leaf(6, 4), True, 0.2, seed, leaf(6, 4)),
        "finish_backward": (data(6, 4), data(6, 4), keep, 0.2, torch.float32),
        "tiled_attention": (*(leaf(6, 2, 4) for _ in "qkv"), *settings, True),
        "tiled_attention_backward": (
            *(data(6, 2, 4) for _ in "qkv"),
            *settings,
            data(6, 2, 4),
            None,
        ),
    }


@pytest.mark.parametrize("name", samples())
def test_opcheck(name):
    checked = torch.library.opcheck(getattr(torch.ops.prenorm, name).default, samples()[name])
    assert set(checked.values()) == {"SUCCESS"}
