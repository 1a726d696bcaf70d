"""The matplotlib pictures: what they draw, what they crop and what they refuse."""

import sys
from itertools import pairwise
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from prenorm import plot

plt.switch_backend("agg")
WORDS = list("abcde")


@pytest.fixture(autouse=True)
def seed_and_close():
    torch.manual_seed(0)
    yield
    plt.close("all")


def attention(*shape, hidden=None):
    scores = torch.randn(shape)
    return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)


def drawn(ax):
    return np.asarray(ax.images[-1].get_array())


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


@pytest.mark.parametrize("real", [[0, 1, 2], [2, 3, 4], [0, 2, 3]], ids=["right", "left", "holes"])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_padding_is_cropped_with_or_without_a_mask(real, skip_padding):
    mask = torch.tensor([i not in real for i in range(5)])
    weights = attention(5, 5, hidden=mask)
    if skip_padding:
        weights[mask] = 0
    words = [WORDS[i] for i in real]
    for tokens, given in [(WORDS, None), (words, None), (WORDS, mask), (words, mask)]:
        ax = plot.heatmap(weights, tokens, padding_mask=given, colorbar=False).axes[0]
        assert_array_equal(drawn(ax), weights[real][:, real])
        assert labels(ax.xaxis) == labels(ax.yaxis) == words
    assert labels(plot.heatmap(weights).axes[0].xaxis) == [str(i) for i in real]


@pytest.mark.parametrize("kind", ["causal", "window"])
def test_causal_and_windowed_zeros_are_not_padding(kind):
    offset = torch.arange(5) - torch.arange(5)[:, None]
    weights = attention(5, 5, hidden=offset > 0 if kind == "causal" else offset.abs() > 1)
    for part in (weights, weights[:2]):
        assert_array_equal(drawn(plot.heatmap(part, WORDS).axes[0]), part)
    with pytest.raises(ValueError, match=r"4 tokens for 5 positions.*padding_mask"):
        plot.heatmap(weights[:2], WORDS[:4])


def test_a_real_token_that_no_query_sees_is_kept():
    previous = (torch.arange(5) - 1).clamp(min=0)
    sharp = (200 * torch.eye(5)[previous]).softmax(-1)  # nothing comes after the last token
    assert not sharp[:, -1].any()
    assert_array_equal(drawn(plot.heatmap(sharp, WORDS).axes[0]), sharp)

    padded = attention(5, 5, hidden=torch.tensor([False, True, False, False, True]))
    padded[4] = 0
    for tokens in (WORDS, WORDS[:4]):
        assert labels(plot.heatmap(padded, tokens).axes[0].xaxis) == WORDS[:4]


