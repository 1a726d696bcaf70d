"""Trains a current encoder on jagged batches: grouped queries, norms on q and k, and ALiBi.

python -m examples.jagged
"""

import argparse
import random

import torch
from torch import Tensor, nn

import prenorm
from examples.classifier import MAX_WORDS, accuracy, train_step
from examples.corpus import PACKAGES, PAD, Example, Vocabulary, docstrings

WIDTH, HEADS, BATCH = 128, 4, 32


def block() -> prenorm.TransformerBlock:
    attn = prenorm.MultiHeadSelfAttention(
        WIDTH,
        HEADS,
        num_kv_heads=2,
        q_norm=nn.RMSNorm(WIDTH // HEADS),
        k_norm=nn.RMSNorm(WIDTH // HEADS),
        position_bias=prenorm.ALiBi(HEADS),
    )
    ffn = prenorm.feed_forward(WIDTH, 2 * WIDTH, activation=prenorm.Gated(nn.SiLU()))
    return prenorm.TransformerBlock.from_parts(
        attn=attn, norm1=nn.RMSNorm(WIDTH), norm2=nn.RMSNorm(WIDTH), ffn=ffn
    )


class Classifier(nn.Module):
    """It has no table of positions: ALiBi tells the attention how far apart two words are."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, WIDTH)
        self.encoder = prenorm.Encoder.from_blocks([block(), block()], nn.RMSNorm(WIDTH))
        self.head = nn.Linear(WIDTH, len(PACKAGES))
        nn.init.normal_(self.words.weight, std=0.05)

    def forward(self, ids: Tensor) -> tuple[Tensor, None]:
        """Jagged word ids -> the logits (B, classes)."""
        hidden, maps = self.encoder(self.words(ids))
        return self.head(prenorm.pool(hidden)), maps


def jagged_batches(vocabulary: Vocabulary, examples: list[Example]) -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.nested.masked_select(ids, ids != PAD), labels)
        for ids, labels in vocabulary.batches(examples, BATCH, MAX_WORDS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    (training, held_out), order = docstrings(), random.Random(0)
    vocabulary = Vocabulary(text for text, _ in training)
    model = Classifier(len(vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for epoch in range(1, epochs + 1):
        batches = jagged_batches(vocabulary, order.sample(training, len(training)))
        losses = [train_step(model.train(), optimizer, *batch) for batch in batches]
        right = accuracy(model, jagged_batches(vocabulary, held_out))
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}, held-out accuracy {right:.1%}")


if __name__ == "__main__":
    main()
