"""A pretrained model is an ordinary module."""

import copy
import pickle

import onnxruntime
import pytest
import safetensors.torch
import torch
from torch.export import Dim

from prenorm.pretrained import convert, save
from tests.families import TEXT_FAMILIES, assert_close, inputs_for, tiny

DISTINCT = ["Bert", "MPNet", "ModernBert", "Esm", "T5", "Qwen3", "ViT", "Dinov2", "Whisper"]


def dynamic_shapes(family, inputs):
    batch, length = Dim("batch"), Dim("length", max=60)
    axes = {0: batch, 1: length} if family in TEXT_FAMILIES else {0: batch}
    return dict.fromkeys(inputs, axes)


def larger_inputs(family):
    return inputs_for(family, "left", lengths=(3, 17, 9, 12, 1))


@pytest.mark.parametrize("family", DISTINCT)
def test_copies_give_the_same_values(family, tmp_path):
    module, inputs = convert(tiny(family)), inputs_for(family)
    safetensors.torch.save_model(module, tmp_path / "weights")
    restored = convert(tiny(family))
    safetensors.torch.load_model(restored, tmp_path / "weights")
    twins = [restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    expected, _ = module(**inputs)
    for tensor in module.state_dict().values():
        tensor.zero_()
    for twin in twins:
        assert torch.equal(twin(**inputs)[0], expected)
    save(twins[-1], tmp_path / "folder")


def test_tied_weights_stay_tied(tmp_path):
    module, restored = (convert(tiny("Bert", "ForMaskedLM")) for _ in range(2))
    safetensors.torch.save_model(module, tmp_path / "weights")
    safetensors.torch.load_model(restored, tmp_path / "weights")
    inputs = inputs_for("Bert")
    for twin in (restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        shell = twin.shell
        assert shell.get_output_embeddings().weight is shell.get_input_embeddings().weight
        assert torch.equal(twin.head(twin(**inputs)[0]), module.head(module(**inputs)[0]))


@pytest.mark.parametrize("family", DISTINCT)
def test_export_takes_any_batch_and_length(family):
    module, inputs, other = convert(tiny(family)), inputs_for(family), larger_inputs(family)
    program = torch.export.export(module, (), inputs, dynamic_shapes=dynamic_shapes(family, inputs))
    assert_close(program.module()(**other)[0], module(**other)[0])


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "Dinov2", "Whisper"])
def test_onnx_takes_any_batch_and_length(family, tmp_path):
    module, inputs, other = convert(tiny(family)), inputs_for(family), larger_inputs(family)
    path, shapes = tmp_path / "model.onnx", dynamic_shapes(family, inputs)
    torch.onnx.export(module, (), path, kwargs=inputs, dynamic_shapes=shapes, verbose=False)
    feed = {name: tensor.numpy() for name, tensor in other.items()}
    hidden = onnxruntime.InferenceSession(path).run(None, feed)[0]
    assert_close(torch.from_numpy(hidden), module(**other)[0])


@pytest.mark.parametrize("family", DISTINCT)
def test_it_compiles_as_one_graph(family):
    torch.compiler.reset()
    module, inputs = convert(tiny(family)), inputs_for(family)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    probe, weights = torch.randn(16), list(module.encoder.blocks[0].layer.parameters())
    results = []
    for each in (compiled, module):
        hidden, maps = each(**inputs, need_weights=True)
        results.append([hidden, *maps, *torch.autograd.grad((hidden * probe).sum(), weights)])
    for got, want in zip(*results, strict=True):
        assert_close(got, want)
