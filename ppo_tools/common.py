"""What the tools share: arguments, new folders, and batches by a token budget."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppo_support.errors import UserError
from ppo_support.own import text
from ppo_support.run.storage import flush_to_disk, locked, remove


class Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=Help)


def positive(kind: Callable) -> Callable:
    def positive_number(typed: str) -> Any:
        if not 0 < (value := kind(typed)) < float("inf"):
            raise ValueError
        return value

    return positive_number


def add_reward_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reward", required=True, help="hub id, folder or bare state dict")
    parser.add_argument("--revision", help="of a hub id")
    parser.add_argument("--reward-base", help="the base model of a bare state dict")
    parser.add_argument("--reward-label", help="the label to reward, if a classifier has no 'positive'")
    parser.add_argument("--reward-format", choices=text.TEXT_FORMATS, help="concat skips the chat template")


def add_compute_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cuda, mps or cpu")
    parser.add_argument("--precision", default="auto", choices=["auto", "bf16", "fp32"], help="of compute")
    parser.add_argument("--batch-tokens", type=positive(int), default=4096, help="padded tokens per pass")


@contextmanager
def new_folder(name: str | Path) -> Iterator[Path]:
    """Yields a folder to fill, which gets its name once it is whole. Refuses a name that is in use."""
    path = Path(name).resolve()
    partial = path.with_name(f".{path.name}.partial")
    with locked(path.with_name(f".{path.name}.lock"), path):
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise UserError(f"{name} already exists: choose another --out")
        remove(partial)
        partial.mkdir()
        try:
            yield partial
            flush_to_disk(partial)
        except BaseException:
            remove(partial)
            raise
        try:
            if path.exists():
                path.rmdir()  # fails for a mount point, and for a folder that has gained a file
            partial.rename(path)
        except OSError as error:
            kept = partial.rename(path.with_name(f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
            raise UserError(f"cannot put the result in {name} ({error.strerror}). It is in {kept}") from error


def by_token_budget(units: Iterable[list], length: Callable[[Any], int], budget: int) -> Iterator[list]:
    """The rows of consecutive units, in batches of at most `budget` padded tokens or else one unit."""
    batch: list[Any] = []
    longest = 0
    for unit in units:
        width = max(map(length, unit))
        if batch and (len(batch) + len(unit)) * max(longest, width) > budget:
            yield batch
            batch, longest = [], 0
        batch += unit
        longest = max(longest, width)
    if batch:
        yield batch
