"""`load` and `convert`."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from prenorm.acceleration.installing import accelerate
from prenorm.copying import copy_of
from prenorm.layer import views_in
from prenorm.pretrained import files
from prenorm.pretrained.drawn import new_weights
from prenorm.pretrained.families import TABLES
from prenorm.pretrained.module import Pretrained

# With any other value, `transformers` builds another model than the checkpoint was trained as.
_IGNORED_BY_TRANSFORMERS = {
    "auto_map": (),  # the checkpoint comes with code of its own, under a known family's name
    "pruned_heads": (),
    "position_embedding_type": ("absolute", "rotary"),
}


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
    classify = "num_labels" in options or "id2label" in options
    model, report = _model_class(config, architecture, classify).from_pretrained(
        name_or_folder,
        dtype=dtype,
        output_loading_info=True,
        **{"ignore_mismatched_sizes": classify, **options},
    )
    module = _view_of(model)
    new = new_weights(model, module.trunk, report)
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
    """The same from a copy of a model in memory, which itself stays as it is."""
    if not type(model).__module__.startswith("transformers.models."):
        raise TypeError(
            f"convert takes a model of one of transformers' own classes; got {type(model).__name__}"
            ". Pass the one inside it, or use prenorm.accelerate."
        )
    module = _view_of(copy_of(model))
    if model.name_or_path:
        module.stamps = frozenset([files.stamp(Path(model.name_or_path))])
    return module


def _view_of(model: Any) -> Pretrained:
    for name, allowed in _IGNORED_BY_TRANSFORMERS.items():
        if (value := getattr(model.config, name, None)) and value not in allowed:
            raise ValueError(f"{name}={value!r} is not implemented")
    views = views_in(accelerate(model.eval()))
    if len(views) > 1:
        names = " and ".join(type(view.trunk).__name__ for view in views)
        raise ValueError(
            f"this {type(model).__name__} has several encoders, {names}. Convert one of them, or "
            "use prenorm.accelerate."
        )
    return Pretrained(model, views[0].trunk).eval()


def _model_class(config: Any, architecture: str | None, classify: bool) -> Any:
    stem = type(config).__name__.removesuffix("Config")
    if not any(
        trunk.startswith(stem.removesuffix("Text").removesuffix("Vision")) for trunk in TABLES
    ):
        raise ValueError(  # before the weights are downloaded
            f"the family {config.model_type!r} is not implemented; these are: {', '.join(TABLES)}"
        )
    if architecture is None:
        architecture = (config.architectures or [f"{stem}Model"])[0]
        if classify and not architecture.endswith("Classification"):
            names = [f"{stem}For{kind}Classification" for kind in ("Sequence", "Image", "Audio")]
            architecture = next((name for name in names if hasattr(transformers, name)), names[0])
    found = getattr(transformers, architecture, None)
    if getattr(found, "config_class", None) is not type(config):
        raise ValueError(
            f"{architecture} is not one of transformers' classes for {config.model_type}; "
            f'to load the encoder alone, pass architecture="{stem}Model"'
        )
    return found
