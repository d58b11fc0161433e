"""Forces the GPU's branches on a CPU, and counts kernel launches and waits for the host.

A CUDA graph is imitated by recording a step's operations and running them again on the same tensors,
which goes wrong wherever a real graph would.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ppo_support.fast import decoding

WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero"}


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def waits(self) -> int:
        def is_mask(index: Any) -> bool:
            return isinstance(index, Tensor) and index.dtype == torch.bool

        names = [(operator.overloadpacket.__name__, args) for operator, args, _, _ in self.calls]
        return sum(name in WAITS or (name == "index" and any(map(is_mask, args[1]))) for name, args in names)


def imitate_capture(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
    with Recorder() as recorder:
        output = step()
    if recorder.waits():
        raise RuntimeError("a graph cannot wait for the host")

    def replay() -> Tensor:
        with _disable_current_modes():  # one launch
            for operator, args, kwargs, result in recorder.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    old.copy_(new)
        return output.clone()

    return output.clone(), replay


@contextlib.contextmanager
def as_on_a_gpu(enabled: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        if enabled:
            patches.enter_context(mock.patch.object(Tensor, "is_cpu", False, create=True))
            patches.enter_context(mock.patch.object(decoding, "can_capture", lambda device: True))
            patches.enter_context(mock.patch.object(decoding, "run_and_capture", imitate_capture))
        yield


def count_operations(work: Callable[[], Any]) -> Counter:
    with Recorder() as recorder:
        work()
    return Counter(launches=len(recorder.calls), waits=recorder.waits())
