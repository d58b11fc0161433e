"""GRPO (Shao et al. 2024, arXiv 2402.03300) and RLOO (Ahmadian et al. 2024, arXiv 2402.14740).

    python examples/grpo.py            # takes the options of ppo_demo.py, and writes the same folder
    python examples/grpo.py --baseline rloo

Neither has a critic: every token of a response gets the same advantage, from the prompt's other samples.

    GRPO   A = (r - mean r) / (std r + 1e-4)     and beta * (q - log q - 1) in the loss, for q = pi_ref / pi
    RLOO   A = R - mean of the others' R         for R = r - beta * log(pi(y) / pi_ref(y))

The loss is PPO's, as a mean over the batch's tokens, which is TRL's default for GRPO.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a clone without installing

from actor import Actor
from ppo_demo import (
    adapted_kl_coef,
    found_rate,
    leave_one_out,
    main,
    masked_mean,
    only_sharpens,
    policy_loss,
    shaped_scores,
)
from ppo_support.options import NoCriticOptions, option
from ppo_support.text.episodes import average
from ppo_support.training.batches import Batch
from ppo_support.training.optimizer import Optimizer, scheduled
from ppo_support.training.rollouts import measure_policy


@dataclass
class GRPOOptions(NoCriticOptions):
    samples_per_prompt: int = option(4, "responses to each prompt, which are compared", 2)
    kl_coef: float = option(0.0, "beta", 0, group="rewards")
    baseline: Literal["grpo", "rloo"] = option(
        "grpo", "how a prompt's scores become advantages", group="GRPO"
    )


@dataclass
class Groups(Batch):
    old_log_probs: Tensor  # [B, A]
    ref_log_probs: Tensor  # [B, A]
    advantages: Tensor  # [B, A] the same along a response


def grpo_advantages(scores: Tensor, group: int) -> Tensor:
    """[B]. NaN means no score."""
    scores = scores.view(-1, group)
    centered = scores - scores.nanmean(1, keepdim=True)
    variance = centered.square().nansum(1, keepdim=True) / (scores.isfinite().sum(1, keepdim=True) - 1)
    return (centered / (variance.sqrt() + 1e-4)).nan_to_num(0).flatten()


class GRPO:
    options_class = GRPOOptions

    def __init__(self, actor: Actor, reference: Actor, options: GRPOOptions, device: torch.device) -> None:
        self.actor, self.reference, self.options = actor, reference, options
        self.optimizers = {"actor": Optimizer(actor, device, options.actor_betas, options.max_grad_norm)}
        self.state = {"kl_coef": options.kl_coef}

    def learn(self, batch: Batch, step: int, generator: torch.Generator) -> dict[str, float]:
        options, state, optimizer = self.options, self.state, self.optimizers["actor"]
        group = options.samples_per_prompt
        log_probs, ref_log_probs, metrics = measure_policy(self.actor, self.reference, batch)
        scores = shaped_scores(batch, options, state)[0]
        if options.baseline == "grpo":
            advantages = grpo_advantages(scores, group)
        else:
            advantages = leave_one_out(
                scores - state["kl_coef"] * (log_probs - ref_log_probs).sum(-1).cpu(), group
            )
        advantages = advantages.float().to(log_probs.device)[:, None] * batch.action_mask
        batch.credit(advantage=advantages)
        groups = Groups(
            **vars(batch), old_log_probs=log_probs, ref_log_probs=ref_log_probs, advantages=advantages
        )

        updates, scale = [], scheduled(step, options.steps, options.warmup_steps, options.schedule, state)
        sharpens = options.lr is None and only_sharpens(scores, log_probs, group)
        for _ in range(options.epochs):
            for minibatch in groups.minibatches(options.minibatches, group, generator):
                figures = minibatch.run_backward(self.backward, self.actor)
                if (lr := options.lr) is None:
                    signal = minibatch.signal(minibatch.advantages)
                    lr = found_rate(optimizer.gradient_sum(), signal, metrics["entropy"], state)
                optimizer.step(scale * lr, lower_half_only=sharpens)
                updates.append(figures | {"lr": scale * lr})

        metrics["kl_coef"] = state["kl_coef"]
        state["kl_coef"] = adapted_kl_coef(state["kl_coef"], metrics["kl"], options.kl_target)
        return metrics | average(updates)

    def backward(self, minibatch: Groups) -> Counter:
        figures, count = Counter(policy_loss=0, clip_fraction=0), minibatch.count_actions()
        beta = self.state["kl_coef"] if self.options.baseline == "grpo" else 0
        for part in minibatch.micro_batches(needed=None if beta else minibatch.advantages):
            log_probs, mask = self.actor(*part.inputs), part.action_mask
            loss, clipped = policy_loss(
                log_probs, part.old_log_probs, part.advantages, mask, self.options.clip, count
            )
            if beta:
                log_q = part.ref_log_probs - log_probs
                loss = loss + beta * masked_mean(log_q.exp() - log_q - 1, mask, count)
            loss.backward()
            figures.update({"policy_loss": loss.detach(), "clip_fraction": clipped})
        return figures


if __name__ == "__main__":
    main(GRPO)
