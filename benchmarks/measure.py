"""Clocks and peak memory, for one measurement in a process of its own."""

import multiprocessing
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    if sys.platform == "linux":  # getrusage would count the parent's peak as well
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


class Stopwatch(Counter):
    """Seconds by phase."""

    def watch(self, owner: Any, function: str, phase: str) -> None:
        plain = getattr(owner, function)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = now()
            result = plain(*args, **kwargs)
            self[phase] += now() - started  # type: ignore[assignment]
            return result

        setattr(owner, function, timed)


def in_new_process(function: Callable, *args: Any, start_method: str = "spawn") -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method), quiet) as pool:
        return pool.submit(function, *args).result()


def quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
