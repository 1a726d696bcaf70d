"""`accelerate` through the tools that people use, against the same model untouched.

python -m benchmarks.accelerate [--onnx PYTHON] [--openvino PYTHON]
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import prenorm
from benchmarks import backends
from benchmarks.timing import Step, Timing, against, race, report, table
from examples.corpus import PACKAGES, docstrings

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do I wait for several tasks?"
EXAMPLES = docstrings()[0]
TEXTS = [text for text, _ in EXAMPLES[:256]]

# On any CPU, and where oneDNN's matmul is at least 1.5 times the stock one.
BATCHES, ONE_QUERY, TRAINING, INT8 = "2x (3.5x)", "2x", "5x (8x)", 2.0

Row = list[object]


def row(name: str, work: str, ours: Timing, peer: str, theirs: Timing, target: str | float) -> Row:
    ratio = theirs.seconds / ours.seconds
    verdict = (
        f"{ratio:.2f} [target {target}]" if isinstance(target, str) else against(ratio, target)
    )
    return [name.split("/")[1], work, ours, peer, theirs, verdict]


def with_twin(
    model: torch.nn.Module, name: str, work: str, method: str, inputs, target: str
) -> Row:
    calls = [getattr(each, method) for each in (prenorm.accelerate(copy.deepcopy(model)), model)]
    np.testing.assert_allclose(*(call(inputs) for call in calls), rtol=1e-4, atol=1e-4)
    steps = {number: lambda _, call=call: call(inputs) for number, call in enumerate(calls)}
    ours, theirs = race(steps, 2.0, 2).values()
    return row(name, work, ours, "untouched", theirs, target)


def inference() -> Iterator[Row]:
    model = SentenceTransformer(MINILM, device="cpu")
    yield with_twin(model, MINILM, "`encode` of 256 texts", "encode", TEXTS, BATCHES)
    yield with_twin(model, MINILM, "`encode` of one query", "encode", QUERY, ONE_QUERY)
    model = SentenceTransformer(MPNET, device="cpu")
    yield with_twin(model, MPNET, "`encode` of one query", "encode", QUERY, ONE_QUERY)
    model, pairs = CrossEncoder(RERANKER, device="cpu"), [(QUERY, text) for text in TEXTS[:100]]
    yield with_twin(model, RERANKER, "`predict` of 100 pairs", "predict", pairs, BATCHES)


class Clock(transformers.TrainerCallback):
    """From the end of one step to the end of the next, so that the tokenizer counts."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.ends.append(time.perf_counter())


def training(folder: str, size: int = 16, steps: int = 8) -> Row:
    """Both see the same batches. Their lengths differ, so the time is the mean over all."""
    tokenizer, shares = transformers.AutoTokenizer.from_pretrained(MINILM), []
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=len(PACKAGES)
    )

    def collate(examples: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*examples, strict=True)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        shares.append(batch["attention_mask"].flatten())
        return {**batch, "labels": torch.tensor(labels)}

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1 + steps,
        per_device_train_batch_size=size,
        **{"save_strategy": "no", "logging_strategy": "no", "report_to": "none"},
        **{"remove_unused_columns": False, "disable_tqdm": True, "use_cpu": True},
    )
    twins, times = (prenorm.accelerate(copy.deepcopy(model)), model), []
    with torch.no_grad():
        torch.testing.assert_close(*(each(**collate(EXAMPLES[:8])).logits for each in twins))
    for each in twins:
        clock = Clock()
        trainer = transformers.Trainer(each, arguments, collate, EXAMPLES, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        seconds = np.diff(clock.ends)
        times.append(Timing(seconds.mean(), seconds.std() / seconds.mean()))
    work = f"a `Trainer` step on {size} shuffled texts, {torch.cat(shares).float().mean():.0%} real"
    return row(MINILM, work, times[0], "untouched", times[1], TRAINING)


def ctranslate2_step(model: SentenceTransformer, folder: Path) -> tuple[Step, np.ndarray]:
    """With batches sorted by length and of 32 texts, as `encode` makes them."""
    import ctranslate2

    ctranslate2.converters.TransformersConverter(MINILM).convert(str(folder), quantization="int8")
    threads = torch.get_num_threads()
    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)

    def encode(number: int) -> np.ndarray:
        ids = model.tokenizer(TEXTS, truncation=True, max_length=model.max_seq_length).input_ids
        order, vectors = np.argsort([len(each) for each in ids]), []
        for start in range(0, len(order), 32):
            batch = [ids[index] for index in order[start : start + 32]]
            hidden = np.asarray(encoder.forward_batch(batch).last_hidden_state)
            vectors += [each[: len(own)].mean(0) for each, own in zip(hidden, batch, strict=True)]
        stacked = np.stack(vectors)[order.argsort()]
        return stacked / np.linalg.norm(stacked, axis=1, keepdims=True)

    return encode, encode(0)


def int8(pythons: dict[str, Path], folder: Path) -> Iterator[Row]:
    model = SentenceTransformer(MINILM, device="cpu")
    exact, frozen = model.encode(TEXTS), prenorm.freeze(prenorm.accelerate(model), "int8")
    with ExitStack() as processes:
        contenders = {"ours": (lambda _: frozen.encode(TEXTS), frozen.encode(TEXTS))}
        for name, python in pythons.items():
            peer = backends.started(python, name, MINILM, TEXTS, folder / name)
            contenders[f"its `{name}` back end"] = processes.enter_context(peer)
        contenders["CTranslate2"] = ctranslate2_step(model, folder / "ctranslate2")
        cosines = {
            name: (vectors * exact).sum(1).mean() for name, (_, vectors) in contenders.items()
        }
        assert min(cosines.values()) > 0.9, cosines
        times = race({name: step for name, (step, _) in contenders.items()}, 4.0, 3)
    work, ours = f"`encode` of 256 texts, int8, cosine {cosines['ours']:.4f}", times.pop("ours")
    for name, theirs in times.items():
        yield row(MINILM, work, ours, f"{name}, cosine {cosines[name]:.4f}", theirs, INT8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("onnx", "openvino"):
        parser.add_argument(f"--{name}", type=Path, help=f"has sentence-transformers[{name}]")
    pythons = {name: path for name, path in vars(parser.parse_args()).items() if path}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as folder:
        rows = [*inference(), training(folder), *int8(pythons, Path(folder))]
    header = ["model", "work", "prenorm, ms", "peer", "peer, ms", "speed-up"]
    notes = (
        f"transformers {transformers.__version__}, sentence-transformers "
        f"{sentence_transformers.__version__}, float32 unless stated. The texts are docstrings of "
        "Python's standard library, tokenized inside the timed call. A `Trainer` step is the mean "
        "over the same eight batches, with the default optimizer and clipping. A cosine is the "
        "mean over the texts, to the float32 vectors."
    )
    report("accelerate", "Accelerated models", f"{notes}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
