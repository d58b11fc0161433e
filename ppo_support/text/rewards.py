"""Scores episodes with reward models and functions, in TRL's convention, and sums them."""

import asyncio
import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppo_support.errors import RewardError, UserError
from ppo_support.own import RewardModel
from ppo_support.text.episodes import Episode
from ppo_support.text.functions import accepted, await_all, users_code
from ppo_support.text.prompts import Prompt


class Reward(NamedTuple):
    name: str
    function: Callable[..., Any]
    weight: float = 1.0


class TrainerState(NamedTuple):
    global_step: int  # steps finished
    max_steps: int


@dataclass
class ModelReward:
    """A reward model as a reward function."""

    model: RewardModel

    def __call__(self, prompts: list[Any], completions: list[Any], log_metric: Callable) -> list[float]:
        before = getattr(self.model, "rows_cut", 0)
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        scores = self.model.score(prompts, texts).tolist()
        log_metric("reward_cut_fraction", (getattr(self.model, "rows_cut", 0) - before) / len(texts))
        return scores


@dataclass
class Rewards:
    rewards: list[Reward]
    columns: list[str]  # of the data, which each function gets by name
    state: TrainerState = TrainerState(0, 0)

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since an async client is bound to the loop that it first meets."""
        return asyncio.new_event_loop()

    def check_columns(self, held_out: list[Prompt]) -> None:
        """A function would get None for a column that only the training prompts have."""
        missing = {name: None for name in self.columns if not any(name in p.columns for p in held_out)}
        for name, function, _ in self.rewards if held_out else []:
            if needed := accepted(function, missing):
                raise UserError(f"--eval-prompts lacks the column {next(iter(needed))!r}, which {name} takes")

    def score(self, episodes: list[Episode]) -> None:
        if not episodes:
            return
        results = {}
        for name, function, _ in self.rewards:
            with users_code(f"the reward {name} raised"):
                results[name] = function(**accepted(function, self.arguments(episodes)))
        if waiting := {name: result for name, result in results.items() if inspect.isawaitable(result)}:
            results |= await_all(waiting, self.loop)

        for episode in episodes:
            episode.score = None
        for name, _, weight in self.rewards:
            for episode, score in zip(episodes, checked_scores(name, results[name], episodes), strict=True):
                if isinstance(score, list):
                    pairs = itertools.zip_longest(episode.token_scores, score, fillvalue=0.0)
                    episode.token_scores, score = [old + weight * new for old, new in pairs], sum(score)
                if score is not None:  # None means that this reward does not apply
                    episode.score = (episode.score or 0.0) + weight * score
                    episode.figures |= {f"reward/{name}": score} if len(self.rewards) > 1 else {}

    def arguments(self, episodes: list[Episode]) -> dict[str, Any]:
        """Copies, so that a function which edits its arguments cannot edit the data."""

        def log_metric(name: str, value: float) -> None:
            logged.setdefault(name, []).append(float(value))
            taken = name in ("step", "kl", "entropy", "seconds", "lr", *Episode.metrics(bare))
            for episode in episodes:
                episode.figures[f"logged/{name}" if taken else name] = sum(logged[name]) / len(logged[name])

        def log_extra(column: str, values: list[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.extras[column] = value if isinstance(value, int | float | None) else str(value)

        logged: dict[str, list[float]] = {}
        bare = Episode(episodes[0].prompt, [], [], "", True)
        lists = {name: [episode.prompt.columns.get(name) for episode in episodes] for name in self.columns}
        lists["prompts"] = [episode.prompt.content for episode in episodes]
        lists["completion_ids"] = [episode.response_ids for episode in episodes]
        lists["completions"] = [  # messages where the prompts are
            e.response
            if isinstance(e.prompt.content, str)
            else [{"role": "assistant", "content": e.response}]
            for e in episodes
        ]
        copies = {name: list(map(copy.deepcopy, values)) for name, values in lists.items()}
        return copies | {"trainer_state": self.state, "log_metric": log_metric, "log_extra": log_extra}


def checked_scores(name: str, result: Any, episodes: list[Episode]) -> list[float | list[float] | None]:
    def numbers(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(map(float, value)) if isinstance(value, list | tuple) else float(value)

    with users_code(f"the reward {name} raised"):
        result = list(result) if isinstance(result, Iterator) else result
        try:
            if isinstance(result, str | dict | set):
                raise TypeError
            scores = [None if score is None else numbers(score) for score in result]
        except (TypeError, ValueError, OverflowError) as error:
            raise RewardError(f"{name} must give a list of numbers, but gave {result!r:.200}") from error
    if len(scores) != len(episodes):
        raise RewardError(f"{name} gave {len(scores)} scores for {len(episodes)} completions")
    if len(getattr(result, "shape", ())) == 2 and result.shape[1] == 1:  # a column, as a score head gives
        scores = [score[0] for score in scores if score]
    for score, episode in zip(scores, episodes, strict=True):
        if isinstance(score, list) and len(score) != len(episode.response_ids):
            sizes = f"{len(score)} numbers for a completion of {len(episode.response_ids)} tokens"
            raise RewardError(f"{name} gave {sizes}: give one number, or one for each of its completion_ids")
        if not math.isfinite(total := sum(score) if isinstance(score, list) else score or 0):
            raise RewardError(f"{name} gave {total}, not a finite number, for {episode.response!r:.200}")
    return scores
