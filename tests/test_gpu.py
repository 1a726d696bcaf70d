"""The CUDA kernels on a GPU: all that the interpreter checks, and what only a card can show."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
    pytest.skip("needs a GPU of compute capability 8.0 or more", allow_module_level=True)
triton = pytest.importorskip("triton")

import prenorm  # noqa: E402
from prenorm import Encoder, RelativeBias, Select, TransformerBlock  # noqa: E402
from prenorm.kernels import backend  # noqa: E402
from prenorm.kernels.cuda import Cuda  # noqa: E402
from prenorm.maps.selection import MapSlice  # noqa: E402
from tests.kernel_checks import *  # noqa: E402, F403
from tests.kernel_checks import assert_as_accurate, attend_on, on  # noqa: E402
from tests.support import (  # noqa: E402
    assert_matches_reference,
    exact_results,
    mask_of,
    operators,
    results,
    shaken,
)
from tests.test_graphs import Waiting  # noqa: E402

WORTH_A_SYNC = backend.WORTH_A_SYNC  # as it is before the `kernels` fixture lowers it
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def case(lengths, length, dtype=torch.bfloat16, device="cuda"):
    encoder = shaken(Encoder(2, 128, 2, 256)).to(device, dtype)
    x = torch.randn(len(lengths), length, 128).to(device, dtype)
    return encoder, x, mask_of(lengths, length, "holes", device)


def train(encoder, x, mask):
    out, maps = encoder.train()(x, mask, need_weights=True)
    (out.square().mean() + maps[0].square().mean()).backward()


def syncs(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("size", [20, 64, 128, 256, 264])
def test_long_sequences_at_each_head_size(size, skip_padding, dtype):
    block = shaken(TransformerBlock(2 * size, 2, 64, skip_padding=skip_padding)).to("cuda", dtype)
    x = torch.randn(4, 333, 2 * size).to("cuda", dtype)
    mask = mask_of([0, 333, 129, 1], 333, "holes", "cuda")
    with prenorm.reference():
        plain = results(block, x, mask)
    assert_as_accurate(results(block, x, mask), plain, exact_results(block, x, mask))


def test_maps_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    length, heads = 8192, 17
    mask = mask_of([length, 300], length, "left", "cuda")
    q, k = torch.randn(2, length + 300, heads, 16, dtype=torch.float16, device="cuda")
    _, maps = attend_on(on(Cuda, 2, length, mask), q.requires_grad_(), k, k, maps=MapSlice())
    assert maps.numel() > 1 << 31 and not maps[-1, -1, :-300].any()
    got = maps[-1, -1, -300:, -300:]

    def last_map(dtype):
        return (q[-300:, -1].to(dtype) @ k[-300:, -1].to(dtype).T / 4).softmax(1)

    def with_gradient(part):
        return part, *torch.autograd.grad(part.square().sum(), q)

    assert_as_accurate(*map(with_gradient, (got, last_map(q.dtype), last_map(torch.float64))))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_sync_with_a_mask_and_none_without(dtype):
    encoder, x, mask = case([70, 3, 0], 70, dtype)
    train(encoder, x, mask)
    assert syncs(train, encoder, x, mask) == 1
    assert syncs(train, encoder, x, None) == 0


def test_a_short_batch_is_not_packed_and_never_waits(monkeypatch):
    monkeypatch.setattr(backend, "WORTH_A_SYNC", WORTH_A_SYNC)
    encoder, x, mask = case([12, 16], 16, torch.float32)
    assert not prenorm.explain(encoder, x, mask).packed
    assert_matches_reference(encoder, x, mask, need_weights=True)
    assert syncs(train, encoder, x, mask) == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_new_batch_compiles_nothing(dtype, monkeypatch):
    train(*case([5, 2], 7, dtype))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    for lengths, length in [([1], 2), ([16, 16], 32), ([3] * 16, 100), ([257, 100], 257)]:
        train(*case(lengths, length, dtype))
    assert not compiled


def test_autocast_with_a_gradient_scaler():
    encoder, x, mask = case([70, 31, 0], 70, torch.float32)
    optimizer, scaler = torch.optim.AdamW(encoder.parameters(), 1e-2), torch.amp.GradScaler()
    losses = []
    for _ in range(20):
        with torch.autocast("cuda", torch.float16):
            out, maps = encoder.train()(x, mask, need_weights=True)
        assert (out.dtype, maps[0].dtype) == (torch.float32, torch.float16)
        losses.append(out.square().mean())
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_another_stream(dtype):
    encoder, x, mask = case([70, 31], 70, dtype)
    expected = encoder(x, None, need_weights=True), encoder(x, mask, need_weights=True)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)  # a kernel in the default stream would run ahead of the copy
        late.copy_(x)
        got = encoder(late, None, need_weights=True), encoder(late, mask, need_weights=True)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_device_that_is_not_the_current_one(dtype):
    encoder, x, mask = case([70, 31], 70, dtype, "cuda:1")
    with torch.cuda.device(1):
        expected = results(encoder, x, mask, need_weights=True)
    with torch.cuda.device(0):
        torch.testing.assert_close(results(encoder, x, mask, need_weights=True), expected)


@torch.no_grad()
def test_a_cuda_graph_follows_the_mask_and_redraws_its_dropout(monkeypatch):
    encoder, x, mask = case([70, 31], 70)
    encoder.train()
    monkeypatch.setattr(backend, "_capturing", lambda _: True)  # warm up the kernels of that route
    encoder(x, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = encoder(x, mask)
    mask.copy_(mask_of([9, 50], 70))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
    assert torch.equal(out.ne(0).any(-1), ~mask)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("hides", ["nothing", "padding", "padding and a bias"])
def test_the_stock_route_keeps_off_cudnn_on_a_card(hides, compiled, monkeypatch):
    monkeypatch.setattr("prenorm.runtime.route.CUDA_KERNELS", False)
    encoder, x, mask = case([70, 31, 0], 70)
    mask = None if hides == "nothing" else mask
    if "bias" in hides:
        encoder.blocks[0].attn.position_bias = RelativeBias(2, device="cuda", dtype=x.dtype)
    torch.compiler.reset()
    module = torch.compile(encoder, fullgraph=True, dynamic=True) if compiled else encoder
    with operators() as ran:
        fast = results(module, x, mask)
    assert f"aten::_scaled_dot_product_{'flash' if mask is None else 'efficient'}_attention" in ran
    assert not any("cudnn_attention" in name for name in ran)
    with prenorm.reference():
        plain = results(encoder, x, mask)
    assert_as_accurate(fast, plain, exact_results(encoder, x, mask))


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("option", ["select", "head_mask", "attn_mask", "biases", "jagged"])
def test_no_option_adds_a_sync(option, opted_in, monkeypatch):
    monkeypatch.setattr("prenorm.runtime.route.CUDA_KERNELS", opted_in)
    encoder, x, mask = case([70, 31], 70)
    pairs = torch.randn(70, 70, device="cuda")
    options = {
        "select": {"need_weights": Select(heads=[1, 0], rows=[0, 9, 4], average_heads=True)},
        "head_mask": {"head_mask": torch.rand(2, 2, 2, device="cuda")},
        "attn_mask": {"attn_mask": pairs > 0},
        "biases": {"attn_bias": pairs},
    }.get(option, {})
    if option == "biases":
        encoder.blocks[0].attn.position_bias = prenorm.ALiBi(2)
        encoder.blocks[1].attn.position_bias = RelativeBias(2, device="cuda")
    if option == "jagged":
        offsets = torch.tensor([0, 70, 101], device="cuda")
        x, mask = torch.nested.nested_tensor_from_jagged(x[~mask], offsets), None
    encoder(x, mask, **options)
    assert syncs(lambda: encoder(x, mask, **options)) == 1


def test_a_snapshot_outlives_another_that_recorded_first():
    encoder, x, mask = case([70, 31], 70)
    first, second = prenorm.freeze(encoder), prenorm.freeze(encoder)
    first(x, mask)
    expected, _ = second(x, mask)
    assert first.graphs and second.graphs
    del first
    gc.collect()
    torch.cuda.empty_cache()
    second(x[:1], mask[:1])  # this graph may be given the workspace that was freed
    assert torch.equal(second(x, mask)[0], expected)


def test_smaller_graphs_fit_in_the_memory_of_a_larger_one():
    encoder, x, _ = case([512] * 32, 512)
    frozen = prenorm.freeze(encoder)

    def pooled():
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))

    frozen(x)
    largest = pooled()
    for batch in (28, 24, 20, 16):
        frozen(x[:batch])
    assert len(frozen.graphs) == 5 and pooled() < 1.5 * largest


def test_snapshots_record_and_replay_from_several_threads():
    encoder, x, mask = case([70, 31], 70, torch.float32)
    snapshots = [prenorm.freeze(encoder) for _ in range(2)]
    calls = [(x[:, :length], mask[:, :length]) for length in range(10, 70, 5)]
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(snapshots[i % 2], *call) for i, call in enumerate(calls)]
    assert all(snapshot.graphs for snapshot in snapshots)
    for future, call in zip(futures, calls, strict=True):
        torch.testing.assert_close(future.result()[0], encoder(*call)[0], rtol=0, atol=1e-4)


def test_a_module_that_waits_for_the_device_runs_without_a_graph():
    encoder, x, mask = case([70, 31], 70, torch.float32)
    encoder.blocks[0].ffn.append(Waiting())
    out, _ = prenorm.freeze(encoder)(x, mask)
    torch.testing.assert_close(out, encoder(x, mask)[0], rtol=0, atol=1e-4)
