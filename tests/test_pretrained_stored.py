"""What release 0.1.0 stored from `load` and `convert`. That release wrote the files in `data/`."""

import copy
import pickle

import pytest
import torch

from prenorm import Window, freeze
from prenorm.pretrained import convert, load, save, upgrade_adapter
from tests.families import assert_close, tiny
from tests.test_stored import DATA

FAMILIES = "Bert", "DistilBert", "ModernBert", "Esm", "ViT", "Dinov2", "Whisper"


def stored_for(family):
    return torch.load(DATA / "format-1-families.pickle", weights_only=False)[family]


def fresh(family, stored):
    return convert(tiny(family, stored["head"], **stored["settings"]))


def assert_gives_what_it_gave(module, stored):
    hidden, _ = module(**stored["inputs"])
    assert_close(hidden, stored["out"])
    assert_close(module.head(hidden), stored["logits"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_dict_loads(family):
    stored = stored_for(family)
    module, keys = fresh(family, stored), list(stored["state_dict"])
    module.load_state_dict(stored["state_dict"])
    assert_gives_what_it_gave(module, stored)
    assert list(stored["state_dict"]) == keys

    holder = torch.nn.ModuleDict({"inner": fresh(family, stored)})
    holder.load_state_dict({f"inner.{key}": x for key, x in stored["state_dict"].items()})
    assert_gives_what_it_gave(holder["inner"], stored)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_that_of_the_encoder_alone(family):
    stored, x = stored_for(family), torch.randn(2, 7, 16)
    old, new = stored["module"].encoder, fresh(family, stored).encoder
    new.load_state_dict(old.state_dict())
    assert_close(new(x)[0], old(x)[0])


def test_a_tensor_without_a_place_is_reported():
    stored = stored_for("Bert")
    state = stored["state_dict"] | {"encoder.blocks.2.norm1.weight": torch.ones(16)}
    with pytest.raises(RuntimeError, match=r"Unexpected.*encoder\.blocks\.2"):
        fresh("Bert", stored).load_state_dict(state)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickle_runs_is_copied_and_is_saved(family, tmp_path):
    stored = stored_for(family)
    module = stored["module"]
    save(module, tmp_path)
    for each in (module, pickle.loads(pickle.dumps(module)), freeze(module), load(tmp_path)):
        assert_gives_what_it_gave(each, stored)


def test_the_shell_of_a_pickle_neither_runs_nor_saves_without_its_layers(tmp_path):
    stored = stored_for("Bert")
    shell = copy.deepcopy(stored["module"]).shell
    for use in (lambda: shell(**stored["inputs"]), lambda: shell.save_pretrained(tmp_path)):
        with pytest.raises(RuntimeError, match=r"prenorm\.pretrained\.save"):
            use()


@pytest.mark.parametrize(
    "alter",
    [
        lambda blocks: blocks.pop(1),
        lambda blocks: setattr(blocks[0].attn, "window", Window(20, 20)),
        lambda blocks: setattr(blocks[0].attn, "num_heads", 4),
        lambda blocks: torch.nn.utils.parametrizations.weight_norm(blocks[0].attn.out),
    ],
)
def test_a_pickle_with_altered_blocks_runs_and_is_not_saved(alter, tmp_path):
    stored = stored_for("Bert")
    alter(stored["module"].encoder.blocks)
    assert stored["module"](**stored["inputs"])[0].isfinite().all()
    with pytest.raises(ValueError, match="could not load"):
        save(stored["module"], tmp_path)


def test_an_adapter_is_upgraded(tmp_path):
    peft, stored = pytest.importorskip("peft"), stored_for("DistilBert")
    module = fresh("DistilBert", stored)
    module.load_state_dict(stored["state_dict"])
    with pytest.raises(ValueError, match="target_modules"):
        peft.PeftModel.from_pretrained(copy.deepcopy(module), DATA / "format-1-adapter")
    upgrade_adapter(module, DATA / "format-1-adapter", tmp_path / "new")
    with pytest.raises(ValueError, match="no adapter for this model"):
        upgrade_adapter(module, tmp_path / "new", tmp_path / "newer")
    adapted = peft.PeftModel.from_pretrained(module, tmp_path / "new")
    assert_close(adapted.head(adapted(**stored["inputs"])[0]), stored["adapted_logits"])
