"""A reward function: 1 if the last number in the completion is the GSM8K answer, else 0.

    python ppo_demo.py --prompts train.jsonl --prompt-field question --reward examples/gsm8k_reward.py:reward

It gets `prompts`, `completions`, `completion_ids` and the data's other columns, each as a list.
"""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")  # "5-3" has no -3


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text.replace("$", ""))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def reward(completions: list[Any], answer: list[Any], **other_columns: Any) -> list[float]:
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]  # text, or messages
    guesses, truths = map(last_number, texts), (last_number(str(solution)) for solution in answer)
    return [float(guess is not None and guess == truth) for guess, truth in zip(guesses, truths, strict=True)]
