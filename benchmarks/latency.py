"""Short calls: the slowest in a hundred, many callers at once, and each length and width."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.serving import PRECISIONS, RUNTIMES, Key, contenders, frozen
from benchmarks.steps import steps_for
from benchmarks.timing import Step, race, report, samples, table
from benchmarks.workloads import SERVED, Workload

NAMES = ("ours", *RUNTIMES[:2])
LENGTHS, WIDTHS = (1, 5, 13, 33, 100), {312: 12, 384: 12, 512: 8, 768: 12, 1024: 16}


def by_runtime(figures: dict[Key, float], best, form: str) -> str:
    """A table of each runtime's best figure."""
    lines = []
    for precision in PRECISIONS:
        own = [[x for key, x in figures.items() if key[:2] == (name, precision)] for name in NAMES]
        lines.append([precision, *(format(best(each), form) if each else "" for each in own)])
    return table(["precision", "frozen", *NAMES[1:]], lines)


def percentiles() -> str:
    times = samples(contenders(SERVED["query"]), rounds=10)
    slow = {key: 1e3 * statistics.quantiles(each, n=100)[-1] for key, each in times.items()}
    return by_runtime(slow, min, ".2f")


def throughput() -> str:
    cores = torch.get_num_threads()
    steps, rates = contenders(SERVED["query"], callers=cores), {}

    def rate(step: Step) -> float:
        torch.set_num_threads(1)
        step(0)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.25:
            step(count)
            count += 1
        return count / elapsed

    with ThreadPoolExecutor(cores) as callers:
        for _ in range(5):
            for key, step in steps.items():
                rates.setdefault(key, []).append(sum(callers.map(rate, [step] * cores)))
    torch.set_num_threads(cores)
    return by_runtime({key: statistics.median(each) for key, each in rates.items()}, max, ",.0f")


def lengths_and_widths() -> str:
    lines = []
    for width, heads in WIDTHS.items():
        work = Workload(1, 1, width, heads, real=None)
        models = {"unfrozen": work.encoder().eval()}
        models |= {precision: frozen(models["unfrozen"], precision) for precision in PRECISIONS}
        times = [
            race(steps_for(models, work._replace(length=length), False), 0, 4, burst=0.04)
            for length in LENGTHS
        ]
        lines += [
            [width, name, *(f"{t[name].seconds * 1e3:.2f}" for t in times)] for name in models
        ]
    return table(["width", "weights", *(f"T = {length}" for length in LENGTHS)], lines)


if __name__ == "__main__":
    parts = [
        *("## The 99th percentile of `query`, in ms", percentiles()),
        *("## Queries a second, from a one-thread caller on each core", throughput()),
        *("## One sequence through two layers, in ms", lengths_and_widths()),
    ]
    report("latency", "Short calls", "\n\n".join(parts))
