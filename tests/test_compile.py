"""`torch.compile`: one graph, no recompiles, and the eager values."""

import pytest
import torch
from torch._dynamo.utils import counters

import prenorm
from prenorm import Encoder, Select, TransformerBlock
from prenorm.kernels.cpu import recorder
from prenorm.kernels.cpu.graph import to_text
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
def test_inductor_keeps_our_kernels(fullgraph):
    encoder = shaken(Encoder(1, 16, 2, 32))
    compiled = torch.compile(encoder, fullgraph=fullgraph, dynamic=True)
    compare_on_changing_batches(encoder, compiled, "cpu", need_weights=True)
    x, mask = torch.randn(3, 9, 16), mask_of([9, 4, 0], 9)
    torch.compiler.reset()
    with torch.no_grad():
        assert_all_close([compiled(x, mask)[0]], [encoder(x, mask)[0]])
        with operators() as ran:
            compiled(x, mask)
    assert "prenorm::cpu_forward" in ran and "aten::addmm" not in ran


@pytest.mark.parametrize("checkpoint", [False, True])
def test_compiled_dropout_has_the_gradient_of_its_own_draws(checkpoint):
    encoder = Encoder(2, 8, 2, 8, dropout=0.4, checkpoint=checkpoint)
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True)
    x, mask = torch.randn(2, 5, 8, requires_grad=True), mask_of([5, 3], 5)

    def call(x):
        torch.manual_seed(1)
        return compiled(x, mask)[0]

    torch.manual_seed(1)
    eager = encoder(x, mask)[0]
    assert_all_close(*([out, *torch.autograd.grad(out.sin().sum(), x)] for out in (call(x), eager)))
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


def test_opcheck(monkeypatch):
    """On the very calls that a compiled block makes."""
    calls, run_graph = [], recorder.run_graph
    monkeypatch.setattr(
        recorder, "run_graph", lambda *given: calls.append(given) or run_graph(*given)
    )
    mask = mask_of([4, 2], 4)
    TransformerBlock(8, 2, 8, skip_padding=True).eval()(torch.randn(2, 4, 8), mask)
    ((graph, inputs, sizes),) = calls
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    for name, arguments in {
        "real_indices": (mask,),
        "cpu_forward": (to_text(graph), inputs, *sizes),
    }.items():
        found = torch.library.opcheck(
            getattr(torch.ops.prenorm, name).default, arguments, test_utils=checks
        )
        assert set(found.values()) == {"SUCCESS"}
