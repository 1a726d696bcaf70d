"""ONNX Runtime, OpenVINO and CTranslate2 as peers: a model is exported, then called on tensors."""

import contextlib
import functools
import io
import logging
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then report nothing home

import ctranslate2  # noqa: E402
import nncf  # noqa: E402
import onnx  # noqa: E402
import onnxruntime  # noqa: E402
import openvino  # noqa: E402
from onnxruntime.quantization import quantize_dynamic  # noqa: E402
from onnxruntime.transformers.optimizer import optimize_model  # noqa: E402

onnxruntime.disable_telemetry_events()
nncf.set_log_level(logging.ERROR)

Runner = Callable[..., Tensor]
Runners = dict[tuple[str, str, str], Runner]
"""By runtime, precision and settings."""


def exported(
    module: nn.Module, batches: list[tuple[Tensor, ...]], callers: int = 1, optimize: bool = True
) -> Runners:
    """Each way to run it. The shapes are fixed, which is the runtimes' best case.

    Args:
        batches: inputs of one shape, on which NNCF calibrates.
        callers: how many threads call at once. They share torch's number of threads.
        optimize: also try ONNX Runtime's transformer optimizer, which fails on norms without bias.
    """
    runners = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        plain, fused = Path(folder, "plain.onnx"), Path(folder, "fused.onnx")
        program = torch.onnx.export(module.eval(), batches[0], verbose=False)
        for value in program.model.graph.initializers.values():
            value.shape = None  # the quantizer transposes weights, and trips over their old shapes
        program.save(plain)
        if optimize:
            optimize_model(str(plain), opt_level=0).save_model_to_file(str(fused))
        for path in (plain, fused) if optimize else (plain,):
            quantized = path.with_suffix(".int8.onnx")
            quantize_dynamic(
                path,
                quantized,
                op_types_to_quantize=["MatMul", "Attention"],
                per_channel=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            runners["ONNX Runtime", "float32", path.stem] = _onnx_runtime(path, callers)
            runners["ONNX Runtime", "int8", path.stem] = _onnx_runtime(quantized, callers)

        model = openvino.Core().read_model(plain)
        calibration = nncf.Dataset([tuple(x.numpy() for x in batch) for batch in batches])
        int8 = nncf.quantize(
            model, calibration, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(batches)
        )
        for precision, source, hints in (
            ("float32", model, ["f32"]),
            ("bf16", model, ["bf16"]),
            ("int8", int8, ["f32", "bf16"]),
        ):
            for hint in hints:
                runners["OpenVINO", precision, hint] = _openvino(source, hint, callers)
        # Its fused attention is wrong at some lengths.
        runners["OpenVINO", "float32", "unfused"] = _openvino(model, "f32", callers, fuse=False)
    return runners


def converted(name: str, inputs: Iterable[str]) -> Runners:
    """A checkpoint on CTranslate2, for batches without padding. It has no bf16 on a CPU."""
    runners, names = {}, list(inputs)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        for precision in ("float32", "int8"):
            encoder = ctranslate2.Encoder(
                folder, compute_type=precision, intra_threads=torch.get_num_threads()
            )
            runners["CTranslate2", precision, ""] = functools.partial(_ctranslate2, encoder, names)
    return runners


def _ctranslate2(encoder: ctranslate2.Encoder, names: list[str], *inputs: Tensor) -> Tensor:
    given = dict(zip(names, inputs, strict=True))
    segments = given["token_type_ids"].tolist()
    result = encoder.forward_batch(given["input_ids"].tolist(), token_type_ids=segments)
    return torch.from_numpy(np.array(result.last_hidden_state))


def _onnx_runtime(path: Path, callers: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads() // callers
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _openvino(model: openvino.Model, precision: str, callers: int, fuse: bool = True) -> Runner:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY" if callers == 1 else "THROUGHPUT",
        "NUM_STREAMS": str(callers),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contenders run on
        "SNIPPETS_MODE": "ENABLE" if fuse else "DISABLE",
    }
    compiled, own = openvino.Core().compile_model(model, "CPU", settings), threading.local()

    def run(*inputs: Tensor) -> Tensor:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        arrays = [tensor.numpy() for tensor in inputs]
        return torch.from_numpy(own.request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return run
