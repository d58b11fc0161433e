"""The device and the precision, and a model's move onto them."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ppo_support.errors import UserError, explained
from ppo_support.own import ATTENTION, RewardModel

TRIAL_TEXT = "Write one short sentence about a traffic jam. It was a long day, and nobody wanted to talk."


@dataclass
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of the compute. Trained weights also have float32 originals
    micro_batch_tokens: int  # in one pass, with padding
    packed_width: float = 0  # in rows up to this long, a prompt is computed once for all its samples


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


@torch.no_grad()
def rounding_error(model: nn.Module, body: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """A float32 model's result, and how far it moves when its `body` computes in bfloat16."""
    inside = set(body.parameters())
    rounded = {name: weight.bfloat16() for name, weight in model.named_parameters() if weight in inside}
    exact = model(*args, **kwargs)
    return exact, (torch.func.functional_call(model, rounded, args, kwargs) - exact).abs().mean()


def policy_suits_bfloat16(actor: nn.Module, ids: list[int]) -> bool:
    """In some models, such as pythia-70m, rounding alone moves a probability as far as PPO's clip allows."""
    row = torch.tensor([ids])
    return bool(rounding_error(actor, actor, row, torch.ones_like(row), len(ids) - 1)[1] < 0.15)


def scorer_suits_bfloat16(model: RewardModel) -> bool:
    """Whether rounding is small beside the differences between good, bad and broken responses."""
    responses = ["It was slow, but I loved the view.", "Awful. Go away.", "jam jam the of", "Cars wait.", "7"]
    inputs = model.pad([model.encode(TRIAL_TEXT, response) for response in responses])
    scores, error = rounding_error(model, model.backbone.base_model, **inputs)
    return bool(error <= 0.1 * scores.std())


def place(network: Any, device: torch.device, dtype: torch.dtype, recompute: bool = False) -> None:
    """Casts a transformer's parameters, alone or inside an Actor or Critic, whose head stays in float32."""
    transformer = next(module for module in network.modules() if isinstance(module, PreTrainedModel))
    for parameter in transformer.parameters():  # `to(dtype)` would also round the rotary frequencies
        parameter.data = parameter.data.to(device, dtype)
    network.to(device)
    if recompute:
        recompute_layers(transformer)


def recompute_layers(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own does nothing in eval mode, where these models stay."""

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        return checkpoint(sdpa_kernel(ATTENTION)(plain), *args, use_reentrant=False, **kwargs)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("this model does not support --gradient-checkpointing")
    for layer in layers:
        layer.forward = functools.partial(forward, layer.forward)  # type: ignore[method-assign]


def place_scorer(model: RewardModel, device: torch.device, precision: str) -> torch.dtype:
    dtype = choose_dtype(precision, device)
    if precision == "auto" and dtype == torch.bfloat16 and not scorer_suits_bfloat16(model):
        dtype = torch.float32
    place(model.backbone.base_model, device, dtype)  # the head stays in float32
    model.to(device)
    return dtype
