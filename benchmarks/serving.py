"""`freeze` beside ONNX Runtime and OpenVINO; on a GPU, beside compiled peers under CUDA graphs."""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prenorm
from benchmarks.peers import Textbook
from benchmarks.steps import check_agreement, steps_for
from benchmarks.timing import against, race, report, table
from benchmarks.workloads import ON_GPU, SERVED, WORKLOADS
from examples.corpus import docstrings

TARGETS = {  # in float32, bf16 and int8
    "tiny": (1.4, 1.7, 2),
    "query": (1.15, 1.6, 3),
    "passage": (1.1, 1.3, 2),
    "small": (3, 2.8, 5),
    "base": (3, 2.8, 5),
    "long": (4, 3.5, 7),
    "vit": (1.05, 1.05, 1.5),
    "speech": (1.1, 1.1, 1.6),
    "MiniLM, one sentence": (1.1, 1.4, 2),
}
GPU_TARGETS = {"tiny": 1, "small": 2}
COSINES = {"bf16": 0.9999, "int8": 0.997}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = (MINILM, "answerdotai/ModernBERT-base", "google/vit-base-patch16-224")
PRECISIONS = ("float32", "bf16", "int8")


class FirstOutput(nn.Module):
    """A model on positional tensors that returns one tensor, as an exported file does."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def frozen(module: nn.Module, precision: str) -> nn.Module:
    return prenorm.freeze(module, None if precision == "float32" else precision)


def lines_for(label: str, times: dict) -> list[list]:
    lines = []
    for precision, target in zip(PRECISIONS, TARGETS[label], strict=True):
        ours = times["ours", precision]
        peers = {
            name: t for (name, kind), t in times.items() if kind == precision and name != "ours"
        }
        ratio = min(peer.seconds for peer in peers.values()) / ours.seconds
        gain = times["ours", "float32"].seconds / ours.seconds
        lines.append(
            [
                *(label, precision, ours, peers.get("ONNX Runtime", ""), peers.get("OpenVINO", "")),
                against(ratio, target),
                "" if precision == "float32" else f"{gain:.2f}",
            ]
        )
    print(table(lines[0], lines[1:]), file=sys.stderr)
    return lines


def encoder_lines(name: str) -> list[list]:
    from benchmarks.runtimes import exported

    work = (WORKLOADS | SERVED)[name]
    encoder, mask = work.encoder().eval(), work.masks(1)[0]
    inputs = {"x": work.input()} | ({} if mask is None else {"mask": mask})
    peer = FirstOutput(Textbook(encoder, sdpa=True), list(inputs))
    models = {("ours", precision): frozen(encoder, precision) for precision in PRECISIONS}
    for key, run in exported(peer, tuple(inputs.values()), PRECISIONS).items():
        models[key] = lambda x, mask, run=run: (run(x) if mask is None else run(x, mask), None)
    for key, model in list(models.items()):
        try:
            check_agreement(
                {"eager": encoder, key: model}, work, 1e-4 if key[1] == "float32" else 3e-2
            )
        except AssertionError as error:
            if key[0] == "ours":
                raise
            print(error, file=sys.stderr)
            del models[key]  # a wrong result gets no time
    times = race(steps_for(models, work, False), 3, 3)
    return lines_for(name, times)


@torch.no_grad()
def real_model(name: str, inputs: dict[str, Tensor]) -> tuple[dict, dict]:
    """Steps for a checkpoint in each runtime and precision, and each one's mean cosine."""
    from transformers import AutoModel

    from benchmarks.runtimes import exported

    original, tensors = AutoModel.from_pretrained(name), tuple(inputs.values())
    ours, peer = prenorm.pretrained.convert(original), FirstOutput(original, list(inputs))
    runners = {
        ("ours", kind): FirstOutput(frozen(ours, kind), list(inputs)).forward for kind in PRECISIONS
    }
    runners |= exported(peer, tensors, PRECISIONS)
    pooling = (inputs["attention_mask"] == 0, "mean") if "input_ids" in inputs else (None, "first")
    exact = prenorm.pool(peer(*tensors), *pooling)
    cosines = {
        key: F.cosine_similarity(prenorm.pool(run(*tensors), *pooling), exact).mean().item()
        for key, run in runners.items()
    }
    assert all(cosine > 0.99999 for key, cosine in cosines.items() if key[1] == "float32"), cosines
    return {key: lambda _, run=run: run(*tensors) for key, run in runners.items()}, cosines


def tokenized(name: str, texts: list[str]) -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
    return dict(AutoTokenizer.from_pretrained(name)(texts, **options))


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


def accuracy_lines() -> list[list]:
    texts, lines = [text for text, _ in docstrings()[1][:32]], []
    for name in MODELS:
        _, cosines = real_model(name, photographs() if "vit" in name else tokenized(name, texts))
        for (precision, target), peer in zip(
            COSINES.items(), ("OpenVINO", "ONNX Runtime"), strict=True
        ):
            ours = cosines["ours", precision]
            verdict = f"{ours:.5f} [target {target}{'' if ours >= target else ', missed'}]"
            lines.append([name, precision, verdict, f"{cosines[peer, precision]:.5f} ({peer})"])
    return lines


def gpu_table() -> str:
    lines = []
    for name, target in GPU_TARGETS.items():
        work = WORKLOADS[name]
        encoder = work.encoder().eval()
        models = {"ours": prenorm.freeze(encoder)}
        for sdpa in (False, True):
            peer = Textbook(encoder, sdpa=sdpa).eval()
            models["SDPA" if sdpa else "textbook"] = torch.compile(
                peer, dynamic=False, mode="max-autotune"
            )
        check_agreement(models, work)
        ours, *peers = race(steps_for(models, work, False)).values()
        lines.append([name, ours, *peers, against(min(peers).seconds / ours.seconds, target)])
    return table(["workload", "frozen, ms", "textbook, ms", "SDPA, ms", "ratio"], lines)


def cpu_tables() -> str:
    lines = list(itertools.chain(*map(encoder_lines, WORKLOADS | SERVED)))
    sentence = tokenized(MINILM, ["How do I cancel a task that is still running?"])
    lines += lines_for("MiniLM, one sentence", race(real_model(MINILM, sentence)[0], 3, 3))
    header = ["workload", "precision", "frozen", "ONNX Runtime", "OpenVINO"]
    return "\n\n".join(
        [
            "Times are in ms. A peer has none where it lacks the precision, "
            "or its result was wrong.",
            table([*header, "over the faster peer", "over our float32"], lines),
            "## Mean cosine to the float32 embedding",
            "32 docstrings, mean-pooled; for ViT, the class token of 10 views of 2 photographs.",
            table(["model", "precision", "frozen", "peer"], accuracy_lines()),
        ]
    )


if __name__ == "__main__":
    report("serving", "Serving", gpu_table() if ON_GPU else cpu_tables())
