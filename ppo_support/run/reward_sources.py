"""Turns each --reward into a function, and says what it is, so that a resumed run can recognize it."""

import inspect
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppo_support.errors import UserError
from ppo_support.fast import accelerate
from ppo_support.options import Options
from ppo_support.text.chat import fixed_date
from ppo_support.text.functions import load_function, names_a_function
from ppo_support.text.reward_models import is_state_dict, load_reward_model
from ppo_support.text.rewards import ModelReward, Reward
from ppo_support.text.task import digest
from ppo_support.training.hardware import place_scorer
from ppo_support.training.models import weights_digest


def load_rewards(
    options: Options, objects: dict[int, Any], device: torch.device, started: datetime
) -> tuple[list[Reward], dict[str, str]]:
    """The rewards and their identity. A function is known by its name, and its code may be mended."""
    models = [
        i for i, source in enumerate(options.reward) if i not in objects and not names_a_function(source)
    ]
    text_format = None if options.reward_format == "auto" else options.reward_format
    if not models and (options.reward_label or options.reward_base or text_format):
        raise UserError("--reward-label, --reward-format and --reward-base are for a reward model's name")
    rewards: list[Reward] = []
    kinds, code = [], []
    for i, source in enumerate(options.reward):
        if i in models:
            base = options.reward_base if is_state_dict(source) or len(models) == 1 else None
            scorer: Any = load_reward_model(source, options.reward_label, text_format, base)
            name, scorer.template_kwargs = Path(source).name, fixed_date(scorer.tokenizer, started)
        elif i in objects:
            inner = getattr(scorer := objects[i], "func", scorer)  # of a functools.partial
            name = getattr(inner, "__name__", type(inner).__name__)
            with suppress(OSError, TypeError):  # a function typed at a prompt has no source
                code.append(inspect.getsource(inner))
        else:
            scorer, (file, _, name) = load_function(source), source.rpartition(":")
            code.append(Path(file).read_bytes().hex() if Path(file).is_file() else "")
        kinds.append(weights_digest(scorer) if isinstance(scorer, nn.Module) else name)
        if i in models:
            place_scorer(scorer, device, options.precision)
            scorer = scorer if options.plain else accelerate(scorer)
        if hasattr(scorer, "text_format"):  # a RewardModel, from our reward.py or from a copy
            kinds.append(str([scorer.text_format, scorer.label, scorer.tokenizer.chat_template]))
            scorer = ModelReward(scorer)
        name += f"_{i + 1}" * any(name == other.name for other in rewards)
        rewards.append(Reward(name, scorer, options.reward_weights[i] if options.reward_weights else 1.0))
    return rewards, {"--reward": digest(kinds), "code": digest(code)}
