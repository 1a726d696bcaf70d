"""Real checkpoints give what `transformers` gives. These tests download about 4 GB."""

import pickle
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from torch.overrides import TorchFunctionMode

import prenorm
from prenorm.kernels.cpu import hardware
from prenorm.pretrained import load, save
from tests.test_pretrained import assert_close, assert_matches, encode, logits_of

pytestmark = pytest.mark.models

MINILM, ESM = "sentence-transformers/all-MiniLM-L6-v2", "facebook/esm2_t6_8M_UR50D"
VIT, DINO, WHISPER = "google/vit-base-patch16-224", "facebook/dinov2-small", "openai/whisper-tiny"
MODERNBERT = "answerdotai/ModernBERT-base"
TEXT_MODELS = [
    MINILM,
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    MODERNBERT,
    ESM,
]
# The first is longer than ModernBERT's window, and the last leaves windows with only padding.
TEXTS = [
    " ".join(f"On day {day} the ferry left the harbour before the fog." for day in range(12)),
    "The river rose overnight, and the bridge was closed.",
    "Yes.",
]
PROTEINS = ["MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ" * 3, "MALWMRLL<mask>LLALLALWGPD", "GIVEQ"]

# Where float32 itself is not good to 1e-4, so that a match depends on the order of the sums.
ROUNDING = {
    VIT: "transformers' own gradients are 0.9e-4 from float64's",
    MODERNBERT: "transformers' own gradients are 6e-4 from float64's",
}


def marked(names):
    return [
        pytest.param(name, marks=pytest.mark.xfail(reason=ROUNDING[name], raises=AssertionError))
        if name in ROUNDING
        else name
        for name in names
    ]


def both(name):
    """Ours, and the same checkpoint in `transformers`."""
    try:
        module = load(name)
    except OSError as error:
        cause = error.__cause__
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (403, 404):
            pytest.skip(f"{name} is not available: {cause.response.status_code}")
        raise
    return module, type(module.shell).from_pretrained(name, attn_implementation="eager")


@torch.no_grad()
def assert_states_and_maps_match(module, model, inputs):
    hidden, maps = module(**inputs, need_weights=True)
    for got, want in zip([hidden, *maps], encode(model, inputs), strict=True):
        assert_close(got, want)


def inputs_for(name, **options):
    processor = transformers.AutoProcessor.from_pretrained(name)
    if name in (VIT, DINO):
        photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
        return processor(images=photograph, return_tensors="pt", **options)
    if name == WHISPER:
        seconds = np.arange(5 * 16_000) / 16_000
        chirp = np.sin(2 * np.pi * 200 * seconds**2) * np.sin(7 * seconds)
        return processor(
            chirp, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt"
        )
    texts = PROTEINS if name == ESM else TEXTS
    return processor(texts, padding=True, return_tensors="pt", **options)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", marked(TEXT_MODELS))
def test_text_states_maps_and_gradients_match(name, side):
    assert_matches(*both(name), inputs_for(name, padding_side=side))


@pytest.mark.parametrize("name", marked([VIT, DINO, WHISPER]))
def test_image_and_speech_states_maps_and_gradients_match(name):
    assert_matches(*both(name), inputs_for(name))


@pytest.mark.parametrize("side", ["right", "left"])
@torch.no_grad()
def test_modernberts_states_match(side):
    (module, model), inputs = both(MODERNBERT), inputs_for(MODERNBERT, padding_side=side)
    assert_close(module(**inputs)[0], encode(model, inputs)[0])


