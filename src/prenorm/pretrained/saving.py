"""`save`."""

import os
import shutil
from pathlib import Path

from prenorm.pretrained.blocks import weights_for
from prenorm.pretrained.checks import difference, skeleton_of
from prenorm.pretrained.loading import convert
from prenorm.pretrained.module import Pretrained

_PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def save(module: Pretrained, folder: str | os.PathLike[str]) -> None:
    """Write a folder that `transformers` and `load` read: the whole model, with its head.

    The tokenizer or processor of a loaded checkpoint is copied along if it has been downloaded,
    unless the folder has one already.
    """
    if not isinstance(module, Pretrained):
        raise TypeError(
            f"save takes what load or convert returned; got {type(module).__name__}. "
            "From a peft model, save the result of merge_and_unload()."
        )
    shell, family = module.shell, module.family
    skeleton = skeleton_of(shell)
    stock = convert(skeleton)
    if found := difference(module, stock, "model"):
        raise ValueError(
            f"transformers could not load this model: {found}. Merge adapters, and make pruning "
            "and parametrizations permanent; or store the state_dict instead."
        )
    trunk = family.trunk_of(skeleton)
    prefix = next(name for name, child in skeleton.named_modules() if child is trunk)
    state, names = shell.state_dict(), skeleton.state_dict().keys()
    for key, weight in weights_for(trunk, family, module.encoder).items():
        if (name := f"{prefix}.{key}".lstrip(".")) in names:  # some buffers are not stored
            state[name] = weight
    Path(folder).mkdir(parents=True, exist_ok=True)
    shell.save_pretrained(folder, state_dict=state)
    if module.origin and not any(Path(folder, name).exists() for name in _PROCESSOR_FILES):
        for name in _PROCESSOR_FILES:
            if Path(module.origin, name).exists():
                shutil.copyfile(Path(module.origin, name), Path(folder, name))
