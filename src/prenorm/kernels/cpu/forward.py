"""Turns a graph into the steps of its forward pass."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from prenorm.kernels.cpu import graph as nodes
from prenorm.kernels.cpu.graph import DTYPES, PACKED, Graph, Node, Shape
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.native.records import FAR, FLOAT32, IDENTITY, Epilogue, Matrix, Planes
from prenorm.kernels.cpu.program import Buffer, buffers_in, columns_of, size


def tokens(lead: Shape) -> records.Tokens:
    """The layout of rows of this shape."""
    offsets, indices = (size("offsets"), size("indices")) if lead == PACKED else (0, 0)
    return records.Tokens(size("batch"), size("length"), offsets, indices)


def planes(buffer: Buffer | None) -> Planes:
    """A buffer of (B or 1, H or 1, rows, T)."""
    if buffer is None:
        return Planes()
    itemsize, (sequences, heads, rows, _) = DTYPES[buffer.dtype].itemsize, buffer.shape
    assert isinstance(heads, int)
    length, area = (
        size("length"),
        (size("area") if rows == "length" else size("length") * rows) * itemsize,
    )
    first = Matrix(buffer.address, length, length, length * itemsize, buffer.dtype)
    return Planes(first, 0 if sequences == 1 else area * heads, 0 if heads == 1 else area)


class Forward:
    """Attributes are by the node's place in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.order = _needed(graph)
        """The nodes that lead to an output, but for inputs."""
        self.buffers = {i: Buffer(node.shape, node.dtype) for i, node in enumerate(graph.nodes)}
        for index in _read_in_low_precision(graph, self.order):
            self.buffers[index] = Buffer(graph.nodes[index].shape, records.BFLOAT16)
        self.needs_grad = {i for i, node in self.inputs() if node.options.needs_grad}
        self.records: dict[int, Any] = {}
        """What the backward pass needs to know of each."""
        self.steps: list[Any] = []
        for index in self.order:
            node = graph.nodes[index]
            if self.needs_grad.intersection(node.inputs):
                self.needs_grad.add(index)
            if node.kind != "Columns":
                self.records[index] = _LOWER[node.kind](self, index, node)
                self.steps.append(self.records[index])

    def inputs(self) -> list[tuple[int, Node]]:
        return [(i, node) for i, node in enumerate(self.graph.nodes) if node.kind == "Input"]

    def matrix(self, index: int | None) -> Matrix:
        if index is None:
            return Matrix()
        node = self.graph.nodes[index]
        if node.kind == "Columns":
            return columns_of(self.matrix(node.inputs[0]), node.options.start, size(node.shape[-1]))
        return self.buffers[index].matrix()

    def address(self, index: int | None) -> Any:
        return 0 if index is None else self.buffers[index].address

    def _dense(self, index: int, node: Node) -> Any:
        (x, weight, bias, seed, residual), options = node.inputs, node.options
        epilogue = Epilogue(
            self.matrix(index),
            bias=self.matrix(bias),
            activation=options.activation,
            dropout=records.Dropout(self.address(seed), options.dropout_p),
            residual=self.matrix(residual),
        )
        rough = options.packed and options.operands != FLOAT32
        if rough and options.activation == records.GELU:
            epilogue = epilogue._replace(activation=records.ROUGH_GELU)
        source = self.matrix(x)
        if options.gated:
            half = source.columns // 2
            source, factor = columns_of(source, 0, half), columns_of(source, half, half)
            return records.Pointwise(source, epilogue._replace(factor=factor))
        if weight is None:
            return records.Pointwise(source, epilogue)
        if options.activation != IDENTITY and index in self.needs_grad:
            dtype = records.BFLOAT16 if options.operands == records.BFLOAT16 else FLOAT32
            epilogue = epilogue._replace(preactivation=Buffer(node.shape, dtype).matrix())
        matrix, operands = self.matrix(weight), options.operands
        whole_lanes = matrix.columns * DTYPES[matrix.dtype].itemsize % 4 == 0
        if options.packed or (matrix.dtype == operands and whole_lanes):
            return records.Linear(source, matrix, epilogue, operands, options.packed)
        if operands == records.BFLOAT16:
            source = rounded(source, node.shape[:-1], self.steps)
        return records.Product(source, matrix, epilogue, operands, b_transposed=True)

    def _multiply(self, index: int, node: Node) -> records.Pointwise:
        x, y = map(self.matrix, node.inputs)
        return records.Pointwise(x, Epilogue(self.matrix(index), factor=y))

    def _normalize(self, index: int, node: Node) -> records.Norm:
        x, weight, bias = map(self.matrix, node.inputs)
        kind, width, eps = node.options
        return records.Norm(x, self.matrix(index), weight, bias, width, kind, eps)

    def _turn(self, index: int, node: Node) -> records.Rotary:
        (x, table), (head_size, interleaved) = map(self.matrix, node.inputs), node.options
        return records.Rotary(
            x,
            self.matrix(index),
            table,
            tokens(node.shape[:-1]),
            head_size,
            interleaved,
            direction=1.0,
        )

    def _regroup(self, index: int, node: Node) -> records.Regroup:
        x, out, unpack = self.matrix(node.inputs[0]), self.matrix(index), node.shape[:-1] != PACKED
        return records.Regroup(out if unpack else x, x if unpack else out, tokens(PACKED), unpack)

    def _attend(self, index: int, node: Node) -> records.Attention:
        (q, k, v, mask, bias, position_bias, seed), options = node.inputs, node.options
        assert k is not None
        lead, out = node.shape[:-1], self.matrix(index)
        shown = any(each.kind == "Show" and each.inputs[0] == index for each in self.graph.nodes)
        statistics = Buffer((*lead, 2 * options.heads), FLOAT32).matrix()
        return records.Attention(
            q=self.matrix(q),
            k=self.matrix(k),
            v=self.matrix(v),
            out=out,
            statistics=statistics if shown or index in self.needs_grad else Matrix(),
            queries=tokens(lead),
            keys=tokens(self.graph.nodes[k].shape[:-1]),
            heads=options.heads,
            group=options.group,
            head_size=out.columns // options.heads,
            scale=options.scale,
            before=options.before,
            after=options.after,
            mask=planes(None if mask is None else self.buffers[mask]),
            bias=planes(None if bias is None else self.buffers[bias]),
            position_bias=self.matrix(position_bias),
            dropout=records.Dropout(self.address(seed), options.dropout_p),
            operands=options.operands,
        )

    def _show(self, index: int, node: Node) -> records.AttentionMaps:
        source, heads, rows = node.inputs
        assert source is not None
        options = self.graph.nodes[source].options
        every_pair = options.all_real and options.before == options.after == FAR
        zeroed = node.options.average or not every_pair
        sparse = self.graph.nodes[source].shape[:-1] == PACKED
        self.buffers[index] = Buffer(node.shape, node.dtype, zeroed, sparse)
        maps = records.Maps(planes(self.buffers[index]), self.address(heads), *node.options)
        count = 0 if rows is None else size(node.shape[2])
        return records.AttentionMaps(self.records[source], maps, self.address(rows), count)


