"""The interactive view: packs maps into a page that needs nothing but itself."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template

import numpy as np

from ._frame import Rows, find_frame
from ._inputs import Array, Floats, Maps, name_heads, read_layers

MAX_WEIGHTS = 2**24  # a page of 23 MB


@dataclass(frozen=True)
class Page:
    """An interactive view. A notebook shows it; `save` writes it as one file."""

    fragment: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.fragment

    def save(self, path: str | PathLike[str]) -> None:
        document = Template(_asset("page.html")).substitute(view=self.fragment)
        Path(path).write_text(document, encoding="utf-8")


def html(
    maps: Maps,
    tokens: Sequence[str] | None = None,
    *,
    sequence: int = 0,
    padding_mask: Array | None = None,
    rows: Rows | None = None,
    heads: Sequence[int | str] | None = None,
) -> Page:
    """An interactive view of one sequence: pick a layer and a head, then point at a token.

    Args:
        maps: an encoder's list, with (B, H, rows, T) or None for each layer; or one such tensor.
        tokens: a label for every position, or for every real one. By default, the positions.
        sequence: which of the batch to show.
        padding_mask: (B, T), as given to the encoder. Without it, padding is read from the zeros.
        rows: for partial maps, their queries' positions (as given to `Select`) or their labels.
        heads: what to call the heads, such as the list given to `Select`.
    """
    layers, mask = read_layers(maps, sequence, padding_mask)
    count = sum(len(layer) for layer in layers.values())
    if mask is None:
        # Finding the padding reads every map. One diagonal shows that at least this much is real.
        real = int(layers[min(layers)][0].diagonal().count_nonzero())
        _check_size(count, real, real)
    frame = find_frame([*layers.values()], tokens, mask, rows)
    _check_size(count, len(frame.rows), len(frame.columns))
    data = {
        "keys": frame.column_labels,
        "queries": None if frame.row_labels == frame.column_labels else frame.row_labels,
        "heads": name_heads(heads, layers),
        "layers": [_encode(number, frame.crop(layer)) for number, layer in layers.items()],
    }
    view = Template(_asset("view.html")).substitute(
        style=_asset("view.css"),
        script=_asset("view.js"),
        # With no "<" left in the data, no token can close its element or open a comment.
        data=json.dumps(data).replace("<", "\\u003c"),
    )
    return Page(view)


def _check_size(maps: int, rows: int, columns: int) -> None:
    if maps * rows * columns > MAX_WEIGHTS:
        raise ValueError(
            f"{maps} maps of {rows} x {columns} are {maps * rows * columns:,} weights, and a page"
            f" holds {MAX_WEIGHTS:,}. Ask for fewer: need_weights=Select(layers=, heads=, rows=)"
        )


def _encode(number: int, values: Floats) -> dict[str, object]:
    """(H, rows, T) at a byte a weight: weight = its row's peak * (byte / 255) ** 2.

    The square spends the levels on small weights, which most are. A row that is not finite is
    carried by its peak.
    """
    if (values < 0).any():
        raise ValueError(
            f"html shows weights of 0 and up, but layer {number} holds {np.nanmin(values):.3g}."
            " Clamp it, or use heatmap or grid, which draw signed maps"
        )
    peaks = values.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        levels = np.nan_to_num(np.rint(255 * np.sqrt(values / peaks)))
    return {
        "number": number,
        "heads": len(values),
        "peaks": base64.b64encode(peaks.astype("<f4").tobytes()).decode(),
        "levels": base64.b64encode(levels.astype(np.uint8).tobytes()).decode(),
    }


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
