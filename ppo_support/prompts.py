"""Prompts: checked as they are read, and split into training and held-out ones."""

import random
from typing import Any, NamedTuple

from ppo_support import optimist
from ppo_support.errors import UserError
from ppo_support.options import Options
from ppo_support.readers import find_column, read_rows
from reward import Messages

MAX_HELD_OUT = 128


class Prompt(NamedTuple):
    content: str | Messages
    columns: dict[str, Any]  # the rest of its row, for a reward function


def get_column(row: Any, field: str, where: str) -> tuple[str, Any]:
    """The column's name in this row, and its value."""
    if not isinstance(row, dict):
        raise UserError(f"{where}: expected an object with the field {field!r}")
    if (name := find_column(row, field)) is None:
        raise UserError(f"{where}: no field {field!r}, only {', '.join(map(repr, row))[:200] or 'none'}")
    return name, row[name]


def checked_text(value: Any, where: str, field: str) -> str | Messages:
    """A string, or a list of chat messages."""
    texts = [value]
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        texts = [message.get(key) for message in value for key in ("role", "content")]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{where}: {field!r} must be a string, or a list of messages with role and content")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {field!r} holds half of a Unicode character") from error
    return value


def checked_prompt(value: Any, where: str, field: str) -> str | Messages:
    prompt = checked_text(value, where, field)
    if not (prompt if isinstance(prompt, str) else prompt[-1]["content"]).strip():
        raise UserError(f"{where}: {field!r} is empty")
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise UserError(f"{where}: {field!r} ends with the assistant's turn, which leaves nothing to answer")
    return prompt


def read_prompts(source: str, field: str = "prompt") -> list[Prompt]:
    prompts = []
    for where, row in read_rows(source, field):
        row = {field: row} if isinstance(row, str | list) else row
        name, value = get_column(row, field, where)
        del row[name]
        prompts.append(Prompt(checked_prompt(value, where, field), row))
    if not prompts:
        raise UserError(f"{source} holds no prompts")
    return prompts


def hold_out(keys: list[str], most: int) -> set[str]:
    """A tenth of the distinct keys, the same on every run. A lone key cannot be held out."""
    distinct = list(dict.fromkeys(keys))
    count = min(most, max(1, len(distinct) // 10), len(distinct) - 1)
    return set(random.Random(0).sample(distinct, count))


def load_prompts(options: Options) -> tuple[list[Prompt], list[Prompt]]:
    """Training prompts and held-out ones. No copy of a prompt that is set aside stays in training."""
    held_out = read_prompts(options.eval_prompts, options.prompt_field) if options.eval_prompts else []
    if options.prompts is None:
        topics = (optimist.TRAINING_TOPICS, optimist.HELD_OUT_TOPICS)
        training, unseen = ([Prompt(text, {}) for text in optimist.prompts(part)] for part in topics)
        return training, held_out or unseen
    prompts = read_prompts(options.prompts, options.prompt_field)
    if held_out:
        return prompts, held_out
    keys = [str(prompt.content) for prompt in prompts]
    aside = hold_out(keys, MAX_HELD_OUT)
    training = [prompt for key, prompt in zip(keys, prompts, strict=True) if key not in aside]
    return training, list(
        {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key in aside}.values()
    )
