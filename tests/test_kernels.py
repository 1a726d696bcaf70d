"""The CUDA back end without a GPU: run in Triton's interpreter, and compiled for real cards."""

import os
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from prenorm import Encoder, RelativeBias, Window  # noqa: E402
from prenorm.kernels import backend, stock  # noqa: E402
from prenorm.kernels.cuda import Cuda, flash, launch  # noqa: E402
from prenorm.runtime import internals, route  # noqa: E402
from tests import flash_stand_in  # noqa: E402
from tests.support import assert_matches_reference, mask_of, python, results, shaken  # noqa: E402

KERNELS = {
    "_gather",
    "_add_norm",
    "_add_norm_backward",
    "_epilogue",
    "_epilogue_backward",
    "_attention",
    "_maps",
    "_query_gradient",
    "_key_gradient",
}


@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="the interpreter of Triton 3.6 needs NumPy 2.3 or earlier",
)
def test_the_kernels_match_the_reference_in_the_interpreter():
    python("-m", "pytest", "-q", "--tb=short", "tests/kernel_checks.py", TRITON_INTERPRET="1")


@pytest.fixture
def compile_for(monkeypatch):
    """Each launch compiles its kernel, specialized as on that card, and runs nothing."""

    def start(capability):
        compiled = {}

        def warm_up(kernel, programs, *arguments, **options):
            binary = kernel.warmup(*arguments, grid=(programs,), **options)
            compiled[binary.hash] = binary

        card = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(
            sys.modules["triton.runtime.jit"], "driver", SimpleNamespace(active=card)
        )
        monkeypatch.setattr(launch, "launch", warm_up)
        monkeypatch.setattr(flash, "AVAILABLE", False)
        monkeypatch.setattr(backend, "WORTH_A_SYNC", 0)
        monkeypatch.setattr(route, "Cpu", Cuda)
        return compiled.values()

    return start


def train(dtype, lengths, length):
    x, mask = torch.zeros(len(lengths), length, 128, dtype=dtype), mask_of(lengths, length)
    results(Encoder(1, 128, 2, 128, dtype=dtype), x, mask, need_weights=True)


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float32), (90, torch.bfloat16)])
def test_every_kernel_compiles_once_for_all_batches(capability, dtype, compile_for):
    compiled = compile_for(capability)
    train(dtype, [5, 2], 7)
    first = len(compiled)
    assert {binary.name for binary in compiled} == KERNELS
    for lengths, length in [([1], 2), ([1, 0], 1), ([16, 16], 32), ([3] * 16, 100), ([4, 4], 4)]:
        train(dtype, lengths, length)
    assert len(compiled) == first
    for binary in compiled:
        assert "tf32" not in binary.asm["ptx"]
        assert binary.metadata.shared <= 99 << 10  # the least that a card from sm_80 on has
        if binary.name in ("_gather", "_add_norm", "_epilogue", "_epilogue_backward", "_maps"):
            assert "st.global.v" in binary.asm["ptx"], f"{binary.name} stores one element at a time"


def test_the_kernels_are_opt_in_and_not_imported_with_the_package():
    check = "assert prenorm.runtime.route.CUDA_KERNELS and 'triton' not in sys.modules"
    python("-c", f"import sys, prenorm; {check}", PRENORM_CUDA_KERNELS="1")
    assert route.CUDA_KERNELS is (os.environ.get("PRENORM_CUDA_KERNELS") == "1")


