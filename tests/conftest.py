from importlib.util import find_spec

import pytest
import torch

from prenorm.kernels import backend
from prenorm.kernels.cpu import dropout, hardware, matmul, memory, tiles
from prenorm.runtime import internals
from prenorm.serving import linear
from tests.support import DEVICES


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """Fill what the CPU operators allocate with NaN, so that an unwritten element shows."""
    empty = memory.empty

    def poisoned(shape, dtype):
        buffer = empty(shape, dtype)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(memory, "empty", poisoned)


@pytest.fixture
def tuned(monkeypatch):
    """Make the tests' small inputs take the operators that large inputs take."""
    monkeypatch.setattr(backend, "WORTH_A_SYNC", 0)
    monkeypatch.setattr(linear, "_WORTH_A_CALL", 0)
    monkeypatch.setattr(hardware, "tuning", hardware.STOCK)
    tiles.plan.cache_clear()
    yield
    tiles.plan.cache_clear()


@pytest.fixture(params=["default", "tuned", "onednn", "pieces", "stock"])
def route(request, monkeypatch):
    """Run the test on each way that a call can take, whatever this machine would choose."""
    if request.param != "default":
        request.getfixturevalue("tuned")
    if request.param in ("onednn", "pieces"):
        if not internals.onednn_linear:
            pytest.skip("this torch has no oneDNN")
        monkeypatch.setattr(hardware, "tuning", hardware.Tuning(1, 1, 1))
    if request.param == "pieces":  # cut everything as finely as very large inputs are cut
        monkeypatch.setattr(tiles, "SCORES", 64)
        monkeypatch.setattr(tiles, "_LEAST_QUERIES", 3)
        monkeypatch.setattr(tiles, "_ALONE", 0)
        monkeypatch.setattr(dropout, "_PIECE", 100)
        monkeypatch.setattr(matmul, "_PIECE", 1)
        monkeypatch.setattr(matmul, "_LEAST_ROWS", 4)
        monkeypatch.setattr(memory, "HUGE", 1)
    if request.param == "stock":  # what a device without a back end of its own runs
        monkeypatch.setattr("prenorm.runtime.route.Cpu", backend.Backend)
    return request.param


# `make test PYTHON=...` may run where the extras are not installed.
_NEEDS = {
    "transformers": ["test_pretrained*.py"],
    "sentence_transformers": ["test_pretrained_saving.py", "test_models.py"],
    "matplotlib": ["test_plot.py"],
}
collect_ignore_glob = [
    name for needed, names in _NEEDS.items() if not find_spec(needed) for name in names
]
