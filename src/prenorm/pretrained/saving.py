"""`save`."""

import copy
import os
import shutil
from pathlib import Path

from torch import Tensor

from prenorm.pretrained.blocks import weights_for
from prenorm.pretrained.comparing import difference, different_buffer, skeleton_of
from prenorm.pretrained.loading import convert
from prenorm.pretrained.module import Pretrained
from prenorm.pretrained.rates import changed_rates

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
    shell, (state, rates) = module.shell, _state_and_rates(module)
    Path(folder).mkdir(parents=True, exist_ok=True)
    shell.save_pretrained(folder, state_dict=state)
    config = copy.deepcopy(shell.config)
    config.update(rates)
    config.save_pretrained(folder)
    if module.origin and not any(Path(folder, name).exists() for name in _PROCESSOR_FILES):
        for name in _PROCESSOR_FILES:
            if Path(module.origin, name).exists():
                shutil.copyfile(Path(module.origin, name), Path(folder, name))


def _state_and_rates(module: Pretrained) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors and the changes to the configuration from which `transformers` rebuilds it."""
    shell, family = module.shell, module.family
    rates = changed_rates(module, shell.config, lambda marks: convert(skeleton_of(shell, marks)))
    skeleton = skeleton_of(shell, rates)
    stock = convert(skeleton)
    _refuse(
        difference(shell, stock.shell, "model.shell")
        or difference(module.encoder, stock.encoder, "model.encoder")
    )
    if family.heads != stock.family.heads:
        _refuse("its head pools in another way than the configuration now says")
    trunk = family.trunk_of(skeleton)
    prefix = next(name for name, child in skeleton.named_modules() if child is trunk)
    state, names = shell.state_dict(), skeleton.state_dict().keys()
    for key, weight in weights_for(trunk, family, module.encoder).items():
        if (name := f"{prefix}.{key}".lstrip(".")) in names:  # some buffers are not stored
            state[name] = weight
    # A stored buffer comes back as it is. The others are computed from the configuration.
    for name, buffer in skeleton.named_buffers():
        if name in state and state[name].shape == buffer.shape:
            buffer.copy_(state[name])
    unused = tuple(rope.buffer for rope in family.ropes.values())  # the blocks have their own
    buffers = module.named_buffers(remove_duplicate=False)
    used = {name: buffer for name, buffer in buffers if not name.endswith(unused)}
    _refuse(different_buffer(used, convert(skeleton)))
    return state, rates


def _refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(
            f"transformers could not load this model: {reason}. Merge adapters, make pruning and "
            "parametrizations permanent, and give settings to `load`; or pickle the module instead."
        )
