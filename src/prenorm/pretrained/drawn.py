"""Which weights may be new. `transformers` draws whatever it cannot read, and only logs it."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def new_weights(model: Any, trunk: nn.Module, report: Mapping[str, Any]) -> list[str]:
    """The parameters that `from_pretrained` reports as not read. They must all be in a head."""
    shapes = {key: (list(stored), list(built)) for key, stored, built in report["mismatched_keys"]}
    # A buffer that is missing is computed, not drawn.
    missing = set(report["missing_keys"]) - {name for name, _ in model.named_buffers()}
    new, heads = sorted({*missing, *shapes}), _heads(model, trunk)
    if lacking := [key for key in new if not f"{key}.".startswith(heads)]:
        first = lacking[0]
        why = ", which is stored as {} and not {}".format(*shapes[first]) if first in shapes else ""
        raise ValueError(
            f"{model.name_or_path} lacks {len(lacking)} of the weights of this "
            f"{type(model).__name__}, such as {first}{why}. Only a head may be new."
        )
    return new


def _heads(model: Any, trunk: nn.Module) -> tuple[str, ...]:
    """How the names of a head's weights begin."""
    kind, inside = type(model).__name__, ["pooler", "contact_head"]
    if kind.endswith("ForMaskedImageModeling"):
        inside.append("embeddings.mask_token")
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    # What a task's class adds to the base model. In `WhisperModel`, the decoder is no head.
    added = [
        name
        for name, child in model.named_children()
        if "For" in kind and model is not trunk and trunk not in child.modules()
    ]
    return tuple(f"{name}." for name in [*added, *(prefix + name for name in inside)])
