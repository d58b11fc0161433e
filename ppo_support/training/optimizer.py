"""AdamW on float32 weights, whatever precision the model computes in."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import nn

from ppo_support.errors import UserError
from ppo_support.training import ranks


def scheduled(step: int, steps: int, warmup: int, shape: str, state: dict[str, float]) -> float:
    """The share of the rate, for steps from 1: a linear warm-up, then constant or falling to zero."""
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[shape]
    state["schedule"] = min(share, state.get("schedule", 1.0))  # a run that is made longer never jumps up
    return state["schedule"]


def upper_half(names: Iterable[str]) -> list[str]:
    """The weights in the later half of the numbered layers, and those in no layer, like the embeddings."""
    layers = {name: [int(number) for number in re.findall(r"\.(\d+)\.", name)][:1] for name in names}
    last = max(max(layers.values()), default=0)
    return [name for name, layer in layers.items() if 2 * max(layer, default=last) > last]


class Optimizer:
    """Holds the float32 originals of a model's trainable weights, and moves them to `device`.

    After that the model may be cast to bfloat16, which has 8 bits of precision and would round a small
    update away. Where the model stays in float32, both share their memory.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        betas: tuple[float, float] = (0.9, 0.999),
        max_grad_norm: float = 1.0,
    ) -> None:
        self.model, self.max_grad_norm = model, max_grad_norm
        self.working = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for weight in self.working.values():
            weight.data = weight.data.to(device)
            weight.grad_dtype = torch.float32  # micro-batches add up in float32
        for table in {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}:
            if table.requires_grad:  # its two uses in a pass are summed first, to spare float32 copies of it
                table.grad_dtype = None
                table.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", w.grad.float()))
        self.float32 = {name: weight.detach() for name, weight in self.working.items()}
        self.adam = torch.optim.AdamW(self.float32.values(), 0.0, betas, weight_decay=0.0, fused=True)
        self.steps_begun = 0  # tells a run whether the weights are still those of its last finished step

    def collect_gradients(self) -> None:
        """Sums them over the processes, and hands them to the originals. Once is enough."""
        if next(iter(self.float32.values())).grad is not None:
            return
        gradients = [
            torch.zeros_like(self.float32[n]) if w.grad is None else w.grad for n, w in self.working.items()
        ]
        ranks.sum_in_place(*gradients)
        for name, gradient in zip(self.working, gradients, strict=True):
            self.float32[name].grad, self.working[name].grad = gradient, None

    def gradient_sum(self) -> float:
        """sum |gradient|, over all weights."""
        self.collect_gradients()
        return nn.utils.get_total_norm(
            [w.grad for w in self.float32.values() if w.grad is not None], 1
        ).item()

    def step(self, lr: float, lower_half_only: bool = False) -> None:
        """Clips the gradient that `backward` has left, applies it, and clears it."""
        self.collect_gradients()
        norm = nn.utils.clip_grad_norm_(self.float32.values(), self.max_grad_norm).item()
        if not math.isfinite(norm):
            raise UserError(
                "a gradient is not finite, and was not applied. Try a lower --lr, or --precision fp32."
            )
        self.steps_begun += 1
        for name in upper_half(self.float32) if lower_half_only else []:
            self.float32[name].grad = None  # Adam skips it
        for group in self.adam.param_groups:
            group["lr"] = lr * group.get("factor", 1)
        # With nothing to apply, Adam would still count a step, and enlarge the next ones to make up for it.
        if norm or self.adam.defaults["betas"][0]:
            self.adam.step()
        self.adam.zero_grad()
        self.copy_to_model()

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for name, weight in self.working.items():
            weight.copy_(self.float32[name])

    @contextmanager
    def float32_in_model(self) -> Iterator[None]:
        """Lends the originals to the model, to save it."""
        rounded = {name: weight.data for name, weight in self.working.items()}
        try:
            for name, weight in self.working.items():
                weight.data = self.float32[name]
            yield
        finally:
            for name, weight in self.working.items():
                weight.data = rounded[name]


class Algorithm(Protocol):
    """What a run needs of PPO, or of a class in its place. The optimizer called "actor" trains the policy."""

    optimizers: dict[str, Optimizer]
    state: dict[str, float]
