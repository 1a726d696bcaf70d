"""How a model in memory differs from the one that its configuration builds."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prenorm.layer import ACCELERATED

# These say how a result is computed, or repeat what the configuration or a weight's shape says.
_NO_SETTINGS = {
    *("training", "gradient_checkpointing", "inplace"),
    *("chunk_size_feed_forward", "config", "in_features", "out_features", "num_embeddings"),
}


def skeleton_of(model: Any, settings: Mapping[str, Any]) -> Any:
    """What `transformers` builds from the model's configuration and these: buffers, no weights."""
    config = copy.deepcopy(model.config)
    config.update(settings)
    with torch.device("meta"):
        skeleton = type(model)(config)
    if hasattr(model, "pooler") and model.pooler is None:  # add_pooling_layer is no setting
        skeleton.pooler = None
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.initialize_weights()
    return skeleton


def difference(module: nn.Module, stock: nn.Module, prefix: str) -> str | None:
    """The first way in which `module` is built or set differently from `stock`, in words."""
    found, expected = (
        dict(root.named_modules(prefix=prefix, remove_duplicate=False)) for root in (module, stock)
    )
    for name in found | expected:
        if (anatomy := _anatomy(found.get(name))) != (wanted := _anatomy(expected.get(name))):
            return f"{name} is {anatomy}, where the configuration has {wanted}"
    for name, ours in found.items():
        for key in _settings(ours, theirs := expected[name]):
            value, right = getattr(ours, key, None), getattr(theirs, key)
            if _comparable(value) != _comparable(right):
                return f"{name}.{key} is {value!r}, where the configuration has {right!r}"
        if vars(ours).get("forward") is not vars(ours).get(ACCELERATED):
            return f"{name} has a forward of its own"
    return None


def different_buffer(buffers: Mapping[str, Tensor], stock: nn.Module) -> str | None:
    """The first of `buffers` that does not have its value in `stock`, in words."""
    for name, right in stock.named_buffers(remove_duplicate=False):
        if name in buffers and not _same(buffers[name].cpu(), right.cpu()):
            return f"{name} holds values that the checkpoint has no place for"
    return None


def _anatomy(module: nn.Module | None) -> str:
    if module is None:
        return "nothing"
    if type(module) in (nn.Identity, nn.Dropout):  # ModernBERT chooses by the rate
        return f"a dropout of {getattr(module, 'p', 0):g}"
    weights = [
        f"{key}: {type(parameter).__name__}{list(parameter.shape)}"
        for key, parameter in sorted(module.named_parameters(recurse=False))
    ]
    return f"{type(module).__module__}.{type(module).__name__}({', '.join(weights)})"


def _settings(module: nn.Module, stock: nn.Module) -> list[str]:
    """The public attributes that the class knows. Either module may have one from its class."""
    names = {name for name in vars(module) | vars(stock) if not name.startswith("_")}
    names -= {*_NO_SETTINGS, "forward"}
    if isinstance(stock, PreTrainedModel):  # all else there is the bookkeeping of `transformers`
        names &= {"dropout"}
    if isinstance(stock, nn.Embedding):  # it only stops one row from training
        names.discard("padding_idx")
    return sorted(name for name in names if hasattr(stock, name))


def _comparable(value: object) -> object:
    """Activations keep a method or a `partial`, which equals only itself."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return getattr(value, "__func__", value)


def _same(found: Tensor, right: Tensor) -> bool:
    """Equal, but for the rounding of a device or of a cast of the whole model."""
    if found.shape != right.shape or not right.is_floating_point():
        return torch.equal(found, right)
    return any(
        torch.allclose(found.float(), right.to(dtype).float(), rtol=1e-6, atol=0)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
