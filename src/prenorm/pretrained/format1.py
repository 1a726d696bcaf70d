"""Opens what release 0.1.0 stored from `load` and `convert`: state dicts, pickles and adapters.

In that format a model had an `Encoder` of its own, with q, k and v in one layer, beside a shell
without layers. A pickle stays like that, and is rebuilt only to be saved.
"""

import copy
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor, nn

from prenorm.acceleration.family import find
from prenorm.acceleration.views import EncoderView
from prenorm.copying import copy_of
from prenorm.layer import ACCELERATED, views_in
from prenorm.pretrained import tasks, trunks
from prenorm.pretrained.comparing import skeleton_of
from prenorm.runtime import internals

_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(attn\.\w+(?:\.0)?|norm\d|ffn\.\d(?:\.0)?)\.(.+)")


def _parts(family: Any, old: str) -> list[str]:
    """The modules of a layer, whose weights a child of the old block held one below the other."""
    dino = "drop_path" in family.out
    down = "mlp.Wo" if family.wrapped else family.ffn[2 if dino or "fc2" not in family.ffn else 3]
    parts = {
        "attn.qkv": family.qkv,
        "attn.out": family.out[:1],
        "attn.post.0": ["layer_scale1"],
        "norm1": [family.norm1],
        "norm2": [family.norm2],
        "ffn.0": [family.ffn[0], family.up],
        "ffn.3": [down],
        "ffn.4.0": ["layer_scale2"],
    }
    return [path for path in parts.get(old, ()) if path]


def _renamed(view: Any, key: str, value: Tensor) -> dict[str, Tensor] | None:
    """A tensor of the old encoder, under its names in the trunk. None if it has no place there."""
    family = view.family
    if key.startswith("norm.") and family.final_norm:
        return {family.final_norm + key.removeprefix("norm"): value}
    match = _IN_BLOCK.fullmatch(key)
    if not match or int(match[1]) >= len(layers := family.layers_of(view.trunk)):
        return None
    number, old, name = match.groups()
    layer = layers[int(number)]
    if old == "attn.rotary":
        kind = getattr(layer, "attention_type", None)
        return {f"rotary_emb.{kind}_inv_freq" if kind else "rotary_emb.inv_freq": value}
    paths = _parts(family, old)
    name = "lambda1" if old in ("attn.post.0", "ffn.4.0") else name
    # An adapter's A is applied to the input, which the parts share.
    pieces = [value] * len(paths) if "lora_A" in name else value.chunk(len(paths) or 1)
    return {
        f"{family.layers}.{number}.{path}.{name}": piece.clone()
        for path, piece in zip(paths, pieces, strict=False)
        # Whisper's k has no bias. The one that stood in for it could change no result.
        if not (name == "bias" and len(paths) == 3 and find(layer, path).bias is None)
    } or None


def _trunk_prefix(module: Any) -> str:
    name = next(name for name, part in module.named_modules() if part is module.trunk)
    return f"{name}."


# State dicts


def accept_state_dicts(module: Any) -> None:
    module.register_load_state_dict_pre_hook(_upgrade_model)
    views_in(module)[0].register_load_state_dict_pre_hook(_upgrade_encoder)