def test_a_mask_overrules_the_zeros():
    weights = torch.tensor([[1.0, 0.0], [1.0, 0.0]])
    figure = plot.heatmap(weights, padding_mask=torch.tensor([False, False]))
    assert_array_equal(drawn(figure.axes[0]), weights)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(None, ["row 0", "row 1"]), (["x", "y"], ["x", "y"]), ([2, -5], ["c", "a"]), ([1, 4], ["b"])],
)
def test_partial_rows_have_their_own_labels(rows, expected):
    weights = attention(2, 5, hidden=torch.arange(5) > 2)
    ax = plot.heatmap(weights, WORDS[:3], rows=rows).axes[0]
    assert (labels(ax.xaxis), labels(ax.yaxis)) == (WORDS[:3], expected)
    assert_array_equal(drawn(ax), weights[: len(expected), :3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_dtype_with_grad(dtype):
    weights = attention(3, 3).to(dtype).requires_grad_()
    assert_array_equal(drawn(plot.heatmap(weights).axes[0]), weights.detach().float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_maps_on_a_gpu():
    mask = torch.tensor([[False, False, True]])
    maps = attention(1, 1, 3, 3, hidden=mask)
    for given in (None, mask.cuda()):
        figure = plot.grid([maps.cuda()], padding_mask=given)
        assert_array_equal(drawn(figure.axes[0]), maps[0, 0, :2, :2])


def test_the_colour_scale_ignores_nan_and_centres_signed_maps():
    assert plot.heatmap(np.array([0.2, np.nan, 0.5])).axes[0].images[0].get_clim() == (0, 0.5)
    assert plot.heatmap(np.array([-2.0, 1.0])).axes[0].images[0].get_clim() == (-2, 2)


def test_draws_on_the_given_axes_and_returns_a_figure_that_saves():
    figure = plt.figure()
    left, right = figure.subfigures(1, 2)
    ax, panels = left.subplots(), right.subplots(1, 2)
    assert plot.heatmap(attention(3, 3), ax=ax) is figure
    assert plot.grid(attention(1, 2, 3, 3), ax=panels) is figure
    assert [len(each.images) for each in (ax, *panels)] == [1, 1, 1]
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    ("kind", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_labels_are_literal_in_every_format(tmp_path, kind, magic):
    # As mathematics, the second token and the title would not parse.
    tokens, path = ["$x$", r"$\nope$", r"\$", "<s>", "\n"], tmp_path / f"map.{kind}"
    with plt.rc_context({"svg.fonttype": "none"}):
        plot.heatmap(attention(5, 5), tokens, title="$^$").savefig(path)
    assert path.read_bytes().startswith(magic)
    if kind == "svg":
        for text in ["$x$", r"$\nope$", r"\$", "&lt;s&gt;", r"\n"]:
            assert path.read_text().count(f">{text}</text>") == 2


@pytest.mark.parametrize("kind", ["svg", "pdf", "png"])
def test_what_no_font_draws_is_spelled_out_wherever_it_stands(tmp_path, kind):
    odd, spelled = "\0\ud800\ufffe\uffff", r"\x00\ud800\ufffe\uffff"
    title, tokens, path = f"title\n{odd}", list(odd), tmp_path / f"map.{kind}"
    labelled = {"title", spelled, r"\x00", r"\ud800", r"\ufffe", r"\uffff"}
    for figure, expected in [
        (plot.heatmap(attention(4, 4), tokens, title=title), labelled),
        (plot.heatmap(attention(4, 4), rows=tokens, title=title), labelled),
        (plot.grid(attention(1, 1, 4, 4), heads=[odd], title=title), {spelled, f"head {spelled}"}),
        (plot.overlay(attention(5), np.zeros((4, 4)), title=title), {"title", spelled}),
    ]:
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(path)
        texts = (text.get_text().split("\n") for text in figure.findobj(plt.Text))
        assert expected <= {line for lines in texts for line in lines}
        if kind == "svg":
            assert expected <= set(ElementTree.parse(path).getroot().itertext())


def test_512_labels_thin_out_and_come_back_on_zoom():
    tokens = [f"${i}$" for i in range(512)]
    figure = plot.heatmap(attention(512, 512), tokens)
    figure.draw_without_rendering()
    ax = figure.axes[0]
    for axis in (ax.xaxis, ax.yaxis):
        boxes = [label.get_window_extent() for label in axis.get_ticklabels()]
        assert len(boxes) > 30
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))
        assert labels(axis) == [tokens[i] for i in axis.get_ticklocs()]
    ax.set_xlim(99.5, 109.5)
    assert labels(ax.xaxis) == tokens[100:110]


def test_grid_keeps_layer_numbers_and_crops_the_chosen_sequence():
    mask = torch.tensor([[False] * 5, [True, False, False, False, True]])
    first, second = attention(2, 2, 2, 5, 5, hidden=mask[:, None, None])
    for given in (None, mask):
        maps = [None, first, None, second]
        axes = plot.grid(maps, WORDS, sequence=1, padding_mask=given, heads=[7, 3]).axes
        assert [ax.get_ylabel() for ax in axes] == ["layer 1", "", "layer 3", ""]
        assert [ax.get_title() for ax in axes] == ["head 7", "head 3", "", ""]
        assert labels(axes[0].yaxis) == labels(axes[3].xaxis) == ["b", "c", "d"]
        assert_array_equal(
            [drawn(ax) for ax in axes], torch.cat([first[1], second[1]])[:, 1:4, 1:4]
        )


def test_grid_takes_layers_of_unequal_heads_and_a_shared_scale():
    axes = plot.grid([attention(1, 2, 1, 5), attention(1, 1, 1, 5)], vmax=1).axes
    assert [ax.images[0].get_clim() for ax in axes[:3]] == [(0, 1)] * 3
    assert not axes[3].axison


@pytest.mark.parametrize("leading", [0, 1, 5])
@pytest.mark.parametrize(
    ("size", "patches", "shape"),
    [((20, 30), None, (2, 3)), ((20, 30), (3, 2), (3, 2)), ((20, 30), None, (3, 3))],
)
def test_overlay_skips_the_leading_tokens(leading, size, patches, shape):
    weights = attention(2, leading + shape[0] * shape[1])
    ax = plot.overlay(weights, np.zeros(size), patches=patches, leading_tokens=leading, row=1).axes[
        0
    ]
    assert_array_equal(drawn(ax), weights[1, leading:].reshape(shape))
    assert [list(image.get_extent()) for image in ax.images] == [[-0.5, 29.5, 19.5, -0.5]] * 2


def test_overlay_reads_every_kind_of_image():
    pixels = np.linspace(0, 255, 8 * 8 * 3).astype(np.uint8).reshape(8, 8, 3)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for image in (pixels, Image.fromarray(pixels), tensor, tensor / 255, tensor / 127.5 - 1):
        shown = plot.overlay(attention(5), image).axes[0].images[0].get_array()
        assert_allclose(shown, pixels / 255, atol=1e-6)


MAP, MAPS, IMAGE = torch.eye(5), torch.ones(2, 3, 5, 5), np.zeros((9, 16))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.heatmap(MAPS), ValueError, r"\(2, 3, 5, 5\).*weights\[sequence, head\]"),
        (lambda: plot.heatmap(MAP, WORDS[:2]), ValueError, "2 tokens for 5 positions"),
        (lambda: plot.heatmap(MAP, "abcde"), TypeError, "one string"),
        (lambda: plot.heatmap(MAP * 0), ValueError, "all 5 positions are padding"),
        (lambda: plot.heatmap(MAP, rows=[0]), ValueError, "1 entries in rows.*5 rows"),
        (lambda: plot.heatmap(MAP[0], rows=[5]), IndexError, "row 5.*-5 to 4"),
        (lambda: plot.heatmap(MAP, padding_mask=MAP[0]), TypeError, "attention_mask == 0"),
        (lambda: plot.grid(MAPS, padding_mask=MAP[:1] > 0), ValueError, r"\(2, 5\), got \(1, 5\)"),
        (lambda: plot.grid(None), TypeError, "need_weights"),
        (lambda: plot.grid([None, None]), ValueError, "no map in its 2 layers"),
        (lambda: plot.grid([None, MAP]), ValueError, r"maps\[1\].*\(5, 5\)"),
        (lambda: plot.grid([MAPS, MAPS[:1]]), ValueError, r"\(1, 3, 5, 5\).*\(2, 3, 5, 5\)"),
        (lambda: plot.grid(MAPS, sequence=2), IndexError, "sequence 2.*-2 to 1"),
        (lambda: plot.grid(MAPS, heads=[0]), ValueError, "1 entries in heads.*3 heads"),
        (lambda: plot.grid(MAPS, ax=[]), ValueError, "1 x 3 Axes"),
        (lambda: plot.overlay(MAP, MAPS), ValueError, r"image.*\(2, 3, 5, 5\)"),
        (lambda: plot.overlay(MAP, IMAGE, patches=(2, 3)), ValueError, r"4 patches.*\(2, 3\)"),
        (lambda: plot.overlay(MAP, IMAGE, leading_tokens=5), ValueError, "0 to 4, got 5"),
        (lambda: plot.overlay(torch.ones(201), IMAGE), ValueError, "200 patches.*leading_tokens"),
        (lambda: plot.overlay(torch.ones(145), IMAGE), ValueError, r"\(9, 16\) or \(12, 12\)"),
    ],
)
def test_bad_input_names_the_numbers_and_leaves_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert plt.get_fignums() == []


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "prenorm\[plot\]"'):
        plot.heatmap(MAP)
