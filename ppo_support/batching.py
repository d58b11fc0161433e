"""Episodes as padded tensors, and their split into minibatches and micro-batches.

A minibatch is one optimizer step, and so part of the algorithm. A micro-batch is what fits in memory
at once, and changes nothing but rounding. Sizes come from Python lists, so a GPU never waits here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from ppo_support import ranks
from ppo_support.prompts import Prompt


@dataclass
class Episode:
    prompt: Prompt
    prompt_ids: list[int]
    response_ids: list[int]  # exactly as sampled, the stop token included
    response: str
    finished: bool  # it stopped by itself, rather than at the length cap
    score: float = 0.0

    def metrics(self) -> dict[str, float]:
        return {
            "reward": self.score,
            "positive_fraction": self.score > 0,
            "response_tokens": len(self.response_ids),
            "finished_fraction": self.finished,
        }


def padded(rows: Sequence[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. The padding's id is arbitrary: only the mask says what is real."""
    tensors = [torch.tensor(row, device="cpu") for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, True, padding_value=-1, padding_side=side).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


@dataclass
class Batch:
    """A subclass may add tensors of shape [B] or [B, A]; `select` cuts those too."""

    episodes: list[Episode]
    sequences: Tensor  # [B, T]
    attention_mask: Tensor  # [B, T]
    action_mask: Tensor  # [B, A]

    @staticmethod
    def of(episodes: list[Episode], device: torch.device) -> "Batch":
        prompts, prompt_mask = padded([episode.prompt_ids for episode in episodes], "left", device)
        responses, mask = padded([episode.response_ids for episode in episodes], "right", device)
        sequences, attention_mask = torch.cat([prompts, responses], 1), torch.cat([prompt_mask, mask], 1)
        return Batch(episodes, sequences, attention_mask, mask.bool())

    def model_inputs(self) -> tuple[Tensor, Tensor, int]:
        return self.sequences, self.attention_mask, self.action_mask.shape[1]

    def count_actions(self) -> int:
        return sum(len(episode.response_ids) for episode in self.episodes)

    def index(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, device="cpu").to(self.sequences.device, non_blocking=self.sequences.is_cuda)

    def select(self, rows: list[int]) -> Self:
        """These rows, without the columns in which all of them have padding."""
        episodes, index = [self.episodes[row] for row in rows], self.index(rows)
        prompt_width, actions = widths(episodes)
        first_action = self.sequences.shape[1] - self.action_mask.shape[1]
        tokens = slice(first_action - prompt_width, first_action + actions)
        fields = {name: value[index] for name, value in vars(self).items() if name != "episodes"}
        for name, value in fields.items():
            if value.dim() == 2:
                fields[name] = value[:, tokens if name in ("sequences", "attention_mask") else slice(actions)]
        return type(self)(episodes, **fields)


AnyBatch = TypeVar("AnyBatch", bound=Batch)


def widths(episodes: list[Episode]) -> tuple[int, int]:
    return max(len(e.prompt_ids) for e in episodes), max(len(e.response_ids) for e in episodes)


def minibatches(batch: AnyBatch, count: int, group: int, unit: int = 1) -> Iterator[AnyBatch]:
    """A random split. Each prompt's `group` of samples stays adjacent; a `unit` of rows is never parted."""
    groups = torch.arange(len(batch.episodes), device="cpu").view(-1, group)
    units = groups[torch.randperm(len(groups), device="cpu")].view(-1, unit)
    for part in units.tensor_split(count):
        yield batch.select(part.flatten().tolist())


def split_by_budget(episodes: list[Episode], budget: int, unit: int = 1) -> list[list[int]]:
    """This process's rows, by length, in parts of at most `budget` padded tokens or else one unit."""

    def size(first: int) -> tuple[Any, ...]:  # keeps equal prompts adjacent, to compute them once
        episode = episodes[first]
        return len(episode.prompt_ids), episode.prompt_ids, len(episode.response_ids)

    parts: list[list[int]] = [[]]
    for first in sorted(ranks.share(list(range(0, len(episodes), unit))), key=size):
        rows = list(range(first, first + unit))
        joined = [episodes[row] for row in parts[-1] + rows]
        if len(joined) * sum(widths(joined)) > budget:
            parts.append([])
        parts[-1] += rows
    return [part for part in parts if part]


def micro_batches(batch: AnyBatch, budget: int, unit: int = 1) -> Iterator[AnyBatch]:
    return map(batch.select, split_by_budget(batch.episodes, budget, unit))


@torch.no_grad()
def in_micro_batches(model: Callable, batch: Batch, budget: int, outputs: int = 1) -> Tensor:
    """The model's [B, A] result for the whole batch, or [outputs, B, A], without gradients."""
    results = batch.action_mask.new_zeros(outputs, *batch.action_mask.shape, dtype=torch.float32)
    for rows in split_by_budget(batch.episodes, budget):
        result = model(*batch.select(rows).model_inputs())
        result = torch.stack(result) if outputs > 1 else result
        results[:, batch.index(rows), : result.shape[-1]] = result
    return ranks.sum_in_place(results).squeeze(0)