class NoFloat32(TorchFunctionMode):
    """`transformers` takes softmax and rotary positions in float32 even in a float64 model."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


@pytest.mark.parametrize("name", ROUNDING)
def test_in_float64_the_sensitive_checkpoints_match_in_full(name):
    module, model = (each.double() for each in both(name))
    with NoFloat32():
        assert_matches(module, model, inputs_for(name))


def test_vits_states_and_maps_match_and_so_do_the_formulas_gradients():
    (module, model), inputs = both(VIT), inputs_for(VIT)
    assert_states_and_maps_match(module, model, inputs)
    with prenorm.reference():
        assert_matches(module, model, inputs)


OTHER_SIZE = {"crop_size": {"height": 98, "width": 154}}


def test_dinov2_takes_another_image_size(monkeypatch):
    (module, model), inputs = both(DINO), inputs_for(DINO, **OTHER_SIZE)
    assert_states_and_maps_match(module, model, inputs)
    monkeypatch.setattr(hardware, "tuning", hardware.STOCK)  # sums in the order of transformers'
    assert_matches(module, model, inputs)


@pytest.mark.xfail(reason="1.3e-4 where oneDNN does the sums", raises=AssertionError)
def test_dinov2s_gradients_match_at_another_image_size():
    assert_matches(*both(DINO), inputs_for(DINO, **OTHER_SIZE))


def test_esm_turns_by_the_checkpoints_rounded_frequencies():
    module, _ = both(ESM)
    stored = safetensors.torch.load_file(Path(module.origin, "model.safetensors"))
    rounded = next(tensor for key, tensor in stored.items() if key.endswith("inv_freq"))
    assert torch.equal(module.encoder.blocks[0].attn.rotary.frequencies, rounded)
    assert not torch.equal(prenorm.Rotary(16).frequencies, rounded)


@pytest.mark.parametrize("name", [*TEXT_MODELS, VIT, DINO])
@torch.no_grad()
def test_the_head_matches_before_and_after_saving(name, tmp_path):
    (module, model), inputs = both(name), inputs_for(name)
    logits = module.head(module(**inputs)[0])
    real = inputs["attention_mask"] == 1 if logits.dim() == 3 else ...
    expected = logits_of(model, inputs)
    assert_close(logits[real], expected[real])
    save(pickle.loads(pickle.dumps(module)), tmp_path)
    saved = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    processors = [transformers.AutoProcessor.from_pretrained(each) for each in (name, tmp_path)]
    assert type(processors[0]) is type(processors[1])
    if name in TEXT_MODELS:
        assert processors[0](TEXTS) == processors[1](TEXTS)
    (tmp_path / "model.safetensors").unlink()  # pytest would keep gigabytes


@torch.no_grad()
def test_whisper_transcribes_from_our_states_and_after_saving(tmp_path):
    (module, model), inputs = both(WHISPER), inputs_for(WHISPER)
    options = {"language": "en", "max_new_tokens": 8}
    expected = model.generate(**inputs, **options)
    encoded = transformers.modeling_outputs.BaseModelOutput(module(**inputs)[0])
    assert torch.equal(module.shell.generate(encoder_outputs=encoded, **options), expected)
    save(module, tmp_path)
    assert torch.equal(
        type(model).from_pretrained(tmp_path).generate(**inputs, **options), expected
    )
    assert transformers.AutoProcessor.from_pretrained(tmp_path).feature_extractor.feature_size == 80


@torch.no_grad()
def test_whisper_skips_silence_only_when_asked():
    (module, _), inputs = both(WHISPER), inputs_for(WHISPER)
    silence = inputs["attention_mask"][:, ::2] == 0
    exact, short = module(**inputs)[0], module(**inputs, padding_mask=silence)[0]
    assert exact[0].any(-1).sum() == 1500
    assert short[0].any(-1).sum() == 250
    assert not torch.allclose(short[:, :250], exact[:, :250], atol=0.01)


@pytest.mark.filterwarnings("ignore:this hardware has no")
@pytest.mark.parametrize("name", [MINILM, MODERNBERT, VIT])
def test_frozen_embeddings_stay_close_in_low_precision(name):
    module, inputs = both(name)[0], inputs_for(name)
    mask = inputs["attention_mask"] == 0 if "attention_mask" in inputs else None

    @torch.no_grad()
    def embed(model):
        return prenorm.pool(model(**inputs)[0], mask, "first" if mask is None else "mean")

    exact = embed(module)
    for precision, least in ((None, 0.99999), ("bf16", 0.999), ("int8", 0.99)):
        cosines = torch.cosine_similarity(embed(prenorm.freeze(module, precision)), exact)
        assert cosines.mean() >= least, precision
