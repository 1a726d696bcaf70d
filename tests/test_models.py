"""Real checkpoints give what `transformers` gives. These tests download about 7 GB."""

import pickle
import re
import shutil
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.overrides import TorchFunctionMode

import prenorm
from prenorm.pretrained import load, save
from tests.families import (
    assert_close,
    assert_fast,
    encode,
    example_with,
    logits_of,
    trunk_of,
    twins,
)
from tests.test_package import code_of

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
MPNET, SMOL = "sentence-transformers/all-mpnet-base-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first is longer than ModernBERT's window, and the last leaves windows with only padding.
TEXTS = [
    " ".join(f"On day {day} the ferry left the harbour before the fog." for day in range(12)),
    "The river rose overnight, and the bridge was closed.",
    "Yes.",
]
PROTEINS = ["MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ" * 3, "MALWMRLL<mask>LLALLALWGPD", "GIVEQ"]


def ours(name, read=load):
    try:
        return read(name)
    except OSError as error:
        cause = error.__cause__
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (403, 404):
            pytest.skip(f"{name} is not available: {cause.response.status_code}")
        raise


def both(name):
    """Ours, and the same checkpoint in `transformers`."""
    module = ours(name)
    return module, type(module.shell).from_pretrained(name, attn_implementation="eager")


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


class NoFloat32(TorchFunctionMode):
    """`transformers` takes softmax and rotary positions in float32 even in a float64 model."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


class SdpaMaps(TorchFunctionMode):
    """SDPA returns no maps. Given the identity for values, they are its output."""

    def __init__(self):
        super().__init__()
        self.maps = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            q, k, _ = args
            identity = torch.eye(k.shape[-2]).expand(*k.shape[:-1], -1)
            self.maps.append(function(q.detach(), k.detach(), identity, **kwargs))
        return function(*args, **(kwargs or {}))


def results(outputs, probe, owner, gradients):
    """By name: the hidden states, the maps, and the gradients of a loss on the hidden states."""
    hidden, *maps = outputs
    owner.zero_grad()
    hidden.backward(probe.to(hidden.dtype))
    found = {"hidden states": hidden.detach()}
    found |= {f"maps {layer}": each.detach() for layer, each in enumerate(maps)}
    return found | {f"gradient {name}": g for name, g in gradients().items() if g is not None}


def gradients_of(trunk):
    return {name: parameter.grad for name, parameter in trunk.named_parameters()}


def errors(found, exact):
    """The RMS error of each tensor that both have. Of a sparse one, that of its rows in use."""

    def error(got, want):
        if want.is_sparse:
            got, want = got.coalesce().values(), want.coalesce().values()
        return float(torch.dist(got, want)) / want.numel() ** 0.5

    return {name: error(found[name], exact[name]) for name in found.keys() & exact.keys()}


def assert_as_exact_as_transformers(name, inputs):
    """Against float64, each tensor's RMS error is at most four times that of `transformers`."""
    module, model = both(name)
    if name in TEXT_MODELS:  # dense gradients of a whole vocabulary would take most of the time
        module.shell.get_input_embeddings().sparse = model.get_input_embeddings().sparse = True
    hidden, maps = module(**inputs, need_weights=True)
    probe = torch.randn_like(hidden)

    def theirs(attention):
        model.set_attn_implementation(attention)
        cast = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()}
        with SdpaMaps() as recorded:
            outputs = encode(model, cast, maps=attention == "eager")
        rows = inputs["attention_mask"][:, None, :, None] if name in TEXT_MODELS else 1
        outputs += [maps * rows for maps in recorded.maps]
        return results(outputs, probe, model, lambda: gradients_of(trunk_of(model)))

    eager, sdpa = theirs("eager"), theirs("sdpa")
    model.zero_grad()
    model.double()
    with NoFloat32():
        exact = theirs("eager")
    eager, sdpa = errors(eager, exact), errors(sdpa, exact)
    bound = {key: 4 * max(error, sdpa[key]) for key, error in eager.items()}

    with torch.no_grad():
        calls = {"inference": errors({"hidden states": module(**inputs)[0]}, exact)}
    for call, outputs in (("with maps", [hidden, *maps]), ("without maps", module(**inputs)[:1])):
        calls[call] = errors(
            results(outputs, probe, module, lambda: gradients_of(module.trunk)), exact
        )
    assert calls["with maps"].keys() == bound.keys()
    beyond = [
        f"{call}, {key}: {error:.1e} against a bound of {bound[key]:.1e}"
        for call, found in calls.items()
        for key, error in sorted(found.items())
        if not error <= bound[key]
    ]
    assert not beyond, "\n".join(beyond)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_is_as_exact_as_in_transformers(name):
    assert_as_exact_as_transformers(name, inputs_for(name))


@pytest.mark.parametrize("name", [MINILM, MODERNBERT, ESM])
def test_so_is_text_that_is_padded_on_the_left(name):
    assert_as_exact_as_transformers(name, inputs_for(name, padding_side="left"))


@pytest.mark.parametrize(
    ("name", "options"),
    [(VIT, {}), (DINO, {}), (DINO, {"crop_size": {"height": 98, "width": 154}}), (WHISPER, {})],
    ids=str,
)
def test_images_and_speech_are_as_exact_as_in_transformers(name, options):
    assert_as_exact_as_transformers(name, inputs_for(name, **options))


