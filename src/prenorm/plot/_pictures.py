"""The matplotlib pictures. Each takes `ax`, returns the figure and never calls `show`."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray
from PIL.Image import Image

from ._frame import Rows, find_frame
from ._image import find_patches, read_image
from ._inputs import (
    Array,
    Floats,
    Maps,
    as_floats,
    check_index,
    name_heads,
    read_layers,
    read_map,
    read_mask,
)
from ._text import visible_lines
from ._ticks import LITERAL, label_axis


def heatmap(
    weights: Array,
    tokens: Sequence[str] | None = None,
    *,
    padding_mask: Array | None = None,
    rows: Rows | None = None,
    ax: Axes | None = None,
    title: str | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    colorbar: bool = True,
) -> Figure:
    """Draw one map, with queries down and keys across.

    Args:
        weights: (rows, T), or (T,) for one row.
        tokens: a label for every position, or for every real one. By default, the positions.
        padding_mask: (T,), True at padding. Without it, padding is read from the zeros.
        rows: for a partial map, its queries' positions (as given to `Select`) or their labels.
        vmax: the top of the colour scale. By default, the largest weight.
    """
    tensor = read_map(weights)
    frame = find_frame([tensor[None]], tokens, read_mask(padding_mask, (tensor.shape[1],)), rows)
    if ax is None:
        width, height = (min(0.2 * len(cells), 7.5) for cells in (frame.columns, frame.rows))
        size = max(width, 2) + 2.2, max(height, 0.7) + 1.5
        _, ax = plt.subplots(figsize=size, layout="constrained")
    image = _paint(ax, frame.crop(tensor), cmap, vmax, aspect="auto")
    label_axis(ax.xaxis, frame.column_labels, points=8)
    label_axis(ax.yaxis, frame.row_labels, points=8)
    ax.tick_params(axis="x", labelrotation=90)
    ax.set(xlabel="key", ylabel="query")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, pad=0.02).ax.tick_params(labelsize=8)
    return _finish(ax, title)


def grid(
    maps: Maps,
    tokens: Sequence[str] | None = None,
    *,
    sequence: int = 0,
    padding_mask: Array | None = None,
    rows: Rows | None = None,
    heads: Sequence[int | str] | None = None,
    ax: Axes | Sequence[Axes] | NDArray[Any] | None = None,
    title: str | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
) -> Figure:
    """Draw one sequence's maps, with layers down and heads across.

    Args:
        maps: an encoder's list, with (B, H, rows, T) or None for each layer; or one such tensor.
        tokens, rows: as for `heatmap`.
        sequence: which of the batch to draw.
        padding_mask: (B, T), as given to the encoder.
        heads: what to call the heads, such as the list given to `Select`.
        ax: one Axes for each panel, layer by layer.
        vmax: the top of a shared colour scale. By default each panel is scaled to its own peak.
    """
    layers, mask = read_layers(maps, sequence, padding_mask)
    frame = find_frame([*layers.values()], tokens, mask, rows)
    names = name_heads(heads, layers)
    panels = _panels(ax, len(layers), len(names), flat=len(frame.rows) < len(frame.columns) / 2)
    for row, (number, layer) in zip(panels, layers.items(), strict=True):
        for panel, values in zip(row, frame.crop(layer), strict=False):
            image = _paint(panel, values, cmap, vmax, aspect="auto")
            panel.set(xticks=[], yticks=[])
        for panel in row[len(layer) :]:
            panel.set_axis_off()
        row[0].set_ylabel(f"layer {number}", fontsize=9)
        label_axis(row[0].yaxis, frame.row_labels, points=7)
    for top, bottom, name in zip(panels[0], panels[-1], names, strict=True):
        top.set_title(f"head {name}", fontsize=9, **LITERAL)
        label_axis(bottom.xaxis, frame.column_labels, points=7)
        bottom.tick_params(axis="x", labelrotation=90)
    parent = panels[0, 0].figure
    if vmax is not None:
        parent.colorbar(image, ax=panels, pad=0.02, aspect=40).ax.tick_params(labelsize=8)
    if title is not None:
        parent.suptitle(visible_lines(title), **LITERAL)
    return _finish(panels[0, 0])


def overlay(
    weights: Array,
    image: Image | Array,
    *,
    patches: tuple[int, int] | None = None,
    leading_tokens: int = 1,
    row: int = 0,
    ax: Axes | None = None,
    title: str | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    alpha: float = 0.6,
) -> Figure:
    """Draw what one query attends to over the image that the patches were cut from.

    Args:
        weights: (T,), or (rows, T) of which `row` is drawn.
        image: a PIL image, or pixels with their channels first, last or absent.
        patches: the grid as (rows, columns). By default, the one that fits the image.
        leading_tokens: how many tokens (class, registers) stand before the patches.
        alpha: the opacity of the map.
    """
    tensor, pixels = read_map(weights), read_image(image)
    height, width = pixels.shape[:2]
    shape = find_patches(tensor.shape[1], leading_tokens, patches, height, width)
    values = as_floats(tensor[check_index(row, len(tensor), "row"), leading_tokens:])
    if ax is None:
        inches = 5 / max(height, width)
        size = max(width * inches, 1), max(height * inches, 1)
        _, ax = plt.subplots(figsize=size, layout="constrained")
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    ax.imshow(pixels, origin="upper", extent=extent)
    _paint(ax, values.reshape(shape), cmap, vmax, extent=extent, alpha=alpha)
    ax.set_axis_off()
    return _finish(ax, title)


def _paint(
    ax: Axes, values: Floats, cmap: str | Colormap | None, vmax: float | None, **options: Any
) -> AxesImage:
    finite = values[np.isfinite(values)]
    signed = bool((finite < 0).any())  # a gradient, or a difference of maps
    if vmax is None:
        vmax = float(np.abs(finite).max(initial=0)) or 1.0
    colours = plt.get_cmap(cmap or ("RdBu_r" if signed else "viridis"))
    # "none" keeps cells sharp in SVG and PDF, but would drop those narrower than a pixel.
    fits = values.shape[0] <= ax.bbox.height and values.shape[1] <= ax.bbox.width
    ax.grid(False)
    return ax.imshow(
        values,
        cmap=colours.with_extremes(bad="magenta"),
        vmin=-vmax if signed else 0,
        vmax=vmax,
        origin="upper",
        interpolation="none" if fits else "antialiased",
        **options,
    )


def _panels(ax: object, layers: int, heads: int, flat: bool) -> NDArray[Any]:
    """A (layers, heads) array of Axes: the caller's, or those of a new figure."""
    if ax is None:
        inches = min(max(10 / max(layers, heads), 1.2), 2.5)
        size = heads * inches + 1, layers * (0.7 if flat else inches) + 1
        _, ax = plt.subplots(layers, heads, figsize=size, layout="constrained")
    panels = np.asarray(ax, dtype=object)
    if panels.size != layers * heads or (panels.ndim > 1 and panels.shape != (layers, heads)):
        raise ValueError(
            f"ax must hold {layers} x {heads} Axes (layers x heads), got shape {panels.shape}"
        )
    return panels.reshape(layers, heads)


def _finish(ax: Axes, title: str | None = None) -> Figure:
    if title is not None:
        ax.set_title(visible_lines(title), **LITERAL)
    figure = ax.figure.figure  # past a subfigure, which cannot be saved
    assert isinstance(figure, Figure)
    return figure
