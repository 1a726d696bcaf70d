"""The CUDA back end against the reference: kernel by kernel, then end to end.

`test_gpu.py` runs these on a GPU. `test_kernels.py` runs them on CPU tensors in Triton's
interpreter, which is chosen when Triton is imported and so needs a process of its own.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prenorm
from prenorm import ALiBi, Encoder, MultiHeadSelfAttention, RelativeBias, TransformerBlock, Window
from prenorm.kernels import backend, reference
from prenorm.kernels.attention import AttentionSpec
from prenorm.kernels.cuda import Cuda, dropout, flash, launch, norm
from prenorm.maps.selection import MapSlice
from prenorm.runtime.layout import Layout
from prenorm.runtime.route import Route
from tests import flash_stand_in
from tests.support import (
    assert_all_close,
    assert_matches_reference,
    exact_results,
    mask_of,
    operators,
    results,
    shaken,
    with_gradients,
)
from tests.test_routes import random_case

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's bf16 products are wrong.
HALVES = [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16]
_STAND_IN = flash_stand_in.register() if INTERPRETED else None


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Inputs of any size take the kernels, and what those allocate starts as NaN."""
    empty = launch.empty

    def poisoned(*arguments):
        buffer = empty(*arguments)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(launch, "empty", poisoned)
    monkeypatch.setattr(backend, "WORTH_A_SYNC", 0)
    monkeypatch.setattr("prenorm.runtime.route.CUDA_KERNELS", True)
    if INTERPRETED:
        monkeypatch.setattr("prenorm.runtime.route.Cpu", Cuda)
        monkeypatch.setattr(flash, "AVAILABLE", True)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def on(kind, batch, length, mask=None, skip_padding=True, may_pack=True):
    """A back end for one call."""
    layout = Layout(batch, length, mask, skip_padding)
    if mask is not None and may_pack:
        layout.find_tokens()
        layout.packed = skip_padding
    return kind(layout, torch.device(DEVICE))


def attend_on(ours, q, k, v, **options):
    """The output, shaped like q, and the maps, from the first kernel that accepts."""
    attention = AttentionSpec(heads=q.shape[-2], head_size=q.shape[-1], dtype=q.dtype, **options)
    out, maps = ours.run_kernel(Route(ours).kernel_for(attention)[0], q, k, v, attention)
    return out.view(q.shape), maps


def assert_agree(fast, exact, *inputs):
    doubles = [None if x is None else x.double() for x in inputs]
    assert_all_close(with_gradients(fast, inputs), with_gradients(exact, doubles))


def assert_as_accurate(fast, plain, exact):
    for got, peer, want in zip(fast, plain, exact, strict=True):
        assert got.dtype == peer.dtype
        assert (got - want).norm() <= 4 * (peer - want).norm()


@pytest.mark.parametrize("trailing", [(5,), (3, 400), (0, 4)])
def test_pack_and_unpack(trailing):
    mask = mask_of([4, 0, 2], 5, "holes", DEVICE)
    layout, plain = on(Cuda, 3, 5, mask).layout, on(backend.Backend, 3, 5, mask).layout
    inputs = randn(3, 5, *trailing), randn(6, *trailing)
    got = with_gradients(lambda x, y: [layout.pack(x), layout.unpack(y)], inputs)
    want = with_gradients(lambda x, y: [plain.pack(x), plain.unpack(y)], inputs)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("width", [1, 24, 300])
def test_add_norm(width, added, affine, monkeypatch):
    monkeypatch.setattr(norm, "_PARTS", 2)

    def fast(x, branch, weight, bias):
        return norm.cuda_add_norm(x, branch, weight, bias, 0.01, False)[not added :]

    def exact(x, branch, weight, bias):
        x = x + branch if added else x
        return (x, F.layer_norm(x, [width], weight, bias, 0.01))[not added :]

    parameters = (randn(width), randn(width)) if affine else (None, None)
    branch = randn(5, width) if added else None
    assert_agree(fast, exact, randn(width, 5).T + 3, branch, *parameters)


