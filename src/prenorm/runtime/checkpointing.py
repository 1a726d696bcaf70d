"""Activation checkpointing whose second run computes what the first did."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from prenorm.runtime import internals

Result = TypeVar("Result")

_SMALL = 1 << 16


def checkpoint(module: nn.Module, run: Callable[[Tensor], Result], x: Tensor) -> Result:
    """`run(x)`, which calls `module`, and is run again in the backward pass.

    By then the user may have called `eval()`, removed a hook or left `functional_call`. So the
    module is put back as it was, for as long as the second run takes.
    """
    if not torch.compiler.is_compiling():
        run = _Snapshot(module).around(run)
    return cast(Result, torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False))


class _Snapshot:
    def __init__(self, module: nn.Module) -> None:
        tables = [table for part in module.modules() for table in internals.tables_of(part)]
        buffers = {id(buffer) for buffer in module.buffers() if buffer.numel() <= _SMALL}
        # FSDP2 swaps sharded weights, which are of a tensor subclass, in and out by itself.
        self.tables = [(t, t.copy()) for t in tables if not any(map(_is_subclass, t.values()))]
        for _, entries in self.tables:  # small buffers, such as rotary frequencies, by value
            entries |= {key: x.clone() for key, x in entries.items() if id(x) in buffers}
        self.versions = [
            (name, weight, internals.version_of(weight))
            for name, weight in module.named_parameters()
            if not _is_subclass(weight)
        ]

    def around(self, run: Callable[[Tensor], Result]) -> Callable[[Tensor], Result]:
        runs = itertools.count()

        def as_it_was(x: Tensor) -> Result:
            for name, weight, version in self.versions:
                if internals.version_of(weight) != version:
                    raise RuntimeError(
                        f"{name} of a checkpointed block was modified in place between the forward "
                        "pass and its backward pass"
                    )
            with self._restored() if next(runs) else nullcontext():
                return run(x)

        return as_it_was

    @contextmanager
    def _restored(self) -> Iterator[None]:
        changed = [
            (table, then, table.copy()) for table, then in self.tables if _differ(table, then)
        ]
        for table, then, _ in changed:
            _refill(table, then)
        try:
            yield
        finally:
            for table, _, now in changed:
                _refill(table, now)


def _is_subclass(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) not in internals.PLAIN_TENSORS


def _differ(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return first.keys() != second.keys() or any(first[key] is not second[key] for key in first)


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    table.clear()
    table.update(entries)
