import ctypes
from importlib.util import find_spec

import pytest
import torch

from prenorm.kernels import backend
from prenorm.kernels.cpu import backend as cpu
from prenorm.kernels.cpu import memory, program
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
    empty, workspace = memory.empty, program._workspace

    def poisoned(shape, dtype):
        buffer = empty(shape, dtype)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    def poisoned_workspace(size, scratch):
        buffer = workspace(size, scratch)
        ctypes.memset(buffer.data_ptr(), 0xFF, size)
        return buffer

    monkeypatch.setattr(memory, "empty", poisoned)
    monkeypatch.setattr(program, "_workspace", poisoned_workspace)


@pytest.fixture
def tuned(monkeypatch):
    """Make the tests' small inputs take the steps that large inputs take."""
    monkeypatch.setattr(backend, "WORTH_A_SYNC", 0)
    monkeypatch.setattr(cpu, "WORTH_TWO_PRODUCTS", 0)


@pytest.fixture(params=["default", "tuned", "stock"])
def route(request, monkeypatch):
    """Run the test on each way that a call can take, whatever this machine would choose."""
    if request.param != "default":
        request.getfixturevalue("tuned")
    if request.param == "stock":  # what a device without a back end of its own runs
        monkeypatch.setattr("prenorm.runtime.route.Cpu", backend.Backend)
    return request.param


# `make test PYTHON=...` may run where the extras are not installed.
_NEEDS = {
    "transformers": ["test_pretrained*.py", "test_accelerate.py", "test_accelerate_[f-p]*.py"],
    "sentence_transformers": ["test_pretrained_saving.py", "test_models.py", "test_accelerate_l*"],
    "matplotlib": ["test_plot.py"],
}
collect_ignore_glob = [
    name for needed, names in _NEEDS.items() if not find_spec(needed) for name in names
]
