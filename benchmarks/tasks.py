"""Tasks with short responses, for time_to_reward. `held-out` played no part in choosing any default."""

import random
import re
from typing import Any, NamedTuple

from benchmarks.workloads import TOPICS
from ppo_support.text import optimist


class Task(NamedTuple):
    prompts: list[dict[str, Any]]
    reward: Any  # a function, or a reward model's name
    threshold: float  # about 80% of where TRL's GRPO levels off
    max_new_tokens: int
    grpo_rate: float  # the quickest that stays steady, in steps of a factor of 2


def says_but(completions: list[Any], **others: Any) -> list[float]:
    return [float(bool(re.search(r"\bbut\b", each[0]["content"].lower()))) for each in completions]


def ends_with_the_answer(completions: list[Any], answer: list[int], **others: Any) -> list[float]:
    last_numbers = [re.findall(r"\d+", each[0]["content"])[-1:] for each in completions]
    return [float(last == [str(right)]) for last, right in zip(last_numbers, answer, strict=True)]


def names_and_stops(completions: list[Any], answer: list[str], **others: Any) -> list[float]:
    words = [re.findall(r"\w+", each[0]["content"]) for each in completions]
    return [float(right in said and len(said) <= 4) for said, right in zip(words, answer, strict=True)]


def says_the_answer(completions: list[Any], answer: list[str], **others: Any) -> list[float]:
    words = [re.findall(r"\w+", each[0]["content"]) for each in completions]
    return [float(right in said) for said, right in zip(words, answer, strict=True)]


def row(question: str, **columns: Any) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": question}], **columns}


def sums() -> list[dict[str, Any]]:
    rng = random.Random(0)
    pairs = [(rng.randint(10, 49), rng.randint(10, 49)) for _ in range(600)]
    return [row(f"What is {a} + {b}?", answer=a + b) for a, b in pairs]


def owners() -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for _ in range(600):
        names = rng.sample(["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry"], 2)
        things, asked = rng.sample(["cat", "bike", "boat", "piano", "garden", "camera"], 2), rng.randrange(2)
        facts = " ".join(f"{name} has a {thing}." for name, thing in zip(names, things, strict=True))
        rows.append(row(f"{facts} Who has a {things[asked]}?", answer=names[asked]))
    return rows


def capitals() -> list[dict[str, Any]]:
    words = sorted(set(re.findall("[a-z]{4,}", optimist.TRAINING_TOPICS + optimist.HELD_OUT_TOPICS)))
    return [row(f'Write the word "{word}" in capital letters.', answer=word.upper()) for word in words]


SENTENCES = [row(template.format(topic)) for topic in TOPICS for template in optimist.TEMPLATES]
TASKS = {
    "sparse": Task(SENTENCES, says_but, 0.8, 12, 2.4e-4),
    "fragile": Task(sums(), ends_with_the_answer, 0.6, 12, 3e-5),
    "dense": Task(SENTENCES, optimist.SENTIMENT, 7.0, 12, 2.4e-4),
    "owners": Task(owners(), names_and_stops, 0.8, 12, 1.2e-4),
    "held-out": Task(capitals(), says_the_answer, 0.4, 12, 6e-5),
}
