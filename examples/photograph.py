"""Classify a photograph, and show where the model looked.

python -m examples.photograph [photograph.jpg]
"""

import argparse
from pathlib import Path

import matplotlib.cbook
import matplotlib.pyplot as plt
from PIL import Image, ImageOps
from transformers import AutoImageProcessor

import prenorm
from prenorm.plot import overlay
from prenorm.pretrained import load


def main() -> None:
    sample = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", default=sample)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--out", type=Path, default=Path("out/photograph.png"))
    args = parser.parse_args()

    model, processor = load(args.model), AutoImageProcessor.from_pretrained(args.model)
    photograph = ImageOps.exif_transpose(Image.open(args.photograph)).convert("RGB")
    inputs = processor(photograph, return_tensors="pt")
    with prenorm.reference():  # relevance takes gradients with respect to the maps
        hidden, maps = model(**inputs, need_weights=True)
    logits = model.head(hidden)[0]

    # Rollout shows what the class token drew on at all; relevance, what spoke for one label.
    panels = {"rollout": prenorm.rollout(maps)}
    for label in logits.topk(3).indices.tolist():
        title = f"{model.config.id2label[label].split(',')[0]}: {logits.softmax(0)[label]:.1%}"
        panels[title] = prenorm.relevance(maps, logits[label])
        print(title)

    figure, axes = plt.subplots(1, len(panels), figsize=(12, 3.3), layout="constrained")
    for ax, (title, weights) in zip(axes, panels.items(), strict=True):
        overlay(weights[0], inputs["pixel_values"][0], ax=ax, title=title)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
