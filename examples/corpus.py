"""Real text that needs no download: the docstrings of Python's standard library, by package."""

import ast
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml")
PAD, UNKNOWN = 0, 1

Example = tuple[str, int]  # a text, and the index of its package


def docstrings() -> tuple[list[Example], list[Example]]:
    """A training set and a held-out fifth, shuffled, with no text in both."""
    labels: dict[str, int] = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" in path.parts[-3:-1]:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(
                    node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
                ):
                    words = (ast.get_docstring(node) or "").split()
                    if len(words) >= 4:
                        labels.setdefault(" ".join(words), label)
    examples = list(labels.items())
    random.Random(0).shuffle(examples)
    return examples[len(examples) // 5 :], examples[: len(examples) // 5]


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+|[^\w\s]", text.lower())


class Vocabulary:
    """The words that occur at least twice."""

    def __init__(self, texts: Iterable[str]) -> None:
        counts = Counter(word for text in texts for word in words_of(text))
        frequent = sorted(word for word, count in counts.items() if count > 1)
        self.ids = {word: number for number, word in enumerate(frequent, start=UNKNOWN + 1)}

    def __len__(self) -> int:
        return len(self.ids) + UNKNOWN + 1

    def encode(self, texts: Iterable[str], limit: int) -> Tensor:
        """(B, T) ids, each text cut at `limit` words and padded on the right to the longest."""
        rows = [[self.ids.get(word, UNKNOWN) for word in words_of(text)[:limit]] for text in texts]
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD)

    def batches(
        self, examples: list[Example], size: int, limit: int
    ) -> list[tuple[Tensor, Tensor]]:
        """(ids, labels) for each run of `size` examples."""
        runs = [examples[start : start + size] for start in range(0, len(examples), size)]
        return [
            (
                self.encode((text for text, _ in run), limit),
                torch.tensor([label for _, label in run]),
            )
            for run in runs
        ]
