"""`load` and `convert`."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.hub import cached_file

from prenorm.pretrained import files
from prenorm.pretrained.blocks import build_encoder
from prenorm.pretrained.checks import family_of
from prenorm.pretrained.comparing import difference, hooked, skeleton_of
from prenorm.pretrained.drawn import new_weights
from prenorm.pretrained.module import Moved, Pretrained
from prenorm.pretrained.table import Family


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    architecture: str | None = None,
    dtype: torch.dtype | str = "auto",
    **options: Any,
) -> Pretrained:
    """A checkpoint from the Hugging Face hub or a folder, on our blocks, in eval mode.

    Args:
        architecture: the `transformers` class to load it as, such as
            `"BertForTokenClassification"`. By default the checkpoint's own.
        dtype: by default the checkpoint's own.
        options: as for `from_pretrained`: `revision`, `cache_dir`, or settings to override.
            `num_labels` or `id2label` asks for a classifier, which is new unless the checkpoint
            has one of that size.
    """
    config, _ = transformers.AutoConfig.from_pretrained(
        name_or_folder, return_unused_kwargs=True, **{**options, "trust_remote_code": False}
    )
    family = family_of(config)  # refuse before the weights are downloaded
    classify = "num_labels" in options or "id2label" in options
    model, report = _model_class(config, family, architecture, classify).from_pretrained(
        name_or_folder,
        dtype=dtype,
        output_loading_info=True,
        **{"ignore_mismatched_sizes": classify, **options},
    )
    new = new_weights(model, family.trunk_of(model), report)
    module = convert(model)
    if not classify and architecture is None:
        module.unread = tuple(new)
    where = {key: options[key] for key in ("revision", "cache_dir", "subfolder") if key in options}
    if file := cached_file(name_or_folder, "config.json", local_files_only=True, **where):
        module.origin = os.path.dirname(os.path.abspath(file))
        name, origin = os.fspath(name_or_folder), Path(module.origin)
        module.stamps = frozenset([files.stamp(origin)])
        # Read now: by the time of a save, the folder may be gone or hold another model.
        if options.get("local_files_only") or files.fetch(name, origin, options.get("token")):
            module.files = files.read(origin)
    return module


def convert(model: transformers.PreTrainedModel) -> Pretrained:
    """The same from a model in memory, which stays as it is and shares no weight with ours."""
    if not type(model).__module__.startswith("transformers.models."):
        raise TypeError(
            f"convert takes a model of one of transformers' own classes; got {type(model).__name__}"
            ". Pass the one inside it; from a peft model, the result of merge_and_unload()."
        )
    family = family_of(model.config)
    trunk, stock = family.trunk_of(model), family.trunk_of(skeleton_of(model, {}))
    if not hasattr(stock, family.layers.split(".")[0]):
        raise ValueError(f"{type(model).__name__} has no encoder layers at {family.layers!r}")
    for name in family.replaced:
        if found := difference(trunk.get_submodule(name), stock.get_submodule(name), name):
            raise ValueError(
                f"cannot convert a model whose layers were altered: {found}. Give settings to "
                "from_pretrained, or make the change in the converted model."
            )
    if place := hooked(_never_called(model, family)):
        raise ValueError(
            f"cannot convert a model with a hook on {place}, which would no longer run. Remove it, "
            "and register it on the converted model."
        )
    # deepcopy takes what its memo holds as copied already, so the layers are left behind.
    shell: Any = copy.deepcopy(
        model, {id(trunk.get_submodule(name)): Moved() for name in family.replaced}
    )
    shell.save_pretrained = Moved().forward  # it would write a checkpoint without the layers
    module = Pretrained(shell, build_encoder(trunk, family), family).eval()
    if model.name_or_path:
        module.stamps = frozenset([files.stamp(Path(model.name_or_path))])
    return module


def _never_called(model: nn.Module, family: Family) -> list[tuple[str, nn.Module]]:
    """The modules that our encoder replaces, and those around them."""
    trunk = family.trunk_of(model)
    names = [*family.replaced, *(rope.buffer.split(".")[0] for rope in family.ropes.values())]
    replaced = {part for name in names for part in trunk.get_submodule(name).modules()}
    return [
        (name, module)
        for name, module in model.named_modules(prefix="model")
        if not replaced.isdisjoint(module.modules())
    ]


def _model_class(config: Any, family: Family, architecture: str | None, classify: bool) -> Any:
    stem = type(config).__name__.removesuffix("Config")
    if architecture is None:
        architecture = (config.architectures or [f"{stem}Model"])[0]
        if classify and not architecture.endswith("Classification"):
            architecture = stem + next(
                end for end in family.heads if end.endswith("Classification")
            )
    found = getattr(transformers, architecture, None)
    if getattr(found, "config_class", None) is not type(config):
        raise ValueError(
            f"{architecture} is not one of transformers' classes for {config.model_type}; "
            f'to load the encoder alone, pass architecture="{stem}Model"'
        )
    return found
