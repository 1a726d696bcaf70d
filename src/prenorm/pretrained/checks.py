"""Refusals of what we would otherwise get nearly right."""

from typing import Any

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


def _setting(config: Any, path: str) -> Any:
    name, *keys = path.split(".")
    value: Any = getattr(config, name, None)
    for key in keys:
        value = value[key]
    return value
