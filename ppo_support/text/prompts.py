"""Prompts: checked as they are read, in whatever layout, and split into training and held-out ones."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from ppo_support.errors import UserError
from ppo_support.own import Messages, text
from ppo_support.text.readers import find_column, numbered_rows, read_rows

MAX_HELD_OUT = 128
OTHER_FIELDS = ("messages", "conversations", "conversation", "instruction")  # where there is no "prompt"
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "ai": "assistant", "model": "assistant"}


class Prompt(NamedTuple):
    content: str | Messages
    columns: dict[str, Any]  # the rest of its row, for a reward function
    where: str = ""  # its file and line
    written: Any = None  # the content as the file has it, where that differs

    def identity(self) -> str:
        return str(self.written or self.content)


def get_column(row: Any, field: str, where: str) -> tuple[str, Any]:
    """The column's name in this row, and its value."""
    if not isinstance(row, dict):
        raise UserError(f"{where}: expected an object with the field {field!r}")
    if (name := find_column(row, field)) is None:
        raise UserError(f"{where}: no field {field!r}, only {', '.join(map(repr, row))[:200] or 'none'}")
    tools = row.get("tools")
    if tools and str(tools).replace(" ", "").replace("\n", "").startswith("[{"):
        raise UserError(f"{where}: 'tools' are not supported, and the model would not see them")
    return name, row[name]


def checked_text(value: Any, where: str, field: str) -> str | Messages:
    """A string, or a list of chat messages with the usual keys and roles."""
    texts = [value]
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        value = [usual_message(message, where) for message in value]
        texts = [message[key] for message in value for key in ("role", "content")]
    if not all(isinstance(each, str) for each in texts):
        raise UserError(f"{where}: {field!r} must be a string, or a list of messages with role and content")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {field!r} holds half of a Unicode character") from error
    return value


def usual_message(message: dict[str, Any], where: str) -> dict[str, Any]:
    if calls := [key for key in ("tool_calls", "function_call") if message.get(key)]:
        raise UserError(f"{where}: {calls[0]!r} in a message are not supported")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list):  # in parts
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise UserError(f"{where}: a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if isinstance(role, str):
        role = ROLES.get(role.strip().lower(), role.strip().lower())
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    return others | {"role": role, "content": content}


def checked_prompt(value: Any, where: str, field: str) -> str | Messages:
    prompt = checked_text(value, where, field)
    if not (prompt if isinstance(prompt, str) else prompt[-1]["content"]).strip():
        raise UserError(f"{where}: {field!r} is empty")
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise UserError(f"{where}: {field!r} ends with the assistant's turn, which leaves nothing to answer")
    return prompt


def as_prompt(row: Any, field: str, where: str) -> Prompt:
    row = {field: row} if isinstance(row, str | list) else row
    if field == "prompt" and isinstance(row, dict) and not find_column(row, field):
        field = next((other for other in OTHER_FIELDS if find_column(row, other)), field)
    name, written = get_column(row, field, where)
    columns = {key: value for key, value in row.items() if key != name}

    def beside(name: str) -> Any:
        return columns.get(find_column(columns, name) or "")

    content = checked_text(written, where, field)
    if isinstance(content, list) and len(content) > 1 and content[-1]["role"] == "assistant":
        columns.setdefault("answer", content.pop()["content"])
    if field.lower() == "instruction" and isinstance(content, str):  # Alpaca's layout
        content += f"\n\n{beside('input')}" if beside("input") not in (None, "") else ""
        if beside("history") not in (None, "", [], "[]"):
            raise UserError(f"{where}: 'history' is not supported: give the turns as messages")
    if (
        field.lower() in OTHER_FIELDS
        and beside("system")
        and text.as_messages(content)[0]["role"] != "system"
    ):
        content = [{"role": "system", "content": beside("system")}, *text.as_messages(content)]
    content = checked_prompt(content, where, field)
    return Prompt(content, columns, where, None if content == written else written)


def read_prompts(source: str | Iterable[Any], field: str = "prompt") -> list[Prompt]:
    """From a file or a data set by name, or from rows that Python holds."""
    name = source if isinstance(source, str) else "the prompts"
    rows = read_rows(source, field) if isinstance(source, str) else numbered_rows(name, source)
    if not (prompts := [as_prompt(row, field, where) for where, row in rows]):
        raise UserError(f"there are no prompts in {name}")
    return prompts


def hold_out(keys: list[str], most: int) -> set[str]:
    """A tenth of the distinct keys, the same on every run. A lone key cannot be held out."""
    distinct = list(dict.fromkeys(keys))
    count = min(most, max(1, len(distinct) // 10), len(distinct) - 1)
    return set(random.Random(0).sample(distinct, count))


def split(prompts: list[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """Training prompts and held-out ones."""
    keyed = [(str(prompt.content), prompt) for prompt in prompts]
    aside = hold_out([key for key, _ in keyed], MAX_HELD_OUT)
    held_out = {key: prompt for key, prompt in keyed if key in aside}
    return [prompt for key, prompt in keyed if key not in aside], list(held_out.values())


def wording(prompt: str | Messages) -> str:
    """What copies of a prompt share, though they differ in spaces, or as string and message."""
    return "".join(text.plain_text(text.as_messages(prompt)).split())
