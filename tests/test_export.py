"""`torch.export` and ONNX: standard operators, any batch size and any length."""

import pytest
import torch
from torch.export import Dim

from prenorm import Encoder, Select, TransformerBlock
from tests.support import as_list, assert_all_close, mask_of, shaken, variant

MODULES = {
    "block": lambda: TransformerBlock(16, 2, 32),
    "encoder": lambda: Encoder(2, 16, 2, 32),
    "variant": variant,
}
CASES = [
    ("block", True),
    ("encoder", False),
    ("encoder", True),
    ("encoder", Select(layers=[0], heads=[1], rows=[0])),
    ("variant", True),
]


def export_arguments(need_weights):
    sizes = {0: Dim("batch"), 1: Dim("length")}
    fixed = [] if isinstance(need_weights, Select) else None
    return {
        "args": (torch.randn(2, 16, 16), mask_of([16, 12], 16)),
        "kwargs": {"need_weights": need_weights},
        "dynamic_shapes": {"x": sizes, "padding_mask": sizes, "need_weights": fixed},
    }


def other_batches(module, need_weights):
    for lengths, length in (([40, 0, 7], 40), ([2], 3)):
        mask = mask_of(lengths, length, "holes")
        x = torch.randn(len(lengths), length, 16).masked_fill(mask[..., None], torch.nan)
        out, maps = module(x, mask, need_weights=need_weights)
        yield x, mask, [out, *as_list(maps)]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("name", "need_weights"), CASES, ids=str)
def test_torch_export(name, need_weights, strict):
    module = shaken(MODULES[name]())
    program = torch.export.export(module, **export_arguments(need_weights), strict=strict)
    assert not any("prenorm" in str(node.target) for node in program.graph.nodes)
    for x, mask, expected in other_batches(module, need_weights):
        out, maps = program.module()(x, mask, need_weights=need_weights)
        assert_all_close([out, *as_list(maps)], expected)


@pytest.mark.parametrize(("name", "need_weights"), CASES, ids=str)
def test_onnx(name, need_weights, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    module, path = shaken(MODULES[name]()), tmp_path / "model.onnx"
    program = torch.onnx.export(module, f=path, **export_arguments(need_weights))
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = runtime.InferenceSession(path)
    for x, mask, expected in other_batches(module, need_weights):
        outputs = session.run(None, {"x": x.numpy(), "padding_mask": mask.numpy()})
        assert_all_close([torch.from_numpy(output) for output in outputs], expected)
