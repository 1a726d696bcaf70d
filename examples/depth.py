"""Does pre-norm train where post-norm fails? A grid of depths and learning rates, with no warm-up.

Each run trains the demo's classifier, at a smaller width, for a few epochs on the docstrings.
"""

import functools
import itertools
import random
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

from examples.classifier import Classifier, accuracy, train_step
from examples.corpus import Vocabulary, docstrings
from prenorm import Encoder, PostNormBlock, TransformerBlock

BLOCKS = {"pre-norm": TransformerBlock, "post-norm": PostNormBlock}
DEPTHS, RATES, SEEDS = (2, 6, 12), (1e-3, 3e-3, 1e-2), (0, 1, 2)
WIDTH, WORDS, BATCH, EPOCHS = 48, 16, 32, 4
PICTURE = Path("docs/images/depth.svg")

corpus = functools.cache(docstrings)


def train(kind: str, depth: int, rate: float, seed: int) -> float:
    """The held-out accuracy of one run."""
    torch.set_num_threads(1)  # the runs share the cores
    torch.manual_seed(seed)
    (training, held_out), order = corpus(), random.Random(seed)
    vocabulary = Vocabulary(text for text, _ in training)
    blocks = [BLOCKS[kind](WIDTH, 2, 4 * WIDTH) for _ in range(depth)]
    norm = nn.LayerNorm(WIDTH) if kind == "pre-norm" else None  # a post-norm block ends with one
    model = Classifier(len(vocabulary), Encoder.from_blocks(blocks, norm))
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for _ in range(EPOCHS):
        for batch in vocabulary.batches(order.sample(training, len(training)), BATCH, WORDS):
            train_step(model, optimizer, *batch)
    return accuracy(model, vocabulary.batches(held_out, BATCH, WORDS))


def draw(scores: dict[tuple, float]) -> None:
    labels = Counter(label for _, label in corpus()[1])
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for depth, axes in zip(DEPTHS, figure.subplots(1, len(DEPTHS), sharey=True), strict=True):
        for kind, color in zip(BLOCKS, ("#2a6f97", "#d1603d"), strict=True):
            runs = [[scores[kind, depth, rate, seed] for seed in SEEDS] for rate in RATES]
            means = [statistics.mean(seeds) for seeds in runs]
            axes.plot(RATES, means, color=color, label=kind)
            axes.plot(RATES, runs, ".", color=color, alpha=0.6)
            print(f"{kind}, {depth} layers:", *(f"{mean:.0%}" for mean in means))
        axes.axhline(
            max(labels.values()) / labels.total(), color="0.5", ls="--", label="majority class"
        )
        axes.set(xscale="log", xlabel="learning rate", title=f"{depth} layers", ylim=(0, 0.85))
        axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    figure.axes[0].set_ylabel("held-out accuracy")
    figure.axes[0].legend(frameon=False, loc="center left", bbox_to_anchor=(0, 0.4))
    PICTURE.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PICTURE, metadata={"Date": None})


def main() -> None:
    grid = list(itertools.product(BLOCKS, DEPTHS, RATES, SEEDS))
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as workers:
        scores = list(tqdm(workers.map(train, *zip(*grid, strict=True)), total=len(grid)))
    draw(dict(zip(grid, scores, strict=True)))


if __name__ == "__main__":
    main()
