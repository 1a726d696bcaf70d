"""Turns a graph into the steps of its backward pass, by going through its nodes in reverse."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prenorm.kernels.cpu.forward import Forward, planes, rounded
from prenorm.kernels.cpu.graph import PACKED, Node, Shape
from prenorm.kernels.cpu.native import records
from prenorm.kernels.cpu.native.records import FLOAT32, IDENTITY, Epilogue, Matrix, Pointwise
from prenorm.kernels.cpu.program import Buffer, columns_of, size


class Backward:
    """Attributes:
    given: a buffer for the gradient of each output that has one.
    results: by its place in the graph, the buffer with the gradient of each input that gets one.
    """

    def __init__(self, forward: Forward, present: Sequence[bool]) -> None:
        self.forward, self.nodes = forward, forward.graph.nodes
        self.steps: list[Any] = []
        outputs = [i for i, has in zip(forward.graph.outputs, present, strict=True) if has]
        self.given = {i: Buffer(self.nodes[i].shape, self.nodes[i].dtype) for i in outputs}
        self.results: dict[int, Buffer] = {}
        self._grads = dict(self.given)
        self._by_columns: dict[int, tuple[Buffer, dict[int, int]]] = {}
        """For a node that is read in views: their gradients side by side, and where each ends."""
        self._activated: set[int] = set()
        """The nodes whose gradient has been taken back through their epilogue already."""
        self._uses = Counter([*outputs, *(i for n in forward.order for i in self.nodes[n].inputs)])
        shown = {self.nodes[i].inputs[0]: i for i in outputs if self.nodes[i].kind == "Show"}

        for index in reversed(forward.order):
            node, grad = self.nodes[index], self._complete(index)
            if index not in forward.needs_grad:
                continue
            if node.kind == "Attend" and (grad or index in shown):
                self._attend(index, node, grad, shown.get(index))
            elif grad and node.kind in _DERIVE:
                _DERIVE[node.kind](self, index, node, grad)
        for index, _ in forward.inputs():
            if grad := self._complete(index):
                if grad in (*self.given.values(), *self.results.values()):  # each needs its own
                    grad = self._sum(grad, None)
                self.results[index] = grad

    # Collecting gradients

    def _wants(self, index: int | None) -> bool:
        return index in self.forward.needs_grad

    def _sum(self, first: Buffer, second: Buffer | None) -> Buffer:
        total = Buffer(first.shape, first.dtype if second is None else FLOAT32)
        residual = Matrix() if second is None else second.matrix()
        self.steps.append(Pointwise(first.matrix(), Epilogue(total.matrix(), residual=residual)))
        return total

    def _add(self, index: int, grad: Buffer) -> None:
        earlier = self._grads.get(index)
        self._grads[index] = grad if earlier is None else self._sum(earlier, grad)

    def _take(self, index: int | None) -> Matrix:
        """The gradient so far, for a kernel that adds it to its own."""
        earlier = None if index is None else self._grads.pop(index, None)
        return Matrix() if earlier is None else earlier.matrix()

    def _emit(self, make: Any, *targets: int | None, dtype: int | None = None) -> None:
        """Add the step `make(*matrices)`, which writes the gradient of each target."""
        places = [self._place(index, dtype) for index in targets]
        self.steps.append(make(*(matrix for matrix, _ in places)))
        for index, (_, buffer) in zip(targets, places, strict=True):
            if index is not None and buffer is not None:
                self._add(index, buffer)

    def _place(self, index: int | None, dtype: int | None) -> tuple[Matrix, Buffer | None]:
        if index is None or not self._wants(index):
            return Matrix(), None
        node = self.nodes[index]
        if node.kind != "Columns":
            buffer = Buffer(node.shape, node.dtype if dtype is None else dtype)
            return buffer.matrix(), buffer
        whole, start, width = node.inputs[0], node.options.start, size(node.shape[-1])
        assert whole is not None
        buffer, ends = self._by_columns.setdefault(
            whole, (Buffer(self.nodes[whole].shape, FLOAT32), {})
        )
        assert start not in ends, "each view is read once"
        ends[start] = start + width
        return columns_of(buffer.matrix(), start, width), None

    def _complete(self, index: int) -> Buffer | None:
        """The whole gradient of a node, once all that read it have been derived."""
        if index in self._by_columns:
            (buffer, ends), done = self._by_columns.pop(index), 0
            width = size(buffer.shape[-1])
            for start, end in [*sorted(ends.items()), (width, width)]:
                if done < start:  # an absent matrix reads as zeros
                    gap = columns_of(buffer.matrix(), done, start - done)
                    self.steps.append(Pointwise(Matrix(), Epilogue(gap)))
                done = end
            self._add(index, buffer)
        return self._grads.get(index)

    # The derivative of each kind of node

    def _through_epilogue(self, index: int, out: Matrix) -> Epilogue:
        """One that takes the gradient of a `Dense` node back through its dropout and activation."""
        step = self.forward.records[index]
        at = step.x if isinstance(step, Pointwise) else step.epilogue.preactivation
        return Epilogue(
            out,
            activation=step.epilogue.activation,
            slope_at=at if step.epilogue.activation != IDENTITY else Matrix(),
            factor=step.epilogue.factor,
            dropout=step.epilogue.dropout,
        )

    def _dense(self, index: int, node: Node, grad: Buffer) -> None:
        (x, weight, bias, _, residual), options = node.inputs, node.options
        assert x is not None
        if residual is not None and self._wants(residual):
            self._add(residual, grad)
        if options.gated and self._wants(x):
            return self._gated(index, x, grad)
        if (options.activation != IDENTITY or options.dropout_p) and index not in self._activated:
            if not any(map(self._wants, (x, weight, bias))):
                return
            before = Buffer(node.shape, self._narrowest(node))
            self.steps.append(
                Pointwise(grad.matrix(), self._through_epilogue(index, before.matrix()))
            )
            grad = before
        if weight is None:
            if self._wants(x):
                self._add(x, grad)
            return
        step, grad_y = self.forward.records[index], grad.matrix()
        tokens, matrix = step[:2]  # of a `Linear` and a `Product` alike
        if options.operands == records.BFLOAT16:
            grad_y = rounded(grad_y, node.shape[:-1], self.steps)
        if self._wants(bias):
            self._emit(lambda out: records.ColumnSums(grad_y, out), bias)
        if self._wants(weight):
            source = self._recomputed(x, tokens)
            self._emit(
                lambda out: records.Product(
                    grad_y, source, Epilogue(out), step.operands, a_transposed=True
                ),
                weight,
            )
        if self._wants(x):
            earlier = self._take(x)

            def grad_x(out: Matrix) -> records.Product:
                if self._fuses_back(x):
                    self._activated.add(x)
                    return records.Product(
                        grad_y, matrix, self._through_epilogue(x, out), step.operands
                    )
                return records.Product(
                    grad_y, matrix, Epilogue(out, residual=earlier), step.operands
                )

            self._emit(grad_x, x)

    def _recomputed(self, index: int, saved: Matrix) -> Matrix:
        """A norm's or an activation's result again, which is cheaper than memory to keep it in."""
        node, step = self.nodes[index], self.forward.records.get(index)
        out = Buffer(node.shape, saved.dtype).matrix()
        if isinstance(step, records.Norm):
            self.steps.append(step._replace(out=out))
        elif node.kind == "Dense" and node.options.activation and node.inputs[4] is None:
            assert step is not None
            source = step.x if isinstance(step, Pointwise) else step.epilogue.preactivation
            if source == Matrix():  # it has no gradient itself, so nothing was kept
                return saved
            again = step.epilogue._replace(out=out, bias=Matrix(), preactivation=Matrix())
            self.steps.append(Pointwise(source, again))
        else:
            return saved
        return out

    def _narrowest(self, node: Node) -> int:
        """The dtype for a gradient that only a product will read."""
        return records.BFLOAT16 if node.options.operands == records.BFLOAT16 else FLOAT32

    def _fuses_back(self, index: int) -> bool:
        """Whether the product that computes this node's gradient can also undo its epilogue."""
        node = self.nodes[index]
        if node.kind != "Dense" or self._uses[index] > 1:
            return False
        return not node.options.gated and node.inputs[4] is None

    def _gated(self, index: int, x: int, grad: Buffer) -> None:
        step, both = self.forward.records[index], Buffer(self.nodes[x].shape, self.nodes[x].dtype)
        half = step.x.columns
        for_gate, for_value = (columns_of(both.matrix(), start, half) for start in (0, half))
        self.steps.append(Pointwise(grad.matrix(), self._through_epilogue(index, for_gate)))
        swapped = step.epilogue._replace(out=for_value, factor=grad.matrix(), residual=Matrix())
        self.steps.append(Pointwise(step.x, swapped))
        self._add(x, both)

    def _multiply(self, index: int, node: Node, grad: Buffer) -> None:
        for own, other in (node.inputs, node.inputs[::-1]):
            if self._wants(own):
                factor = self.forward.matrix(other)
                self._emit(
                    lambda out, by=factor: Pointwise(grad.matrix(), Epilogue(out, factor=by)), own
                )

    def _normalize(self, index: int, node: Node, grad: Buffer) -> None:
        (x, weight, bias), width = node.inputs, node.options.size
        runs: Shape = ("real_runs" if node.shape[:-1] == PACKED else "padded_runs",)
        affine = self._wants(weight) or self._wants(bias)
        sums = Buffer((*runs, 2 * width), FLOAT32).matrix() if affine else Matrix()
        step, earlier = self.forward.records[index]._replace(out=grad.matrix()), self._take(x)
        self._emit(lambda out: records.NormBackward(step, out, earlier, sums), x)
        for start, target in ((0, weight), (width, bias)):
            if self._wants(target):
                own = columns_of(sums, start, width)
                self._emit(lambda out, own=own: records.ColumnSums(own, out), target)

    def _turn(self, index: int, node: Node, grad: Buffer) -> None:
        step = self.forward.records[index]
        self._emit(
            lambda out: step._replace(x=grad.matrix(), out=out, direction=-1.0), node.inputs[0]
        )

    def _regroup(self, index: int, node: Node, grad: Buffer) -> None:
        step, given = self.forward.records[index], grad.matrix()

        def reverse(out: Matrix) -> records.Regroup:
            padded, packed = (given, out) if step.unpack else (out, given)
            return records.Regroup(padded, packed, step.tokens, not step.unpack)

        self._emit(reverse, node.inputs[0])

    def _attend(self, index: int, node: Node, grad: Buffer | None, shown: int | None) -> None:
        q, k, v, _, bias, position_bias, _ = node.inputs
        heads, grad_maps = node.options.heads, records.Maps()
        if shown is not None:
            grad_maps = self.forward.records[shown].maps._replace(planes=planes(self.given[shown]))
        deltas = records.AttentionDeltas(
            self.forward.records[index],
            Matrix() if grad is None else grad.matrix(),
            grad_maps,
            Buffer((*node.shape[:-1], heads), FLOAT32).matrix(),
        )
        self.steps.append(deltas)
        # A bias gets a gradient for each sequence and head, which autograd sums.
        for_bias, for_table = None, Matrix()
        if bias is not None and self._wants(bias):
            for_bias = Buffer(("batch", heads, "length", "length"), FLOAT32, zeroed=True)
            self._add(bias, for_bias)
        if position_bias is not None and self._wants(position_bias):
            tables = Buffer(("batch", heads, "distances"), FLOAT32, zeroed=True)
            self._add(position_bias, tables)
            for_table = tables.matrix()
        self._emit(
            lambda *grads: records.AttentionBackward(
                deltas, grads[0], grads[1], grads[2], planes(for_bias), for_table
            ),
            *(q, k, v),
            dtype=FLOAT32,  # the kernel adds to them many times
        )


_DERIVE = {
    "Dense": Backward._dense,
    "Multiply": Backward._multiply,
    "Normalize": Backward._normalize,
    "Turn": Backward._turn,
    "Regroup": Backward._regroup,
}
