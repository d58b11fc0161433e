"""Writes that a kill or a full disk cannot leave half done, locks, and logs."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ppo_support.errors import UserError, explained


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path for a file or folder, which takes the place of `path` once it is whole."""
    partial, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        with explained(f"cannot write {path}"):
            remove(partial)
            yield partial
            flush_to_disk(partial)
    except BaseException:
        with suppress(OSError):
            remove(partial)
        raise
    with explained(f"{partial} is whole, but cannot become {path}"):
        remove(old)
        if path.is_dir() and partial.is_dir():  # a folder cannot be renamed over another
            path.rename(old)
        partial.replace(path)
        remove(old)


@contextmanager
def locked(lock: Path, what: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    with explained(f"cannot write {what}"):
        try:
            held = filelock.FileLock(lock).acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"another job is writing {what}") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def check_disk(folder: Path, needed: float, advice: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UserError(
            f"{folder} needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} free. {advice}"
        )


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Without a last line that a kill has cut short."""
    if path.exists():
        with explained(f"cannot read {path}"), path.open(encoding="utf-8-sig") as file:
            for line in filter(str.strip, file):
                if line.endswith(("\n", "}")):
                    yield json.loads(line)


def append_log(path: Path, step: int, rows: list[dict[str, Any]]) -> None:
    with explained(f"cannot write {path}"), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps({"step": step} | row | {"step": step}) + "\n" for row in rows)
