"""Turns --reward into a function from episodes to scores: a reward model, or the user's own function."""

import copy
import functools
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ppo_support.batching import Episode
from ppo_support.errors import RewardError, UserError, explained
from ppo_support.options import Options
from ppo_support.precision import place
from ppo_support.stand_ins import tune
from ppo_support.state_dicts import classifier_from_state_dict, is_state_dict
from reward import RewardModel

Reward = Callable[[list[Episode]], list[float]]


def load_reward(options: Options, columns: list[str], device: torch.device, dtype: torch.dtype) -> Reward:
    if ".py:" in options.reward or options.reward.endswith(".py"):
        if options.reward_label or options.reward_base or options.reward_format != "auto":
            raise UserError("--reward-label, --reward-format and --reward-base are not for a reward function")
        scorer: Callable = functools.partial(call_function, load_function(options.reward), columns)
    else:
        text_format = None if options.reward_format == "auto" else options.reward_format
        model = load_reward_model(options.reward, options.reward_label, text_format, options.reward_base)
        prepare_reward_model(model, device, dtype)

        def scorer(episodes: list[Episode]) -> Any:
            prompts, responses = [e.prompt.content for e in episodes], [e.response for e in episodes]
            return model.score(prompts, responses, options.micro_batch_tokens)

    return functools.partial(checked_scores, options.reward, scorer)


def load_reward_model(
    name: str,
    label: str | None = None,
    text_format: str | None = None,
    base: str | None = None,
    **kwargs: Any,
) -> RewardModel:
    with explained(f"cannot load the reward model {name}"):
        if is_state_dict(name) or base:
            classifier, tokenizer = classifier_from_state_dict(name, base)
            model = RewardModel.from_classifier(classifier, tokenizer, label, text_format).requires_grad_(
                False
            )
        else:
            model = RewardModel.from_pretrained(name, label, text_format, **kwargs)
        model.encode("A trial", "of the template.")
    return model


def prepare_reward_model(
    model: RewardModel, device: torch.device, dtype: torch.dtype, pack: bool = True
) -> None:
    if pack and not model.is_encoder:
        tune(model.backbone, device)
    place(model.backbone.base_model, device, dtype)  # the head stays in float32
    model.to(device)


def load_function(source: str) -> Callable:
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"--reward {source}: name the function too, as in file.py:function")
    sys.path.append(str(Path(file).parent))  # for the file's own imports
    # Under a name of its own, since the user's file may be called reward.py too.
    spec: Any = importlib.util.spec_from_file_location("user_reward", file)
    module = sys.modules["user_reward"] = importlib.util.module_from_spec(spec)
    with explained(f"cannot load {file}"):
        spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{file} has no function {name!r}")
    return function


def call_function(function: Callable, columns: list[str], episodes: list[Episode]) -> Any:
    """TRL's convention: all by keyword, and completions are messages where the prompts are."""
    arguments = {name: [episode.prompt.columns.get(name) for episode in episodes] for name in columns}
    arguments["prompts"] = [episode.prompt.content for episode in episodes]
    arguments["completion_ids"] = [episode.response_ids for episode in episodes]
    arguments["completions"] = [
        e.response if isinstance(e.prompt.content, str) else [{"role": "assistant", "content": e.response}]
        for e in episodes
    ]
    try:  # on copies, so that a function which edits its arguments cannot edit the data
        return function(**{name: list(map(copy.deepcopy, values)) for name, values in arguments.items()})
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        where = "".join(f" at line {frame.lineno}" for frame in frames)
        raise RewardError(f"the reward function raised {type(error).__name__}{where}: {error}") from error


def checked_scores(name: str, scorer: Callable, episodes: list[Episode]) -> list[float]:
    result = scorer(episodes)
    try:
        if isinstance(result, str | dict | set):
            raise TypeError
        scores = [float(score) for score in result]
    except (TypeError, ValueError) as error:
        raise RewardError(f"{name} must give a list of numbers, but gave {result!r:.200}") from error
    if len(scores) != len(episodes):
        raise RewardError(f"{name} gave {len(scores)} scores for {len(episodes)} completions")
    for score, episode in zip(scores, episodes, strict=True):
        if not math.isfinite(score):
            raise RewardError(f"{name} gave {score}, not a finite number, for {episode.response!r:.200}")
    return scores
