"""Runs a graph as one operator, for autograd and for `torch.compile` alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prenorm.kernels.cpu.backward import Backward
from prenorm.kernels.cpu.forward import Forward, fuse_norms, look_ahead
from prenorm.kernels.cpu.graph import DTYPES, Graph, from_text, to_text
from prenorm.kernels.cpu.program import Program, Sizes, Slab, buffers_in
from prenorm.kernels.operator import operator, refuse_second_derivative
from prenorm.runtime.internals import has_memory

Grads = Sequence[Tensor | None]


class Plan:
    """The programs of one graph. The forward's results are its outputs, then a slab to save."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._lowered = graph, Forward(graph)
        lowered = self._lowered
        self._inputs = [index for index, _ in lowered.inputs()]
        self.differentiable = [index in lowered.needs_grad for index in graph.outputs]
        given = [lowered.buffers[index] for index in self._inputs]
        results = [lowered.buffers[index] for index in graph.outputs]
        read = {
            b: None
            for step in Backward(lowered, self.differentiable).steps
            for b in buffers_in(step)
        }
        steps = look_ahead(fuse_norms(lowered.steps, kept={*results, *read}))
        written = {buffer for step in steps for buffer in buffers_in(step)}
        self._slab = Slab([b for b in read if b in written and b not in given + results])
        if self._slab.places:
            results.append(self._slab.buffer)
            read[self._slab.buffer] = None
        self.forward = Program(steps, given, results, self._slab)
        self.saved = [i for i, buffer in enumerate(given + results) if buffer in read]
        """Which of the inputs and results the backward pass reads."""
        self._saved_buffers = [buffer for buffer in given + results if buffer in read]
        self._backwards: dict[tuple[bool, ...], tuple[Program, list[int]]] = {}

    def backward(self, grads: Grads) -> tuple[Program, list[int]]:
        """The program for the outputs that have a gradient, and whose gradients come first."""
        present = tuple([grad is not None for grad in grads])
        if present not in self._backwards:
            derived = Backward(self._lowered, present)
            given = [*self._saved_buffers, *derived.given.values()]
            results = list(derived.results.values())
            # The terms of a weight's gradient, where it has several, do not fit in an arena.
            used = {buffer: None for step in derived.steps for buffer in buffers_in(step)}
            results += [b for b in used if not b.grows_with_tokens and b not in given + results]
            program = Program(derived.steps, given, results, self._slab)
            self._backwards[present] = program, [self._inputs.index(i) for i in derived.results]
        return self._backwards[present]

    def run_forward(self, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        return _run(self.forward, inputs, sizes)

    def run_backward(self, saved: Sequence[Tensor], grads: Grads, sizes: Sizes) -> list[Tensor]:
        dtypes = [DTYPES[self.graph.nodes[index].dtype] for index in self.graph.outputs]
        given = [g.to(dtype) for g, dtype in zip(grads, dtypes, strict=True) if g is not None]
        # A hook of `saved_tensors_hooks` may hand back another dtype.
        saved = [x.to(DTYPES[b.dtype]) for x, b in zip(saved, self._saved_buffers, strict=True)]
        return _run(self.backward(grads)[0], [*saved, *given], sizes)


def _run(program: Program, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
    tensors = [x.contiguous() for x in tensors]
    addresses = [x.data_ptr() for x in tensors]
    if 0 in addresses and any(x.numel() and not x.data_ptr() for x in tensors):
        raise RuntimeError("a weight's storage has been freed, as sharding does outside its hooks")
    return program.run(addresses, sizes)


plan_for = functools.lru_cache(maxsize=256)(Plan)


@functools.lru_cache(maxsize=256)
def _plan_from(text: str) -> Plan:
    return plan_for(from_text(text))


def run_graph(graph: Graph, inputs: list[Tensor], sizes: Sizes) -> Sequence[Tensor]:
    """The graph's outputs come first in what is returned."""
    if torch.compiler.is_compiling():
        return cpu_forward(to_text(graph), inputs, *sizes)
    plan = plan_for(graph)
    if not any(plan.differentiable):
        return plan.run_forward(inputs, sizes)
    outputs: Sequence[Tensor] = RunGraph.apply(plan, sizes, *inputs)  # type: ignore[no-untyped-call]
    return outputs


def _gradients(
    plan: Plan, inputs: int, grads: Grads, found: Sequence[Tensor]
) -> list[Tensor | None]:
    """One for each input."""
    by_input = dict(zip(plan.backward(grads)[1], found, strict=False))
    return [by_input.get(index) for index in range(inputs)]


class RunGraph(torch.autograd.Function):
    """Goes around the dispatcher, whose autograd layer costs several times as much."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, sizes: Sizes, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = plan.run_forward(inputs, sizes)
        outputs, tensors = results[: len(plan.differentiable)], [*inputs, *results]
        ctx.plan, ctx.sizes, ctx.inputs = plan, sizes, len(inputs)
        ctx.save_for_backward(*[tensors[index] for index in plan.saved])
        ctx.mark_non_differentiable(
            *[x for x, d in zip(outputs, plan.differentiable, strict=True) if not d]
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        plan, saved = ctx.plan, ctx.saved_tensors
        if torch.compiler.is_compiling() or not all(g is None or has_memory(g) for g in grads):
            found = _through_the_dispatcher(plan, saved, grads, ctx.sizes)
        else:
            found = plan.run_backward(saved, grads, ctx.sizes)
        return None, None, *_gradients(plan, ctx.inputs, grads, found)


# The same as registered operators


def _fake_forward(graph: str, inputs: list[Tensor], *sizes: Any) -> list[Tensor]:
    return _plan_from(graph).forward.placeholders(Sizes(*sizes), inputs[0])


@operator(_fake_forward)
def cpu_forward(
    graph: str,
    inputs: list[Tensor],
    batch: int,
    length: int,
    indices: Tensor | None,
    offsets: Tensor | None,
) -> list[Tensor]:
    return _plan_from(graph).run_forward(inputs, Sizes(batch, length, indices, offsets))


def _fake_backward(graph: str, saved: list[Tensor], grads: Grads, *sizes: Any) -> list[Tensor]:
    like = next(grad for grad in grads if grad is not None)
    return _plan_from(graph).backward(grads)[0].placeholders(Sizes(*sizes), like)


@operator(_fake_backward)
def cpu_backward(
    graph: str,
    saved: list[Tensor],
    grads: list[Tensor | None],
    batch: int,
    length: int,
    indices: Tensor | None,
    offsets: Tensor | None,
) -> list[Tensor]:
    return _plan_from(graph).run_backward(saved, grads, Sizes(batch, length, indices, offsets))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.graph, given, ctx.batch, ctx.length, *layout = inputs
    plan, tensors = _plan_from(ctx.graph), [*given, *output]
    ctx.inputs, constant = len(given), plan.differentiable + [False] * len(output)
    ctx.save_for_backward(*layout, *[tensors[index] for index in plan.saved])
    ctx.mark_non_differentiable(*[x for x, d in zip(output, constant, strict=False) if not d])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative()
    plan, (indices, offsets, *saved) = _plan_from(ctx.graph), ctx.saved_tensors
    grads = [grad if has else None for grad, has in zip(grads, plan.differentiable, strict=False)]
    found = []
    if any(grad is not None for grad in grads):
        found = cpu_backward(ctx.graph, saved, grads, ctx.batch, ctx.length, indices, offsets)
    return None, _gradients(plan, ctx.inputs, grads, found), None, None, None, None


torch.library.register_autograd("prenorm::cpu_forward", _backward, setup_context=_save)


def _through_the_dispatcher(
    plan: Plan, saved: Sequence[Tensor], grads: Grads, sizes: Sizes
) -> Sequence[Tensor]:
    """`vmap` loops only over an operator on single tensors, so the gradients are joined."""
    if torch.compiler.is_compiling():
        return cpu_backward(to_text(plan.graph), list(saved), list(grads), *sizes)
    given = [grad for grad in grads if grad is not None]
    shapes = [
        x.shape for x in plan.backward(grads)[0].placeholders(sizes, torch.empty(0, device="meta"))
    ]

    def run(joined: Tensor) -> Tensor:
        pieces = iter(_split(joined, [grad.shape for grad in given]))
        found = plan.run_backward(saved, [g if g is None else next(pieces) for g in grads], sizes)
        return _join(found)

    _callbacks[id(run)] = run
    try:
        return _split(call_back(_join(given), id(run)), shapes)
    finally:
        del _callbacks[id(run)]


_callbacks: dict[int, Any] = {}


@operator(lambda x, handle: x)
def call_back(x: Tensor, handle: int) -> Tensor:
    result: Tensor = _callbacks[handle](x)
    return result


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1).float() for x in tensors])


def _split(joined: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    pieces = joined.split_with_sizes([shape.numel() for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
