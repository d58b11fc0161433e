"""An episode is one response to one prompt."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ppo_support.text.prompts import Prompt


@dataclass
class Episode:
    prompt: Prompt
    prompt_ids: list[int]
    response_ids: list[int]  # exactly as sampled, the stop token included
    response: str
    finished: bool  # it stopped by itself, rather than at the length cap
    score: float | None = 0.0  # the weighted sum of the rewards, or None if none applies
    token_scores: list[float] = field(default_factory=list)  # the parts of it that single tokens earned
    figures: dict[str, float] = field(default_factory=dict)  # each reward's own score, and what it logs
    extras: dict[str, Any] = field(default_factory=dict)  # what a reward adds to samples.jsonl
    credit: dict[str, list[float]] = field(default_factory=dict)  # the update's numbers for each token

    def metrics(self) -> dict[str, float | None]:
        return {
            "reward": self.score,
            "positive_fraction": None if self.score is None else self.score > 0,
            "response_tokens": len(self.response_ids),
            "finished_fraction": self.finished,
            "unscored_fraction": self.score is None,
            **self.figures,
        }

    def row(self) -> dict[str, Any]:
        """For samples.jsonl."""
        scores = {name: value for name, value in self.figures.items() if name.startswith("reward/")}
        own = {"prompt": self.prompt.content, "response": self.response, "score": self.score}
        return self.extras | own | scores | {"finished": self.finished}


def average(rows: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Each figure's mean over the rows that have it."""
    values: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            values.setdefault(name, []).extend([] if value is None else [value])
    return {name: fmean(each) for name, each in values.items() if each}
