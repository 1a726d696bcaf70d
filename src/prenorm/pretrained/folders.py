"""Writing a set of files into a folder: all of them or none, and no other file is touched."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def writing(folder: Path, *, remove: Iterable[str], marker: str) -> Iterator[Path]:
    """Yields an empty folder, whose files replace those in `folder` if the block ends well.

    Args:
        remove: files of `folder` that go at the same time.
        marker: the file without which the folder cannot be read. It leaves first and arrives last,
            so that not even a process that is killed leaves old and new files to be read together.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Inside the folder: it may be a link, a mount point or the current directory.
        work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            yield new
            names = [str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()]
            for name in names:
                with open(new / name, "rb+") as file:
                    os.fsync(file.fileno())  # some file systems report a full disk only now
            leaving = [name for name in {*names, *remove} if os.path.lexists(folder / name)]
            if folders := [name for name in leaving if (folder / name).is_dir()]:
                raise IsADirectoryError(f"{folder / folders[0]} is a folder, and not a file")
            _move_all(
                [(folder / name, old / name) for name in sorted(leaving, key=marker.__ne__)]
                + [(new / name, folder / name) for name in sorted(names, key=marker.__eq__)]
            )
            shutil.rmtree(old, ignore_errors=True)
        finally:
            if not any(path.is_file() for path in old.rglob("*")):  # else they could not go back
                shutil.rmtree(work, ignore_errors=True)
    except BaseException:
        for path in created:
            with suppress(OSError):
                path.rmdir()
        raise


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    for _, target in moves:  # before anything moves, as this takes room on the disk
        target.parent.mkdir(parents=True, exist_ok=True)
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        raise
