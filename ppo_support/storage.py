"""Writes that a kill or a full disk cannot leave half done, and the checkpoint's format."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ppo_support.errors import UserError, explained

CHECKPOINT_VERSION = 1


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
        with explained(f"cannot write {path} (is the disk full?)"):
            remove(partial)
            yield partial
            flush_to_disk(partial)
            remove(old)
            if path.is_dir():  # a folder cannot be renamed over another
                path.rename(old)
            partial.replace(path)
            remove(old)
    finally:
        remove(partial)


def save_checkpoint(path: Path, algorithm: Any, progress: dict[str, Any]) -> None:
    learners = {
        name: {
            "weights": dict(zip(learner.weights.names, learner.weights.float32, strict=True)),
            "optimizer": learner.optimizer.state_dict()["state"],
        }
        for name, learner in algorithm.learners.items()
    }
    with replacing(path) as partial:
        torch.save(
            {"version": CHECKPOINT_VERSION, "learners": learners, "state": algorithm.state, **progress},
            partial,
        )


def load_checkpoint(path: Path, algorithm: Any) -> dict[str, Any]:
    """Restores the algorithm, and returns the `progress` that was saved with it. Runs no code."""
    with explained(f"cannot load {path}"):
        saved = torch.load(path, "cpu", weights_only=True)
        if (version := saved.pop("version")) != CHECKPOINT_VERSION:
            raise UserError(f"{path} has format {version}, but this release reads {CHECKPOINT_VERSION}")
        for name, state in saved.pop("learners").items():
            weights, optimizer = algorithm.learners[name].weights, algorithm.learners[name].optimizer
            for key, master in zip(weights.names, weights.float32, strict=True):
                master.copy_(state["weights"][key])
            weights.copy_to_model()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state["optimizer"]})
        algorithm.state = saved.pop("state")
    return saved
