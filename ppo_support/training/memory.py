"""An estimate of a run's peak memory, from the model's configuration, before any weight is loaded."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ppo_support.errors import UserError, explained

GB = 1e9
RUNTIME = 0.8 * GB  # Python and its libraries, or CUDA's context and workspaces


@dataclass
class Plan:
    config: Any
    device: torch.device
    dtype: torch.dtype
    row_tokens: int  # the longest prompt, with a whole response
    batch_size: int  # of one process
    lora_rank: int
    critic_layers: int | str  # 0 for no critic
    recompute: bool
    other_bytes: int = 0  # reward models

    def __post_init__(self) -> None:
        self.on_host = self.device.type != "cuda"  # where loading and saving also count
        with torch.device("meta"), explained("cannot build the model"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        decoder = model.get_decoder()
        self.depth, self.width = decoder.config.num_hidden_layers, decoder.config.hidden_size
        self.weights = model.num_parameters()
        self.embeddings = decoder.get_input_embeddings().weight.numel()
        self.body = decoder.num_parameters() - self.embeddings
        linear = [m for m in decoder.modules() if isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D"]
        self.sides = sum(sum(layer.weight.shape) for layer in linear)  # all their inputs and outputs

    def token_bytes(self) -> float:
        """What backward keeps of a token: about each linear layer's input and output."""
        layers = self.sides * self.dtype.itemsize * (1.25 if self.lora_rank else 1.1)
        return 2 * layers / self.depth + self.depth * self.width * 4 if self.recompute else layers

    def peak(self, micro_batch_tokens: int) -> float:
        size, whole = self.dtype.itemsize, self.critic_layers == "all"
        actor = self.lora_rank * self.sides or self.weights
        share = 1 if isinstance(self.critic_layers, str) else min(1, self.critic_layers / self.depth)
        critic = share * (self.lora_rank * self.sides or self.body + whole * self.embeddings)
        # A trained weight has a float32 original and two moments. The actor's gradients are the larger.
        held = size * self.weights + (12 + size % 4) * (actor + critic) + 4 * actor
        tokens = min(max(micro_batch_tokens, self.row_tokens), self.batch_size * self.row_tokens)
        head = 0 if self.lora_rank else (4 + size) * self.embeddings  # its gradient, before it is added up
        loading = 8 * self.weights * self.on_host  # in float32, beside its file and a rounded copy
        return RUNTIME + self.other_bytes + max(loading, held + max(head, tokens * self.token_bytes()))

    def crowds_host(self) -> bool:
        """Whether memory matters more than speed, if the run is to fit a computer with 16 GB."""
        return self.on_host and self.peak(1) > 11 * GB


def capacity(device: torch.device) -> float:
    """All of it, and not what is free, so that a resumed run makes the same choice."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def choose_micro_batch(plan: Plan, given: int = 0) -> int:
    """Padded tokens in a pass. Refuses a run that cannot fit."""
    memory, on_gpu = capacity(plan.device), not plan.on_host
    room = max(1.5 * GB, on_gpu * (memory - 16 * GB) / 3)  # larger passes are faster only on a large GPU
    room = 0.7 * GB if plan.crowds_host() else room
    tokens = given or (16384 if on_gpu else 2048)
    while (
        not given and tokens > 1 and (tokens * plan.token_bytes() > room or plan.peak(tokens) > 0.9 * memory)
    ):
        tokens //= 2
    if plan.peak(1) <= memory:  # a pass that runs out of memory is halved
        return tokens
    changes: dict[str, dict[str, Any]] = {
        "--gradient-checkpointing": {"recompute": True},
        "--critic-layers 4": {"critic_layers": plan.critic_layers and 4},
        "--lora-rank 8": {"lora_rank": 8},
        "--lora-rank 8 --gradient-checkpointing": {"lora_rank": 8, "recompute": True},
        "--lora-rank 8 --precision bf16": {"lora_rank": 8, "dtype": torch.bfloat16},
    }
    fitting = [flags for flags, change in changes.items() if replace(plan, **change).peak(1) <= memory]
    advice = f"It would fit with {' or with '.join(fitting[:2])}" if fitting else "Choose a smaller --model"
    raise UserError(
        f"this run needs about {plan.peak(1) / GB:.1f} GB, and {plan.device} has {memory / GB:.1f}. {advice}."
    )
