"""`freeze`: the same results from a snapshot, which refuses all that it cannot do in full."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from prenorm import Encoder, Select, TransformerBlock, explain, freeze
from prenorm.kernels.cpu import hardware
from prenorm.kernels.cpu.packed import PackedLinear
from prenorm.serving.linear import frozen_linear
from tests.support import as_list, assert_all_close, mask_of, operators, python, shaken, variant
from tests.test_routes import random_case

pytestmark = pytest.mark.filterwarnings("ignore:this hardware has no")
PRECISIONS = [None, "bf16", "int8"]


def small_case(device="cpu"):
    encoder = shaken(Encoder(2, 64, 4, 128, device=device))
    return encoder, torch.randn(3, 7, 64, device=device), mask_of([7, 3, 0], 7, "holes", device)


def error(got, want):
    return float(((got - want).norm() / want.norm()).detach())


@pytest.mark.parametrize("seed", range(12))
def test_a_snapshot_gives_the_same_outputs_and_maps(seed, route, device):
    encoder, x, mask, asked = random_case(seed, device)
    (out, maps), (want, want_maps) = (
        m(x, mask, need_weights=asked) for m in (freeze(encoder), encoder)
    )
    assert_all_close([out, *as_list(maps)], [want, *as_list(want_maps)])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_snapshot_runs_on_our_kernels_alone(precision):
    encoder, x, mask = small_case()
    dtype = {None: torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}[precision]
    if not PackedLinear.supports(nn.Linear(1, 1), dtype):
        pytest.skip("this CPU multiplies it on torch's libraries")
    frozen = freeze(encoder, precision)
    with operators() as ran:
        frozen(x, mask)
    assert not any(word in name for name in ran for word in ("linear", "mm", "norm", "softmax"))
    assert explain(frozen, x, mask).matmul.startswith("frozen")


@pytest.fixture(params=["ours", "library"])
def matmul(request, monkeypatch):
    """The second is what a CPU with matrix units runs."""
    if request.param == "library":
        monkeypatch.setattr(hardware, "has_matrix_units", lambda _: True)


@pytest.mark.parametrize("size", [1e-30, 1, 1e36])
def test_int8_is_right_at_any_magnitude(size, matmul):
    linear, x = nn.Linear(70, 33, bias=False), torch.randn(5, 70)
    assert error(frozen_linear(linear, torch.int8)(x * size) / size, linear(x)) < 2e-2


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_low_precision_is_close_and_keeps_the_dtypes(precision, matmul, route):
    encoder, x, mask = small_case()
    (out, maps), (want, want_maps) = (
        module(x, mask, need_weights=Select(layers=[1]))
        for module in (freeze(encoder, precision), encoder)
    )
    assert out.dtype == maps[1].dtype == torch.float32
    assert 1e-5 < error(out, want) < 1e-2
    assert error(maps[1], want_maps[1]) < 1e-2
    assert not out[mask].any()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sequence_does_not_depend_on_its_neighbours(precision, matmul, route):
    encoder, x, mask = small_case()
    frozen = freeze(encoder, precision)
    expected = frozen(x, mask)[0][1]
    for neighbour in (1e4 * x[0], torch.nan):
        x[0] = neighbour
        assert torch.equal(frozen(x, mask)[0][1], expected)
    assert frozen(x, mask)[0][0].isnan().all()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("lengths", "length"), [([0, 0], 5), ([], 5), ([0], 0)])
def test_empty_input(precision, lengths, length, matmul, route):
    x = torch.randn(len(lengths), length, 16)
    assert torch.equal(freeze(variant(), precision)(x, mask_of(lengths, length))[0], 0 * x)


@pytest.mark.parametrize("library", [False, True])
def test_int8_does_not_saturate_without_vnni(library):
    script = f"""
