"""A jagged nested tensor gives what the same sequences give when padded on the right."""

import re

import pytest
import torch
from torch.nested import nested_tensor, nested_tensor_from_jagged

import prenorm
from prenorm import Encoder, Select, explain
from tests.support import as_list, assert_all_close, mask_of, python, with_gradients
from tests.test_attention import WIDTH, modern


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def compare(model, module, lengths, **options):
    """`model` on the jagged batch, against `module` on the padded one."""
    mask, offsets = mask_of(lengths, max(lengths)), offsets_of(lengths)

    def jagged(values):
        x = nested_tensor_from_jagged(values, offsets)
        out, maps = model(x, **options)
        return [(x + out).values() - values, *as_list(maps)]  # a sum needs the same offsets

    def padded(values):
        x = values.new_zeros(*mask.shape, WIDTH).index_put((~mask,), values)
        with prenorm.reference():
            out, maps = module(x, mask, **options, **{"skip_padding": True} if lone else {})
        return [out[~mask], *as_list(maps)]

    lone, values = not isinstance(module, Encoder), torch.randn(sum(lengths), WIDTH)
    assert_all_close(*(with_gradients(f, [values], module) for f in (jagged, padded)))


@pytest.mark.parametrize("asked", [False, True, Select(heads=[1], rows=[0, -1])], ids=str)
@pytest.mark.parametrize("name", ["", "blocks.0", "blocks.2.attn"])
def test_outputs_maps_and_gradients(name, asked, route):
    module, bias = modern().get_submodule(name), torch.randn(7, 7)
    compare(module, module, [3, 0, 7, 1], need_weights=asked, attn_bias=bias)


@pytest.mark.parametrize("lengths", [[0, 0], [4], [5, 5]], ids=str)
def test_batches_that_are_empty_or_even(lengths, route):
    encoder = modern()
    compare(encoder, encoder, lengths, need_weights=True)


@pytest.mark.parametrize("how", ["hooked", "checkpointed", "reference"])
def test_other_routes(how):
    encoder = modern(checkpoint=how == "checkpointed")
    if how == "hooked":
        encoder.blocks[1].ffn.register_forward_hook(lambda *_: None)
    model = prenorm.reference()(encoder) if how == "reference" else encoder
    compare(model, encoder, [3, 0, 7, 1], need_weights=True)


@pytest.mark.parametrize("asked", [False, True, Select(heads=[1], rows=[0])], ids=str)
def test_one_compiled_graph_serves_every_batch(asked):
    encoder = modern()
    torch.compiler.reset()
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True, dynamic=True)
    compare(compiled, encoder, [3, 0, 7, 1], need_weights=asked)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(compiled, encoder, [9, 12], need_weights=asked)


def test_freeze_hidden_states_pool_and_explain():
    encoder, sequences = modern(), [torch.randn(length, WIDTH) for length in (3, 7)]
    x = nested_tensor(sequences, layout=torch.jagged)
    expected = [encoder(sequence[None])[0][0] for sequence in sequences]
    out, _ = prenorm.freeze(encoder)(x)
    assert out.offsets() is x.offsets()
    assert_all_close(out.unbind(), expected)
    assert_all_close(encoder.hidden_states(x)[-1].unbind(), expected)
    assert_all_close(prenorm.pool(out).unbind(), [each.mean(0) for each in expected])
    found = explain(encoder, x)
    assert (found.packed, found.real_tokens) == (True, 10)


def test_what_is_refused():
    encoder, sequences = modern(), [torch.randn(length, WIDTH) for length in (3, 7)]
    x, values = nested_tensor(sequences, layout=torch.jagged), torch.cat(sequences)
    gaps = nested_tensor_from_jagged(values, offsets_of([3, 7]), torch.tensor([2, 5]))
    for arguments, words in [
        ((x, mask_of([3, 7], 7)), "takes no padding_mask"),
        ((nested_tensor(sequences),), "layout=torch.jagged"),
        ((gaps,), r"x\.contiguous\(\)"),
        ((x[..., :5],), r"\(B, T, 24\)"),
        ((nested_tensor_from_jagged(values, offsets_of([3, 9])),), "rise from 0 to its 10"),
        ((nested_tensor_from_jagged(values, offsets_of([12, -2])),), "rise from 0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            encoder(*arguments)


def test_the_example_learns():
    printed = python("-m", "examples.jagged", "--epochs", "2").stdout
    assert float(re.findall(r"accuracy (.*)%", printed)[-1]) > 50


def test_a_bias_beside_a_jagged_input_compiles():
    encoder = modern()
    torch.compiler.reset()
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True)
    compare(compiled, encoder, [3, 0, 7], attn_bias=torch.randn(7, 7))
