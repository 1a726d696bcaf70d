"""Search the docstrings of Python's standard library by meaning.

python -m examples.search "wait until several tasks have finished"
"""

import argparse
import textwrap

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import prenorm
from examples.corpus import PACKAGES, docstrings
from prenorm.pretrained import Pretrained, load

# The limit in tokens, the mean and the unit length are those of this checkpoint.
MODEL, LIMIT = "sentence-transformers/all-MiniLM-L6-v2", 256
QUERIES = ["wait until several tasks have finished", "make special characters safe for a URL"]


@torch.inference_mode()
def embed(
    model: Pretrained, tokenizer: PreTrainedTokenizerBase, texts: list[str], batch_size: int = 32
) -> Tensor:
    """A unit vector for each text. Texts of like length share a batch, which spares padding."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    vectors = []
    for start in range(0, len(order), batch_size):
        batch = [texts[index] for index in order[start : start + batch_size]]
        inputs = tokenizer(
            batch, padding=True, truncation=True, max_length=LIMIT, return_tensors="pt"
        ).to(model.shell.device)
        hidden, _ = model(**inputs)
        vectors.append(prenorm.pool(hidden, inputs["attention_mask"] == 0))
    return F.normalize(torch.cat(vectors))[torch.tensor(order).argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    args = parser.parse_args()

    model, tokenizer = load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    examples = [example for part in docstrings() for example in part]
    index = embed(model, tokenizer, [text for text, _ in examples])
    similarities = embed(model, tokenizer, args.queries) @ index.T
    for query, scores in zip(args.queries, similarities, strict=True):
        print(f"\n{query}")
        for found in scores.topk(3).indices.tolist():
            text, label = examples[found]
            print(f"  {scores[found]:.2f}  {PACKAGES[label]:<9}  {textwrap.shorten(text, 76)}")


if __name__ == "__main__":
    main()
