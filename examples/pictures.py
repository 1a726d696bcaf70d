"""Draws the pictures of `docs/maps.md` from pretrained models."""

import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from prenorm import Select, plot
from prenorm.pretrained import load

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The ferry left early because it could not sail in the fog."
FOLDER = Path("docs/images")


@torch.no_grad()
def main() -> None:
    model, inputs = load(MODEL), AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt")
    choice = Select(layers=[0, 2, 4], heads=[0, 3, 6, 9])
    _, maps = model(**inputs, need_weights=choice)
    FOLDER.mkdir(parents=True, exist_ok=True)
    head = plot.heatmap(maps[0][0, 0], inputs.tokens(), title="MiniLM, layer 0, head 0")
    head.savefig(FOLDER / "heatmap.png", dpi=80)
    plot.grid(maps, inputs.tokens(), heads=choice.heads).savefig(FOLDER / "grid.png", dpi=80)
    photograph = [sys.executable, "-m", "examples.photograph", "--out", FOLDER / "photograph.jpg"]
    subprocess.run(photograph, check=True)


if __name__ == "__main__":
    main()
