"""Trains a classifier to tell which package a docstring is from, and draws its attention."""

import copy
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import prenorm
from benchmarks.peers import Textbook
from examples.classifier import MAX_WORDS, Classifier, accuracy, train_step
from examples.corpus import PACKAGES, PAD, Vocabulary, docstrings, words_of

EPOCHS, BATCH, RATE = 12, 32, 1e-3
SENTENCE = "Wait until the event loop has finished the task, then cancel the future."
OUT = Path("out")


class TextbookClassifier(Classifier):
    """The same model, with the same weights, on the block that everyone writes by hand."""

    def __init__(self, model: Classifier) -> None:
        super().__init__(model.words.num_embeddings)
        self.load_state_dict(model.state_dict())
        self.encoder = Textbook(self.encoder)

    def forward(self, ids: Tensor) -> tuple[Tensor, None]:
        hidden, _ = self.encoder(self.embed(ids), ids == PAD)
        return self.head(prenorm.pool(hidden, ids == PAD)), None


def adamw(model: Classifier) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), RATE, fused=True)


def step_times(model: Classifier, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
    """The median seconds of a training step, ours and the textbook's, on the same batches."""
    models = [copy.deepcopy(model).train(), TextbookClassifier(model).train()]
    optimizers, times = [adamw(model) for model in models], [[], []]
    for batch in tqdm(batches, "timing both"):
        for model, optimizer, record in zip(models, optimizers, times, strict=True):
            start = time.perf_counter()
            train_step(model, optimizer, *batch)
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]


def main() -> None:
    torch.manual_seed(0)
    training, held_out = docstrings()
    vocabulary = Vocabulary(text for text, _ in training)
    model, order, batches = Classifier(len(vocabulary)), random.Random(0), []
    for _ in range(EPOCHS):
        batches += vocabulary.batches(order.sample(training, len(training)), BATCH, MAX_WORDS)
    ids = batches[0][0]
    print(f"{len(training):,} docstrings from {', '.join(PACKAGES)}. The first batch's route:")
    print(prenorm.explain(model, model.embed(ids), ids == PAD), end="\n\n")

    optimizer = adamw(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in (progress := tqdm(batches, "training")):
        progress.set_postfix(loss=f"{train_step(model, optimizer, *batch):.3f}", refresh=False)
        schedule.step()
    ours, textbook = step_times(model, batches[:30])

    right = accuracy(model, vocabulary.batches(held_out, BATCH, MAX_WORDS))
    ((commonest, _),) = Counter(label for _, label in training).most_common(1)
    majority = statistics.mean(label == commonest for _, label in held_out)
    print(f"\nheld-out accuracy  {right:.1%}  (majority class: {majority:.1%})")
    print(
        f"training step      {ours * 1e3:.0f} ms  (textbook block: {textbook * 1e3:.0f} ms, "
        f"{textbook / ours:.1f} times as long)"
    )

    with torch.no_grad():
        logits, maps = model(vocabulary.encode([SENTENCE], MAX_WORDS), need_weights=True)
    words, label = words_of(SENTENCE), PACKAGES[logits.argmax()]
    figure = prenorm.plot.heatmap(maps[-1][0].mean(0), words, title=f"Last layer; class: {label}")
    OUT.mkdir(exist_ok=True)
    figure.savefig(OUT / "attention.png")
    prenorm.plot.html(maps, words).save(OUT / "attention.html")
    print(f"attention          {OUT / 'attention.png'}, and each head in {OUT / 'attention.html'}")


if __name__ == "__main__":
    main()
