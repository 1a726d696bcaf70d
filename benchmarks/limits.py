"""Memory, and how the cost grows with the input."""

import random

import torch
from torch import nn

import prenorm
from benchmarks.peers import Textbook
from benchmarks.steps import Ours, steps_for
from benchmarks.timing import DEVICE, peak_memory, race, report, resident, table
from benchmarks.workloads import ON_GPU, WORKLOADS, Workload


def line(what: str, value: float, limit: float, unit: str = "") -> list[str]:
    verdict = "" if value <= limit else ", missed"
    return [what, f"{value:,.2f}{unit} [target at most {limit:g}{verdict}]"]


def training_memory() -> list[list[str]]:
    work = WORKLOADS["base"]
    encoder, peer = work.encoder(), "SDPA" if ON_GPU else "the textbook block"
    steps = steps_for({"ours": Ours(encoder), "peer": Textbook(encoder, sdpa=ON_GPU)}, work, True)
    race(steps, 0, 2)
    ratio = peak_memory(steps["ours"]) / peak_memory(steps["peer"])
    return [
        line(f"training on `base`: peak memory over that of {peer}", ratio, 0.5 if ON_GPU else 0.4)
    ]


def long_sequence() -> list[list[str]]:
    work = Workload(1, 32_768, 256, 4, real=None)
    size = peak_memory(steps_for({"ours": Ours(work.encoder().eval())}, work, False)["ours"])
    return [line("inference on 32,768 tokens at D = 256: peak memory", size / 1e9, 1, " GB")]


def one_row() -> list[list[str]]:
    work = Workload(1, 4096, 256, 4, real=None, layers=6)
    encoder, choice = work.encoder().eval(), prenorm.Select(layers=[-1], rows=[0])
    steps = steps_for({"none": Ours(encoder), "row": Ours(encoder, choice)}, work, False)
    times = race(steps, 8)
    sizes = {name: min(peak_memory(step) for _ in range(3)) for name, step in steps.items()}
    what = "one row of the last of 6 layers at T = 4,096, over no maps"
    return [
        line(f"{what}: time", times["row"].seconds / times["none"].seconds, 1.1),
        line(f"{what}: peak memory", sizes["row"] / sizes["none"], 1.1),
    ]


def growth() -> list[list[str]]:
    """The limit of 12 leaves a fifth for the caches, which the smaller input fits."""
    cases = {
        "sequences, in inference": (Workload(64, 128, 256, 8), "batch", None, False),
        "sequences, in training": (Workload(64, 128, 256, 8), "batch", None, True),
        "length under a window": (
            Workload(1, 4096, 256, 4, None),
            "length",
            prenorm.Window(64, 64),
            False,
        ),
    }
    lines = []
    for what, (small, field, window, training) in cases.items():
        encoder, steps = small.encoder().train(training), {}
        for block in encoder.blocks:
            block.attn.window = window
        for factor in (1, 10):
            work = small._replace(**{field: factor * getattr(small, field)})
            steps |= steps_for({factor: Ours(encoder)}, work, training)
        times = race(steps, 2, 3)
        lines.append(line(f"ten times the {what}: time", times[10].seconds / times[1].seconds, 12))
        ratio = peak_memory(steps[10]) / peak_memory(steps[1])
        lines.append(line(f"ten times the {what}: peak memory", ratio, 12))
    return lines


@torch.no_grad()
def drift(name: str, model: nn.Module) -> list[str]:
    """What calls 5,001 to 10,000 add."""
    sizes, marks = random.Random(0), []
    for _ in range(2):
        for _ in range(5000):
            batch, length = sizes.randint(1, 12), sizes.randint(1, 80)
            mask = torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))
            model(torch.randn(batch, length, 128, device=DEVICE), mask.to(DEVICE))
        marks.append(torch.cuda.memory_reserved() if ON_GPU else resident())
    what = f"{name}, changing shapes: memory added by calls 5,001 to 10,000"
    return line(what, (marks[1] - marks[0]) / 1e6, 10, " MB")


def main() -> None:
    lines = training_memory() + long_sequence() + one_row() + growth()
    encoder = prenorm.Encoder(1, 128, 4, 512, device=DEVICE).eval()
    lines += [drift("eager", encoder), drift("frozen", prenorm.freeze(encoder))]
    if not ON_GPU:
        lines.append(drift("int8", prenorm.freeze(encoder, "int8")))
    report("limits", "Memory and growth", table(["what", "measured"], lines))


if __name__ == "__main__":
    main()
