"""The caller's words, as text that every format can hold."""

import re

from torch import Tensor

# Control characters, lone surrogates and two non-characters: fonts lack them and XML forbids them.
_UNDRAWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def visible(label: object) -> str:
    """One line, with what cannot be drawn spelled out as in Python."""
    text = str(label.item() if isinstance(label, Tensor) else label)
    return _UNDRAWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def visible_lines(title: object) -> str:
    return "\n".join(map(visible, str(title).split("\n")))