def test_add_norm_has_the_dtypes_of_cuda_autocast():
    x, branch, module = randn(3, 8), randn(3, 8, dtype=torch.float16), nn.LayerNorm(8).to(DEVICE)
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)  # the context manager refuses without a GPU
    try:
        both, cuda = [], on(Cuda, 1, 3)
        for residual in (x, branch):
            total = cuda.stream(residual) + cuda.stream(branch)
            with operators() as ran:
                both.append([cuda.run(module, total).compute(), total.compute()][::-1])
            assert "aten::add" not in ran
    finally:
        torch.set_autocast_enabled("cuda", before)
    assert [x.dtype for x in both[0]] == [torch.float32, torch.float32]
    assert [x.dtype for x in both[1]] == [torch.float16, torch.float32]


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("gelu", [False, True])
def test_the_epilogue_draws_one_mask_forward_and_backward(gelu, added):
    x, seed = 3 * randn(7, 333), dropout.draw_seed(randn(1), 0.3)
    factors = dropout.cuda_epilogue(torch.ones_like(x), False, 0.3, seed, None)
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.7])

    def exact(x, plus):
        return [(F.gelu(x) if gelu else x) * factors + (plus if added else 0)]

    def fast(x, plus):
        return [dropout.cuda_epilogue(x, gelu, 0.3, seed, plus)]

    assert_agree(fast, exact, x, randn(333, 7).T if added else None)


def test_dropout_has_its_rate_and_independent_draws():
    ones = torch.ones(64, 1024, device=DEVICE)

    def drop(x, p):
        return on(Cuda, 1, len(x)).run(nn.Dropout(p), x).compute()

    assert not drop(ones[:1], 1.0).any()
    assert abs((drop(ones, 0.001) == 0).sum() - 65.5) < 4 * 65.5**0.5
    coins = drop(ones, 0.5).flatten() - 1
    for lag in (1, 2, 4, 8, 1024):
        assert (coins * coins.roll(lag)).mean().abs() < 4 / 256


@pytest.mark.parametrize("may_pack", [False, True])
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(
    ("side", "length", "window"),
    [("left", 72, None), ("holes", 72, Window(3, 9)), ("holes", 43, Window.causal())],
    ids=str,
)
def test_attention_and_maps(side, length, skip_padding, may_pack, window):
    mask = mask_of([0, 35], length, side, DEVICE)

    def attend(ours, qkv):
        layout = ours.layout
        out, maps = attend_on(ours, *layout.pack(qkv).unbind(-3), window=window, maps=MapSlice())
        assert not maps[mask[:, None, None, :].expand_as(maps)].any()
        return layout.zero_padding(layout.unpack(out.flatten(-2))), maps

    assert_agree(
        lambda qkv: attend(on(Cuda, 2, length, mask, skip_padding, may_pack), qkv),
        lambda qkv: attend(on(backend.Reference, 2, length, mask, skip_padding, False), qkv),
        randn(2, length, 3, 1, 5),
    )


def test_a_local_window_never_reads_distant_tokens():
    q, k, v = randn(3, 1, 160, 1, 4)
    v[:, 0] = v[:, -1] = torch.nan  # even with a weight of 0, these would show
    out, _ = attend_on(on(Cuda, 1, 160), q, k, v, window=Window(4, 4))
    assert out[:, 64:96].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, Window(11, 30)), (torch.float16, None)], ids=str
)
def test_attention_draws_one_mask_forward_and_backward(dtype, window):
    """With the identity for values, the output is the map after dropout."""
    mask = mask_of([5, 45], 48, "holes", DEVICE)
    cuda, layout = on(Cuda, 2, 48, mask), on(backend.Backend, 2, 48, mask).layout
    q, k, v = randn(3, 50, 2, 48, dtype=dtype)
    identity = F.one_hot(layout.indices % 48, 48).to(dtype)[:, None].expand(-1, 2, -1)

    def attend(q, k, v, maps=None):
        torch.manual_seed(1)
        return attend_on(cuda, q, k, v, window=window, dropout_p=0.25, maps=maps)

    dropped, maps = attend(q, k, identity, MapSlice())
    kept = reference.by_head(dropped, layout) != 0
    assert abs(kept[maps > 0].float().mean() - 0.75) < 0.03
    assert not torch.equal(kept[:, 0], kept[:, 1])

    def formula(*qkv):
        q, k, v = (reference.by_head(x, layout) for x in qkv)
        attention = AttentionSpec(heads=2, head_size=48, dtype=dtype, window=window)
        maps = reference.probabilities(q, k, attention, layout)
        return [layout.pack((maps * kept / 0.75 @ v).transpose(1, 2))]

    assert_as_accurate(
        with_gradients(lambda *qkv: attend(*qkv)[:1], [q, k, v]),
        with_gradients(formula, [q, k, v]),
        with_gradients(formula, [q.double(), k.double(), v.double()]),
    )


