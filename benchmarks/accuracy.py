"""What bf16 and int8 cost on real checkpoints, beside the runtimes' own low precision."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import prenorm
from benchmarks.runtimes import exported
from benchmarks.serving import MINILM, RUNTIMES, FirstOutput, frozen, tokenized
from benchmarks.timing import report, table
from examples.corpus import docstrings

COSINES = {"bf16": 0.9999, "int8": 0.997}
MODELS = (MINILM, "answerdotai/ModernBERT-base", "google/vit-base-patch16-224")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES = (
    *("cancel a running task", "parse an email header", "send a log record to a file"),
    *("open a network connection", "wait until a lock is free", "decode base64 text"),
    *("compare two values in a test", "read an XML attribute", "close a socket", "format a date"),
)


def photographs() -> dict[str, Tensor]:
    """The two photographs that ship with scikit-learn, whole and in quarters."""
    from sklearn.datasets import load_sample_images

    images = [
        torch.tensor(image).permute(2, 0, 1) / 127.5 - 1 for image in load_sample_images().images
    ]
    quarters = [part for image in images for half in image.chunk(2, 1) for part in half.chunk(2, 2)]
    resized = [
        F.interpolate(x[None], (224, 224), mode="bilinear", antialias=True)
        for x in images + quarters
    ]
    return {"pixel_values": torch.cat(resized)}


def cosine_lines(name: str, inputs: dict[str, Tensor]) -> list[list]:
    names, tensors = list(inputs), tuple(inputs.values())
    ours, peer = prenorm.pretrained.load(name), FirstOutput(AutoModel.from_pretrained(name), names)
    runners = {("ours", kind, ""): FirstOutput(frozen(ours, kind), names) for kind in COSINES}
    runners |= exported(peer, [tensors], optimize=False)
    exact, padding = peer(*tensors), inputs["attention_mask"] == 0 if "input_ids" in names else None
    pooling, found = (padding, "first" if padding is None else "mean"), {}
    for (runtime, precision, _), run in runners.items():
        hidden = run(*tensors)
        pooled = F.cosine_similarity(prenorm.pool(hidden, *pooling), prenorm.pool(exact, *pooling))
        tokens = F.cosine_similarity(hidden, exact, dim=-1)
        worst = (tokens if padding is None else tokens[~padding]).min()
        found.setdefault((runtime, precision), []).append((float(pooled.mean()), float(worst)))
    lines = []
    for precision, target in COSINES.items():
        best = [max(found.get((each, precision), [()])) for each in ("ours", *RUNTIMES[:2])]
        cells = ["{:.5f}, {:.4f}".format(*cosines) if cosines else "" for cosines in best]
        cells[0] += f" [target {target}{'' if best[0][0] >= target else ', missed'}]"
        lines.append([name, precision, *cells])
    return lines


def reranker_lines(texts: list[str]) -> list[list]:
    tokenizer, ours = AutoTokenizer.from_pretrained(RERANKER), prenorm.pretrained.load(RERANKER)
    options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
    batches = [tokenizer([query] * len(texts), texts, **options) for query in QUERIES]
    original = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    exact = torch.cat([original(**batch).logits.T for batch in batches]).topk(10).indices
    lines = []
    for precision in COSINES:
        model = frozen(ours, precision)
        found = torch.cat([model.head(model(**batch)[0]).T for batch in batches]).topk(10).indices
        kept, first = (found[..., None] == exact[:, None]).sum(), (found == exact)[:, 0].sum()
        lines.append([precision, f"{kept} of {exact.numel()}", f"{first} of {len(exact)}"])
    return lines


@torch.no_grad()
def main() -> None:
    texts, lines = [text for text, _ in docstrings()[1][:100]], []
    for name in MODELS:
        lines += cosine_lines(name, photographs() if "vit" in name else tokenized(name, texts[:32]))
    parts = [
        "## Cosine to the float32 result",
        "The mean over the embeddings, then the worst single token. The inputs are 32 docstrings, "
        "mean-pooled; for ViT, the class token of 10 views of 2 photographs. OpenVINO's int8 is "
        "calibrated on these same inputs.",
        table(["model", "precision", "frozen", *RUNTIMES[:2]], lines),
        "## A reranker's top ten",
        f"`{RERANKER}` ranks 100 docstrings for each of {len(QUERIES)} queries.",
        table(["precision", "stay in the top ten", "stay first"], reranker_lines(texts)),
    ]
    report("accuracy", "Accuracy in low precision", "\n\n".join(parts))


if __name__ == "__main__":
    main()
