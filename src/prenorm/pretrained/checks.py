"""Refusals of what we would otherwise get nearly right."""

import copy
from typing import Any

import torch
from torch import nn

from prenorm.pretrained.blocks import ACTIVATIONS
from prenorm.pretrained.families import FAMILIES
from prenorm.pretrained.table import Family

_NEVER = (
    "is_decoder",
    "is_causal",
    "add_cross_attention",
    "pruned_heads",
    "quantization_config",
    "auto_map",  # the checkpoint comes with code of its own, under a known family's name
)


def family_of(config: Any) -> Family:
    """The table for this configuration, if we implement all of it."""
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"the family {config.model_type!r} is not implemented; these are: {', '.join(FAMILIES)}"
        )
    family = FAMILIES[config.model_type](config)
    for name in _NEVER:
        if value := getattr(config, name, None):
            raise ValueError(f"{name}={value!r} is not implemented")
    head_dim = config.hidden_size // config.num_attention_heads
    for name, allowed in {**family.only, "head_dim": (head_dim,)}.items():
        if (value := _setting(config, name)) is not None and value not in allowed:
            raise ValueError(
                f"{name}={value!r} is not implemented; it must be {' or '.join(map(repr, allowed))}"
            )
    if family.activation not in ACTIVATIONS:
        raise ValueError(
            f"the activation {family.activation!r} is not implemented; "
            f"these are: {', '.join(ACTIVATIONS)}"
        )
    return family


def skeleton_of(model: Any) -> Any:
    """The model that `transformers` builds from this one's configuration, without weights."""
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    if hasattr(model, "pooler") and model.pooler is None:  # add_pooling_layer is no setting
        skeleton.pooler = None
    return skeleton


def difference(module: nn.Module, stock: nn.Module, prefix: str) -> str | None:
    """The first way in which `module` is built differently from `stock`, in words."""
    found, expected = _anatomy(module, prefix), _anatomy(stock, prefix)
    for name in found | expected:
        if found.get(name) != expected.get(name):
            return (
                f"{name} is {found.get(name, 'missing')}, "
                f"where the configuration has {expected.get(name, 'nothing')}"
            )
    return None


def _anatomy(root: nn.Module, prefix: str) -> dict[str, str]:
    anatomy = {}
    for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        details = [
            f"{key}: {type(parameter).__name__}{list(parameter.shape)}"
            for key, parameter in sorted(module.named_parameters(recurse=False))
        ]
        settings = ("eps", "approximate", "window", "forward")
        details += [f"{key}={vars(module)[key]}" for key in settings if key in vars(module)]
        anatomy[name] = f"{kind}({', '.join(details)})"
    return anatomy


def _setting(config: Any, path: str) -> Any:
    name, *keys = path.split(".")
    value: Any = getattr(config, name, None)
    for key in keys:
        value = value[key]
    return value