def small_seeds(count):
    """The interpreter takes milliseconds for each row."""
    sizes = ((seed, random_case(seed, "cpu")[1].shape[:2].numel()) for seed in range(200))
    return [seed for seed, tokens in sizes if tokens <= 10][:count]


@pytest.mark.parametrize("seed", small_seeds(8) if INTERPRETED else range(40))
def test_random_encoders_and_inputs_on_the_kernels(seed):
    encoder, x, mask, asked = random_case(seed, DEVICE)
    assert prenorm.explain(encoder, x, mask).backend == "cuda"
    assert_matches_reference(encoder, x, mask, need_weights=asked)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("lengths", "skip_padding", "window", "flashes"),
    [
        (None, True, None, True),
        ([0, 6, 3], True, None, True),
        ([0, 6, 3], False, None, True),
        ([0, 6, 3], True, Window.causal(), True),
        ([0, 6, 3], False, Window.causal(), False),
        ([0, 6, 3], True, Window(1, 1), False),
    ],
    ids=str,
)
def test_half_precision_takes_flash_where_it_is_right(
    lengths, skip_padding, window, flashes, dtype
):
    block = shaken(TransformerBlock(32, 2, 32, skip_padding=skip_padding)).to(DEVICE, dtype)
    block.attn.window = window
    x, mask = randn(3, 8, 32, dtype=dtype), lengths and mask_of(lengths, 8, "holes", DEVICE)
    with operators() as ran:
        fast = results(block, x, mask)
    with prenorm.reference():
        plain = results(block, x, mask)
    assert ("aten::_flash_attention_backward" in ran) == flashes
    assert_as_accurate(fast, plain, exact_results(block, x, mask))