def _upgrade_model(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    inside = prefix + _trunk_prefix(module)
    if any(key.startswith(f"{prefix}encoder.") for key in state):
        for name, value in _take(module.encoder, state, f"{prefix}encoder.").items():
            state[inside + name] = value


def _upgrade_encoder(view: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}blocks.0.attn.out.weight" not in state:
        return
    family = view.family
    for name, value in _take(view, state, prefix).items():
        if name.startswith("rotary_emb."):
            find(view.trunk, name).copy_(value)
        elif in_layer := re.fullmatch(rf"{family.layers}\.(\d+)\.(.+)", name):
            state[f"{prefix}blocks.{in_layer[1]}.layer.{in_layer[2]}"] = value
        else:
            state[f"{prefix}norm{name.removeprefix(family.final_norm)}"] = value


def _take(view: Any, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the old encoder's tensors from `state`, and return them under their new names."""
    taken: dict[str, Tensor] = {}
    for key in [key for key in state if key.startswith(prefix)]:
        if (renamed := _renamed(view, key.removeprefix(prefix), state[key])) is not None:
            for name, value in renamed.items():
                if not torch.equal(taken.setdefault(name, value), value) and "rotary" in name:
                    raise ValueError(f"{key} differs from that of a layer which now shares it")
            del state[key]
    stored = view.trunk.state_dict().keys()
    for name in [name for name in taken if "rotary_emb" in name and name not in stored]:
        find(view.trunk, name).copy_(taken.pop(name))
    return taken


# Pickles


class Moved(nn.Module):
    """Stands in the shell where the layers were."""

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "this model was pickled by prenorm 0.1.0, and its shell has no layers. For one that "
            "has, write it to a folder with prenorm.pretrained.save, and load that."
        )

    __iter__ = forward


class _Unused:
    """Whatever a pickle has from the old tables."""

    def __new__(cls, *args: object) -> "_Unused":
        return super().__new__(cls)


for _name, _members in {
    "table": "Family Rope",
    "embeddings": "segmented_text text protein fixed_size_image image speech",
    "heads": "mean first from_first first_and_mean_of_rest relu",
}.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(dict.fromkeys(_members.split(), _Unused))


class _WithoutLayers(trunks.ModelForward):
    """Serves to embed, and to run the head."""

    def __init__(self, trunk: nn.Module, table: Any) -> None:
        super().__init__(trunk, table, skip_padding=True)
        vars(self)["view"] = None

    def run(self, inputs: dict[str, Any]) -> Any:
        return Moved()() if tasks.current.hidden is None else super().run(inputs)

    def prepare_to_freeze(self) -> None:
        pass


def reopen(module: Any) -> None:
    own, shell = vars(module), module.shell
    found = next(filter(None, (trunks.forward_for(part, True) for part in shell.modules())))
    heads = [] if shell is found.module else found.heads_among([shell])
    for forward in (_WithoutLayers(found.module, found.table), *heads):
        forward.install()
    del own["family"], own["input_names"]
    own["trunk"], shell.save_pretrained = found.module, Moved().forward


def whole_model(module: Any) -> Any:
    """The `transformers` model: the shell itself, unless a pickle has left it without layers."""
    if "encoder" not in internals.children_of(module):
        return module.shell
    table, stock = vars(module.trunk)[ACCELERATED].table, skeleton_of(module.shell, {})
    inside, device = _trunk_prefix(module).removeprefix("shell."), module.shell.device
    copies = {  # `deepcopy` takes these for copies that it has made
        id(find(module.trunk, path)): find(stock, inside + path).to_empty(device=device)
        for path in filter(None, (table.layers, table.final_norm))
    }
    model = copy.deepcopy(module.shell, copies)
    del model.save_pretrained
    view, state = EncoderView(copies[id(module.trunk)], table, True), module.encoder.state_dict()
    taken = _take(view, state, "")
    known = {*taken, *dict(module.trunk.named_parameters())}
    if odd := [*state, *(name for name, _ in view.trunk.named_parameters() if name not in known)]:
        raise ValueError(f"transformers could not load this model: it differs at {odd[0]}")
    view.trunk.load_state_dict(taken, strict=False, assign=True)
    model.eval()
    _check_same(module.encoder, view)
    return model


@torch.no_grad()
def _check_same(old: Any, new: Any) -> None:
    """Windows are compared as such: a small input would not reach their ends."""
    old, weight = copy_of(old).eval(), next(old.parameters())
    x = torch.arange(8 * old.d_model).sin().view(1, 8, -1).to(weight)
    ours, theirs = old(x)[0].float(), new(x)[0].float()
    windows = [[block.attn.window for block in each.blocks] for each in (old, new)]
    tolerance = 1e-5 if weight.element_size() > 2 else 1e-2
    if windows[0] != windows[1] or not (ours - theirs).norm() <= tolerance * ours.norm():
        raise ValueError("transformers could not load this model: its blocks have been altered")


# Adapters


def upgrade_adapter(model: Any, old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Rewrite a LoRA adapter that was trained on a model from 0.1.0, for the same model today.

    Args:
        model: from `load` or `convert`, without the adapter. It is only read.
        old, new: the adapter's folder, and one that does not exist yet.
    """
    config = json.loads(Path(old, "adapter_config.json").read_bytes())
    if config["peft_type"] != "LORA" or config.get("rank_pattern") or config.get("alpha_pattern"):
        raise ValueError(f"only LoRA with one rank and one alpha can be upgraded; {old} is not")
    state = safetensors.torch.load_file(Path(old, "adapter_model.safetensors"))
    taken, inside = _take(model.encoder, state, "base_model.model.encoder."), _trunk_prefix(model)
    if not taken or any(key.startswith("base_model.model.encoder.") for key in state):
        raise ValueError(f"{old} is no adapter for this model as 0.1.0 built it")
    state |= {f"base_model.model.{inside}{name}": value for name, value in taken.items()}
    adapted = {key.partition(".lora_")[0] for key in state if ".lora_" in key}
    config["target_modules"] = sorted(key.removeprefix("base_model.model.") for key in adapted)
    config |= {"layers_to_transform": None, "layers_pattern": None, "exclude_modules": None}
    Path(new).mkdir(parents=True)
    safetensors.torch.save_file(state, Path(new, "adapter_model.safetensors"), {"format": "pt"})
    Path(new, "adapter_config.json").write_text(json.dumps(config, indent=2))
