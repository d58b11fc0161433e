"""bfloat16 at a usable speed on a CPU that lacks it. For checking results and memory, never for timing."""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_support.training.hardware import choose_device, choose_dtype

PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}


class ProductsInFloat32(TorchDispatchMode):
    """Sums in float32 and rounds once, as the hardware does. torch's own fallback is up to 70x slower."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in PRODUCTS and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return operator(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def is_absent(device: str = "auto") -> bool:
    return choose_dtype("auto", choose_device(device)) != torch.bfloat16


def emulate_if_absent(device: str = "auto") -> Any:
    return ProductsInFloat32() if is_absent(device) else contextlib.nullcontext()