@pytest.mark.parametrize("option", ["kv_heads", "scale", "position_bias", "attn_mask", "attn_bias"])
def test_the_stock_attention_takes_over_what_the_kernels_lack(option):
    settings = {
        "kv_heads": {"num_kv_heads": 1},
        "scale": {"scale": 0.7},
        "position_bias": {"position_bias": RelativeBias(2)},
    }
    arguments = {"attn_mask": randn(4, 4) > 0.5, "attn_bias": randn(2, 2, 4, 4)}
    options = {option: arguments[option]} if option in arguments else {}
    block = TransformerBlock(16, 2, 16, skip_padding=True)
    block.attn = MultiHeadSelfAttention(16, 2, **settings.get(option, {}))
    block = shaken(block).to(DEVICE)
    x, mask = randn(2, 4, 16), mask_of([3, 2], 4, "holes", DEVICE)
    for maps, kernel in [(False, "scaled_dot_product_attention"), (True, "softmax written out")]:
        with torch.autocast(DEVICE, torch.float16):  # else flash attention refuses the dtype
            route = prenorm.explain(block, x, mask, need_weights=maps, **options)
        assert (route.backend, route.packed, route.attention) == ("cuda", True, kernel)
        assert route.reasons[:2] == (
            f"flash attention has no {option}",
            f"Triton attention has no {option}",
        )
        assert_matches_reference(block, x, mask, need_weights=maps, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", ["plain", "hook", "bias"])
def test_jagged_input(case, dtype):
    block = shaken(TransformerBlock(16, 2, 16)).to(DEVICE, dtype)
    kernel = "Triton attention" if dtype == torch.float32 else "flash attention"
    if case == "hook":  # the stream is padded, though the tokens are known
        block.norm1.register_forward_hook(lambda *_: None)
        kernel = "Triton attention"
    if case == "bias":
        block.attn.position_bias, kernel = ALiBi(2), "softmax written out"
    values, offsets = randn(6, 16, dtype=dtype), torch.tensor([0, 2, 2, 5, 6], device=DEVICE)

    def run(block, values):
        def call(values):
            out, maps = block(torch.nested.nested_tensor_from_jagged(values, offsets))
            return [out.values(), maps]

        return with_gradients(call, [values], block)

    route = prenorm.explain(block, torch.nested.nested_tensor_from_jagged(values, offsets))
    assert (route.backend, route.packed, route.attention) == ("cuda", case != "hook", kernel)
    with prenorm.reference():
        plain, exact = run(block, values), run(copy.deepcopy(block).double(), values.double())
    if dtype == torch.float32:
        assert_all_close(run(block, values), exact)
    else:
        assert_as_accurate(run(block, values), plain, exact)


def test_autocast_has_the_dtypes_and_the_accuracy_of_the_formulas():
    block = shaken(TransformerBlock(32, 2, 32, skip_padding=True)).to(DEVICE)
    x, mask = randn(2, 8, 32), mask_of([8, 3], 8, device=DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        fast = results(block, x, mask)
        with prenorm.reference():
            plain = results(block, x, mask)
    assert_as_accurate(fast, plain, exact_results(block, x, mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)], ids=str)
def test_batches_without_a_real_token(shape, skip_padding, dtype):
    block = TransformerBlock(8, 1, 8, skip_padding=skip_padding, device=DEVICE, dtype=dtype)
    mask = torch.ones(shape, dtype=torch.bool, device=DEVICE)
    out, maps, *grads = results(block, randn(*shape, 8, dtype=dtype) * torch.nan, mask)
    assert all(x.isfinite().all() for x in (out, *grads)) and not maps.any()


def test_a_real_nan_stays_in_its_sequence_and_out_of_the_padding():
    block = TransformerBlock(8, 1, 8, skip_padding=True, device=DEVICE).eval()
    x, mask = randn(2, 4, 8), mask_of([3, 2], 4, device=DEVICE)
    x[0, 1] = torch.nan
    out, maps = block(x, mask)
    assert out[0, :3].isnan().all() and maps[0, :, :3, :3].isnan().all()
    assert out[1].isfinite().all() and not maps[0, :, 3].any() and not maps[0, :, :, 3].any()


def test_an_entropy_of_the_maps_trains_queries_and_keys():
    block = TransformerBlock(8, 1, 8, skip_padding=True, device=DEVICE)
    torch.special.entr(block(randn(2, 4, 8), mask_of([4, 3], 4, device=DEVICE))[1]).sum().backward()
    grad = block.attn.qkv.weight.grad
    assert grad.isfinite().all() and grad[:16].ne(0).all() and not grad[16:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_draws_follow_the_seed_whatever_the_grad_mode_or_checkpointing(dtype):
    encoder = Encoder(1, 8, 1, 8, 0.5, device=DEVICE, dtype=dtype)
    checkpointed = copy.deepcopy(encoder)
    checkpointed.checkpoint = True
    x, mask = randn(2, 4, 8, dtype=dtype), mask_of([4, 2], 4, device=DEVICE)
    torch.manual_seed(1)
    expected = results(encoder, x, mask)
    torch.manual_seed(1)
    torch.testing.assert_close(results(checkpointed, x, mask), expected)
    torch.manual_seed(1)
    with torch.no_grad():
        assert torch.equal(encoder(x, mask)[0], expected[0])
        assert not torch.equal(encoder(x, mask)[0], expected[0])


@pytest.mark.parametrize(("dtype", "p"), [(torch.float32, 0.5), (torch.float16, 0.0)], ids=str)
def test_one_compiled_graph_serves_every_batch(dtype, p):
    block = shaken(TransformerBlock(8, 1, 8, p, skip_padding=True)).to(DEVICE, dtype).train()
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, (lengths, length) in enumerate([([3, 1], 3), ([2, 0, 4], 5)]):
        x, mask = randn(len(lengths), length, 8, dtype=dtype), mask_of(lengths, length)
        torch.manual_seed(1)
        expected = results(block, x, mask.to(DEVICE))
        torch.manual_seed(1)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(results(compiled, x, mask.to(DEVICE)), expected)
