"""The device, and computing in bfloat16 while weights and gradient sums stay in float32."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ppo_support import ranks
from ppo_support.errors import explained

# The CPU's matrix library keeps a kernel for each shape it has met, and our shapes keep changing. Its two
# caches would grow to about 1 GB. It reads these when it is first used.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    with explained(f"cannot use --device {name}"):
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        features = torch.cpu.get_capabilities()
        has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        native = has_instructions and torch.backends.mkldnn.is_available()
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def keep_freed_memory() -> None:
    """glibc gives large freed blocks back, and faulting them in again takes a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**28)  # M_MMAP_THRESHOLD: larger blocks would leave larger holes


def return_freed_memory() -> None:
    """Before work on other threads, which cannot reuse what this one has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Casts parameters only: `model.to(dtype)` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    model.to(device)


def make_gradient_dense(parameter: Any) -> None:
    parameter.grad = parameter.grad.to_dense()


class MasterWeights:
    """The float32 originals of a model's trainable weights, for the optimizer.

    Once they are held here the model may be cast to bfloat16, which has 8 bits of precision and would
    round a small update away. Where the model stays in float32, both share their memory.
    """

    def __init__(self, model: nn.Module) -> None:
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.names, self.working = list(trainable), list(trainable.values())
        self.float32 = [parameter.detach() for parameter in self.working]
        for parameter in self.working:
            parameter.grad_dtype = torch.float32  # micro-batches add up in float32
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight.requires_grad and module.weight.is_cpu:
                module.sparse = True  # a micro-batch adds only its own tokens' rows to the dense sum
                module.weight.register_post_accumulate_grad_hook(make_gradient_dense)

    def collect_gradients(self) -> None:
        for master, parameter in zip(self.float32, self.working, strict=True):
            gradient = torch.zeros_like(master) if parameter.grad is None else parameter.grad
            master.grad, parameter.grad = ranks.sum_in_place(gradient), None

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for master, parameter in zip(self.float32, self.working, strict=True):
            parameter.copy_(master)  # in place, so that a CUDA graph sees it

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Lends the float32 weights to the model, to save it."""
        rounded = [parameter.data for parameter in self.working]
        try:
            for parameter, master in zip(self.working, self.float32, strict=True):
                parameter.data = master
            yield
        finally:
            for parameter, data in zip(self.working, rounded, strict=True):
                parameter.data = data
