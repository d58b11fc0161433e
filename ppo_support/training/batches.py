"""Episodes as padded tensors, and their split into minibatches and micro-batches.

A minibatch is one optimizer step, and so part of the algorithm. A micro-batch is what fits in memory
at once, and changes nothing but rounding. Sizes come from Python lists, so a GPU never waits here.
"""

import functools
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from ppo_support.errors import is_out_of_memory, say
from ppo_support.text.episodes import Episode
from ppo_support.training import ranks
from ppo_support.training.hardware import Hardware


def within_memory[Result](
    hardware: Hardware, work: Callable[[], Result], model: nn.Module | None = None
) -> Result:
    """Out of memory, it drops the half-summed gradient, and starts over in passes of half the size."""
    while True:
        try:
            return work()
        except Exception as error:
            if not is_out_of_memory(error) or hardware.micro_batch_tokens == 1:
                raise
        hardware.micro_batch_tokens //= 2
        say(f"Out of memory: going on with --micro-batch-tokens {hardware.micro_batch_tokens}.")
        if model is not None:
            model.zero_grad()


def padded(rows: Sequence[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. The padding's id is arbitrary: only the mask says what is real."""
    tensors = [torch.tensor(row, device="cpu") for row in rows]
    ids = nn.utils.rnn.pad_sequence(tensors, True, padding_value=-1, padding_side=side).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


@dataclass
class Batch:
    """A subclass may add tensors of shape [B] or [B, A]; `select` cuts those too."""

    episodes: list[Episode]
    hardware: Hardware
    sequences: Tensor  # [B, T]
    attention_mask: Tensor  # [B, T]
    action_mask: Tensor  # [B, A] what is trained on: a response to which no reward applies is not

    @classmethod
    def of(cls, episodes: list[Episode], hardware: Hardware) -> Self:
        prompts, prompt_mask = padded([episode.prompt_ids for episode in episodes], "left", hardware.device)
        responses, mask = padded([episode.response_ids for episode in episodes], "right", hardware.device)
        sequences, attention_mask = torch.cat([prompts, responses], 1), torch.cat([prompt_mask, mask], 1)
        scored = mask.new_tensor([[episode.score is not None] for episode in episodes])
        return cls(episodes, hardware, sequences, attention_mask, (mask * scored).bool())

    @property
    def inputs(self) -> tuple[Tensor, Tensor, int]:
        """For an Actor or a Critic."""
        return self.sequences, self.attention_mask, self.action_mask.shape[1]

    def count_actions(self) -> int:
        return max(
            1, sum(len(episode.response_ids) for episode in self.episodes if episode.score is not None)
        )

    def earned(self) -> tuple[Tensor, Tensor]:
        """The scores [B], NaN where there is none, and the parts of them [B, A] that single tokens earned."""
        totals = [torch.nan if episode.score is None else episode.score for episode in self.episodes]
        scores, width = torch.tensor(totals, dtype=torch.float64, device="cpu"), self.action_mask.shape[1]
        parts = [e.token_scores + [0.0] * (width - len(e.token_scores)) for e in self.episodes]
        return scores, scores.new_tensor(parts) + 0 * scores[:, None]

    def signal(self, advantages: Tensor) -> float:
        """How far the mean of A * log pi moves, if each response's log-prob moves a nat its way."""
        mean_square = (advantages * self.action_mask).square().sum().item() / self.count_actions()
        return mean_square**0.5 * len(self.episodes) / self.count_actions()

    def scores_differ(self, scores: Tensor, token_scores: Tensor, group: int) -> Tensor:
        """[B, 1] whether they do in each row's group. Lone samples are one group, and NaN is no score."""
        size = group if group > 1 else len(scores)
        groups = torch.cat([scores[:, None], token_scores], 1).unflatten(0, (-1, size))
        differ = ((groups - groups.nanmedian(1, keepdim=True).values).abs() > 0).any((1, 2))
        return differ.repeat_interleave(size)[:, None].to(self.action_mask.device)

    def credit(self, **figures: Tensor) -> None:
        """Keeps [B, A] numbers with the episodes."""
        for name, values in figures.items():
            for episode, row in zip(self.episodes, values.tolist(), strict=True):
                episode.credit[name] = row[: len(episode.response_ids)]

    def index(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, device="cpu").to(self.sequences.device, non_blocking=self.sequences.is_cuda)

    def select(self, rows: list[int]) -> Self:
        """These rows, without the columns in which all of them have padding."""
        episodes, index = [self.episodes[row] for row in rows], self.index(rows)
        prompt_width, actions = widths(episodes)
        first_action = self.sequences.shape[1] - self.action_mask.shape[1]
        tokens = slice(first_action - prompt_width, first_action + actions)
        fields: Any = {name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)}
        for name, value in fields.items():
            if value.dim() == 2:
                fields[name] = value[:, tokens if name in ("sequences", "attention_mask") else slice(actions)]
        return replace(self, episodes=episodes, **fields)

    def minibatches(
        self, count: int, group: int, generator: torch.Generator, unit: int = 1
    ) -> Iterator[Self]:
        """A random split. A prompt's `group` of samples stays adjacent; a `unit` is never parted."""
        groups = torch.arange(len(self.episodes), device="cpu").view(-1, group)
        units = groups[torch.randperm(len(groups), generator=generator, device="cpu")].view(-1, unit)
        return (self.select(part.flatten().tolist()) for part in units.tensor_split(count))

    def micro_batches(self, unit: int = 1, needed: Tensor | None = None) -> Iterator[Self]:
        """This process's share of the rows, or of those that have anything but zeros in `needed`.

        Each `unit` of adjacent rows stays together, for losses that compare them.
        """
        rows = list(range(len(self.episodes))) if needed is None else needed.any(-1).nonzero()[:, 0].tolist()
        parts = split_by_budget([self.episodes[row] for row in rows], self.hardware, unit)
        return (self.select([rows[i] for i in part]) for part in parts)

    @torch.no_grad()
    def infer(self, model: Callable, outputs: int = 1, **kwargs: Any) -> Tensor:
        """The model's [B, A] result for the whole batch, or [outputs, B, A], without gradients."""
        results = self.action_mask.new_zeros(outputs, *self.action_mask.shape, dtype=torch.float32)

        def fill() -> None:
            for rows in split_by_budget(self.episodes, self.hardware):
                result = model(*self.select(rows).inputs, **kwargs)
                result = torch.stack(result) if outputs > 1 else result
                results[:, self.index(rows), : result.shape[-1]] = result

        within_memory(self.hardware, fill)
        ranks.sum_in_place(results)
        return results.squeeze(0)

    def run_backward(self, backward: Callable[[Self], Counter], model: nn.Module) -> dict[str, float]:
        """`backward(self)`, again if memory runs out. Returns its figures, summed over the processes."""
        figures = within_memory(self.hardware, functools.partial(backward, self), model)
        totals: Counter[str] = Counter()
        for part in ranks.gather({name: float(value) for name, value in figures.items()}):
            totals.update(part)
        return dict(totals)


def widths(episodes: list[Episode]) -> tuple[int, int]:
    return max(len(e.prompt_ids) for e in episodes), max(len(e.response_ids) for e in episodes)


def split_by_budget(episodes: list[Episode], hardware: Hardware, unit: int = 1) -> list[list[int]]:
    """This process's rows, by length, in parts of at most `micro_batch_tokens` or else one unit."""

    def size(first: int) -> tuple[int, list[int], int]:  # keeps equal prompts adjacent, to compute them once
        episode = episodes[first]
        return len(episode.prompt_ids), episode.prompt_ids, len(episode.response_ids)

    def overflows(rows: list[int]) -> bool:
        part = [episodes[row] for row in rows]
        prompts, (prompt_width, actions) = len(part), widths(part)
        if prompt_width + actions <= hardware.packed_width:
            prompts = 1 + sum(a.prompt_ids != b.prompt_ids for a, b in pairwise(part))
        return prompts * prompt_width + len(part) * actions > hardware.micro_batch_tokens

    def first_part(rows: list[int]) -> list[int]:  # ends with a prompt's last sample, if that fits
        ends = range(unit, len(rows) + 1, unit)
        ends = ends[: max(1, bisect(ends, False, key=lambda end: overflows(rows[:end])))]
        prompts = [episodes[row].prompt_ids for row in rows] + [[]]
        return rows[: max((end for end in ends if prompts[end - unit] != prompts[end]), default=ends[-1])]

    firsts = sorted(ranks.share(list(range(0, len(episodes), unit))), key=size)
    rows, parts = [first + i for first in firsts for i in range(unit)], []
    while rows:
        parts.append(first_part(rows))
        del rows[: len(parts[-1])]
    return parts
