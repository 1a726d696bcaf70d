"""Fine-tune a pretrained encoder to tell which package a docstring comes from.

python -m examples.finetune
"""

import argparse
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, get_linear_schedule_with_warmup, pipeline

from examples.corpus import PACKAGES, Example, docstrings
from prenorm.pretrained import load, save

BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--out", default="out/finetuned")
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = load(args.model, id2label=dict(enumerate(PACKAGES))).to(device)  # with a new classifier
    train, held_out = docstrings()

    def predict(examples: list[Example]) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and the labels of each batch."""
        for start in range(0, len(examples), BATCH):
            texts, labels = zip(*examples[start : start + BATCH], strict=True)
            inputs = tokenizer(
                texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
            )
            hidden, _ = model(**inputs.to(device))
            yield model.head(hidden), torch.tensor(labels, device=device)

    steps = args.epochs * -(-len(train) // BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for epoch in range(1, args.epochs + 1):
        model.train()
        for logits, labels in predict(random.sample(train, len(train))):
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum((logits.argmax(1) == labels).sum() for logits, labels in predict(held_out))
        print(f"epoch {epoch}: {right / len(held_out):.1%} of {len(held_out)} held-out texts right")

    save(model, args.out, tokenizer=tokenizer)
    text = "Cancel the task, and wake up the event loop."
    answer = pipeline("text-classification", args.out)(text)[0]
    print(f"transformers loads {args.out}, and takes {text!r} for {answer['label']}")


if __name__ == "__main__":
    main()
