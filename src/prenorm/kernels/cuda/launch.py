"""What every kernel's launcher needs.

No kernel is autotuned, and none is specialized on a batch size, a length or a token count. Grids
have one axis, as the other two end at 65,535.
"""

import functools
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor

WIDEST = 8192  # the elements of a row that one program holds in registers
_VARYING = ["rows", "count", "heads", "length", "before", "after", "threshold"]

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """`triton.jit`, which by itself compiles anew when an integer is 1 or a multiple of 16."""
    return cast(Function, triton.jit(function, do_not_specialize=_VARYING))


@functools.cache
def why_no_launch() -> str | None:
    """Triton builds a Python extension at its first launch. This looks for the tools as it does."""
    if triton.knobs.build.impl is not None:  # the user's own way to build
        return None
    compiler = shutil.which(os.environ.get("CC") or shutil.which("gcc") or "clang")
    if compiler is None:
        return "Triton needs a C compiler: install gcc or clang, or name one in CC"
    folders = sysconfig.get_path("include", "posix_prefix"), *triton.knobs.build.backend_dirs
    command = [compiler, *(f"-I{folder}" for folder in folders), "-fsyntax-only", "-xc", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"Triton needs Python's C headers, and {compiler} cannot compile Python.h"
    return None


def launch(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    """Run `kernel` on the device of its first argument, in that device's current stream."""
    if programs:
        with torch.cuda.device(arguments[0].get_device()):
            kernel[(programs,)](*arguments, **options)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Every result is allocated here, so that tests can fill it with NaN."""
    return like.new_empty(shape, dtype=dtype)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def by_row(width: int) -> dict[str, int]:
    """The options of a kernel that takes a row at a time, eight elements or more to a thread."""
    block = min(power_of_two(width), WIDEST)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def sum_dtype(x: Tensor, other: Tensor | None) -> torch.dtype:
    return x.dtype if other is None else torch.promote_types(x.dtype, other.dtype)
