"""Data parallelism under torchrun. With one process, every function here changes nothing.

Each process samples its share of the prompts, and then all of them hold the whole batch. So the
statistics and minibatches are those of a single process, and only the micro-batches are dealt out.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppo_support.errors import UserError


def start(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def stop() -> None:
    if count() > 1:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def gather(value: Any) -> list[Any]:
    """Every process's value, in rank order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def gather_results(work: Callable[[], Any]) -> list[Any]:
    """Every process's result. If the work fails in one, it fails in all, so that none is left waiting."""
    try:
        result = work()
    except (UserError, OSError) as error:
        result = error
    results = gather(result)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def on_first(work: Callable[[], Any]) -> Any:
    """Only the first process does the work; all get its result."""
    return gather_results(work if rank() == 0 else lambda: None)[0]


def share(items: list[Any]) -> list[Any]:
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def share_prompts(roll_out: Callable[..., list]) -> Callable[..., list]:
    """Each process rolls out its share of the prompts, and all get every episode."""

    @functools.wraps(roll_out)
    def shared(prompts: list, *args: Any) -> list:
        mine = share(prompts)
        return sum(gather_results(lambda: roll_out(mine, *args) if mine else []), [])

    return shared


def sum_in_place(tensor: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def add_up(figures: Mapping[str, Any]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for part in gather({name: float(value) for name, value in figures.items()}):
        totals.update(part)
    return dict(totals)
