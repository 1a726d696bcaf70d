"""The CPU kernels at odd sizes, beside protected pages, and on any number of threads.

`test_native.py` runs these in a process of their own for each vector width.
"""

import copy
import ctypes
import math
import mmap
import random

import pytest
import torch
from torch import nn

import prenorm
from prenorm import Encoder, MultiHeadSelfAttention, Select, TransformerBlock, Window
from prenorm.kernels.cpu import memory, program
from tests.support import as_list, assert_all_close, exact_results, mask_of, results, shaken


def guarded(shape, dtype, side="end"):
    """A tensor full of NaN that ends, or starts, at a page that may not be touched."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    if not size:
        return torch.empty(shape, dtype=dtype)
    inner = -(-size // page) * page
    region = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8).fill_(255)
    for address in (region.data_ptr(), region.data_ptr() + page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), page, 0)
    start = page if side == "start" else page + inner - size
    return region[start : start + size].view(dtype).view(shape).detach()


def random_case(rng):
    heads, group, size = (
        rng.choice([1, 2, 3]),
        rng.choice([1, 1, 2]),
        rng.choice([1, 6, 16, 34, 80]),
    )
    heads, width = heads * group, rng.choice([7, 24, 65, 130])
    batch, length = rng.choice([(1, 1), (1, 13), (40, 3), (3, 67), (2, 211), (1, 530)])
    bias, rotary = rng.random() < 0.7, size % 2 == 0 and rng.random() < 0.4
    attn = MultiHeadSelfAttention(
        width,
        heads,
        num_kv_heads=heads // group,
        head_size=size,
        bias=bias,
        q_norm=nn.RMSNorm(size, 0.1) if rng.random() < 0.3 else None,
        rotary=prenorm.Rotary(size, channels=rng.choice([2, size]), interleaved=bias)
        if rotary
        else None,
        position_bias=prenorm.RelativeBias(heads) if rng.random() < 0.3 else None,
        window=rng.choice([None, None, Window(5, 100), Window.causal()]),
        post=rng.choice([None, prenorm.LayerScale(width, 0.5)]),
    )
    activation = rng.choice([None, nn.GELU("tanh"), nn.SiLU(), prenorm.Gated(nn.GELU())])
    block = rng.choice([TransformerBlock, prenorm.PostNormBlock]).from_parts(
        attn=attn,
        norm1=rng.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=1e-5),
        norm2=nn.LayerNorm(width, bias=bias),
        ffn=prenorm.feed_forward(
            width, rng.choice([3, 100, 801]), activation=activation, bias=bias
        ),
    )
    lengths = [rng.randint(0, length) for _ in range(batch)]
    mask = rng.choice([None, *(mask_of(lengths, length, s) for s in ("right", "left", "holes"))])
    options = {
        "need_weights": rng.choice(
            [
                True,
                False,
                *(
                    Select(heads=[-1, 0], rows=rows, average_heads=bias)
                    for rows in (None, [-1, 0, length // 2])
                ),
            ]
        ),
        "attn_mask": torch.rand(length, length) < 0.2 if rng.random() < 0.3 else None,
        "attn_bias": torch.randn(batch, 1, length, length) if rng.random() < 0.3 else None,
    }
    encoder = shaken(Encoder.from_blocks([block], skip_padding=rng.random() < 0.7))
    return encoder, torch.randn(batch, length, width), mask, options


@pytest.mark.parametrize("seed", range(48))
def test_random_cases_between_protected_pages(seed, tuned, monkeypatch):
    torch.manual_seed(seed)
    (encoder, x, mask, options), side = random_case(random.Random(seed)), ("end", "start")[seed % 2]
    dtype = torch.bfloat16 if seed % 4 == 3 else torch.float32
    encoder, x = encoder.to(dtype), x.to(dtype)
    exact = exact_results(encoder, x, mask, **options)
    with prenorm.reference():
        plain = results(encoder, x, mask, **options)

    def moved(tensor):
        return guarded(tensor.shape, tensor.dtype, side).copy_(tensor)

    for parameter in encoder.parameters():
        parameter.data = moved(parameter.data)
    options |= {name: moved(value) for name, value in options.items() if torch.is_tensor(value)}
    monkeypatch.setattr(memory, "empty", lambda shape, dtype: guarded(shape, dtype, side))
    monkeypatch.setattr(
        memory, "zeros", lambda shape, dtype, sparse: guarded(shape, dtype, side).zero_()
    )
    monkeypatch.setattr(program, "_workspace", lambda size, _: guarded((size,), torch.uint8, side))
    assert prenorm.explain(encoder, x, mask, **options).attention == "prenorm's CPU kernel"
    found = results(encoder, moved(x), mask, **options)
    if dtype == torch.float32:
        assert_all_close(found, exact, 5e-5)
    else:
        errors = (
            [(a - b).norm() for a, b in zip(each, exact, strict=True)] for each in (found, plain)
        )
        assert sum(next(errors)) <= 4 * sum(next(errors))
    for precision, tolerance in ((None, 5e-5), ("bf16", 0.1), ("int8", 0.2)):
        out, maps = prenorm.freeze(encoder.float(), precision)(moved(x.float()), mask, **options)
        outputs = [out, *as_list(maps)]
        assert_all_close(outputs, exact[: len(outputs)], tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_no_bit_depends_on_the_number_of_threads(seed, monkeypatch):
    torch.manual_seed(seed)
    encoder, x, mask, options = random_case(random.Random(seed))
    found = []
    for threads in (1, 2, 7):
        monkeypatch.setattr("prenorm.kernels.cpu.openmp.team_size", lambda count=threads: count)
        torch.manual_seed(seed)
        found.append(results(encoder.train(), x, mask, **options))
        for precision in (None, "bf16", "int8"):
            found[-1].append(prenorm.freeze(encoder, precision)(x, mask, **options)[0])
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])


def test_one_long_sequence_on_many_threads(monkeypatch):
    monkeypatch.setattr("prenorm.kernels.cpu.openmp.team_size", lambda: 64)
    encoder, x = shaken(Encoder(1, 32, 1, 1600)), torch.randn(1, 900, 32)
    mask = mask_of([880], 900, "holes")
    found = results(encoder, x, mask, need_weights=True)
    assert_all_close(found, exact_results(encoder, x, mask, need_weights=True))


@pytest.mark.parametrize("skip_padding", [False, True])
def test_the_backward_pass_redraws_the_dropout_of_the_forward(skip_padding):
    """Against finite differences, along the gradient of each weight and of the input."""
    block = shaken(TransformerBlock(24, 2, 40, 0.3, skip_padding=skip_padding)).train()
    block.ffn.insert(1, nn.Dropout(0.2))
    x, mask = torch.randn(2, 110, 24, requires_grad=True), mask_of([110, 70], 110, "holes")
    probe = torch.randn(2, 110, 24)

    def loss():
        torch.manual_seed(1)
        return (block(x, mask)[0] * probe).double().sum()

    leaves = [x, *block.parameters()]
    for leaf, grad in zip(leaves, torch.autograd.grad(loss(), leaves), strict=True):
        step, before = 0.01 * grad / grad.norm(), leaf.data
        ends = []
        for sign in (1, -1):
            leaf.data = before + sign * step
            ends.append(loss().item())
        leaf.data = before
        assert ends[0] - ends[1] == pytest.approx(0.02 * grad.norm().item(), rel=5e-3)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU()], ids=str)
def test_activations_over_their_whole_range(activation):
    block = TransformerBlock(1, 1, 1).eval()
    block.norm2, block.ffn = nn.Identity(), nn.Sequential(activation)
    nn.init.zeros_(block.attn.out.weight), nn.init.zeros_(block.attn.out.bias)
    x = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([-1e4, -100, 100, 1e4])])
    x = x.view(-1, 1, 1).requires_grad_()
    found, exact = block(x)[0], x.double() + copy.deepcopy(activation)(x.double())
    for got, want in ((found, exact), [torch.autograd.grad(y.sum(), x)[0] for y in (found, exact)]):
        torch.testing.assert_close(got.double(), want.double(), rtol=4e-7, atol=4e-7)


@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("window", [None, Window(1, 0)], ids=str)
def test_short_sequences_share_a_vector_and_nothing_else(length, window):
    encoder, x = shaken(Encoder(1, 24, 2, 8)), torch.randn(37, length, 24)
    encoder.blocks[0].attn.window = window
    mask = mask_of([(length + row) % (length + 1) for row in range(37)], length, "holes")
    clean = results(encoder, x, mask, need_weights=True)
    assert_all_close(clean, exact_results(encoder, x, mask, need_weights=True))
    x[0] = torch.nan
    out, (maps,) = encoder(x, mask, need_weights=True)
    assert out[0].isnan().all() and maps[0].isnan().any()
    assert torch.equal(out[1:], clean[0][1:]) and torch.equal(maps[1:], clean[1][1:])


def test_the_rough_gelu_of_a_snapshot_over_its_whole_range():
    block = TransformerBlock(1, 1, 1).eval()
    block.norm2, block.ffn = nn.Identity(), nn.Sequential(nn.Linear(1, 1, bias=False), nn.GELU())
    nn.init.zeros_(block.attn.out.weight), nn.init.zeros_(block.attn.out.bias)
    nn.init.ones_(block.ffn[0].weight)
    x = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([-1e30, 1e30, torch.nan])])
    x = x.bfloat16().float().view(-1, 1, 1)
    found, exact = prenorm.freeze(block, "bf16")(x)[0], x + nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(found, exact, rtol=1e-6, atol=1.4e-4, equal_nan=True)


@pytest.mark.parametrize("window", [None, Window(3, 0), Window(100, 7)], ids=str)
@pytest.mark.parametrize("size", [5, 32, 72])
def test_attention_in_bf16_is_off_by_its_rounding_alone(size, window):
    attn = shaken(MultiHeadSelfAttention(40, 2, head_size=size, num_kv_heads=1, window=window))
    x, mask = torch.randn(3, 230, 40), mask_of([230, 97, 1], 230, "holes")
    found = prenorm.freeze(attn, "bf16")(x, mask)
    assert_all_close(found, exact_results(attn, x, mask)[:2], 2**-6)
    torch.testing.assert_close(
        found[1].sum(-1), torch.ones(3, 2, 230) * found[1].any(-1), atol=2e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_feed_forward_that_is_pruned_away():
    block, x = shaken(prenorm.PostNormBlock(32, 2, 8)), torch.randn(2, 9, 32)
    block.ffn = nn.Sequential(nn.Linear(32, 0), nn.GELU(), nn.Linear(0, 32))
    exact = exact_results(block, x)
    assert_all_close(results(block, x), exact)
    for precision in (None, "bf16", "int8"):
        assert_all_close(prenorm.freeze(block, precision)(x), exact[:2], 0.05)


@pytest.mark.parametrize("precision", [None, "bf16", "int8"])
def test_maps_do_not_change_a_snapshots_output(precision):
    frozen, x = prenorm.freeze(Encoder(2, 64, 2, 128), precision), torch.randn(2, 9, 64)
    for asked in (True, Select(rows=[0])):
        assert torch.equal(frozen(x, need_weights=asked)[0], frozen(x)[0])
