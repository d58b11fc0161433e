"""The text side of a run: which prompts come when, how they become tokens, and the rewards."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ppo_support.errors import UserError
from ppo_support.text.chat import Chat
from ppo_support.text.prompts import Prompt
from ppo_support.text.rewards import Rewards


def digest(parts: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(str(part).encode(errors="backslashreplace"))
    return hashed.hexdigest()


def seed_for(*parts: object) -> int:
    """All randomness derives from the seed and the step, so a checkpoint needs no generator's state."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> list[int]:
    generator = torch.Generator("cpu").manual_seed(seed_for("order", seed, epoch))
    return torch.randperm(count, generator=generator, device="cpu").tolist()


@dataclass
class PromptOrder:
    """Each prompt once an epoch. Lengths are measured as far as the run gets, not in a whole large file."""

    prompts: list[Prompt]
    seed: int
    chat: Chat
    limit: int | None  # longer prompts are left out
    drawn: int = 0
    kept: list[Prompt] = field(default_factory=list)

    def draw(self) -> None:
        epoch, position = divmod(self.drawn, len(self.prompts))
        if epoch and not self.kept:
            raise UserError(f"every prompt is longer than {self.limit} tokens: set --max-prompt-tokens")
        prompt = self.prompts[shuffled(len(self.prompts), self.seed, epoch)[position]]
        self.drawn += 1
        if self.limit is None or self.chat.fits(self.chat.messages(prompt), self.limit):
            self.kept.append(prompt)

    def __getitem__(self, n: int) -> Prompt:
        while len(self.kept) <= n:
            self.draw()
        return self.kept[n]


@dataclass
class Task:
    training: PromptOrder
    held_out: list[Prompt]
    chat: Chat
    rewards: Rewards
    batch_size: int
    samples_per_prompt: int
    max_prompt_tokens: int
    max_new_tokens: int
    identity: dict[str, str]  # digests of what a resumed run must share with its start
    notes: list[str]  # what the user should know about their prompts
    is_held_out: bool = True  # False if training has every prompt of `held_out`
    top_token: int = 0  # the highest id in the prompts that were checked

    def prompts_for(self, step: int) -> list[Prompt]:
        """One prompt per response. The samples of a prompt are adjacent."""
        rows = range((step - 1) * self.batch_size, step * self.batch_size)
        return [self.training[row // self.samples_per_prompt] for row in rows]
