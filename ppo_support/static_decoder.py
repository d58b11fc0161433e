"""--compile: a decode step whose shapes and addresses never change, so that it replays as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from actor import Decoder, model_inputs

LENGTH_STEP = 128  # the cache grows by this much, since every new shape is compiled again


class StaticDecoder(Decoder):
    """Finished and spare rows are computed too, and ignored. The cache is kept from call to call."""

    check_every = 8

    def __init__(self, model: Any, backend: str | Callable = "inductor") -> None:
        super().__init__(model)
        self.shape = (0, 0)  # rows and length: the largest asked for so far
        mode = "reduce-overhead" if backend == "inductor" else None  # with CUDA graphs
        self.compiled = torch.compile(decode_step, backend=backend, mode=mode, dynamic=False)

    @staticmethod
    def suits(model: Any) -> bool:
        """Layers with a window or a recurrent state keep counters in Python, which a graph would freeze."""
        if not model._can_compile_fullgraph or "flash" in model.config._attn_implementation:
            return False
        return all(type(layer).__name__ == "StaticLayer" for layer in StaticCache(model.config, 2**20).layers)

    def start(self, model: Callable, input_ids: Tensor, mask: Tensor, max_new_tokens: int) -> Tensor:
        rows, self.column = input_ids.shape
        length = -(-(self.column + max_new_tokens) // LENGTH_STEP) * LENGTH_STEP
        shape = (max(rows, self.shape[0]), max(length, self.shape[1]))
        if shape != self.shape:
            self.shape, self.cache = shape, StaticCache(self.config, max_cache_len=shape[1])
        self.cache.reset()
        self.rows = torch.arange(rows, device=input_ids.device)
        filled = torch.arange(shape[0], device=input_ids.device) % rows  # spare rows repeat real ones
        inputs = model_inputs(input_ids[filled], mask[filled])
        self.positions = inputs["position_ids"][:, -1:]
        # The columns still to come are 1 already: the causal mask hides them until they are written.
        self.mask = torch.nn.functional.pad(mask[filled], (0, shape[1] - self.column), value=1)
        inputs |= {"attention_mask": self.mask, self.cache_name: self.cache}
        return model(**inputs, use_cache=True)[:rows]

    def step(self, model: Callable, tokens: Tensor) -> Tensor:
        input_ids = tokens.new_zeros(self.shape[0], 1).index_copy_(0, self.rows, tokens[:, None])
        self.positions = (self.positions + 1).view(-1, 1)
        inputs = {"input_ids": input_ids, "attention_mask": self.mask, "position_ids": self.positions}
        torch.compiler.cudagraph_mark_step_begin()
        logits = self.compiled(model, inputs | {self.cache_name: self.cache})
        return logits[self.rows]  # a copy: the next replay overwrites the graph's output

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]

    def finish(self) -> None:
        """The graph holds the cache's addresses, so the cache stays."""


def decode_step(model: Callable, inputs: dict[str, Any]) -> Tensor:
    return model(**inputs, use_cache=True)
