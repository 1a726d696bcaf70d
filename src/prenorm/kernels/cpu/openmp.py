"""The OpenMP runtime on which torch runs its CPU operators."""

import ctypes
import os

import torch

from prenorm.runtime import internals


def _find() -> ctypes.CDLL | None:
    """Looks where the loader does: first at what is loaded globally, as by LD_PRELOAD."""
    if os.name != "posix" or not torch.backends.openmp.is_available():
        return None
    libraries = ctypes.CDLL(None), ctypes.CDLL(internals.EXTENSION)
    return next((each for each in libraries if hasattr(each, "omp_get_thread_limit")), None)


RUNTIME = _find()


@internals.constant_when_compiled
def ask_only_for_what_is_granted() -> None:
    """Make this thread's parallel regions as large as they ask to be.

    oneDNN splits its work by the threads that it asks for. Where OpenMP grants fewer, part of the
    result is never computed. The change lasts, as the backward pass needs it too.
    """
    if RUNTIME is None:
        return
    asked = torch.get_num_threads()
    granted = RUNTIME.omp_get_thread_limit() if RUNTIME.omp_get_max_active_levels() else 1
    if granted < asked:
        RUNTIME.omp_set_num_threads(granted)
    if RUNTIME.omp_get_dynamic():
        RUNTIME.omp_set_dynamic(0)


def can_join() -> bool:
    return hasattr(RUNTIME, "GOMP_parallel")


def address_of(name: str) -> int | None:
    return ctypes.cast(getattr(RUNTIME, name), ctypes.c_void_p).value


def team_size() -> int:
    """A forked child keeps to one thread: it has inherited a team whose threads do not exist."""
    return torch.get_num_threads() if os.getpid() == _PROCESS else 1


def run_on_team(function: int, argument: int, threads: int) -> None:
    """Call the native `function(argument)` on at most `threads` threads, without the GIL."""
    if threads == 1:
        _Work(function)(argument)
    else:
        assert RUNTIME is not None
        RUNTIME.GOMP_parallel(ctypes.c_void_p(function), ctypes.c_void_p(argument), threads, 0)


_PROCESS = os.getpid()
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
