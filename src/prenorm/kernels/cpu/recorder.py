"""Collects the steps of a call as a graph, and runs it when a result is needed as a tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from prenorm.kernels.backend import ByLength
from prenorm.kernels.cpu import hardware
from prenorm.kernels.cpu.graph import DTYPES, Columns, Graph, Input, Node, Regroup, Shape
from prenorm.kernels.cpu.operators import run_graph
from prenorm.kernels.cpu.program import Sizes
from prenorm.runtime import internals

FLOATS = DTYPES[: 3 if hardware.TARGET and hardware.TARGET.has_float16 else 2]
"""The dtypes that the kernels read and write."""
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def is_plain(x: Tensor) -> bool:
    """Whether the kernels can read it at its address."""
    dense = x.layout == torch.strided and not x.is_nested
    return type(x) in internals.PLAIN_TENSORS and x.is_cpu and dense and x.dtype in FLOATS


class Promise:
    """A matrix with a row for each token, which may not have been computed yet."""

    def __init__(self, backend: Any, lead: Shape, width: int, dtype: torch.dtype) -> None:
        self.backend, self.lead, self.width, self.dtype = backend, lead, width, dtype
        self.heads: int | None = None
        """If it stands for (..., heads, d)."""
        self.tensor: Tensor | None = None
        self.node: int | None = None
        """Its place in the graph that is being recorded."""
        self.view_of: tuple[Promise, int] | None = None
        """If it is some columns of another: that one, and the first of them."""
        self.rough = False
        """Whether a snapshot's linear layer made it in low precision."""

    def like(self, lead: Shape | None = None, dtype: torch.dtype | None = None) -> "Promise":
        result = Promise(self.backend, lead or self.lead, self.width, dtype or self.dtype)
        result.heads = self.heads
        return result

    def has_shape_of(self, other: "Promise") -> bool:
        return (self.lead, self.width, self.heads) == (other.lead, other.width, other.heads)

    def __add__(self, branch: Any) -> Any:
        return self.backend.add(self, branch)

    def __radd__(self, x: Tensor) -> Any:
        return self.backend.stream(x + self.backend.materialize(self))


class Run(NamedTuple):
    graph: Graph
    inputs: list[Tensor]
    remade: dict[int, ByLength]
    outputs: list[Tensor]


class Recorder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.nodes: list[Node] = []
        self.inputs: list[Tensor] = []
        self.promises: list[Promise] = []
        """All that have a node."""
        self.live: list[Promise] = []
        """Those of them that may still be read."""
        self.maps: list[Promise] = []
        self.remade: dict[int, ByLength] = {}
        self.history: list[Run] | None = None
        """If it is a list, what has run is kept in it, for `replay`."""
        self.latest_table: tuple[Tensor, ByLength] | None = None
        """What the back end's `by_length` last returned, and was given."""

    def input(self, tensor: Tensor | None, shape: Shape | None = None) -> int | None:
        if tensor is None:
            return None
        options = Input(tensor.requires_grad and torch.is_grad_enabled())
        shape = tuple(tensor.shape) if shape is None else shape
        self.inputs.append(tensor)
        self.nodes.append(Node("Input", options, (), shape, CODES[tensor.dtype]))
        return len(self.nodes) - 1

    def input_by_length(
        self, table: ByLength, shape: Shape | None = None, made: Tensor | None = None
    ) -> int | None:
        """An input that a replay makes anew. `made` is this call's, if it exists already."""
        self.remade[len(self.inputs)] = table
        return self.input(table.make(self.sizes.length) if made is None else made, shape)

    def seed(self) -> int | None:
        """One draw from torch's generator, which `manual_seed` and checkpointing control."""
        return self.input(torch.randint(1 << 62, (1,), device="cpu"))

    def use(self, x: Promise) -> int | None:
        """The node that stands for x."""
        if x.node is None:
            if x.view_of is not None:
                whole, start = x.view_of
                self._append(x, Columns(start), (self.use(whole),), (*x.lead, x.width))
            else:
                assert x.tensor is not None, "this value was read after its block had added it"
                x.node = self.input(x.tensor, (*x.lead, x.width))
                self.promises.append(x)
        return x.node

    def record(self, result: Promise, options: Any, *inputs: int | None) -> Promise:
        self._append(result, options, inputs, (*result.lead, result.width))
        self.live.append(result)
        return result

    def regroup(self, x: Promise, lead: Shape) -> Promise:
        """x, packed or unpacked."""
        return x if x.lead == lead else self.record(x.like(lead), Regroup(), self.use(x))

    def record_maps(self, maps: Promise, options: Any, *inputs: int | None) -> Promise:
        self._append(maps, options, inputs, (*maps.lead, "length"))
        self.maps.append(maps)
        return maps

    def _append(
        self, x: Promise, options: Any, inputs: tuple[int | None, ...], shape: Shape
    ) -> None:
        x.node = len(self.nodes)
        self.nodes.append(Node(type(options).__name__, options, inputs, shape, CODES[x.dtype]))
        self.promises.append(x)

    def last_step(self, x: Promise) -> Node | None:
        """The node of x, if it is the latest step, so that another may still be fused into it."""
        if x.node is None or not self.live or self.live[-1] is not x:
            return None
        return self.nodes[x.node]

    def supersede(self, result: Promise, options: Any, *inputs: int | None) -> Promise:
        """Record a step that does the latest one's work too. That one runs only if it is read."""
        self.live.pop()
        return self.record(result, options, *inputs)

    def keep_only(self, x: Promise) -> None:
        """Declare that nothing else that has been recorded is read again, but for maps."""
        self.live = [x] if x.tensor is None else []

    def run(self) -> None:
        if outputs := self.live + self.maps:
            graph = Graph(tuple(self.nodes), tuple([x.node for x in outputs]))  # type: ignore[misc]
            results = list(run_graph(graph, self.inputs, self.sizes)[: len(outputs)])
            for promise, tensor in zip(outputs, results, strict=True):
                promise.tensor = tensor
            if self.history is not None:
                self.history.append(Run(graph, self.inputs, self.remade, results))
        for promise in self.promises:
            promise.node = None
        self.nodes, self.inputs, self.promises, self.live, self.maps = [], [], [], [], []
        self.remade = {}