import torch
from prenorm.kernels.cpu import hardware
from prenorm.serving.linear import frozen_linear
hardware.has_matrix_units = lambda _: {library}
hardware.CAPABILITIES = {{}}
hardware.TARGET = hardware._target()
linear = torch.nn.Linear(256, 64, bias=False)
torch.nn.init.ones_(linear.weight)
out = frozen_linear(linear, torch.int8)(torch.ones(9, 256))
torch.testing.assert_close(out, torch.full((9, 64), 256.0))
"""
    python("-c", script, ONEDNN_MAX_CPU_ISA="AVX2")


def test_without_its_instructions_bf16_is_said_to_be_slow(monkeypatch):
    monkeypatch.setattr(hardware, "CAPABILITIES", {"avx2": True})
    encoder, x, _ = small_case()
    with pytest.warns(UserWarning, match="no bf16 instructions"):
        assert error(freeze(encoder, "bf16")(x)[0], encoder(x)[0]) < 1e-2


def test_the_original_and_the_snapshot_are_independent(device):
    encoder, x, mask = small_case(device)
    expected, frozen = encoder(x, mask)[0], freeze(encoder.train())
    assert encoder.training
    assert all(parameter.requires_grad for parameter in encoder.parameters())
    assert torch.equal(encoder.eval()(x, mask)[0], expected)
    for parameter in encoder.parameters():
        parameter.data.zero_()
    assert_all_close([frozen(x, mask)[0]], [expected])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda frozen, _: frozen.train(),
        lambda frozen, _: nn.Sequential(frozen).train(),
        lambda frozen, _: frozen.requires_grad_(),
        lambda frozen, _: frozen.double(),
        lambda frozen, _: frozen.state_dict(),
        lambda frozen, _: pickle.dumps(frozen),
        lambda frozen, other: frozen.load_state_dict(other.state_dict(), strict=False),
        lambda frozen, other: frozen.blocks[0].load_state_dict(other.blocks[0].state_dict()),
        lambda frozen, _: frozen(torch.zeros(1, 1, 64, requires_grad=True)),
        lambda frozen, _: frozen.forward(torch.zeros(1, 1, 64, requires_grad=True)),
        lambda frozen, _: frozen.blocks[1](torch.zeros(1, 1, 64, requires_grad=True)),
        lambda frozen, _: frozen.blocks[1].ffn(torch.zeros(1, 1, 64, requires_grad=True)),
        lambda frozen, _: frozen(torch.zeros(1, 1, 64), head_mask=nn.Parameter(torch.ones(2, 4))),
        lambda frozen, _: frozen.blocks.train(),
        lambda frozen, _: frozen.reset_parameters(),
        lambda frozen, _: frozen.blocks[0].ffn[2].train(),
        lambda frozen, _: frozen.blocks.requires_grad_(),
        lambda frozen, _: frozen.blocks.half(),
        lambda frozen, _: frozen.blocks[0].ffn.state_dict(),
        lambda frozen, _: pickle.dumps(frozen.blocks),
        lambda frozen, _: setattr(frozen, "skip_padding", False),
        lambda frozen, _: setattr(frozen.blocks[0].attn, "training", True),
        lambda frozen, _: torch.jit.trace(lambda x: frozen(x)[0], torch.zeros(1, 1, 64)),
    ],
)
def test_what_cannot_work_in_full_is_refused_and_changes_nothing(misuse):
    encoder, x, mask = small_case()
    frozen = freeze(encoder)
    expected, _ = frozen(x, mask)
    with pytest.raises(RuntimeError, match="frozen module"):
        misuse(frozen, small_case()[0])
    assert torch.equal(copy.deepcopy(frozen).eval().to("cpu")(x, mask)[0], expected)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder(1, 64, 4, 128)

    def encode(self, x):
        return x + self.encoder(x)[0]

    def forward(self, batch):
        return self.encode(batch["x"])


@pytest.mark.parametrize("call", [lambda m, x: m({"x": x}), lambda m, x: m.encode(x)])
def test_the_guards_hold_however_the_encoder_is_reached(call):
    model, x = Model().eval(), torch.randn(2, 90, 64)
    frozen = freeze(model)
    with torch.autocast("cpu"):
        out = call(frozen, x)
    assert_all_close([out], [call(model, x)])
    with pytest.raises(RuntimeError, match="frozen module has no gradient"):
        call(frozen, x.requires_grad_())


def test_a_hook_of_a_snapshot_reports_to_its_owner():
    class Recorder(list):
        def note(self, module, inputs, out):
            self.append(out.shape)

    (encoder, x, mask), recorder = small_case(), Recorder()
    encoder.norm.register_forward_hook(recorder.note)
    freeze(encoder)(x, mask)
    assert recorder == [x.shape]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_layers_that_torchao_has_quantized_stay_as_they_are(precision):
    torchao = pytest.importorskip("torchao.quantization")
    encoder, x, mask = small_case()
    torchao.quantize_(encoder, torchao.Int8WeightOnlyConfig())
    with torch.no_grad():
        assert_all_close([freeze(encoder, precision)(x, mask)[0]], [encoder(x, mask)[0]])


def test_bad_arguments():
    with pytest.raises(ValueError, match="fp8"):
        freeze(TransformerBlock(8, 2, 8), "fp8")
    with pytest.raises(TypeError, match="Linear"):
        freeze(nn.Linear(2, 2))


def test_hooks_and_parametrizations_survive():
    encoder, x, mask = small_case()
    encoder.blocks[0].ffn[3].register_forward_hook(lambda _, __, out: 2 * out)
    nn.utils.parametrizations.weight_norm(encoder.blocks[1].attn.qkv)
    assert_all_close([freeze(encoder)(x, mask)[0]], [encoder(x, mask)[0]])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_under_autocast_and_inside_a_compiled_function(precision):
    encoder, x, mask = small_case()
    frozen = freeze(encoder, precision)
    expected, _ = frozen(x, mask)
    with torch.autocast("cpu"):
        assert torch.equal(frozen(x, mask)[0], expected)
    assert torch.equal(
        torch.compile(lambda x: frozen(x, mask)[0] * 2, backend="eager")(x), expected * 2
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_calls_from_several_threads(precision):
    frozen = freeze(small_case()[0], precision)
    inputs = [torch.randn(2, 1 + 5 * i, 64) for i in range(24)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: frozen(x)[0], inputs))
    assert_all_close(outputs, [frozen(x)[0] for x in inputs])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_module_of_another_dtype_keeps_it(dtype, precision, route):
    encoder, x, mask = small_case()
    expected, _ = encoder(x, mask)
    out, _ = freeze(encoder.to(dtype), precision)(x.to(dtype), mask)
    assert out.dtype == dtype
    assert error(out, expected) < 2e-2


def test_a_pruned_module():
    encoder, x, mask = small_case()
    prune.l1_unstructured(encoder.blocks[0].ffn[0], "weight", amount=0.5)
    assert_all_close([freeze(encoder)(x, mask)[0]], [encoder(x, mask)[0]])
