"""Data parallelism under torchrun. With one process, every function here changes nothing.

Each process samples its share of the prompts, and then all of them hold the whole batch. So the
statistics and minibatches are those of a single process, and only the micro-batches are dealt out.

Every exchange begins with `gather`, over gloo. That is where the others hear of one process's failure,
so none of them is ever left waiting inside NCCL, from which there is no way out.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ppo_support.errors import UserError

PATIENCE = 10  # seconds that a failed process waits to tell the others. Then torchrun stops them


class Failure(NamedTuple):
    message: str


class PeerError(UserError):
    """Another process failed."""


def start(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group(backend_for(device))


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def stop(error: BaseException | None = None) -> None:
    """After an error the group is not destroyed, which could hang. The process's exit frees it."""
    if count() > 1 and error is None:
        dist.destroy_process_group()
    elif count() > 1 and isinstance(error, Exception) and not isinstance(error, PeerError):
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"

        def tell() -> None:
            with suppress(Exception):
                gather(Failure(f"process {rank()}: {cause}"))

        (messenger := threading.Thread(target=tell, daemon=True)).start()
        messenger.join(PATIENCE)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def gather[Item](value: Item) -> list[Item]:
    """Every process's value, in rank order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    for each in values:
        if isinstance(each, Failure):
            raise PeerError(each.message)
    return values


def on_first(work: Callable[[], Any]) -> Any:
    """Only the first process does the work; all get its result."""
    return gather(work() if rank() == 0 else None)[0]


def share[Item](items: list[Item]) -> list[Item]:
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def join[Item](items: list[Item]) -> list[Item]:
    """The opposite of `share`."""
    return [item for part in gather(items) for item in part]


def sum_in_place(*tensors: Tensor) -> None:
    if count() > 1:
        gather(None)
        for tensor in tensors:
            dist.all_reduce(tensor)
