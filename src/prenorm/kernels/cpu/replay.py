"""Repeats a recorded inference call without running its Python again.

A call that came out as one program, on the module's own weights, is remembered. The next call with
the same options first checks that nothing in the module has changed, and then only runs that.
"""

import gc
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from prenorm.kernels.backend import ByLength
from prenorm.kernels.cpu.operators import plan_for
from prenorm.kernels.cpu.program import Program, Sizes
from prenorm.kernels.cpu.recorder import Recorder
from prenorm.runtime import internals

MOST_RECORDINGS = 32  # for one module

_VIEWS = Tensor.data_ptr, Tensor.is_contiguous, Tensor.numel, operator.attrgetter("dtype")


class Recording(NamedTuple):
    program: Program
    addresses: list[int]
    """Of its inputs. The first is x."""
    remade: dict[ByLength, list[int]]
    """The inputs that are made for each call. Layers may share one."""
    results: list[int | None]
    """Which of the program's results is the output, and which are each layer's maps."""

    def run(self, x: Tensor, sizes: Sizes) -> list[Tensor | None]:
        addresses, held = self.addresses.copy(), [x.contiguous()]
        addresses[0] = held[0].data_ptr()
        for table, places in self.remade.items():
            held.append(table.make(sizes.length))
            for place in places:
                addresses[place] = held[-1].data_ptr()
        results = self.program.run(addresses, sizes)
        return [None if index is None else results[index] for index in self.results]


class Memory:
    """A module's recordings, and the state of the module that they hold for."""

    def __init__(self, module: nn.Module, sealed: bool) -> None:
        self._modules: list[nn.Module] = []  # until this is complete, it holds for no module
        vars(module)["_memory"] = self  # first, as it is a part of that state
        self.recordings: dict[Hashable, Recording | None] = {}
        modules = list(module.modules())
        self._types = list(map(type, modules))
        tables = [table for each in modules for table in internals.tables_of(each)]
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._values = values = gc.get_referents(*self._tables)  # the fastest way to list them
        self._weights = [
            x for x in values if type(x) in internals.PLAIN_TENSORS and internals.has_memory(x)
        ]
        self._views = _VIEWS[:1] if sealed else _VIEWS  # a snapshot refuses casts
        self._where = self._locate()
        # `==` would take two tensors of one equal element for the same.
        self._scalars = [(t, key, x) for t in self._tables for key, x in t.items() if _is_scalar(x)]
        self._modules = modules

    def _locate(self) -> list[list[Any]]:
        """`.data =` and `.to()` move a weight without replacing it."""
        return [list(map(view, self._weights)) for view in self._views]

    def holds_for(self, module: nn.Module) -> bool:
        """This runs at every call, so each loop is inside the interpreter's own functions."""
        try:
            return (
                self._modules[:1] == [module]
                and gc.get_referents(*self._tables) == self._values
                and not any(self._empty)
                and list(map(type, self._modules)) == self._types
                and all(table[key] is x for table, key, x in self._scalars)
                and self._locate() == self._where
            )
        except (RuntimeError, ValueError):  # `==` has met a tensor or an array that was replaced
            return False

    def remember(
        self, key: Hashable, x: Tensor, results: list[Tensor | None], recorder: Recorder
    ) -> None:
        if len(self.recordings) >= MOST_RECORDINGS:
            self.recordings.clear()
        self.recordings[key] = self._recording(x, results, recorder)

    def _recording(
        self, x: Tensor, results: list[Tensor | None], recorder: Recorder
    ) -> Recording | None:
        if recorder.history is None or len(recorder.history) != 1:
            return None
        (graph, inputs, remade, outputs), own = recorder.history[0], set(map(id, self._weights))
        numbers = {id(output): index for index, output in enumerate(outputs)}
        known = all(
            index in remade or (id(tensor) in own and tensor.is_contiguous())
            for index, tensor in enumerate(inputs)
            if index
        )
        if not (known and inputs[0] is x and all(y is None or id(y) in numbers for y in results)):
            return None
        return Recording(
            plan_for(graph).forward,
            [tensor.data_ptr() for tensor in inputs],
            {table: [i for i in remade if remade[i] == table] for table in remade.values()},
            [None if y is None else numbers[id(y)] for y in results],
        )

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy or a pickle of the module starts without one


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def memory_of(module: nn.Module) -> Memory | None:
    """The module's, unless it has changed since."""
    memory: Memory | None = vars(module).get("_memory")
    return memory if memory is not None and memory.holds_for(module) else None
