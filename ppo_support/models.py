"""Loads actor, reference and critic, with or without LoRA, and saves the trained policy."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import is_flash_attn_2_available

from actor import Actor
from critic import Critic
from ppo_support.errors import UserError, explained
from ppo_support.options import Options
from ppo_support.precision import MasterWeights, keep_freed_memory, place, return_freed_memory
from ppo_support.report import say
from ppo_support.stand_ins import InPlaceDecoder, tune
from ppo_support.static_decoder import StaticDecoder
from ppo_support.storage import replacing
from ppo_support.task import Task, adapter_base

TRIAL_TEXT = "Write one short sentence about a traffic jam. It was a long day, and nobody wanted to talk."


@dataclass
class Models:
    actor: Actor
    reference: Actor
    critic: Any  # a Critic, or None for an algorithm without one
    weights: dict[str, MasterWeights]  # of "actor" and "critic"
    adapter: Any  # with LoRA, peft's wrapper around the actor's model


def load_causal_lm(name: str) -> Any:
    """In float32 on the CPU. An adapter is merged into its base model."""
    with explained(f"cannot load the model {name}"):
        if base := adapter_base(name):
            from peft import PeftModel

            return PeftModel.from_pretrained(
                load_causal_lm(base), name, torch_device="cpu"
            ).merge_and_unload()
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} is not a whole language model: it lacks {', '.join(missing[:4])}")
    return model


def load_models(options: Options, task: Task, with_critic: bool = True) -> Models:
    torch.manual_seed(options.seed)  # every process draws the same adapters
    model = load_causal_lm(options.model).requires_grad_(False)
    reference = Actor(model, options.temperature)
    if task.tokenizer.eos_token_id not in [None, *reference.eos_token_ids]:
        reference.eos_token_ids.append(task.tokenizer.eos_token_id)
    tune(model.get_decoder(), task.device)
    if options.precision == "auto" and task.dtype == torch.bfloat16 and not suits_bfloat16(reference, task):
        task.dtype = torch.float32

    # With LoRA all three models are trees of modules over the same frozen weights. So the reference is
    # the actor with its adapter off, and nothing is switched between a forward and its backward.
    def trainable_copy(module: nn.Module) -> Any:
        shared = {id(p): p for p in module.parameters()} if options.lora_rank else {}
        return copy.deepcopy(module, shared).requires_grad_(not options.lora_rank)

    actor, adapter = trainable_copy(reference), None
    critic = Critic(trainable_copy(model.get_decoder())) if with_critic else None
    trained = {"actor": (actor, actor.model)} | ({"critic": (critic, critic.backbone)} if critic else {})
    if options.lora_rank:
        adapter = add_lora(actor.model, options)
        if critic:
            add_lora(critic.backbone, options)

    place(model, task.device, task.dtype)
    weights = {}
    for name, (module, transformer) in trained.items():
        weights[name] = MasterWeights(module.to(task.device).eval())
        place(transformer, task.device, task.dtype)  # the value head stays in float32
        if options.gradient_checkpointing:
            recompute_layers(transformer)
    for transformer in [model, *(transformer for _, transformer in trained.values())]:
        if not options.compile:
            use_flash_attention(transformer)
    if task.device.type == "cpu":
        keep_freed_memory()
        actor.decoder = InPlaceDecoder(actor.model)
    if options.compile and StaticDecoder.suits(actor.model):
        actor.decoder = StaticDecoder(actor.model)
    elif options.compile:
        say("--compile does not suit this model, which decodes without it.")
    return Models(actor, reference, critic, weights, adapter)


@torch.no_grad()
def suits_bfloat16(actor: Actor, task: Task) -> bool:
    """In some models, such as pythia-70m, rounding alone moves a probability as far as PPO's clip allows."""
    ids = torch.tensor([task.tokenizer.encode(TRIAL_TEXT)[: task.context]])
    inputs = (ids, torch.ones_like(ids), ids.shape[1] - 1)
    rounded = {name: parameter.bfloat16() for name, parameter in actor.named_parameters()}
    error = torch.func.functional_call(actor, rounded, inputs) - actor(*inputs)
    return error.abs().mean().item() < 0.15


def use_flash_attention(model: Any) -> None:
    """Where it is installed and usable. Otherwise transformers has chosen SDPA, or else eager."""
    usable = model.device.type == "cuda" and model.dtype == torch.bfloat16 and model._supports_flash_attn
    if usable and is_flash_attn_2_available() and torch.cuda.get_device_capability() >= (8, 0):
        model.set_attn_implementation("flash_attention_2")


def add_lora(model: Any, options: Options) -> Any:
    """Adds adapters to the model itself, on every linear layer but the LM head."""
    from peft import LoraConfig, get_peft_model  # slow to import

    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        target_modules="all-linear",
        fan_in_fan_out=transposed,
        task_type="CAUSAL_LM" if model.can_generate() else None,
    )
    adapter = get_peft_model(model, config)
    config.base_model_name_or_path = options.model
    return adapter


def recompute_layers(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own does nothing in eval mode, where these models stay."""

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        return checkpoint(plain, *args, use_reentrant=False, **kwargs)

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("this model does not support --gradient-checkpointing")
    for layer in layers:
        layer.forward = functools.partial(forward, layer.forward)  # type: ignore[method-assign]


def save_policy(folder: Path, adapter_folder: Path, models: Models, task: Task) -> None:
    """A float32 checkpoint for plain transformers, which samples as the policy did in training."""
    actor, model = models.actor, models.actor.model
    with models.weights["actor"].in_model():
        if models.adapter:
            with replacing(adapter_folder) as partial:
                models.adapter.save_pretrained(partial, save_embedding_layers=False)
                task.tokenizer.save_pretrained(partial)
            return_freed_memory()
            model = load_causal_lm(str(adapter_folder))  # afresh: our frozen weights are rounded and shared
        model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=actor.temperature,
            top_k=0,
            eos_token_id=actor.eos_token_ids or None,
            pad_token_id=task.tokenizer.pad_token_id,
        )
        with replacing(folder) as partial:
            model.save_pretrained(partial)
            task.tokenizer.save_pretrained(partial)
