"""`freeze` beside the inference runtimes; on a GPU, beside compiled peers under CUDA graphs."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prenorm
from benchmarks.peers import Textbook
from benchmarks.steps import check_agreement, steps_for
from benchmarks.timing import Step, Timing, against, race, report, table
from benchmarks.workloads import ON_GPU, SERVED, WORKLOADS, Workload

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
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = ("float32", "bf16", "int8")
RUNTIMES = ("ONNX Runtime", "OpenVINO", "CTranslate2")

Key = tuple[str, str, str]  # runtime, precision, settings


class FirstOutput(nn.Module):
    """A model on positional tensors that returns one tensor, as an exported file does."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def frozen(module: nn.Module, precision: str) -> nn.Module:
    return prenorm.freeze(module, None if precision == "float32" else precision)


def contenders(work: Workload, callers: int = 1) -> dict[Key, Step]:
    """Our snapshots and each peer's way to run a workload, if its result is right."""
    from benchmarks.runtimes import exported

    encoder, mask = work.encoder().eval(), work.masks(1)[0]
    masks, count = () if mask is None else (mask,), 1 + 2000 // (work.batch * work.length)
    peer = FirstOutput(Textbook(encoder, sdpa=True), ["x", "mask"][: 1 + len(masks)])
    batches = [(work.input(), *masks) for _ in range(count)]
    models = {("ours", precision, ""): frozen(encoder, precision) for precision in PRECISIONS}
    models["unfrozen", "float32", ""] = encoder
    for key, run in exported(peer, batches, callers).items():
        models[key] = lambda x, mask, run=run: (run(x) if mask is None else run(x, mask), None)
    for key, model in list(models.items()):
        try:
            tolerance = 1e-4 if key[1] == "float32" else 0.1 if key[0] in RUNTIMES else 3e-2
            check_agreement({"eager": encoder, key: model}, work, tolerance)
        except AssertionError as error:
            if key[0] not in RUNTIMES:
                raise
            print(error, file=sys.stderr)
            del models[key]  # a wrong result gets no time
    return steps_for(models, work, False)


@torch.no_grad()
def sentence_contenders() -> dict[Key, Step]:
    from transformers import AutoModel

    from benchmarks.runtimes import converted, exported

    inputs = tokenized(MINILM, ["How do I cancel a task that is still running?"])
    original, names, tensors = AutoModel.from_pretrained(MINILM), list(inputs), (*inputs.values(),)
    ours, peer = prenorm.pretrained.load(MINILM), FirstOutput(original, names)
    runners = {
        ("ours", kind, ""): FirstOutput(frozen(ours, kind), names).forward for kind in PRECISIONS
    }
    runners["unfrozen", "float32", ""] = torch.no_grad()(FirstOutput(ours, names).forward)
    runners |= exported(peer, [tensors]) | converted(MINILM, names)
    for key, run in runners.items():
        cosine = F.cosine_similarity(run(*tensors).mean(1), peer(*tensors).mean(1))
        assert cosine > (0.99999 if key[1] == "float32" else 0.98), (key, cosine)
    return {key: lambda _, run=run: run(*tensors) for key, run in runners.items()}


def fastest(times: dict[Key, Timing], runtime: str, precision: str) -> Timing | str:
    """Of a runtime's settings."""
    return min((t for key, t in times.items() if key[:2] == (runtime, precision)), default="")


def lines_for(label: str, steps: dict[Key, Step]) -> list[list]:
    times, lines = race(steps, 3, 4, burst=0.15), []
    for precision, target in zip(PRECISIONS, TARGETS[label], strict=True):
        ours, *peers = (fastest(times, name, precision) for name in ("ours", *RUNTIMES))
        ratio = min(filter(None, peers)).seconds / ours.seconds
        unfrozen = fastest(times, "unfrozen", precision)
        lines.append([label, precision, ours, unfrozen, *peers, against(ratio, target)])
    print(table(lines[0], lines[1:]), file=sys.stderr)
    return lines


def tokenized(name: str, texts: list[str]) -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
    return dict(AutoTokenizer.from_pretrained(name)(texts, **options))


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


def cpu_table() -> str:
    lines = [
        line
        for name, work in (WORKLOADS | SERVED).items()
        for line in lines_for(name, contenders(work))
    ]
    lines += lines_for("MiniLM, one sentence", sentence_contenders())
    header = ["workload", "precision", "frozen", "unfrozen", *RUNTIMES, "over the fastest peer"]
    return f"Times are in ms, each runtime's at its fastest settings.\n\n{table(header, lines)}"


if __name__ == "__main__":
    report("serving", "Serving", gpu_table() if ON_GPU else cpu_table())
