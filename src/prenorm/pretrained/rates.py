"""Dropout rates that were changed on the modules, as settings of the configuration."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


def changed_rates(
    module: nn.Module, config: Any, build: Callable[[Mapping[str, float]], nn.Module]
) -> dict[str, float]:
    """The settings nearest to the module's rates. `build` makes a twin with other settings."""
    found = _rates(module)
    if found == _rates(build({})):
        return {}
    # A rate of its own for each setting shows which modules follow it.
    names = [
        name
        for name, value in config.to_dict().items()
        if ("dropout" in name or "drop_path" in name) and not isinstance(value, bool)
    ]
    marks = {(number + 1) / 1009: name for number, name in enumerate(names)}
    marked = _rates(build({name: mark for mark, name in marks.items()}))
    return {marks[marked[at]]: rate for at, rate in found.items() if marked.get(at) in marks}


def _rates(root: nn.Module) -> dict[tuple[str, str], float]:
    return {
        (name, key): value
        for name, module in root.named_modules(remove_duplicate=False)
        for key, value in vars(module).items()
        if (key == "p" or key.endswith("dropout")) and type(value) in (int, float)
    }
