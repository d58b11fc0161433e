"""Faster stand-ins for parts of a transformers model. Each computes the same function."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicLayer

from actor import Decoder
from ppo_support.packing import speed_up

PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")  # Gemma's has 1 + weight
SPARE_TOKENS = 64


def tune(backbone: Any, device: torch.device) -> None:
    """Speed for a float32 decoder on the CPU, before it moves to `device`."""
    for module in list(backbone.modules()):
        for name, child in module.named_children():
            setattr(module, name, fused(child))
    speed_up(backbone, device)


def fused(module: Any) -> nn.Module:
    """torch's one operation for a formula that transformers spells out in up to eight."""
    if isinstance(module, NewGELUActivation):
        return nn.GELU(approximate="tanh")
    if type(module).__name__ in PLAIN_NORMS:
        norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)
        norm.weight = module.weight
        return norm
    return module


class InPlaceLayer(DynamicLayer):
    """One layer's KV cache, with room for the next tokens. DynamicLayer copies all of it for each one."""

    buffers: tuple[Tensor, ...] = ()  # keys and values, each [B, heads, capacity, D]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if self.buffers and end <= self.buffers[0].shape[2]:
            self.buffers[0][:, :, start:end], self.buffers[1][:, :, start:end] = keys, values
        else:
            joined = super().update(keys, values)
            self.buffers = tuple(nn.functional.pad(states, (0, 0, 0, SPARE_TOKENS)) for states in joined)
        return self.show(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.buffers:
            self.buffers = tuple(buffer.index_select(0, beam_idx) for buffer in self.buffers)
            self.show(self.get_seq_length())

    def show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values


class InPlaceDecoder(Decoder):
    """For the CPU, where copying the cache takes a fifth of sampling."""

    def new_cache(self) -> DynamicCache:
        cache = super().new_cache()
        cache.layers = [InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
        return cache
