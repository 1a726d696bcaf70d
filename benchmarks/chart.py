"""The chart of `benchmarks.speed`."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(ratios: Mapping[tuple[str, bool, bool], float], title: str, path: Path) -> None:
    """`ratios` maps (workload, training, maps) to the speed over that of the fastest peer."""
    names = list(dict.fromkeys(name for name, _, _ in ratios))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for training, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for maps, (label, color) in enumerate([("no maps", "#2a6f97"), ("with maps", "#e9a03b")]):
            places = [place + 0.4 * maps - 0.2 for place in range(len(names))]
            heights = [ratios[name, bool(training), bool(maps)] for name in names]
            axes.bar_label(axes.bar(places, heights, 0.38, color=color, label=label), fmt="%.1f")
        axes.axhline(1, color="0.3", linewidth=0.8, linestyle="--")
        axes.set_xticks(range(len(names)), names)
        axes.set_title("training" if training else "inference")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.12)
    figure.axes[0].set_ylabel("times the fastest peer")
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.suptitle(title, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
