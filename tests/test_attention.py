"""Each option of attention, on every route, against a definition that shares no code with ours."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import prenorm
from prenorm import (
    ALiBi,
    Encoder,
    MultiHeadSelfAttention,
    RelativeBias,
    Rotary,
    Select,
    TransformerBlock,
    Window,
    explain,
)
from prenorm.kernels import stock
from tests.support import as_list, assert_all_close, mask_of, shaken, with_gradients

WIDTH, HEADS = 24, 4

PARTS = {
    "plain": dict,
    "grouped": lambda: {"num_kv_heads": 2},
    "one key head": lambda: {"num_kv_heads": 1, "head_size": 7, "scale": 0.9},
    "norms": lambda: {
        "q_norm": nn.RMSNorm(6, 1e-5),
        "k_norm": nn.LayerNorm(6),
        "rotary": Rotary(6),
    },
    "part rotary": lambda: {"rotary": Rotary(6, 50, channels=4, interleaved=True)},
    "given rotary": lambda: {"rotary": Rotary(6, frequencies=[0.7, 0.2]), "num_kv_heads": 2},
    "alibi": lambda: {"position_bias": ALiBi(HEADS), "window": Window(4, 2)},
    "relative": lambda: {"position_bias": RelativeBias(HEADS, 8, 6), "num_kv_heads": 2},
}


def turned(rotary, x):
    """(T, H, d), with each pair of channels as a complex number."""
    pairs = len(rotary.frequencies)
    first = torch.arange(pairs) * (2 if rotary.interleaved else 1)
    second = first + (1 if rotary.interleaved else pairs)
    angles = torch.arange(len(x))[:, None, None] * rotary.frequencies
    z, x = torch.complex(x[..., first], x[..., second]) * (1j * angles).exp(), x.clone()
    x[..., first], x[..., second] = z.real, z.imag
    return x


def by_definition(attn, x, mask, skip_padding, attn_mask=None, attn_bias=None, head_mask=None):
    """The output and the maps, one sequence and one head at a time."""
    (batch, length, _), (heads, kv_heads, size) = x.shape, attn._sizes()
    distances = torch.arange(length) - torch.arange(length)[:, None]
    outputs, maps = [], []
    for b, h in itertools.product(range(batch), range(heads)):
        q, k, v = attn.qkv(x[b]).view(length, -1, size).split([heads, kv_heads, kv_heads], 1)
        q, k = (attn.q_norm or nn.Identity())(q), (attn.k_norm or nn.Identity())(k)
        if attn.rotary:
            q, k = turned(attn.rotary, q), turned(attn.rotary, k)
        shared, seen = h // (heads // kv_heads), ~mask[b].expand(length, -1)
        scores = q[:, h] @ k[:, shared].T * (attn.scale or size**-0.5)
        if attn.position_bias:
            scores = scores + attn.position_bias(distances.flatten().double())[h].view_as(scores)
        if attn.window:
            seen = seen & (distances >= -attn.window.before) & (distances <= attn.window.after)
        if attn_mask is not None:
            seen = seen & ~attn_mask.expand(batch, heads, -1, -1)[b, h]
        if attn_bias is not None:
            scores = scores + attn_bias.expand(batch, heads, -1, -1)[b, h]
        seen = seen & ~mask[b, :, None] if skip_padding else seen
        weights = scores.where(seen, -torch.inf).exp()
        maps.append(weights / weights.sum(1, keepdim=True).clamp(min=1e-100))
        factor = 1 if head_mask is None else head_mask.expand(batch, -1)[b, h]
        outputs.append(factor * maps[-1] @ v[:, shared])
    out = attn.out(torch.stack(outputs).view(batch, heads, length, -1).transpose(1, 2).flatten(2))
    maps = torch.stack(maps).view(batch, heads, length, length)
    return out * ~mask[..., None] if skip_padding else out, maps


def compare(attn, mask, skip_padding, device, attn_mask=None, **differentiable):
    exact, x = copy.deepcopy(attn).double(), torch.randn(*mask.shape, WIDTH)
    attn, chosen = attn.to(device), Select(heads=[3, 0], rows=[-1, 2])
    moved = None if attn_mask is None else attn_mask.to(device)
    for asked, part in [
        (True, lambda maps: [maps]),
        (False, lambda maps: []),
        (chosen, lambda maps: [maps[:, [3, 0]][:, :, [-1, 2]]]),
        (Select(heads=[1, 2, 1], average_heads=True), lambda m: [m[:, [1, 2, 1]].mean(1, True)]),
    ]:

        def ours(x, *others, asked=asked):
            options = dict(zip(differentiable, others, strict=True), attn_mask=moved)
            out, maps = attn(
                x, mask.to(device), need_weights=asked, skip_padding=skip_padding, **options
            )
            return [out, *as_list(maps)]

        def theirs(x, *others, part=part):
            options = dict(zip(differentiable, others, strict=True), attn_mask=attn_mask)
            out, maps = by_definition(exact, x, mask, skip_padding, **options)
            return [out, *part(maps)]

        inputs = [x, *differentiable.values()]
        expected = with_gradients(theirs, [x.double() for x in inputs], exact)
        inputs = [x.to(device) for x in inputs]
        assert_all_close(with_gradients(ours, inputs, attn), expected)
        with torch.no_grad():
            outputs = ours(*inputs)
        assert_all_close(outputs, expected[: len(outputs)])


@pytest.fixture(params=[False, True], ids=["computed", "skipped"])
def skip(request):
    return request.param


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("name", PARTS)
def test_each_part(name, side, skip, route, device):
    attn = shaken(MultiHeadSelfAttention(WIDTH, HEADS, **PARTS[name]()))
    compare(attn, mask_of([11, 6, 0], 11, side), skip, device)


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("lead", [(), (3, 1), (1, HEADS), (3, HEADS)], ids=str)
def test_masks_biases_and_head_masks(lead, side, skip, route, device):
    attn = shaken(MultiHeadSelfAttention(WIDTH, HEADS, **PARTS["relative" if lead else "plain"]()))
    mask, hidden, bias = (
        mask_of([9, 5, 1], 9, side),
        torch.rand(*lead, 9, 9),
        torch.randn(*lead, 9, 9),
    )
    bias, hidden = bias.masked_fill(hidden > 0.8, -torch.inf), hidden < 0.3
    hidden[..., 3, :], bias[..., 4, :] = True, -torch.inf  # two queries that see no key
    compare(attn, mask, skip, device, hidden)
    compare(attn, mask, skip, device, hidden, attn_bias=bias, head_mask=torch.rand(3, HEADS))


@pytest.mark.parametrize("need_weights", [False, True])
def test_what_a_bias_holds_at_padding_never_matters(need_weights, skip, route, device):
    block = shaken(TransformerBlock(8, 2, 8, skip_padding=skip, device=device))
    mask, x = mask_of([6, 3, 0], 6, "holes", device), torch.randn(3, 6, 8, device=device)
    padded = mask[:, None, None, :] | (mask[:, None, :, None] & skip)
    bias = torch.randn(3, 2, 6, 6, device=device)

    def call(x, bias):
        out, maps = block(x, mask, need_weights=need_weights, attn_bias=bias)
        return [out, *as_list(maps)]

    expected = with_gradients(call, [x, bias], block)
    for junk in (torch.nan, torch.inf):
        assert_all_close(with_gradients(call, [x, bias.masked_fill(padded, junk)], block), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_row_of_the_lowest_finite_bias_gives_padding_no_weight(dtype, route, device):
    attn, mask = (
        MultiHeadSelfAttention(8, 2).to(device, dtype).eval(),
        mask_of([3], 5, device=device),
    )
    x = torch.randn(1, 5, 8).to(device, dtype)
    bias = torch.full((5, 5), torch.finfo(torch.float32).min, device=device)
    _, maps = attn(x, mask, attn_bias=bias)
    assert_all_close([maps], [(~mask).expand(1, 2, 5, 5) / 3], 1e-3)
    assert attn(x, mask, attn_bias=bias, need_weights=False)[0].isfinite().all()


def test_alibi_has_the_papers_slopes():
    def exponents(heads):
        bias = ALiBi(heads)(torch.tensor([-1.0, 0.0, 3.0]))
        torch.testing.assert_close(bias, bias[:, :1] * torch.tensor([1, 0, 3]))
        return (-(-bias[:, 0]).log2()).tolist()

    assert exponents(1) == pytest.approx([8])
    assert exponents(4) == pytest.approx([2, 4, 6, 8])
    assert exponents(12) == pytest.approx([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5])


@pytest.mark.parametrize(("buckets", "most"), [(32, 128), (10, 50), (320, 800)])
def test_relative_bias_has_the_buckets_of_t5(buckets, most):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention
    bias, distances = RelativeBias(3, buckets, most), torch.arange(-1000, 1000)
    expected = bias.weight[t5._relative_position_bucket(distances, True, buckets, most)].T
    assert torch.equal(bias(distances.float()), expected)


def test_rotary_turns_neighbours_and_leaves_the_rest():
    x = torch.tensor([1.0, 0.0, 0.0, 2.0, 5.0]).expand(1, 4, 1, 5)
    rotary = Rotary(5, frequencies=[1, 0.1], interleaved=True)
    rotary.to_empty(device="cpu").reset_parameters()
    expected = [math.cos(3), math.sin(3), -2 * math.sin(0.3), 2 * math.cos(0.3), 5]
    torch.testing.assert_close(rotary(x)[0, 3, 0], torch.tensor(expected))


@pytest.mark.parametrize("name", ["alibi", "relative"])
def test_the_stock_operator_takes_long_inputs_in_pieces(name, skip, monkeypatch, device):
    monkeypatch.setattr("prenorm.runtime.route.Cpu", prenorm.kernels.backend.Backend)
    monkeypatch.setattr(stock, "MOST_SCORES", 3 * HEADS * 11 * 4)
    attn, sizes = shaken(MultiHeadSelfAttention(WIDTH, HEADS, **PARTS[name]())), []
    compare(attn, mask_of([11, 6, 0], 11, "holes"), skip, device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.shape) or x, lambda x: x
    ):
        attn(torch.randn(3, 11, WIDTH, device=device), need_weights=False)
    assert not any(size.count(11) > 1 or size[-2:] == (4, 11) for size in sizes)


def modern(**options):
    """An encoder with every part, whose layers share one bias."""
    bias = RelativeBias(HEADS, 8, 6)

    def block(**parts):
        attn = MultiHeadSelfAttention(WIDTH, HEADS, **parts)
        others = dict(TransformerBlock(WIDTH, HEADS, 16).named_children())
        return TransformerBlock.from_parts(**others | {"attn": attn})

    first = block(**PARTS["norms"](), num_kv_heads=2, position_bias=bias, scale=0.3)
    second = block(**PARTS["part rotary"](), position_bias=bias)
    return shaken(Encoder.from_blocks([first, second, block(**PARTS["alibi"]())], **options))


def everything(lengths, length):
    """The arguments of a call that uses every keyword."""
    batch = len(lengths)
    return {
        "x": torch.randn(batch, length, WIDTH),
        "padding_mask": mask_of(lengths, length, "holes"),
        "need_weights": True,
        "head_mask": torch.rand(3, batch, HEADS),
        "attn_mask": torch.rand(length, length) < 0.2,
        "attn_bias": torch.randn(batch, 1, length, length),
    }


def outcome(model, arguments):
    def call(x, attn_bias, head_mask):
        out, maps = model(**arguments | {"x": x, "attn_bias": attn_bias, "head_mask": head_mask})
        return [out, *maps]

    return with_gradients(call, [arguments[key] for key in ("x", "attn_bias", "head_mask")], model)


@pytest.mark.parametrize("how", ["eager", "checkpointed", "hooked", "compiled"])
def test_all_of_it_together(how, skip):
    encoder = modern(skip_padding=skip, checkpoint=how == "checkpointed")
    if how == "hooked":
        encoder.blocks[1].attn.register_forward_hook(lambda *_: None)
    else:
        assert explain(encoder, **everything([9, 4, 0], 9)).packed == skip
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    model = torch.compile(encoder, **options) if how == "compiled" else encoder
    for step, batch in enumerate([([9, 4, 0, 7, 2], 9), ([13, 2], 14)]):
        arguments = everything(*batch)
        with prenorm.reference():
            expected = outcome(encoder, arguments)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_all_close(outcome(model, arguments), expected)


def test_all_of_it_frozen_and_exported(skip):
    encoder, arguments = modern(skip_padding=skip), everything([13, 2], 14)
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    tokens = {0: batch, 1: length}
    shapes = {"x": tokens, "padding_mask": tokens, "need_weights": None, "head_mask": {1: batch}}
    shapes |= {"attn_mask": {0: length, 1: length}, "attn_bias": {0: batch, 2: length, 3: length}}
    program = torch.export.export(encoder, (), everything([9, 4, 0], 9), dynamic_shapes=shapes)
    expected, expected_maps = encoder(**arguments)
    for model in (prenorm.freeze(encoder), program.module()):
        out, maps = model(**arguments)
        assert_all_close([out, *maps], [expected, *expected_maps])


def test_hidden_states_are_the_input_and_each_blocks_output(skip, route):
    encoder, arguments = modern(norm=nn.LayerNorm(WIDTH), skip_padding=skip), everything([9, 4], 9)
    del arguments["need_weights"]
    x, mask, factors = arguments.pop("x"), arguments.pop("padding_mask"), arguments.pop("head_mask")
    expected = [x]
    for block, own in zip(encoder.blocks, factors, strict=True):
        expected.append(block(expected[-1], mask, head_mask=own, skip_padding=skip, **arguments)[0])
    states = encoder.hidden_states(x, mask, head_mask=factors, **arguments)
    assert_all_close(states, expected)
    assert_all_close(*(torch.autograd.grad(s[-1].sin().sum(), s[1:]) for s in (states, expected)))
    frozen = prenorm.freeze(encoder)
    assert_all_close(frozen.hidden_states(x, mask, head_mask=factors, **arguments), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"attn_mask": torch.zeros(5, 5)}, TypeError, "float32.*attn_bias="),
        ({"attn_bias": torch.zeros(5, 5).bool()}, TypeError, "bool.*attn_mask="),
        ({"attn_mask": torch.zeros(2, 5, 5).bool()}, ValueError, r"ambiguous.*\[:, None\]"),
        ({"attn_bias": torch.zeros(3, 5)}, ValueError, r"\(5, 5\).*got \(3, 5\)"),
        ({"attn_bias": torch.zeros(3, 1, 1, 5)}, ValueError, r"\(3, 2, 5, 5\).*padding_mask"),
        ({"attn_bias": torch.zeros(2, 3, 5, 5)}, ValueError, r"got \(2, 3, 5, 5\)"),
        ({"attn_bias": torch.zeros(5, 5, device="meta")}, ValueError, "meta.*cpu"),
        ({"head_mask": torch.ones(2, 2)}, ValueError, r"3, 2\) for each sequence"),
    ],
)
def test_bad_masks_say_what_to_write(options, error, words):
    for module in (TransformerBlock(8, 2, 8), Encoder(1, 8, 2, 8), MultiHeadSelfAttention(8, 2)):
        with pytest.raises(error, match=words):
            module(torch.randn(3, 5, 8), **options)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: MultiHeadSelfAttention(8, 4, num_kv_heads=3), r"\(4\).*num_kv_heads \(3\)"),
        (lambda: MultiHeadSelfAttention(8, 4, head_size=0), "head_size.*0"),
        (lambda: MultiHeadSelfAttention(8, 4, scale=math.nan), "finite"),
        (lambda: MultiHeadSelfAttention(8, 4, position_bias=ALiBi(2)), "for 2 heads"),
        (lambda: MultiHeadSelfAttention(8, 4, scale=nn.Parameter(torch.ones(()))), "To learn one"),
        (lambda: MultiHeadSelfAttention(8, 4, q_norm=nn.RMSNorm(8)), "q_norm is for heads of 8"),
        (lambda: Rotary(2, frequencies=nn.Parameter(torch.ones(1))), "not learned"),
        (lambda: RelativeBias(2, 32, 8), "max_distance"),
        (lambda: Rotary(8, channels=10), "10 of 8"),
        (lambda: Rotary(8, channels=4, frequencies=[1.0]), "each pair"),
    ],
)
def test_bad_parts_say_what_is_wrong(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def test_a_mask_may_be_refilled_before_the_backward_pass(route, monkeypatch):
    monkeypatch.setattr(stock, "MOST_SCORES", 100)
    attn, x = MultiHeadSelfAttention(8, 2, window=Window(9, 9)).eval(), torch.randn(1, 20, 8)
    buffer = torch.rand(20, 20) < 0.5

    def gradients(change):
        out, _ = attn(x, need_weights=False, attn_mask=buffer)
        change(buffer.numpy())
        return torch.autograd.grad(out.sin().sum(), [*attn.parameters()])

    assert_all_close(gradients(lambda _: None), gradients(lambda mask: mask.fill(False)))


def test_rollout_tells_a_hidden_key_from_padding():
    encoder, hidden = Encoder(2, 8, 2, 8).eval(), (torch.arange(5) == 0).expand(5, 5)
    mask = mask_of([5, 3], 5)
    _, maps = encoder(torch.randn(2, 5, 8), mask, need_weights=True, attn_mask=hidden)
    torch.testing.assert_close(prenorm.rollout(maps), prenorm.rollout(maps, mask))
