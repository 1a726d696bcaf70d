"""Times the heat map and the interactive page. Run as `python -m benchmarks.pictures`."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from playwright.sync_api import sync_playwright

from benchmarks.timing import report, table
from prenorm import plot

REPEATS = 3
Result = tuple[str, float, float | None, str]  # what, measured, target, unit


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def sample(layers: int, heads: int, length: int) -> tuple[list[torch.Tensor], list[str]]:
    maps = [(2 * torch.randn(1, heads, length, length)).softmax(-1) for _ in range(layers)]
    return maps, [f"token{i}" for i in range(length)]


def measure_heatmap(folder: Path) -> Iterator[Result]:
    maps, tokens = sample(1, 1, 512)

    def draw(path: Path) -> None:
        figure = plot.heatmap(maps[0][0, 0], tokens)
        figure.savefig(path)
        plt.close(figure)

    for kind in ("png", "svg", "pdf"):
        taken = seconds(partial(draw, folder / f"map.{kind}"))
        yield f"heat map of 512 tokens, drawn and saved as {kind.upper()}", taken, 2, "s"


def measure_page(folder: Path) -> Iterator[Result]:
    maps, tokens = sample(12, 12, 128)
    path, name = folder / "page.html", "page of 12 layers x 12 heads x 128 tokens"
    yield f"{name}, built and saved", seconds(lambda: plot.html(maps, tokens).save(path)), None, "s"
    yield f"{name}, size", path.stat().st_size / 1e6, 5, "MB"

    chromium = shutil.which("chromium")
    if chromium is None:
        raise SystemExit("Timing the page's opening needs chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tabs = [browser.new_page() for _ in range(REPEATS)]

        def open_page() -> None:
            tab = tabs.pop()  # a fresh one, with nothing cached
            tab.goto(path.as_uri())
            tab.wait_for_selector(".pn-top li")
            tab.evaluate("new Promise(requestAnimationFrame)")

        yield f"{name}, opened in Chromium", seconds(open_page), 1, "s"


def main() -> None:
    torch.manual_seed(0)
    plt.switch_backend("agg")
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for measure in (measure_heatmap, measure_page):
            for what, value, target, unit in measure(Path(folder)):
                missed = ", missed" if target and value >= target else ""
                goal = f" [target under {target}{missed}]" if target else ""
                lines.append([what, f"{value:.2f} {unit}{goal}"])
    results = table(["what", "measured"], lines)
    report("pictures", "Pictures", f"Medians of {REPEATS} runs.\n\n{results}")


if __name__ == "__main__":
    main()