def test_the_first_example_gives_the_checkpoints_own_vectors_on_long_texts():
    texts, scope = [TEXTS[1], TEXTS[0] * 2 + TEXTS[1] * 9, TEXTS[0] * 5], {}
    exec(re.sub("(?m)^texts = .*", f"texts = {texts}", example_with(MINILM)), scope)
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts, convert_to_tensor=True)
    assert_close(scope["vectors"], expected)


def test_the_code_of_the_page_on_accelerate_runs():
    exec(code_of("docs/accelerate.md"), {})


def test_a_sentence_model_is_saved_whole_from_an_empty_cache(tmp_path):
    texts, folder = [TEXTS[0] * 3, *TEXTS], tmp_path / "saved"
    module = load(MINILM, cache_dir=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    save(module, folder)
    saved, original = (SentenceTransformer(each).encode(texts) for each in (str(folder), MINILM))
    assert (saved == original).all()


@torch.no_grad()
def test_an_answer_is_as_likely_with_padding_as_without():
    module, model = both(name := "distilbert/distilbert-base-cased-distilled-squad")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pair = {"text": "What was closed?", "text_pair": TEXTS[1], "return_tensors": "pt"}
    expected = logits_of(model, tokenizer(**pair)).softmax(1)
    hidden, _ = module(**tokenizer(**pair, padding="max_length", max_length=384))
    assert_close(module.head(hidden).softmax(1)[:, : expected.shape[1]], expected)


def test_esm_turns_by_the_checkpoints_rounded_frequencies():
    module = ours(ESM)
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
    module, inputs = ours(WHISPER), inputs_for(WHISPER)
    silence = inputs["attention_mask"][:, ::2] == 0
    exact, short = module(**inputs)[0], module(**inputs, padding_mask=silence)[0]
    assert exact[0].any(-1).sum() == 1500
    assert short[0].any(-1).sum() == 250
    assert not torch.allclose(short[:, :250], exact[:, :250], atol=0.01)


@pytest.mark.filterwarnings("ignore:this hardware has no")
@pytest.mark.parametrize("name", [MINILM, MODERNBERT, VIT])
def test_frozen_embeddings_stay_close_in_low_precision(name):
    module, inputs = ours(name), inputs_for(name)
    mask = inputs["attention_mask"] == 0 if "attention_mask" in inputs else None

    @torch.no_grad()
    def embed(model):
        return prenorm.pool(model(**inputs)[0], mask, "first" if mask is None else "mean")

    exact = embed(module)
    for precision, least in ((None, 0.99999), ("bf16", 0.999), ("int8", 0.99)):
        cosines = torch.cosine_similarity(embed(prenorm.freeze(module, precision)), exact)
        assert cosines.mean() >= least, precision


@pytest.mark.parametrize("name", [MINILM, MPNET, SMOL])
def test_an_accelerated_model_encodes_the_same_vectors(name):
    def read(name):
        return SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})

    fast, plain = twins(ours(name, read))
    assert_fast(fast, fast.preprocess(TEXTS), packed=True)
    expected = plain.encode(TEXTS, convert_to_tensor=True)
    assert_close(fast.encode(TEXTS, convert_to_tensor=True), expected)
    rounded = prenorm.freeze(fast, "bf16").encode(TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(rounded, expected).min() > 0.999


def test_an_accelerated_reranker_gives_the_same_scores():
    fast, plain = twins(ours("cross-encoder/ms-marco-MiniLM-L6-v2", CrossEncoder))
    pairs = [("Why was the bridge closed?", text) for text in TEXTS]
    assert_fast(fast, fast.preprocess(pairs), packed=True)
    assert_close(*(each.predict(pairs, convert_to_tensor=True) for each in (fast, plain)))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-base", WHISPER])
@torch.no_grad()
def test_a_decoder_writes_the_same_behind_an_accelerated_encoder(name):
    auto = "AutoModelForSpeechSeq2Seq" if name == WHISPER else "AutoModelForSeq2SeqLM"
    (fast, plain), inputs = (
        twins(ours(name, getattr(transformers, auto).from_pretrained)),
        inputs_for(name),
    )
    assert_fast(fast.get_encoder(), inputs, packed=name != WHISPER)
    assert_close(encode(fast, inputs, maps=False)[0], encode(plain, inputs, maps=False)[0])
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=8) for each in (fast, plain)))


@torch.no_grad()
def test_accelerated_wav2vec2_gives_the_same_letters():
    fast, plain = twins(
        ours("facebook/wav2vec2-base-960h", transformers.AutoModelForCTC.from_pretrained)
    )
    seconds = torch.arange(32_000) / 16_000
    mask = (seconds < torch.tensor([[2.0], [0.7]])).long()
    inputs = {"input_values": (1200 * seconds**2).sin() * mask, "attention_mask": mask}
    assert_fast(fast, inputs)
    assert_close(fast(**inputs).logits, plain(**inputs).logits)


@torch.no_grad()
def test_accelerated_siglip_matches_the_same_captions():
    name = "google/siglip-base-patch16-224"
    fast, plain = twins(ours(name, transformers.AutoModel.from_pretrained))
    options = {"padding": "max_length", "return_attention_mask": True, "return_tensors": "pt"}
    inputs = {
        **transformers.AutoTokenizer.from_pretrained(name)(TEXTS[1:], **options),
        **inputs_for(VIT),
    }
    assert_fast(fast.text_model, inputs["input_ids"], inputs["attention_mask"], packed=True)
    assert_close(fast(**inputs).logits_per_text, plain(**inputs).logits_per_text)
