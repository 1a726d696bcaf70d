"""Without gradients a call is one native program, and a repeated one still sees every change."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, Select, TransformerBlock
from prenorm.kernels.cpu import openmp, program
from prenorm.runtime.call import Call
from tests.support import as_list, assert_all_close, mask_of, shaken, variant


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def assert_right(module, x, mask=None, **options):
    with prenorm.reference():
        expected, expected_maps = module(x, mask, **options)
    out, maps = module(x, mask, **options)
    assert_all_close([out, *as_list(maps)], [expected, *as_list(expected_maps)])
    return out


def biased():
    encoder, bias = Encoder(3, 16, 2, 32), prenorm.RelativeBias(2)
    for block, own in zip(encoder.blocks, (bias, prenorm.ALiBi(2), bias), strict=True):
        block.attn.position_bias = own
    return shaken(encoder)


@pytest.mark.parametrize(
    "asked",
    [False, True, Select(layers=[0], heads=[1]), Select(rows=[-1, 0], average_heads=True)],
    ids=str,
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: Encoder(2, 16, 2, 32),
        lambda: TransformerBlock(16, 2, 32),
        variant,
        lambda: prenorm.freeze(variant()),
        biased,
    ],
)
def test_any_later_shape_is_one_native_call_and_no_python(build, asked, monkeypatch):
    module, launches, run = build().eval(), [], openmp.run_on_team
    batches = [(mask_of(sizes, max(sizes), "holes")) for sizes in ([3, 1], [70, 0, 9], [1, 300])]
    inputs = [(torch.randn(*mask.shape, 16), mask) for mask in batches]
    outputs = [assert_right(module, *each, need_weights=asked) for each in inputs]
    monkeypatch.setattr(openmp, "run_on_team", lambda *given: launches.append(run(*given)))
    monkeypatch.setattr(Call, "attend", None)
    for each, expected in zip(inputs, outputs, strict=True):
        assert torch.equal(module(*each, need_weights=asked)[0], expected)
    assert len(launches) == len(inputs)


def test_a_jagged_input_is_replayed(monkeypatch):
    encoder = biased().eval()
    for lengths in ([3, 1], [70, 0, 9]):
        x = torch.nested.nested_tensor([torch.randn(n, 16) for n in lengths], layout=torch.jagged)
        found, maps = encoder(x, need_weights=True)
        monkeypatch.setattr(Encoder, "compute", None)
    monkeypatch.undo()
    with prenorm.reference():
        expected, expected_maps = encoder(x, need_weights=True)
    assert found.shape == x.shape
    assert_all_close([found.values(), *maps], [expected.values(), *expected_maps])


def test_a_replay_reads_the_position_bias_and_checks_the_rows():
    encoder, x, asked = biased().eval(), torch.randn(1, 9, 16), Select(rows=[5])
    before = assert_right(encoder, x, need_weights=asked)
    encoder.blocks[0].attn.position_bias.weight.data.mul_(9)
    assert not torch.allclose(assert_right(encoder, x, need_weights=asked), before, atol=1e-3)
    with pytest.raises(IndexError, match="5 is not in the range of rows"):
        encoder(x[:, :5], need_weights=asked)


def test_a_position_bias_of_the_users_runs_for_each_layer_in_a_replay_too():
    class Noise(nn.Module):
        def forward(self, distances):
            return torch.randn(2, len(distances))

    encoder, x, noise, outputs = Encoder(3, 16, 2, 32).eval(), torch.randn(1, 9, 16), Noise(), []
    for block in encoder.blocks:
        block.attn.position_bias = noise
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(encoder(x)[0])
    assert torch.equal(*outputs)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def set_data(parameter, value):
    parameter.data = value


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.attn.out.weight.data.mul_(2),
        lambda b: set_data(b.attn.out.weight, torch.randn(16, 16)),
        lambda b: set_data(b.attn.out.weight, b.attn.out.weight.data.T),
        lambda b: setattr(b.attn.out, "weight", nn.Parameter(torch.randn(16, 16))),
        lambda b: setattr(b.attn.out, "bias", None),
        lambda b: setattr(b.attn.out, "__class__", Doubled),
        lambda b: setattr(b.attn.out, "forward", torch.sin),
        lambda b: setattr(b.attn, "window", prenorm.Window(0, 1)),
        lambda b: setattr(b.attn, "q_norm", nn.RMSNorm(8)),
        lambda b: setattr(b.norm2, "eps", 1.0),
        lambda b: b.attn.rotary.frequencies.mul_(0.1),
        lambda b: setattr(b.ffn[1], "activation", nn.ReLU()),
        lambda b: b.ffn.append(nn.Tanh()),
        lambda b: b.ffn[0].register_forward_hook(lambda _, __, out: 2 * out),
        lambda b: b.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])),
        lambda b: nn.utils.parametrize.register_parametrization(b.ffn[0], "weight", nn.Sigmoid()),
    ],
)
def test_a_change_is_seen_at_the_next_call(change):
    encoder, x, mask = shaken(variant()), torch.randn(2, 9, 16), mask_of([9, 4], 9)
    before = [encoder(x, mask)[0] for _ in range(2)][-1]
    change(encoder.blocks[0])
    for _ in range(2):
        assert not torch.allclose(assert_right(encoder, x, mask), before, atol=1e-3)


def test_modes_dtypes_and_global_hooks_are_seen():
    encoder, x = Encoder(1, 16, 2, 32).eval(), torch.randn(2, 9, 16)
    before = [encoder(x)[0] for _ in range(2)][-1]
    with torch.autocast("cpu"):
        assert encoder(x, need_weights=True)[1][0].dtype == torch.bfloat16
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, y: y * 0 if m is encoder.norm else y
    ):
        assert not encoder(x)[0].any()
    assert len({before.sum().item(), *(encoder.train()(x)[0].sum().item() for _ in range(2))}) == 3
    assert_all_close([encoder.eval().bfloat16()(x.bfloat16())[0]], [before], 3e-2)


def test_a_module_of_the_users_runs_at_every_call():
    class Counter(nn.Module):
        def forward(self, x):
            calls.append(x)
            return x

    block, calls = TransformerBlock(8, 2, 8).eval(), []
    block.norm1 = Counter()
    for _ in range(3):
        block(torch.randn(1, 2, 8))
    assert len(calls) == 3


def test_a_recording_is_not_copied_and_keeps_nothing_alive():
    encoder, x = Encoder(1, 16, 2, 32).eval(), torch.randn(2, 9, 16)
    encoder(x)
    assert b"replay" not in pickle.dumps(encoder)
    for twin in (copy.deepcopy(encoder), copy.copy(encoder)):
        twin.skip_padding = False
        assert assert_right(twin, x, mask_of([9, 2], 9))[1, -1].any()
    gone = weakref.ref(encoder), weakref.ref(x)
    del encoder, x, twin
    gc.collect()
    assert all(reference() is None for reference in gone)


def test_the_working_memory_of_a_huge_call_is_not_kept(monkeypatch):
    monkeypatch.setattr(program, "KEPT_BYTES", 1 << 16)
    monkeypatch.setattr(program._kept, "workspace", None, raising=False)
    encoder = Encoder(1, 16, 2, 32).eval()
    encoder(torch.randn(1, 2, 16))
    assert program._kept.workspace is not None
    encoder(torch.randn(500, 2, 16))
    assert program._kept.workspace is None
