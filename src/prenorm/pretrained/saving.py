"""`save`."""

import copy
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from prenorm.pretrained import companions, files, format1
from prenorm.pretrained.comparing import difference, different_buffer, skeleton_of
from prenorm.pretrained.files import CONFIG, Files
from prenorm.pretrained.folders import writing
from prenorm.pretrained.module import Pretrained
from prenorm.pretrained.rates import changed_rates

# What `transformers` reads as the model, in each of its formats, whole or in shards.
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|tf_model|flax_model)(-\d{5}-of-\d{5})?"
    r"\.(safetensors|bin|h5|msgpack)(\.index\.json)?|generation_config\.json"
)


def save(module: Pretrained, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a folder that `transformers` and `load` read: the whole model, with its head.

    The tokenizer, processor and sentence-transformers files of a loaded checkpoint go along, unless
    the folder has them already. A save that fails leaves the folder as it was.

    Args:
        tokenizer: a tokenizer or processor to write in place of the checkpoint's and the folder's.
    """
    if not isinstance(module, Pretrained):
        raise TypeError(
            f"save takes what load or convert returned; got {type(module).__name__}. "
            "From a peft model, save the result of merge_and_unload(). An accelerated model "
            "saves itself, with save_pretrained."
        )
    folder, shell = Path(folder), format1.whole_model(module)
    rates = _checked_rates(shell)
    replaced = _checkpoint_in(folder)
    write, remove = companions.choose(
        {} if tokenizer is None else companions.tokenizer_files(tokenizer, shell.config),
        _source(module),
        folder,
        shell.config,
        foreign=bool(replaced) and files.stamp(folder) not in module.stamps,
        copy=module.origin is not None,
    )
    with writing(folder, remove=replaced | remove, marker=CONFIG) as new:
        files.write(write, new)
        shell.save_pretrained(new)
        config = copy.deepcopy(shell.config)
        config.update(rates)
        config.save_pretrained(new)
    module.stamps |= {files.stamp(folder)}


def _checkpoint_in(folder: Path) -> set[str]:
    """The files of the model that the folder holds."""
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter, which transformers would apply on top of this model. "
            "Save to another folder."
        )
    if not (folder / CONFIG).exists():
        return set()
    if b'"model_type"' not in (folder / CONFIG).read_bytes():
        raise ValueError(f"{folder / CONFIG} is not a model's, and would be overwritten")
    return {CONFIG, *filter(_MODEL_FILE.fullmatch, os.listdir(folder))}


def _source(module: Pretrained) -> Files:
    """The files of the checkpoint that the model came from, as far as they can be had."""
    if module.files is not None:
        return module.files
    name = module.shell.name_or_path
    if module.origin is None:  # from `convert`
        if os.path.isdir(name):
            return files.read(Path(name)) if files.stamp(Path(name)) in module.stamps else {}
        with suppress(HFValidationError):
            if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
                return files.read(Path(config).parent)
        return {}
    origin = Path(module.origin)  # pickled by 0.1.0, or loaded while the hub was out of reach
    if not (origin.is_dir() and files.fetch(name, origin)):
        message = f"{name} is out of reach: its tokenizer and pooling are saved only if in {origin}"
        warnings.warn(message, stacklevel=3)
    return files.read(origin)


def _checked_rates(model: Any) -> dict[str, float]:
    """The dropout rates with which its configuration builds this model. Else it is refused."""
    rates = changed_rates(model, model.config, lambda marks: skeleton_of(model, marks))
    skeleton, stored = skeleton_of(model, rates), model.state_dict()
    # A stored buffer comes back as it is. The others are computed from the configuration.
    computed = {k: x for k, x in model.named_buffers(remove_duplicate=False) if k not in stored}
    _refuse(difference(model, skeleton, "model.shell") or different_buffer(computed, skeleton))
    return rates


def _refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(
            f"transformers could not load this model: {reason}. Merge adapters, make pruning and "
            "parametrizations permanent, and give settings to `load`; or pickle the module instead."
        )
