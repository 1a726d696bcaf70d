"""The CUDA graphs of a snapshot, as far as stand-ins can show them. `test_gpu.py` has the rest."""

import copy
import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from prenorm import ALiBi, Encoder, freeze
from prenorm.serving import graphs
from tests.support import assert_all_close, mask_of, shaken, variant


class Rerun:
    """Stands in for CUDA graphs on a CPU: like a replay, it overwrites its last result."""

    def serves(self, x):
        return True

    def record(self, function, device):
        result = function()
        return lambda: result.copy_(function())


@pytest.mark.parametrize("build", [lambda: Encoder(2, 16, 2, 32), variant])
def test_graphs_over_buckets(build, device, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)
    encoder = shaken(build()).to(device)
    graphed = copy.deepcopy(encoder)
    graphs.GraphedEncoder.install(graphed, graphs.Recorder() if device.type == "cuda" else Rerun())
    sizes = [([19, 4, 0], 19), ([2, 17, 9], 17), ([33] * 9, 33), ([0], 1), ([40, 2], 50), ([3], 3)]
    calls = []
    for lengths, length in sizes:
        mask = mask_of(lengths, length, "holes", device)
        x = torch.randn(len(lengths), length, 16, device=device)
        calls.append((x.masked_fill(mask[..., None], torch.nan), mask if mask.any() else None))
    with torch.no_grad():
        outputs = [graphed(*call)[0] for call in calls]
        assert_all_close(outputs, [encoder(*call)[0] for call in calls])
    assert [key[:3] for key in graphed.graphs] == [(3, 20, 60), (10, 40, 320), (1, 1, 1)]


class Waiting(nn.Module):
    def forward(self, x):
        return x / float(x.abs().max())


@pytest.mark.parametrize("code", ["a module", "a forward", "none"])
def test_code_of_the_users_is_never_recorded(code):
    encoder = Encoder(1, 16, 2, 32)
    encoder.blocks[0].attn.position_bias = ALiBi(2)
    ffn = encoder.blocks[0].ffn
    ffn.append(Waiting() if code == "a module" else nn.Tanh())
    if code == "a forward":
        ffn[-1].forward = Waiting().forward
    graphs.GraphedEncoder.install(encoder, Rerun())
    assert isinstance(encoder, graphs.GraphedEncoder) == (code == "none")


def test_frozen_linear_layers_are_recorded():
    snapshot = freeze(variant()).snapshot
    assert all(graphs._is_recordable(part) for part in snapshot.blocks.modules())


def test_two_snapshots_never_record_at_once():
    events = []

    class Slow(Rerun):
        def record(self, function, device):
            events.append("begin")
            time.sleep(0.1)
            events.append("end")
            return super().record(function, device)

    encoders = [Encoder(1, 16, 2, 32).eval() for _ in range(2)]
    for encoder in encoders:
        graphs.GraphedEncoder.install(encoder, Slow())
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda encoder: encoder(torch.randn(1, 3, 16)), encoders))
    assert events == ["begin", "end"] * 2


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for torch's streams and graphs, and notes the pool and stream of each capture."""
    state, pools = SimpleNamespace(stream="default", captures=[]), itertools.count()

    class Graph:
        def pool(self):
            return self.captured_in

    @contextmanager
    def on_stream(stream):
        before, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        graph.captured_in = next(pools) if pool is None else pool
        state.captures.append((graph.captured_in, stream))
        yield

    monkeypatch.setattr(graphs, "_STREAMS", {})
    monkeypatch.setattr(graphs, "_LIVING", {})
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda priority: object())
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    return state


def test_the_graphs_of_a_device_share_a_stream_and_a_pool_while_one_lives(cuda):
    ran_on = []

    def record(index):
        device = torch.device("cuda", index)
        return graphs.Recorder().record(lambda: ran_on.append(cuda.stream), device)

    replays = [record(0), record(0), record(1)]
    del replays[0]
    replays.append(record(0))
    replays.clear()
    gc.collect()
    record(0)
    pools, streams = zip(*cuda.captures, strict=True)
    assert pools == (0, 0, 1, 0, 2)
    assert [stream is streams[0] for stream in streams] == [True, True, False, True, True]
    assert (
        ran_on[::2] == ["default"] * 5
    )  # a warm-up on their stream would put its workspace outside
