"""The policy's side of the tokenizer: prompts to tokens, and sampled tokens to text."""

import functools
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from torch import Tensor

from ppo_support.errors import UserError, explained
from ppo_support.own import Messages, text
from ppo_support.text.episodes import Episode
from ppo_support.text.prompts import Prompt


def check_turns(tokenizer: Any, messages: Messages, where: str) -> None:
    """A template may refuse an order of speakers, or drop a turn in silence."""
    with explained(f"{where}: the chat template refuses this conversation"):
        dropped = dropped_role(tokenizer, tuple(message["role"] for message in messages))
    if dropped is not None:
        raise UserError(f"{where}: the chat template drops the turn with the role {dropped!r}")


@functools.lru_cache(maxsize=256)
def dropped_role(tokenizer: Any, roles: tuple[str, ...]) -> str | None:
    trial = [{"role": role, "content": f"turn{i}turn"} for i, role in enumerate(roles)]
    shown = set(re.findall(r"turn\d+turn", text.render_chat(tokenizer, trial)))
    return next((message["role"] for message in trial if message["content"] not in shown), None)


def fixed_date(tokenizer: Any, date: datetime) -> dict[str, str]:
    """Arguments for a template that shows today's date, so that a job's text does not change at midnight."""
    if "strftime_now" not in str(tokenizer.chat_template):
        return {}
    call = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
    return {
        "chat_template": call.sub(lambda match: repr(date.strftime(match[2])), tokenizer.get_chat_template())
    }


@dataclass
class Chat:
    tokenizer: Any
    templated: bool
    system_prompt: str | None = None
    stop: list[str] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: datetime = field(default_factory=datetime.now)

    def messages(self, prompt: Prompt) -> Messages:
        messages = text.as_messages(prompt.content)
        if self.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    def render(self, messages: Messages, for_answer: bool = True) -> str:
        with explained("the chat template fails"):
            kwargs = (
                fixed_date(self.tokenizer, self.date)
                | self.template_kwargs
                | {"add_generation_prompt": for_answer}
            )
            return text.render_chat(self.tokenizer, messages, **kwargs)

    @functools.cached_property
    def answer_header(self) -> str:
        """The first line of what the template puts before an answer."""
        question = text.as_messages("?")
        return self.render(question).removeprefix(self.render(question, False)).strip().split("\n")[0]

    def check(self, prompt: Prompt) -> None:
        if not self.templated:
            return
        check_turns(self.tokenizer, self.messages(prompt), prompt.where)
        start = text.as_messages(prompt.content)[0]["content"].lstrip()
        opens = text.special_tokens(self.tokenizer).match(start)
        if opens and self.answer_header in start and not start.startswith(self.tokenizer.eos_token or " "):
            raise UserError(
                f"{prompt.where}: this prompt is in a chat template already: use --no-chat-template"
            )

    def tokenize(self, messages: Messages) -> list[int]:
        """With no template the prompt is the user's own markup, and its special tokens are real."""
        whole = self.render(messages) if self.templated else text.plain_text(messages)
        return text.to_ids(self.tokenizer, whole, self.templated)

    def fits(self, messages: Messages, limit: int) -> bool:
        return text.may_fit(messages, "", limit) and len(self.tokenize(messages)) <= limit

    def prompt_ids(self, prompt: Prompt, limit: int) -> tuple[list[int], bool]:
        """At most `limit` tokens, and whether the prompt had to be cut."""
        messages = self.messages(prompt)
        if text.may_fit(messages, "", limit) and len(ids := self.tokenize(messages)) <= limit:
            if not ids:
                raise UserError(f"{prompt.where}: the model's tokenizer finds no tokens in this prompt")
            return ids, False
        messages = text.shorten(messages, lambda shorter: self.fits(shorter, limit))
        if not messages[-1]["content"]:
            raise UserError(
                f"--max-prompt-tokens {limit} leaves no room beside the template and system prompt"
            )
        return self.tokenize(messages), True

    @functools.cached_property
    def vocabulary(self) -> int:
        return len(self.tokenizer)

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """A model can have more output rows than its tokenizer has tokens. Those have no text."""
        known = [token for token in ids if token < self.vocabulary]
        return self.tokenizer.decode(known, skip_special_tokens=skip_special_tokens)

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character that is split over several tokens goes to the last of them."""
        pieces, start, shown = [], 0, 0
        for end in range(1, len(ids) + 1):  # each after those before it, on which its spacing depends
            before, after = (self.decode(ids[start:stop], False) for stop in (shown, end))
            if after.endswith("\ufffd") and end < len(ids):
                pieces.append("")
            else:
                pieces.append(after[len(before) :])
                start, shown = shown, end
        return pieces

    def has_stop(self, ids: list[int]) -> bool:
        """A stop string may spell special tokens."""
        return any(stop in self.decode(ids, skip) for skip in (True, False) for stop in self.stop)

    def should_stop(self, responses: Tensor) -> Tensor:
        tail = max(len(stop.encode()) for stop in self.stop) + 1  # a token has a byte or more
        return responses.new_tensor(list(map(self.has_stop, responses[:, -tail:].tolist()))).bool()

    def episode(self, prompt: Prompt, prompt_ids: list[int], ids: list[int], eos_ids: list[int]) -> Episode:
        finished = ids[-1] in eos_ids
        response = self.decode(ids[:-1] if finished else ids)
        if stops := [response.index(stop) for stop in self.stop if stop in response]:
            response = response[: min(stops)]
        return Episode(prompt, prompt_ids, ids, response, finished or self.has_stop(ids))
