"""ONNX Runtime and OpenVINO as peers: a module is exported, and then called on tensors."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

sys.modules["openvino_telemetry"] = None  # OpenVINO then reports nothing home

import onnxruntime  # noqa: E402
import openvino  # noqa: E402
from onnxruntime.quantization import quantize_dynamic  # noqa: E402

onnxruntime.disable_telemetry_events()

Runner = Callable[..., Tensor]


def exported(
    module: nn.Module, inputs: tuple[Tensor, ...], precisions: tuple[str, ...] = ("float32",)
) -> dict[tuple[str, str], Runner]:
    """A runner for each runtime and precision that it has without calibration.

    The shapes are fixed to those of `inputs`, which is the runtimes' best case.
    """
    runners = {}
    with tempfile.TemporaryDirectory() as folder:
        path, quantized = Path(folder, "model.onnx"), Path(folder, "int8.onnx")
        program = torch.onnx.export(module.eval(), inputs, verbose=False)
        for value in program.model.graph.initializers.values():
            value.shape = None  # the quantizer transposes weights, and trips over their old shapes
        program.save(path)
        if "float32" in precisions:
            runners["ONNX Runtime", "float32"] = _onnx_runtime(path)
            runners["OpenVINO", "float32"] = _openvino(path, "f32")
        if "bf16" in precisions:
            runners["OpenVINO", "bf16"] = _openvino(path, "bf16")
        if "int8" in precisions:
            quantize_dynamic(path, quantized, op_types_to_quantize=["MatMul"], per_channel=True)
            runners["ONNX Runtime", "int8"] = _onnx_runtime(quantized)
    return runners


def _onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _openvino(path: Path, precision: str) -> Runner:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contenders run on
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(*inputs: Tensor) -> Tensor:
        arrays = [tensor.numpy() for tensor in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return run
