"""Turns a graph into the steps of its forward pass."""

from typing import Any

from prenorm.kernels.cpu import graph as nodes
from prenorm.kernels.cpu.graph import DTYPES, PACKED, Graph, Node, Shape
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.native.records import FAR, FLOAT32, IDENTITY, Epilogue, Matrix, Planes
from prenorm.kernels.cpu.program import Buffer, columns_of, size


def tokens(lead: Shape) -> records.Tokens:
    """The layout of rows of this shape."""
    offsets, indices = (size("offsets"), size("indices")) if lead == PACKED else (0, 0)
    return records.Tokens(size("batch"), size("length"), offsets, indices)


def planes(buffer: Buffer | None) -> Planes:
    """A buffer of (B or 1, H or 1, T, T)."""
    if buffer is None:
        return Planes()
    itemsize, (sequences, heads, *_) = DTYPES[buffer.dtype].itemsize, buffer.shape
    assert isinstance(heads, int)
    length, area = size("length"), size("area") * itemsize
    first = Matrix(buffer.address, length, length, length * itemsize, buffer.dtype)
    return Planes(first, 0 if sequences == 1 else area * heads, 0 if heads == 1 else area)


class Forward:
    """Attributes are by the node's place in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.order = _needed(graph)
        """The nodes that lead to an output, but for inputs."""
        self.buffers = {i: Buffer(node.shape, node.dtype) for i, node in enumerate(graph.nodes)}
        for index in _only_multiplied_in_bfloat16(graph, self.order):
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
        if options.operands == records.BFLOAT16:
            source = rounded(source, node.shape[:-1], self.steps)
        product = records.Product(source, self.matrix(weight), epilogue, options.operands)
        if not options.packed:
            return product._replace(b_transposed=True)
        if options.operands != records.BYTE:
            return product._replace(b_packed=True)
        lead, vectors = node.shape[:-1], epilogue.bias
        integers = Buffer((*lead, -(-source.columns // 4) * 4), records.BYTE).matrix()
        steps = Buffer((*lead, 1), FLOAT32).matrix()
        self.steps.append(records.Quantize(source, integers, steps))
        below_bias = vectors._replace(address=vectors.address + vectors.stride, rows=2)
        return product._replace(a=integers, b_packed=True, a_scales=steps, b_scales=below_bias)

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
        return records.Attention(
            q=self.matrix(q),
            k=self.matrix(k),
            v=self.matrix(v),
            out=out,
            statistics=Buffer((*lead, 2 * options.heads), FLOAT32).matrix(),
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
        )

    def _show(self, index: int, node: Node) -> records.AttentionMaps:
        source, heads = node.inputs
        assert source is not None
        options = self.graph.nodes[source].options
        every_pair = options.all_real and options.before == options.after == FAR
        zeroed = node.options.average or not every_pair
        sparse = self.graph.nodes[source].shape[:-1] == PACKED
        self.buffers[index] = Buffer(node.shape, node.dtype, zeroed, sparse)
        maps = records.Maps(planes(self.buffers[index]), self.address(heads), *node.options)
        return records.AttentionMaps(self.records[source], maps)


_LOWER = {
    nodes.Dense.__name__: Forward._dense,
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


def _only_multiplied_in_bfloat16(graph: Graph, order: list[int]) -> set[int]:
    """The steps whose result may as well be stored in bf16."""
    multiplied: set[int | None] = set()
    otherwise = {*graph.outputs}
    for node in (graph.nodes[index] for index in order):
        is_product = node.kind == "Dense" and node.options.operands == records.BFLOAT16
        multiplied.update(node.inputs[:is_product])
        otherwise.update(index for index in node.inputs[is_product:] if index is not None)
    return {index for index in order if index in multiplied and index not in otherwise}


def _needed(graph: Graph) -> list[int]:
    needed, pending = set(), list(graph.outputs)
    while pending:
        index = pending.pop()
        if index not in needed and graph.nodes[index].kind != "Input":
            needed.add(index)
            pending += [each for each in graph.nodes[index].inputs if each is not None]
    return sorted(needed)
