"""The CPU kernels as a library: each vector width, the cache, forks and very large tensors."""

import os
import subprocess
import sys

import pytest
import torch

import prenorm
from prenorm.kernels.cpu import hardware, library
from tests.support import mask_of, python

CALL = """
import torch, prenorm
from tests.support import assert_matches_reference
encoder, x = prenorm.Encoder(1, 16, 2, 32).eval(), torch.randn(2, 40, 16)
assert prenorm.explain(encoder, x).backend == "cpu"
assert_matches_reference(encoder, x)
"""


@pytest.mark.parametrize(("level", "lanes"), [("avx512", 16), ("avx2", 8), ("default", 4)])
def test_each_vector_width(level, lanes):
    if hardware.TARGET.lanes < lanes:
        pytest.skip("this CPU cannot run it")
    script = f"""
import pytest, sys
from prenorm.kernels.cpu import hardware
assert hardware.TARGET.lanes == {lanes}
sys.exit(pytest.main(["-q", "--tb=short", "tests/native_checks.py"]))
"""
    python("-c", script, ATEN_CPU_CAPABILITY=level)


def test_two_processes_compile_at_once_and_later_ones_load(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", CALL]
    both = [
        subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) for _ in "12"
    ]
    for process in both:
        assert len(process.communicate()[1].splitlines()) == 1 and process.returncode == 0
    assert len(list((tmp_path / "prenorm").iterdir())) == 1
    later = python("-c", f"{CALL}\nimport sys; assert 'numba' not in sys.modules", **variables)
    assert not later.stderr


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The targets that have been compiled for, by a stand-in for the compiler."""
    built = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "compile_for", lambda target: built.append(target) or b"code")
    return built


def test_the_cache_is_not_used_for_another_cpu_other_sources_or_when_damaged(
    builds, tmp_path, monkeypatch
):
    ours, other = hardware.TARGET, hardware.TARGET._replace(features=("other",))
    assert [library._cached(target) for target in (ours, ours, other)] == [b"code"] * 3
    assert builds == [ours, other]
    for path in (tmp_path / "prenorm").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert library._cached(ours) == b"code" and len(builds) == 3
    (tmp_path / "upgraded.py").write_text("pass")
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    assert library._cached(ours) == b"code" and len(builds) == 4


def test_a_cache_that_cannot_be_written_is_done_without(builds, tmp_path):
    (tmp_path / "prenorm").write_text("a file stands in the folder's place")
    assert library._cached(hardware.TARGET) == b"code"


def test_where_compiling_fails_the_stock_operators_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    monkeypatch.setattr(library, "_loaded", None)
    with pytest.warns(UserWarning, match="could not be compiled.*no-python"):
        found = prenorm.explain(prenorm.Encoder(1, 8, 2, 8), torch.randn(1, 2, 8))
    assert found.backend == "stock" and "could not be compiled" in found.reasons[0]


def test_a_forked_child_of_a_process_that_has_run_the_kernels():
    script = """
import os, signal
with torch.no_grad():
    expected = encoder(x)[0]
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if (encoder(x)[0].numpy() == expected.numpy()).all() else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    python("-c", CALL + script)


def test_maps_whose_offsets_pass_32_bits():
    """Nearly all is padding, which is never given any memory."""
    length = 24_000
    attn, mask = prenorm.MultiHeadSelfAttention(4, 2).eval(), mask_of([9, 9], length, "left")
    if prenorm.runtime.checks.memory_of(torch.device("cpu")) < 10e9 or sys.platform != "linux":
        pytest.skip("needs 10 GB of address space on Linux")
    x = torch.randn(2, length, 4)
    with torch.no_grad():
        _, maps = attn(x, mask, skip_padding=True)
        torch.testing.assert_close(maps[:, :, -9:, -9:], attn(x[:, -9:])[1])
    assert maps.numel() > 1 << 31


def test_a_weight_whose_storage_was_freed_is_an_error():
    block = prenorm.TransformerBlock(8, 2, 8)
    block.ffn[0].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        block(torch.randn(1, 2, 8))


def test_memory_is_flat_under_changing_shapes_and_linear_in_the_length():
    script = """
import random, torch, prenorm
from benchmarks.timing import peak_memory, resident
encoder, sizes = prenorm.Encoder(1, 256, 4, 256), random.Random(0)
for step in range(400):
    batch, length = sizes.randint(1, 16), sizes.randint(1, 128)
    mask = torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))
    encoder(torch.randn(batch, length, 256), mask)[0].sum().backward()
    start = resident() if step == 0 else start
assert resident() - start < 150e6

block, x = prenorm.TransformerBlock(8, 1, 8).eval(), torch.randn(1, 1 << 16, 8)
block.attn.window, mask = prenorm.Window(64, 64), torch.arange(1 << 16)[None] == 5
with torch.no_grad():
    assert peak_memory(lambda _: block(x, mask, need_weights=False)) < 50e6
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    python("-c", script)


def test_the_kernels_load_where_free_addresses_are_far_apart():
    """Small holes, each 4 GiB from the next, are all that is left for small allocations."""
    script = """
import ctypes, llvmlite.binding, prenorm
libc = ctypes.CDLL(None)
libc.mmap.restype, size = ctypes.c_void_p, ctypes.c_size_t
def reserve(count):
    return libc.mmap(None, size(count), 0, 0x4022, -1, 0)  # private, anonymous, not committed
for _ in range(20_000):
    reserve(4096)
for start in [reserve(1 << 32) for _ in range(3)]:
    libc.munmap(ctypes.c_void_p(start + 4096), size(8 * 4096))
"""
    if sys.platform != "linux":
        pytest.skip("uses Linux's flags")
    python("-c", script + CALL)
