"""Faster decoders for Actor.generate. Each gives the logits of actor.py's own, for rows that still run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from ppo_support.errors import is_out_of_memory, say
from ppo_support.own import Actor, Decoder, has_hooks

LENGTH_STEP = 128  # a static cache's length is a multiple of this, since --compile builds each shape anew
LEAST_TOKENS = 16  # a capture costs a few eager tokens, which a shorter response would not earn back
CHECKED_TOKENS = 3  # of the first batch: one before the capture, and two replays


class DecoderChoice:
    """Chooses for each call of `generate`, and remembers whether graphs have passed or failed their trial."""

    def __init__(self, compile: bool) -> None:
        self.compile, self.passed, self.failed = compile, False, False

    def __call__(self, actor: Actor, max_new_tokens: int) -> Decoder:
        if has_hooks(actor.model.modules()):  # they would see other rows, or not be called
            return Decoder(actor, max_new_tokens)
        wanted = self.compile or (can_capture(actor.model.device) and max_new_tokens >= LEAST_TOKENS)
        if wanted and not self.failed and suits_a_graph(actor.model):
            return GraphDecoder(actor, max_new_tokens, self)
        return ThriftyDecoder(actor, max_new_tokens)


class ThriftyDecoder(Decoder):
    """Reads a prompt once for all its samples, and drops rows that have stopped."""

    rows: Tensor  # those that are still in the cache

    def __call__(self, sequences: Tensor, attention_mask: Tensor) -> Tensor:
        if not self.cache_name:
            return super().__call__(sequences, attention_mask)
        if self.columns_read == 0:
            self.rows = torch.arange(len(sequences), device=sequences.device)
            marked = sequences.where(attention_mask.bool(), -1)
            is_new = (marked != marked.roll(1, 0)).any(-1) | (self.rows == 0)
            first, source = is_new.nonzero()[:, 0], is_new.cumsum(0) - 1
            logits = super().__call__(sequences[first], attention_mask[first])
            self.cache.reorder_cache(source)
            return logits[source]
        if sequences.is_cpu or self.columns_read % 8 == 0:  # looking stalls a GPU
            running = attention_mask[self.rows, -1].nonzero()[:, 0]
            if 0 < len(running) < len(self.rows):
                self.rows = self.rows[running]
                self.cache.reorder_cache(running)
        if len(self.rows) == len(sequences):
            return super().__call__(sequences, attention_mask)
        logits = super().__call__(sequences[self.rows], attention_mask[self.rows])
        return logits.new_zeros(len(sequences), logits.shape[1]).index_copy_(0, self.rows, logits)


class GraphDecoder(Decoder):
    """A token is hundreds of small kernels, and launching them takes longer than running them. So the
    step keeps its shapes and addresses, and is recorded as a CUDA graph that replays in one launch.

    Each batch records its own. That needs no compiler, and no memory is held during the updates.
    """

    def __init__(self, actor: Actor, max_new_tokens: int, choice: DecoderChoice) -> None:
        super().__init__(actor, max_new_tokens)
        self.actor, self.max_new_tokens, self.choice, self.calls = actor, max_new_tokens, choice, 0
        self.eager = ThriftyDecoder(actor, max_new_tokens)
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, sequences: Tensor, attention_mask: Tensor) -> Tensor:
        self.calls += 1
        if self.calls == 1 or self.choice.failed:
            return self.eager(sequences, attention_mask)
        try:
            logits = self.next_logits(sequences, attention_mask)
            if not self.choice.passed:
                p, q = (x.float().softmax(-1) for x in (logits, self.eager(sequences, attention_mask)))
                distances = (p - q).abs().sum(-1)[attention_mask[:, -1].bool()] / 2
                if not distances.sum() <= len(distances) * (
                    1e-3 if self.model.dtype == torch.float32 else 0.1
                ):
                    raise ValueError("it disagrees with eager decoding")
                self.choice.passed = self.calls > CHECKED_TOKENS
            return logits
        except Exception as error:
            if is_out_of_memory(error):
                raise
            say(f"Decoding goes on without a CUDA graph: {' '.join(str(error).split()):.200}")
            self.choice.failed, self.eager = True, ThriftyDecoder(self.actor, self.max_new_tokens)
            return self.eager(sequences, attention_mask)

    def next_logits(self, sequences: Tensor, attention_mask: Tensor) -> Tensor:
        if self.calls == 2:
            self.allocate(attention_mask[:, :-1])
        self.tokens.copy_(sequences[:, -1:])
        self.mask[:, 0, 0, sequences.shape[1] - 1] = True
        if self.replay is not None:
            return self.replay()
        logits, self.replay = run_and_capture(self.step, sequences.device)
        return logits

    def allocate(self, prompt_mask: Tensor) -> None:
        rows, width = prompt_mask.shape
        length = -(-(width + self.max_new_tokens) // LENGTH_STEP) * LENGTH_STEP
        self.cache = StaticCache(self.model.config, max_cache_len=length)
        for index, layer in enumerate(self.eager.cache.layers):
            self.cache.update(layer.keys, layer.values, index)
        if self.choice.passed:
            self.eager.cache.layers.clear()
        self.tokens, self.positions = prompt_mask.new_zeros(rows, 1).long(), prompt_mask.sum(-1, keepdim=True)
        self.mask = torch.nn.functional.pad(prompt_mask.bool(), (0, length - width))[:, None, None]
        self.forward = torch.compile(self.last_logits) if self.choice.compile else self.last_logits

    def step(self) -> Tensor:
        inputs = {"input_ids": self.tokens, "attention_mask": self.mask, "position_ids": self.positions}
        logits = self.forward(**inputs, **{self.cache_name: self.cache}, use_cache=True)
        self.positions += 1
        return logits


def suits_a_graph(model: Any) -> bool:
    """Layers with a window or a recurrent state keep counters in Python, which a graph would freeze."""
    if not model._can_compile_fullgraph or "sdpa" not in model.config._attn_implementation:
        return False
    return all(type(layer).__name__ == "StaticLayer" for layer in StaticCache(model.config, 2**20).layers)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def run_and_capture(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
    """Takes the step once, which warms its kernels up. Returns its result, and a way to take it again."""
    result = step()
    if not can_capture(device):
        return result, step
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream if the capture fails.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        output = step()  # recorded, and not run

    def replay() -> Tensor:
        graph.replay()
        return output

    return result, replay
