"""What users stored with a release opens in this one.

The files in `data/` were written by release 0.1.0. Never write them again: a new format needs a
migration, and files of its own.
"""

from pathlib import Path

import pytest
import torch

from prenorm import Encoder
from tests.support import as_list, assert_all_close, variant

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize(
    ("name", "build"), [("default", lambda: Encoder(2, 16, 2, 32)), ("variant", variant)]
)
def test_state_dicts_load_and_give_their_outputs(name, build, route):
    stored, encoder = torch.load(DATA / "format-1.pt")[name], build().eval()
    encoder.load_state_dict(stored["state_dict"])
    out, maps = encoder(stored["x"], stored["padding_mask"], need_weights=True)
    assert_all_close([out, *maps], [stored["out"], *stored["maps"]])


@pytest.mark.parametrize("name", ["block", "variant", "causal", "encoder", "bert", "modernbert"])
def test_pickled_modules_open_give_their_outputs_and_train(name, route):
    if "bert" in name:
        pytest.importorskip("transformers")
    stored = torch.load(DATA / f"format-1-{name}.pickle", weights_only=False)
    module = stored["module"]
    out, maps = module(**stored["inputs"], need_weights=True)
    assert_all_close([out, *as_list(maps)], [stored["out"], *stored["maps"]])
    module.train()(**stored["inputs"])[0].sin().sum().backward()
    assert all(p.grad.isfinite().all() for key, p in module.named_parameters() if "attn" in key)
    assert type(module).__name__ in repr(module)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_pickled_pretrained_model_can_still_be_saved(name, tmp_path):
    pretrained = pytest.importorskip("prenorm.pretrained")
    stored = torch.load(DATA / f"format-1-{name}.pickle", weights_only=False)
    pretrained.save(stored["module"], tmp_path)
    assert_all_close([pretrained.load(tmp_path)(**stored["inputs"])[0]], [stored["out"]])
