"""Loads a reward model: a checkpoint, an adapter, or a bare state dict from trlx or Starling."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ppo_support.errors import UserError, explained
from ppo_support.own import RewardModel

BACKBONE_PREFIXES = ("transformer.", "model.model.")


def load_reward_model(
    name: str,
    label: str | None = None,
    text_format: str | None = None,
    base: str | None = None,
    **kwargs: Any,
) -> RewardModel:
    with explained(f"cannot load the reward model {name}"):
        if is_state_dict(name) or base:
            model = RewardModel.from_classifier(*classifier_from_state_dict(name, base), label, text_format)
        else:
            model = RewardModel.from_pretrained(name, label, text_format, **kwargs)
        ids = model.encode("A trial", "of the template.")["input_ids"]
        check_embedded(ids, model.tokenizer, model.backbone.get_input_embeddings().num_embeddings)
    return model.requires_grad_(False)


def check_embedded(ids: list[int], tokenizer: Any, rows: int) -> None:
    if max(ids) >= rows:
        token = tokenizer.convert_ids_to_tokens(max(ids))
        raise UserError(
            f"the tokenizer gives {token!r} the id {max(ids)}, past the model's {rows} embeddings"
        )


def is_state_dict(name: str) -> bool:
    return Path(name).suffix in (".pt", ".pth", ".bin", ".safetensors")


def classifier_from_state_dict(path: str, base: str | None) -> tuple[Any, Any]:
    """A one-logit classifier and its tokenizer. Every weight comes from the file, none from `base`."""
    if not base or not is_state_dict(path):
        raise UserError("a .pt, .bin or .safetensors --reward and --reward-base go together")
    try:
        is_safetensors = path.endswith(".safetensors")
        state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a plain state dict, and code in a checkpoint is never run") from error

    config = AutoConfig.from_pretrained(base, num_labels=1, trust_remote_code=False)
    classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    embeddings = classifier.get_input_embeddings().weight
    weights, missing = {}, [] if "v_head.weight" in state else ["v_head.weight"]
    for name, parameter in classifier.base_model.state_dict(keep_vars=True).items():
        if key := next((prefix + name for prefix in BACKBONE_PREFIXES if prefix + name in state), None):
            weights[name] = state[key]
            if parameter is embeddings:  # trainers often added a row for padding
                classifier.resize_token_embeddings(len(state[key]), mean_resizing=False)
        else:
            missing.append(BACKBONE_PREFIXES[0] + name)
    if missing:
        raise UserError(f"{path} lacks {len(missing)} weights for {base}: {', '.join(missing[:4])}")
    # Old files also hold buffers such as attention masks, but a weight that is left over changes the score.
    backbone_keys = {key.removeprefix(p) for key in state for p in BACKBONE_PREFIXES if key.startswith(p)}
    extra = [key for key in sorted(backbone_keys - set(weights)) if key.endswith(".weight")]
    if extra := extra + ["v_head.bias"] * ("v_head.bias" in state):
        raise UserError(f"{path} has weights that {base} has no place for: {', '.join(extra[:4])}")
    classifier.base_model.load_state_dict(weights)
    classifier.score.load_state_dict({"weight": state["v_head.weight"]})
    return classifier, AutoTokenizer.from_pretrained(base, trust_remote_code=False)
