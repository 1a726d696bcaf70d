"""A recorded run of steps. It holds no tensor and no batch size, so it can key a cache."""

import json
from typing import Any, NamedTuple

import torch

from prenorm.kernels.cpu.native.records import FLOAT32, IDENTITY
from prenorm.runtime import internals

Shape = tuple[int | str, ...]
"""A name stands for a size that changes from call to call: see `program.Sizes`."""

PACKED: Shape = ("real",)
PADDED: Shape = ("batch", "length")
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int64
"""By the kernels' numbers for them."""


class Input(NamedTuple):
    needs_grad: bool


class Columns(NamedTuple):
    """Inputs: x. A view of some of its columns."""

    start: int


class Dense(NamedTuple):
    """Inputs: x, weight, bias, seed, residual. residual + dropout(activation(x weight^T + bias)).

    Each step is optional, the product too.
    """

    operands: int = FLOAT32
    activation: int = IDENTITY
    gated: bool = False
    dropout_p: float = 0.0
    packed: bool = False
    """Whether the weight and the bias are those of a `PackedLinear`."""


class Multiply(NamedTuple):
    """Inputs: x, y. Element by element."""


class Normalize(NamedTuple):
    """Inputs: x, weight, bias."""

    kind: int
    size: int
    eps: float


class Turn(NamedTuple):
    """Inputs: x, and the table of a rotary part."""

    head_size: int
    interleaved: bool


class Regroup(NamedTuple):
    """Inputs: x. Packs it, or unpacks it, as the node's shape says."""


class Attend(NamedTuple):
    """Inputs: q, k, v, mask, bias, position bias, seed."""

    heads: int
    group: int
    scale: float
    before: int
    after: int
    dropout_p: float
    all_real: bool
    """Whether there is no padding."""
    operands: int


class Show(NamedTuple):
    """Inputs: an `Attend` node, and the numbers of the chosen heads and rows. Its maps."""

    chosen: int
    average: bool


class Node(NamedTuple):
    """One step, and the tensor that it makes."""

    kind: str
    """The name of the class of `options`, as tuples of different classes can compare equal."""
    options: Any
    inputs: tuple[int | None, ...]
    """Their places in the graph."""
    shape: Shape
    dtype: int


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


_KINDS = {
    kind.__name__: kind
    for kind in (Input, Columns, Dense, Multiply, Normalize, Turn, Regroup, Attend, Show)
}


def to_text(graph: Graph) -> str:
    """For a compiled graph, whose operators take no Python objects."""
    return _dump(_plain(graph))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(entry) for entry in value]
    return value if value is None or isinstance(value, str) else internals.specialized(value)


@internals.constant_when_compiled
def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def from_text(text: str) -> Graph:
    nodes, outputs = json.loads(text)
    return Graph(
        tuple(
            Node(kind, _KINDS[kind](*options), tuple(inputs), tuple(shape), dtype)
            for kind, options, inputs, shape, dtype in nodes
        ),
        tuple(outputs),
    )
