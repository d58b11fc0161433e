"""Everything that changes a model only for speed, behind one call: `accelerate(model)`."""

import ctypes
import functools
import os
import platform
from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation

from ppo_support.fast.decoding import DecoderChoice
from ppo_support.fast.forward import speed_up
from ppo_support.own import has_hooks


def accelerate[Network: nn.Module](model: Network, compile: bool = False) -> Network:
    """Applies every fast path to an Actor, Critic or RewardModel, in place, and returns it.

    Its calls mean what they meant: a path steps aside for an argument or a hook that it cannot honour.
    The model may be on any device and in any precision, now or later. `compile` is for an Actor's decoding.
    """
    parts: Any = model  # known by what it holds: a user's copies of the files have classes of their own
    tune_cpu_memory()
    if hasattr(model, "new_decoder"):
        backbone, parts.new_decoder = parts.model.get_decoder(), DecoderChoice(compile)
    elif hasattr(model, "backbone"):
        backbone = parts.backbone
    else:
        raise TypeError(f"accelerate takes an Actor, Critic or RewardModel, not a {type(model).__name__}")
    if not getattr(model, "is_encoder", False):
        fuse_gelu(backbone)
        speed_up(backbone)
    return model


def fuse_gelu(backbone: nn.Module) -> None:
    """torch's one operation for a formula that transformers spells out in eight."""
    for module in list(backbone.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation and not has_hooks([child]):
                setattr(module, name, nn.GELU(approximate="tanh").train(child.training))


@functools.cache  # once, so that `accelerate` does not undo a later keep_freed_memory(False)
def tune_cpu_memory() -> None:
    # The CPU's matrix library keeps a kernel for each shape that it has met, and our shapes keep changing.
    # Its two caches would grow to about 1 GB. It reads these when it is first used.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    keep_freed_memory(True)


def keep_freed_memory(keep: bool) -> None:
    """glibc gives large freed blocks back, and must fault them in again. Kept, they leave holes instead."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1 if keep else 2**26)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**28 if keep else 2**24)  # M_MMAP_THRESHOLD


def return_freed_memory() -> None:
    """Before work on other threads, which cannot reuse what this one has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
