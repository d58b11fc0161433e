"""From prompts to scored episodes, and how far the policy has moved on them."""

import torch
from torch import Tensor

from ppo_support.own import Actor
from ppo_support.text.episodes import Episode, average
from ppo_support.text.prompts import Prompt
from ppo_support.text.task import Task
from ppo_support.training import ranks
from ppo_support.training.batches import Batch, padded, within_memory
from ppo_support.training.hardware import Hardware

SAMPLING_FACTOR = 32  # a cached token takes far less memory than one kept for backward


def roll_out(
    actor: Actor, prompts: list[Prompt], task: Task, hardware: Hardware, generator: torch.Generator
) -> Batch:
    """A scored response to each prompt. Under torchrun, each process takes its share."""
    episodes = sample_episodes(actor, ranks.share(prompts), task, hardware, generator)
    task.rewards.score(episodes)
    return Batch.of(ranks.join(episodes), hardware)


def sample_episodes(
    actor: Actor, prompts: list[Prompt], task: Task, hardware: Hardware, generator: torch.Generator
) -> list[Episode]:
    """`actor.generate` from text to text, for as many prompts at a time as fit in memory."""
    rows = [task.chat.prompt_ids(prompt, task.max_prompt_tokens)[0] for prompt in prompts]
    should_stop, dice = task.chat.should_stop if task.chat.stop else None, generator.get_state()

    def sample() -> list[list[int]]:
        generator.set_state(dice)  # a second attempt throws the same dice
        length, responses = max(map(len, rows), default=0) + task.max_new_tokens, []
        size = max(1, SAMPLING_FACTOR * hardware.micro_batch_tokens // length)
        for start in range(0, len(rows), size):
            ids, mask = padded(rows[start : start + size], "left", hardware.device)
            sequences, _, action_mask = actor.generate(ids, mask, task.max_new_tokens, generator, should_stop)
            tokens, lengths = sequences[:, ids.shape[1] :].tolist(), action_mask.sum(1).tolist()
            responses += [row[:count] for row, count in zip(tokens, lengths, strict=True)]
        return responses

    samples = zip(prompts, rows, within_memory(hardware, sample), strict=True)
    return [task.chat.episode(*each, actor.eos_token_ids) for each in samples]


def measure_policy(actor: Actor, reference: Actor, batch: Batch) -> tuple[Tensor, Tensor, dict[str, float]]:
    """Log-probs [B, A] under the actor and under the reference, and the batch's metrics."""
    log_probs, entropy = batch.infer(actor, outputs=2, return_entropy=True)
    ref_log_probs = log_probs if reference is actor else batch.infer(reference)
    batch.credit(log_prob=log_probs, kl=log_probs - ref_log_probs, entropy=entropy)
    metrics = average(episode.metrics() for episode in batch.episodes)
    metrics["kl"] = (log_probs - ref_log_probs).sum(-1).mean().item()  # nats a response
    metrics["entropy"] = entropy.sum(-1).mean().item() / metrics["response_tokens"]  # nats a token
    return log_probs, ref_log_probs, metrics