@pytest.mark.parametrize(
    ("installed", "capability", "dtype", "reason"),
    [
        (True, (9, 0), torch.bfloat16, None),
        (True, (8, 0), torch.float32, None),
        (False, (9, 0), torch.bfloat16, "Triton is not installed"),
        (True, (7, 5), torch.float16, "compute capability 8.0"),
        (True, (9, 0), torch.float64, "no kernels for float64"),
    ],
)
def test_the_stock_route_says_why_it_stands_in(installed, capability, dtype, reason, monkeypatch):
    x = SimpleNamespace(is_cuda=True, is_cpu=False, device=torch.device("cuda", 0), dtype=dtype)
    monkeypatch.setattr(route, "CUDA_KERNELS", False)
    assert route._backend_for(x) == (backend.Backend, None)
    monkeypatch.setattr(route, "CUDA_KERNELS", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(launch, "why_no_launch", lambda: None)
    if not installed:
        monkeypatch.setitem(sys.modules, "triton", None)
    chosen, why = route._backend_for(x)
    assert chosen.name == ("stock" if reason else "cuda")
    assert reason is None or reason in why


@pytest.mark.skipif(os.name != "posix", reason="its compilers are `true` and `false`")
@pytest.mark.parametrize(
    ("programs", "cc", "reason"),
    [
        ({}, None, "needs a C compiler"),
        ({"gcc": "true"}, "absent", "needs a C compiler"),
        ({"gcc": "false", "clang": "true"}, None, "cannot compile Python.h"),
        ({"clang": "true"}, None, None),
        ({"gcc": "false", "mine": "true"}, "mine", None),
    ],
    ids=str,
)
def test_without_a_c_compiler_the_stock_route_runs(programs, cc, reason, tmp_path, monkeypatch):
    for name, program in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nexec {shutil.which(program)}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if cc:
        monkeypatch.setenv("CC", cc)
    monkeypatch.setattr(launch, "why_no_launch", launch.why_no_launch.__wrapped__)  # no cache
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    why = route._why_no_cuda_kernels(torch.device("cuda", 0), torch.bfloat16)
    assert reason in why if reason else why is None


@pytest.fixture
def cudnn_preferred(monkeypatch):
    """The stock route as on an H100, with stand-ins for the two kernels that it calls by name."""
    stand_ins = {
        name: Mock(wraps=getattr(flash_stand_in, name)) for name in ("sdpa_flash", "sdpa_efficient")
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(internals, name, stand_in)
    monkeypatch.setattr(stock, "CUDNN_DEVICE", "cpu")
    monkeypatch.setattr(route, "Cpu", backend.Backend)
    for kernel in ("cudnn", "flash", "efficient"):
        monkeypatch.setattr(stock.cuda, f"can_use_{kernel}_attention", lambda _: True)
    return stand_ins


@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize("case", ["plain", "padding", "window", "bias", "transposed mask"])
def test_the_stock_attention_keeps_off_cudnn(case, length, cudnn_preferred):
    encoder, x = shaken(Encoder(1, 16, 2, 16)), torch.randn(3, length, 16)
    attn, options = encoder.blocks[0].attn, {}
    attn.scale = 0.7
    attn.window = Window(1, 2) if case == "window" else None
    attn.position_bias = RelativeBias(2) if case == "bias" else None
    if case == "transposed mask":
        options["attn_mask"] = (torch.rand(length, length) > 0.5).T
    mask = mask_of([5, 0, 2], length, "holes") if case in ("padding", "bias") else None
    assert_matches_reference(encoder, x, mask, **options)
    called = [name for name, stand_in in cudnn_preferred.items() if stand_in.called]
    assert called == ["sdpa_flash" if case == "plain" else "sdpa_efficient"]


@pytest.mark.parametrize("lacking", ["the operators", "their switches", "cuDNN"])
def test_the_public_operator_runs_where_there_is_no_other_or_no_need(
    lacking, cudnn_preferred, monkeypatch
):
    if lacking == "the operators":
        for name in cudnn_preferred:
            monkeypatch.setattr(internals, name, None)
    else:
        for kernel in ["cudnn"] if lacking == "cuDNN" else ["flash", "efficient"]:
            monkeypatch.setattr(stock.cuda, f"can_use_{kernel}_attention", lambda _: False)
    assert_matches_reference(shaken(Encoder(1, 16, 2, 16)), torch.randn(2, 5, 16))
    assert not any(stand_in.called for stand_in in cudnn_preferred.values())


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_one_compiled_graph_keeps_off_cudnn_for_every_batch(kernel, cudnn_preferred, monkeypatch):
    """On fake tensors the real operators can be traced. The graph is never run."""
    name, traced = f"_scaled_dot_product_{kernel}_attention", []
    monkeypatch.setattr(internals, f"sdpa_{kernel}", getattr(torch.ops.aten, name))

    def note(graph, inputs):
        traced.append(graph.code)
        return lambda *_: [torch.zeros(())]

    encoder = Encoder(2, 16, 2, 16).train()
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, mask: encoder(x, mask)[0].sum(), backend=note, fullgraph=True, dynamic=True
    )
    for lengths, length in [([5, 2], 5), ([8, 0, 3], 8), ([9] * 4, 23)]:
        mask = mask_of(lengths, length) if kernel == "efficient" else None
        compiled(torch.randn(len(lengths), length, 16), mask)
    assert len(traced) == 1 and traced[0].count(f"aten.{name}(") == 2
