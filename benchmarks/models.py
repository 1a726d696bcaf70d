"""Pretrained models, end to end, against `transformers` and `sentence-transformers`.

python -m benchmarks.models
"""

import argparse
import copy
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import sentence_transformers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.timing import DEVICE, Step, race, report, table
from examples.corpus import PACKAGES, Vocabulary, docstrings
from examples.search import LIMIT, embed
from prenorm.pretrained import convert, load

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
MODERNBERT, VIT = "answerdotai/ModernBERT-base", "google/vit-base-patch16-224"
DINO, WHISPER = "facebook/dinov2-small", "openai/whisper-tiny"

# The same shapes without a download.
CONFIGS = {
    MINILM: transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    DISTILBERT: transformers.DistilBertConfig(),
    MODERNBERT: transformers.ModernBertConfig(),
    VIT: transformers.ViTConfig(),
    DINO: transformers.Dinov2Config(
        hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518
    ),
    WHISPER: transformers.WhisperConfig(),
}
SHAPES = {VIT: (4, 3, 224, 224), DINO: (4, 3, 224, 224), WHISPER: (1, 80, 3000)}

# On any CPU, and where oneDNN's matmul is at least 1.5 times the stock one.
SHUFFLED, SORTED, UNPADDED = "4x (7x)", "1.3x (2.2x)", "1.05x (1.8x)"

ON_GPU = DEVICE.type == "cuda"
DTYPE, SCALE = (torch.bfloat16, 8) if ON_GPU else (torch.float32, 1)
EXAMPLES = docstrings()[0]
TEXTS = [text for text, _ in EXAMPLES]


class Race(NamedTuple):
    work: str
    peer: str
    target: str
    ours: Step
    theirs: Step


def check(ours: Tensor, theirs: Tensor) -> None:
    """A wrong result gets no time. In bf16 both sides round, so the bound is on the RMS."""
    difference, theirs = ours.float() - theirs.float(), theirs.float()
    if ON_GPU:
        error, bound = difference.norm() / theirs.norm(), 5e-2
    else:
        error, bound = difference.abs().max() / theirs.abs().max(), 1e-4
    if not error <= bound:
        raise AssertionError(f"the outputs differ by {error:.1e} of their scale")


def against_transformers(
    model: transformers.PreTrainedModel,
    inputs: Callable[[int], dict[str, Tensor]],
    work: str,
    target: str,
    maps: bool = False,
    train: bool = False,
) -> Race:
    """`inputs` makes the batch with this number, inside the timed call."""
    model = model.to(DEVICE).eval()
    model.set_attn_implementation("eager" if maps else "sdpa")
    module = convert(model)
    trunk = model.get_encoder() if model.config.is_encoder_decoder else model.base_model

    @torch.inference_mode()
    def ours(number: int) -> list[Tensor]:
        hidden, weights = module(**inputs(number), need_weights=maps)
        return [hidden, *(weights or ())]

    @torch.inference_mode()
    def theirs(number: int) -> list[Tensor]:
        out = trunk(**inputs(number), output_attentions=maps)
        return [out.last_hidden_state, *(out.attentions or ())]

    mask = inputs(0).get("attention_mask")
    real = ... if mask is None else mask == 1
    try:
        for got, want in zip(ours(0), theirs(0), strict=True):
            check(got.movedim(-2, 1)[real], want.movedim(-2, 1)[real])
    except AssertionError:  # the checkpoint may amplify the rounding of both: then float64 decides
        with torch.no_grad():
            exact = copy.deepcopy(trunk).double()(**inputs(0), output_attentions=maps)
        exact = [exact.last_hidden_state, *(exact.attentions or ())]
        for want, *both in zip(exact, ours(0), theirs(0), strict=True):
            our_error, their_error = ((x - want).movedim(-2, 1)[real].norm() for x in both)
            if not our_error <= 4 * their_error:  # the bound of docs/pretrained.md
                raise
    work += (", fine-tuning" if train else "") + (", maps" if maps else "")
    peer = f"transformers, {'eager' if maps else 'SDPA'}"
    if not train:
        return Race(work, peer, target, ours, theirs)

    def training(owner: torch.nn.Module, logits_of: Callable[..., Tensor]) -> Step:
        optimizer = torch.optim.AdamW(owner.train().parameters(), 1e-5, fused=True)

        def step(number: int) -> None:
            logits = logits_of(**inputs(number))
            labels = [label for _, label in batch_of(number, len(logits))]
            F.cross_entropy(logits, torch.tensor(labels, device=DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return Race(
        work,
        peer,
        target,
        training(module, lambda **batch: module.head(module(**batch, need_weights=maps)[0])),
        training(model, lambda **batch: model(**batch, output_attentions=maps).logits),
    )


def batch_of(number: int, size: int) -> list[tuple[str, int]]:
    return [EXAMPLES[(number * size + index) % len(EXAMPLES)] for index in range(size)]


def shuffled(source: str, size: int, **ways: bool) -> Race:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=len(PACKAGES), dtype=DTYPE
    )

    def inputs(number: int) -> dict[str, Tensor]:
        texts = [text for text, _ in batch_of(number, size * SCALE)]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=LIMIT, return_tensors="pt"
        )
        return batch.to(DEVICE)

    masks = torch.cat([inputs(number)["attention_mask"].flatten() for number in range(10, 14)])
    work = f"{size * SCALE} shuffled texts of up to {LIMIT} tokens, {masks.float().mean():.0%} real"
    return against_transformers(model, inputs, work, SHUFFLED, **ways)


