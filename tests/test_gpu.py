"""The CUDA kernels on a GPU: all that the interpreter checks, and what only a card can show."""

import warnings

import pytest
import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
    pytest.skip("needs a GPU of compute capability 8.0 or more", allow_module_level=True)
triton = pytest.importorskip("triton")

import prenorm  # noqa: E402
from prenorm import Encoder, TransformerBlock  # noqa: E402
from prenorm.kernels import backend  # noqa: E402
from prenorm.kernels.cuda import Cuda  # noqa: E402
from prenorm.maps.selection import Part  # noqa: E402
from tests.kernel_checks import *  # noqa: E402, F403
from tests.kernel_checks import assert_as_accurate, attend_on, on  # noqa: E402
from tests.support import (  # noqa: E402
    assert_matches_reference,
    exact_results,
    mask_of,
    results,
    shaken,
)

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
    _, maps = attend_on(on(Cuda, 2, length, mask), q.requires_grad_(), k, k, maps=Part())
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
