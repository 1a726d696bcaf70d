"""Whether a model's layers are still those that its family's table describes."""

import inspect
import itertools
from typing import Any

from torch import nn

from prenorm.acceleration.family import Family, find
from prenorm.runtime import equivalents, internals
from prenorm.runtime.modules import qualified_name

# A module gets packed tokens only if its forward is defined in one of these places.
_TOKEN_WISE = (
    *("prenorm.", "transformers.activations.", "bitsandbytes.nn.", "torchao."),
    *("torch.ao.nn.quantized.", "torch.nn.modules.linear.", "peft.utils.other.ModulesToSave"),
    *(f"peft.tuners.{method}." for method in ("lora", "adalora", "ia3", "loha", "lokr", "vera")),
    "peft.utils.other.AuxiliaryTrainingWrapper",
)
_TORCH = (
    *(nn.Sequential, nn.Dropout, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.SiLU, nn.ReLU, nn.ReLU6),
    *(nn.LeakyReLU, nn.ELU, nn.Mish, nn.Hardswish, nn.Softplus, nn.Tanh, nn.Sigmoid),
    nn.Module,  # a container, whose children are looked at
)
_LIBRARIES = "torch.", "transformers.", "kernels."  # `transformers` wraps layers with the last
_FOR_WEIGHTS = "parametrizations", "_packed_params"  # children that never see a token


class Survey:
    """The paths of a family's table, sorted by what must hold for the modules there."""

    def __init__(self, family: Family, trunk: nn.Module) -> None:
        self.family, self.kind = family, class_of(trunk)
        self.package = package_of(self.kind)
        parts = family.norm1, family.norm2, family.q_norm, family.k_norm, family.up
        steps = (*family.qkv, *family.out, *family.ffn, *family.wrapped, *parts)
        self.steps = [step for step in steps if isinstance(step, str)]
        self.inside = _parents([*self.steps, f"{family.attention}."])
        outer = [f"{family.layers}.", family.final_norm or "", *family.read_only]
        self.around = [path for path in _parents(outer) if path]

    def refusal(self, trunk: Any) -> str | None:
        """Why our blocks cannot stand in for this trunk's layers."""
        family = self.family
        if class_of(trunk) is not self.kind or _is_patched(self.kind):
            return f"the forward of {type(trunk).__name__} is not the library's"
        for path in self.around:
            if reason := self._altered(_at(trunk, path)):
                return f"{path} {reason}"
        for path in family.read_only:
            if (module := _at(trunk, path)) is not None and (reason := self._altered(module)):
                return f"{path} {reason}"
        norm = family.final_norm and _at(trunk, family.final_norm)
        if norm and (reason := _unknown(norm)):
            return f"{family.final_norm} {reason}"
        layers = family.layers_of(trunk)
        for number, layer in enumerate(layers):
            if reason := self.refusal_of_layer(layer, trunk):
                return f"{family.layers}.{number}{reason}" if family.layers else f"layer{reason}"
        return family.refuses(trunk) if layers else "there are no layers"

    def refusal_of_layer(self, layer: nn.Module, trunk: nn.Module) -> str | None:
        """As the rest of a sentence that starts with the layer's name."""
        if layer is not trunk and (reason := self._altered(layer)):
            return f" {reason}"
        for path in self.inside:
            if reason := self._altered(_at(layer, path)):
                return f".{path} {reason}"
        for path in self.steps:
            if reason := _unknown(_at(layer, path)):
                return f".{path} {reason}"
        for path in self.family.off:
            value = _at(layer, path)
            if value is not None and value is not False:
                return f".{path} is set"
        return None

    def is_of_the_family(self, module: nn.Module) -> bool:
        kind = class_of(module)
        return package_of(kind) == self.package and not _is_patched(kind)

    def is_stock(self, module: nn.Module, apart_from: nn.Module | None = None) -> bool:
        """Whether all in it is the family's own or works token by token, as in a stock head."""
        if module is apart_from:
            return True
        kind = type(module)
        known = package_of(kind) == self.package or kind is nn.Embedding or _is_token_wise(kind)
        altered = internals.has_own_forward(module) or internals.has_users_hook(module)
        return known and not altered and self.holds_stock(module, apart_from)

    def holds_stock(self, module: nn.Module, apart_from: nn.Module | None = None) -> bool:
        return all(self.is_stock(child, apart_from) for child in _called_children(module))

    def _altered(self, module: Any) -> str | None:
        """For a module whose forward will not run."""
        if not isinstance(module, nn.Module):
            return "is missing"
        if internals.hooks_of(module):
            return "has a hook"
        if not internals.is_untouched(module):
            return "has a forward of its own, or weights of a tensor subclass"
        kind = type(module)
        if _is_patched(kind):
            return f"is a {kind.__name__}, whose forward has been patched"
        known = kind is nn.ModuleList or kind is nn.Embedding or package_of(kind) == self.package
        return None if known else f"is a {kind.__name__}"


def _unknown(step: Any) -> str | None:
    """For a step that will get packed tokens."""
    if step is None:
        return "is missing"
    if not isinstance(step, nn.Module):
        known = not callable(step) or step in equivalents.FUNCTIONS
        return None if known else "is a function that we do not know"
    if internals.has_own_forward(step):
        return "has a forward of its own"
    if not (_is_token_wise(type(step)) or equivalents.is_known(step)):
        return f"has a {type(step).__name__}, which may not work token by token"
    for child in _called_children(step):
        if reason := _unknown(child):
            return reason
    return None


def _called_children(module: nn.Module) -> list[nn.Module]:
    children = internals.children_of(module).items()
    return [child for name, child in children if child is not None and name not in _FOR_WEIGHTS]


@internals.constant_when_compiled
def _is_token_wise(kind: type) -> bool:
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    return owner in _TORCH or qualified_name(owner).startswith(_TOKEN_WISE)


@internals.constant_when_compiled
def package_of(kind: type) -> str:
    return kind.__module__.rpartition(".")[0]


@internals.constant_when_compiled
def _is_patched(kind: Any) -> bool:
    """Whether code from outside the libraries has replaced the forward of one of their classes."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return kind.__module__.startswith(_LIBRARIES) and not home.startswith(_LIBRARIES)


def class_of(module: nn.Module) -> type:
    return _base_that_counts(type(module))


@internals.constant_when_compiled
def _base_that_counts(kind: type) -> type:
    """Past the subclass that FSDP2 makes, and past one of a model that overrides no method."""
    bases = [each for each in kind.__mro__ if not each.__module__.startswith("torch.distributed")]
    stock = next(
        (each for each in bases if each.__module__.startswith("transformers.models.")), None
    )
    for each in bases[: bases.index(stock)] if stock else ():
        methods = {name for name, value in vars(each).items() if inspect.isroutine(value)}
        if any(hasattr(stock, name) for name in methods - {"__init__"}):
            return bases[0]
    return stock or bases[0]


def _at(root: Any, path: str) -> Any:
    try:
        return find(root, path)
    except AttributeError:
        return None


def _parents(paths: list[str]) -> list[str]:
    """["a.b.c"] -> ["a", "a.b"]."""
    chains = (itertools.accumulate(path.split(".")[:-1], "{}.{}".format) for path in paths)
    return list(dict.fromkeys(itertools.chain.from_iterable(chains)))
