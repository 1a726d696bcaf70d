"""The method: contenders interleaved in one process, medians with their spread, peak memory."""

import ctypes
import gc
import math
import platform
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from prenorm.kernels.cpu import program

Step = Callable[[int], object]  # runs once, on the batch with this number

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Timing(NamedTuple):
    seconds: float
    """The median."""
    spread: float
    """Half the interquartile range, as a share of the median."""

    def __str__(self) -> str:
        digits = 2 if self.seconds < 0.01 else 1 if self.seconds < 0.1 else 0
        return f"{self.seconds * 1e3:,.{digits}f} ±{self.spread:.0%}"


def clock(step: Step, number: int) -> float:
    _wait()
    start = time.perf_counter()
    step(number)
    _wait()
    return time.perf_counter() - start


def race(
    steps: Mapping[str, Step], seconds: float = 4.0, rounds: int = 5, burst: float = 0.2
) -> dict[str, Timing]:
    return {name: _summary(times) for name, times in samples(steps, seconds, rounds, burst).items()}


def samples(
    steps: Mapping[str, Step], seconds: float = 4.0, rounds: int = 5, burst: float = 0.2
) -> dict[str, list[float]]:
    """Warm each step up, then time them in turn, each round in a new order and on new batches.

    Runs for at least `rounds` rounds, and on until `seconds` have passed. A turn is a burst of
    calls, after a pause in which the threads of the contender before stop spinning.
    """
    for step in steps.values():
        step(0)
    found, order = {name: [] for name in steps}, random.Random(0)
    deadline, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < deadline:
        for name in order.sample(list(steps), len(steps)):
            time.sleep(burst / 4)
            times, end = found[name], time.perf_counter() + burst
            times.append(clock(steps[name], 1 + len(times)))
            while time.perf_counter() < end:
                times.append(clock(steps[name], 1 + len(times)))
        done += 1
    return found


def peak_memory(step: Step) -> float:
    """The bytes that one step adds at its peak: resident ones on Linux, allocated ones on a GPU."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(0)
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return math.nan
    program.release_workspace()  # or the step's working memory would not count
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    step(0)
    return resident("VmHWM") - before


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.*)", info.read_text())) if info.exists() else {}
    name = fields.get("model name") or platform.processor()
    model = (
        f" (family {fields['cpu family']}, model {fields['model']})" if "model" in fields else ""
    )
    return name + model


def machine() -> str:
    threads = f", {torch.get_num_threads()} threads" if DEVICE.type == "cpu" else ""
    return f"{hardware()}{threads}, torch {torch.__version__}, Python {platform.python_version()}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def report(name: str, title: str, body: str) -> Path:
    """Print a result, and write it without its targets to `docs/results/<hardware>/<name>.md`."""
    folder = Path(__file__).parents[1] / "docs" / "results"
    path = folder / re.sub(r"\W+", "-", hardware().lower()).strip("-") / f"{name}.md"
    text = f"# {title}\n\n`python -m benchmarks.{name}` on {machine()}.\n\n{body}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(re.sub(r" \[target [^]]*]", "", text), encoding="utf-8")
    print(text)
    return path


def against(ratio: float, target: float | None) -> str:
    """A ratio beside its target."""
    if target is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} [target {target:g}{'' if ratio >= target else ', missed'}]"


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / 2 / median)


def _wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