def one_sentence(source: str) -> Race:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source, dtype=DTYPE)

    def inputs(number: int) -> dict[str, Tensor]:
        return tokenizer("How do I wait for several tasks?", return_tensors="pt").to(DEVICE)

    return against_transformers(model, inputs, "one short sentence", "")


def unpadded(source: str, shape: tuple[int, ...], **ways: bool) -> Race:
    model = transformers.AutoModel.from_pretrained(source, dtype=DTYPE)
    size = shape[0] * SCALE
    batch = {model.main_input_name: torch.randn(size, *shape[1:], device=DEVICE, dtype=DTYPE)}
    work = f"{size} images" if len(shape) == 4 else f"{size} x 30 s of sound"
    return against_transformers(model, lambda number: batch, work, UNPADDED, **ways)


def sorted_by_length(source: str) -> Race:
    peer = sentence_transformers.SentenceTransformer(source, device=str(DEVICE)).to(DTYPE)
    peer.max_seq_length = LIMIT
    module, texts = load(source, dtype=DTYPE).to(DEVICE), TEXTS[: 256 * SCALE]

    def ours(number: int) -> Tensor:
        return embed(module, peer.tokenizer, texts)

    def theirs(number: int) -> Tensor:
        return peer.encode(texts, convert_to_tensor=True, normalize_embeddings=True)

    check(ours(0), theirs(0))
    work = f"{len(texts)} texts, sorted by length into batches of 32"
    return Race(work, "sentence-transformers", SORTED, ours, theirs)


def races(source_of: Callable[[str], str]) -> Iterator[tuple[str, Race]]:
    for train, size in ((False, 32), (True, 16)):
        for maps in (False, True):
            yield MINILM, shuffled(source_of(MINILM), size, maps=maps, train=train)
    yield MINILM, sorted_by_length(source_of(MINILM))
    yield MINILM, one_sentence(source_of(MINILM))
    for name, size in ((DISTILBERT, 16), (MODERNBERT, 8)):
        yield name, shuffled(source_of(name), size)
    for name, shape in SHAPES.items():
        for maps in (False, True):
            yield name, unpadded(source_of(name), shape, maps=maps)


def random_checkpoint(root: str, name: str) -> str:
    """A folder with random weights of this model's shape, and a tokenizer of whole words."""
    folder = Path(root, name)
    if not folder.exists():
        transformers.AutoModel.from_config(CONFIGS[name]).save_pretrained(folder)
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *Vocabulary(TEXTS).ids]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", action="store_true", default=ON_GPU, help="download nothing")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    rows = []
    with tempfile.TemporaryDirectory() as root:
        for name, each in races(functools.partial(random_checkpoint, root) if args.random else str):
            ours, theirs = race({"ours": each.ours, "theirs": each.theirs}, 2.0, 4).values()
            ratio = f"{theirs.seconds / ours.seconds:.2f}"
            ratio += "" if ON_GPU or not each.target else f" [target {each.target}]"
            rows.append([name.split("/")[1], each.work, ours, each.peer, theirs, ratio])
            print(*rows[-1], sep=" | ", flush=True)
    header = ["model", "work", "prenorm, ms", "peer", "peer, ms", "speed-up"]
    notes = (
        f"{'Random' if args.random else 'Pretrained'} weights in {DTYPE}; transformers "
        f"{transformers.__version__}, sentence-transformers {sentence_transformers.__version__}. "
        "The texts are docstrings of Python's standard library, tokenized inside the timed call. "
        "Fine-tuning is forward, backward and a fused AdamW step."
    )
    report("models", "Pretrained models", f"{notes}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