_LOWER = {
    nodes.Dense.__name__: Forward._dense,
    nodes.Multiply.__name__: Forward._multiply,
    nodes.Normalize.__name__: Forward._normalize,
    nodes.Turn.__name__: Forward._turn,
    nodes.Regroup.__name__: Forward._regroup,
    nodes.Attend.__name__: Forward._attend,
    nodes.Show.__name__: Forward._show,
}


def rounded(x: Matrix, lead: Shape, steps: list[Any]) -> Matrix:
    """x in bf16. The product could round it, but would do so again for each block of columns."""
    if x.dtype == records.BFLOAT16:
        return x
    out = Buffer((*lead, x.columns), records.BFLOAT16).matrix()
    steps.append(records.Pointwise(x, Epilogue(out)))
    return out


def _read_in_low_precision(graph: Graph, order: list[int]) -> set[int]:
    """The steps whose result is stored in bf16, as all that read it keep no more digits."""
    exact: set[int | None] = {*graph.outputs}
    for index in reversed(order):
        node, rough = graph.nodes[index], 0  # how many of its first inputs need no more than bf16
        if node.kind in ("Dense", "Attend") and node.options.operands != FLOAT32:
            rough = 1 if node.kind == "Dense" else 3
        elif node.kind == "Show" or (node.kind == "Columns" and index not in exact):
            rough = 1  # maps do not read the attention's output at all
        exact.update(node.inputs[rough:])
    return {i for i in order if i not in exact}


def fuse_norms(steps: Sequence[Any], kept: Collection[Buffer]) -> list[Any]:
    """Each norm joins the linear layer after it, and is stored only if more than that reads it."""
    uses, fused = Counter(buffer for step in steps for buffer in buffers_in(step)), list(steps[:1])
    for norm, step in itertools.pairwise(steps):
        if _feeds(norm, step):
            out = norm.out.address.variable
            private = uses[out] == 2 and out not in kept  # one step writes it, and one reads it
            # A result that is stored in half precision must be read as it was stored.
            if private or norm.out.dtype in (FLOAT32, step.operands):
                inner = norm._replace(out=Matrix()) if private else norm
                fused[-1] = step._replace(x=norm.x, norm=inner)
                continue
        fused.append(step)
    return fused


def look_ahead(steps: Sequence[Any]) -> list[Any]:
    """Tell each linear layer the weight of the next."""
    told, following = [], Matrix()
    for step in reversed(steps):
        if isinstance(step, records.Linear):
            step, following = step._replace(following=following), step.weight
        told.append(step)
    return told[::-1]


def _feeds(norm: Any, linear: Any) -> bool:
    """Whether these are a norm over whole rows and a layer whose jobs can compute it."""
    if not (isinstance(norm, records.Norm) and isinstance(linear, records.Linear)):
        return False
    has_jobs, adds_it = linear.epilogue.out.columns > 0, linear.epilogue.residual == norm.out
    return linear.x == norm.out and norm.size == norm.x.columns and has_jobs and not adds_it


def _needed(graph: Graph) -> list[int]:
    needed, pending = set(), list(graph.outputs)
    while pending:
        index = pending.pop()
        if index not in needed and graph.nodes[index].kind != "Input":
            needed.add(index)
            pending += [each for each in graph.nodes[index].inputs if each is not None]
    return sorted(needed)
