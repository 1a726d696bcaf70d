"""The headline: `Encoder` and default blocks beside the fastest PyTorch peer.

`python -m benchmarks.speed small base` runs these workloads alone, and writes nothing.
"""

import itertools
import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import chart
from benchmarks.peers import compiled_peers, eager_peers
from benchmarks.steps import Ours, check_agreement, steps_for
from benchmarks.timing import DEVICE, Timing, against, machine, peak_memory, race, report, table
from benchmarks.workloads import DTYPE, ON_GPU, WORKLOADS
from prenorm.kernels.cpu import hardware

OURS = ("Encoder", "blocks")
PACKED_PEERS = ("nested, compiled", "packed by hand, compiled")

# For inference; for training; and for training where oneDNN's matmul is 1.5 times the stock one.
CPU_TARGETS = {
    "tiny": (1.2, 1.5, 2),
    "small": (3, 5, 7.5),
    "base": (3, 4.5, 7.5),
    "long": (3.8, 8, 13),
    "vit": (1.05, 1.3, 2.3),
    "blocks": (1.15, 2, 3.3),
}
SHARE_TARGETS = (0.9, 0.8)  # of the matmul rate, on a CPU, for `base` and `vit`


class Row(NamedTuple):
    name: str
    training: bool
    maps: bool
    timings: dict[str, Timing]
    memory: dict[str, float]

    def label(self) -> list[str]:
        return [
            self.name,
            "training" if self.training else "inference",
            "yes" if self.maps else "no",
        ]

    def fastest(self, among=lambda name: True) -> str:
        peers = [name for name in self.timings if name not in OURS and among(name)]
        return min(peers, key=lambda name: self.timings[name].seconds)

    def ratio(self, ours: str, peer: str) -> float:
        return self.timings[peer].seconds / self.timings[ours].seconds


def matmul_rates() -> dict[str, float]:
    """FLOPs a second of each library, on a large product."""
    rows = 16_384 if ON_GPU else 1600
    x, weight = (torch.randn(size, 3072, device=DEVICE, dtype=DTYPE) for size in (rows, 768))
    steps = {"stock": lambda _: F.linear(x, weight)}
    if not ON_GPU and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        steps["oneDNN"] = lambda _: torch.ops.mkldnn._linear_pointwise(
            x, packed, None, "none", [], ""
        )
    return {name: 2 * rows * weight.numel() / t.seconds for name, t in race(steps, 2).items()}


def measure(name: str, training: bool, maps: bool) -> Row:
    work = WORKLOADS[name]
    encoder = work.encoder().train(training)
    blocks = work.encoder(skip_padding=False).train(training)
    models = {"Encoder": Ours(encoder, maps), "blocks": Ours(blocks, maps, one_by_one=True)}
    models |= eager_peers(encoder, maps) | compiled_peers(encoder, maps)
    if not training:  # in training the same code draws dropout, and each draws its own
        check_agreement(models, work)
    steps = steps_for(models, work, training)
    row = Row(name, training, maps, race(steps), {})
    shown = {"Encoder", row.fastest(), "textbook"} | ({"SDPA"} & set(steps))
    row.memory.update({contender: peak_memory(steps[contender]) for contender in shown})
    print(*row.label(), f"{row.ratio('Encoder', row.fastest()):.2f}", file=sys.stderr)
    return row


def autocast_line() -> str:
    work = WORKLOADS["base"]
    step = steps_for({"ours": Ours(work.encoder().train())}, work, True)["ours"]
    plain, mixed = race({"float32": step, "bf16": torch.autocast("cpu")(step)}).values()
    gain = against(plain.seconds / mixed.seconds, 1.5)
    return f"Training on `base` under bf16 autocast, over our own float32: {gain}."


def cpu_line(row: Row, fast_onednn: bool) -> list[str]:
    def target(kind: str) -> float:
        return CPU_TARGETS[kind][row.training + (row.training and fast_onednn)]

    peer, padded = row.fastest(), row.name in ("small", "base", "long")
    return [
        peer,
        against(row.ratio("Encoder", peer), target(row.name)),
        against(row.ratio("blocks", peer), target("blocks") if padded else None),
    ]


def gpu_line(row: Row) -> list[str]:
    tiny = row.name == "tiny"
    peer = row.fastest(lambda name: "compiled" not in name if tiny else name not in PACKED_PEERS)
    large = 3 if row.maps else 2.3 if row.training else 2.5
    target = {"tiny": 1, "small": 1.5, "vit": 1.3 if row.maps else 1}.get(row.name, large)
    packed = "" if row.maps else row.fastest(lambda name: name in PACKED_PEERS)
    packed_target = {"base": 1.1, "long": 1.1, "vit": 1}.get(row.name)
    return [
        peer,
        against(row.ratio("Encoder", peer), target),
        packed and against(row.ratio("Encoder", packed), packed_target),
    ]


def tables(rows: list[Row], rates: dict[str, float]) -> str:
    label, limit = ["workload", "mode", "maps"], max(rates.values())
    fast_onednn = rates.get("oneDNN", 0) >= 1.5 * rates["stock"]

    def share(row: Row) -> str:
        rate = WORKLOADS[row.name].useful_flops(row.training) / row.timings["Encoder"].seconds
        has_target = not ON_GPU and row.name in ("base", "vit")
        return against(rate / limit, SHARE_TARGETS[row.training] if has_target else None)

    def megabytes(row: Row) -> list[str]:
        names = "Encoder", row.fastest(), "textbook", "SDPA"
        sizes = [row.memory.get(name, math.nan) for name in names]
        return ["" if math.isnan(size) else f"{size / 1e6:,.0f}" for size in sizes]

    other = "Encoder, to packed peers" if ON_GPU else "default blocks"
    everyone = list(dict.fromkeys(name for row in rows for name in row.timings))
    parts = [
        "Matmul rate in GFLOP/s: "
        + ", ".join(f"{n} {r / 1e9:,.0f}" for n, r in rates.items())
        + ".",
        "## Speed over the fastest peer's",
        table(
            [*label, "fastest peer", "Encoder", other, "share of the matmul rate"],
            [
                [*r.label(), *(gpu_line(r) if ON_GPU else cpu_line(r, fast_onednn)), share(r)]
                for r in rows
            ],
        ),
        *([] if ON_GPU or not hardware.has_fast_bf16() else [autocast_line()]),
        "## Peak memory of a step, in MB",
        table(
            [*label, "Encoder", "fastest peer", "textbook", "SDPA"],
            [[*row.label(), *megabytes(row)] for row in rows],
        ),
        "## Every contender, in ms",
        table(
            [*label, *everyone],
            [[*row.label(), *(row.timings.get(name, "") for name in everyone)] for row in rows],
        ),
    ]
    return "\n\n".join(parts)


def main() -> None:
    names, before = sys.argv[1:] or list(WORKLOADS), matmul_rates()
    rows = [measure(*case) for case in itertools.product(names, (False, True), (False, True))]
    rates = {name: max(rate, before[name]) for name, rate in matmul_rates().items()}
    if sys.argv[1:]:
        print(tables(rows, rates))
        return
    path = report("speed", "Speed", f"![The ratios of Encoder](speed.svg)\n\n{tables(rows, rates)}")
    ratios = {row[:3]: row.ratio("Encoder", row.fastest()) for row in rows}
    chart.draw(ratios, machine(), path.with_suffix(".svg"))


if __name__ == "__main__":
    main()
