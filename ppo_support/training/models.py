"""Loads the policy, copies it for training, with or without LoRA, and saves it."""

import copy
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, find_adapter_config_file

from ppo_support.errors import UserError, explained


def adapter_base(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter and not a whole model."""
    config = find_adapter_config_file(name)
    return json.loads(Path(config).read_bytes())["base_model_name_or_path"] if config else None


def source_of(filename: str, name: str) -> str:
    """An adapter leaves to its base model the files that it lacks."""
    base = adapter_base(name)
    lacks = base and not cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
    return source_of(filename, base) if base and lacks else name


def load_tokenizer(name: str) -> Any:
    with explained(f"cannot load the model {name}"):
        return AutoTokenizer.from_pretrained(
            source_of("tokenizer_config.json", name), trust_remote_code=False
        )


def load_config(source: Any) -> Any:
    """Of a model, or of a model's name."""
    name = source if isinstance(source, str) else "this model"
    with explained(f"cannot load the model {name}"):
        if name is source:
            config = AutoConfig.from_pretrained(source_of("config.json", name), trust_remote_code=False)
        else:
            config = source.config
    if not hasattr(config.get_text_config(), "num_attention_heads") or config.is_encoder_decoder:
        raise UserError(f"{name} is not a decoder-only transformer")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantized, which training cannot change: use its unquantized original")
    return config


def load_causal_lm(source: Any) -> Any:
    """Frozen, in float32 on the CPU. An adapter is merged, and a model that is handed in is copied."""
    if not isinstance(source, str):
        weights = {
            id(p): nn.Parameter(p.data.to("cpu", torch.float32, copy=True)) for p in source.parameters()
        }
        model = copy.deepcopy(source, weights).cpu()
        model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        if hasattr(model, "peft_config") and any("lora_" in name for name, _ in model.named_parameters()):
            raise UserError("this model has an adapter inside: give its folder, or a peft.PeftModel")
        if not getattr(model, "can_generate", bool)():
            raise UserError(f"model must be a causal language model, not a {type(model).__name__}")
        return model.requires_grad_(False)
    with explained(f"cannot load the model {source}"):
        if base := adapter_base(source):
            from peft import PeftModel

            return PeftModel.from_pretrained(
                load_causal_lm(base), source, torch_device="cpu"
            ).merge_and_unload()
        model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source} is not a whole language model: it lacks {', '.join(missing[:4])}")
    return model.requires_grad_(False)


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().to("cpu", torch.bfloat16).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    named = [
        getattr(each, "eos_token_id", None) for each in (model.config, model.generation_config, tokenizer)
    ]
    return [token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids)]


def first_layers(decoder: Any, count: int | str) -> Any:
    """A decoder over the same weights that ends after `count` layers."""
    depth = decoder.config.num_hidden_layers
    if isinstance(count, str) or count >= depth:
        return decoder
    short = copy.deepcopy(decoder, {id(weight): weight for weight in decoder.parameters()})
    stacks = [each for each in short.children() if isinstance(each, nn.ModuleList) and len(each) == depth]
    if not stacks:
        raise UserError("this model's layers cannot be cut short: use --critic-layers all")
    for layers in stacks:
        del layers[count:]
    short.config.num_hidden_layers = count
    return short


def trainable_copy(
    model: Any, lora_rank: int = 0, lora_alpha: int = 32, frozen: Iterable[nn.Module] = ()
) -> Any:
    """Frozen weights, which with LoRA are all of the model's own, are shared and not copied.

    So the reference is a model of its own, and no adapter is switched between a forward and its backward.
    """
    shared = {id(p): p for module in ([model] if lora_rank else frozen) for p in module.parameters()}
    model = copy.deepcopy(model, dict(shared))
    for weight in model.parameters():
        weight.requires_grad = id(weight) not in shared
    if lora_rank:  # on every linear layer but the LM head
        from peft import LoraConfig, get_peft_model  # slow to import

        config = LoraConfig(r=lora_rank, lora_alpha=lora_alpha, target_modules="all-linear")
        config.fan_in_fan_out = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2
        config.task_type = "CAUSAL_LM" if model.can_generate() else None
        vars(model)["adapter"] = get_peft_model(model, config)  # peft's wrapper, for saving: not a submodule
    return model


def merged(adapter: Path, base: Any, digest: str) -> Any:
    """Loads the base afresh, since a run's frozen weights are rounded and shared."""
    from peft import PeftModel

    if weights_digest(model := load_causal_lm(base)) != digest:
        raise UserError(f"--model has changed during the run, so {adapter} is not merged into it")
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()


def save_for_sampling(folder: Path, model: Any, tokenizer: Any, temperature: float, stops: list[int]) -> None:
    """A checkpoint for plain transformers, which samples as the policy did in training."""
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=temperature,
        top_k=0,
        eos_token_id=stops or None,
        pad_token_id=tokenizer.pad_token_id,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
