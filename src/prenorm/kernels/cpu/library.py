"""The compiled kernels: built once for a machine, kept in the user's cache, and loaded from there.

Numba runs in a process of its own, so it takes none of this one's memory, threads or settings.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from prenorm.kernels.cpu import hardware, openmp
from prenorm.kernels.cpu.native.target import ENTRY, ENVIRONMENT, Target
from prenorm.runtime import internals

_SOURCES = Path(__file__).with_name("native")
_DIGEST = hashlib.sha256().digest_size


class Library(NamedTuple):
    entry: int
    """The address of the function that every thread runs."""
    engine: Any
    """Owns the memory that the code is in."""


_lock = threading.Lock()
_loaded: Library | str | None = None


@internals.constant_when_compiled
def why_unavailable() -> str | None:
    """Loads the kernels at the first call, and compiles them if need be."""
    global _loaded
    if _loaded is None:
        with _lock:
            _loaded = _loaded or _load()
    return _loaded if isinstance(_loaded, str) else None


def entry() -> int:
    if reason := why_unavailable():
        raise RuntimeError(f"this graph was compiled for prenorm's CPU kernels, but {reason}")
    assert isinstance(_loaded, Library)
    return _loaded.entry


def _load() -> Library | str:
    if hardware.TARGET is None or not openmp.can_join():
        return "the CPU kernels need x86-64 or Arm, and a torch whose OpenMP threads they can join"
    import llvmlite.binding as llvm

    try:
        code = _cached(hardware.TARGET)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", b"").decode().strip() or str(error)).splitlines()[-1]
        reason = f"the CPU kernels could not be compiled: {cause}"
        warnings.warn(f"prenorm runs on slower operators, as {reason}", stacklevel=2)
        return reason
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    llvm.add_symbol("omp_get_thread_num", openmp.address_of("omp_get_thread_num"))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Library(engine.get_function_address(ENTRY), engine)


def _cached(target: Target) -> bytes:
    """The object code. Its file is named after all its inputs, and starts with a checksum."""
    import llvmlite

    inputs = hashlib.sha256(repr((target, sys.platform, llvmlite.__version__)).encode())
    for source in sorted(_SOURCES.glob("*.py")):
        inputs.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "prenorm")
    path = folder / f"kernels-{inputs.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST] == hashlib.sha256(stored[_DIGEST:]).digest():
            return stored[_DIGEST:]

    print(f"prenorm: compiling the CPU kernels, to be kept in {folder}", file=sys.stderr)
    code = compile_for(target)
    with contextlib.suppress(OSError):  # without a cache, each process compiles for itself
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code


def compile_for(target: Target) -> bytes:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    variables |= {ENVIRONMENT: ",".join(target.features), "NUMBA_OPT": "0"}
    # `native` is imported as a package of its own, as importing prenorm would load torch.
    paths = [str(_SOURCES.parent), *map(str, sys.path)]
    script = f"import sys; sys.path[:] = {paths!r}; import native; del sys.path[0]"
    script += "; from native.build import main; main()"
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, check=True
    )
    return done.stdout


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
