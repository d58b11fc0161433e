"""P3O, Pairwise Proximal Policy Optimization (Wu et al. 2023, arXiv 2310.00212).

    python examples/p3o.py            # takes the options of ppo_demo.py, and writes the same folder

Two responses to one prompt are compared, so there is no critic. It also shows how to add an
algorithm: subclass Options, and give `main` a class with `learn`, `optimizers` and `state`.

With log-probs summed over a response, and sg stopping the gradient:

    D    = log pi(y1) / pi_ref(y1) - log pi(y2) / pi_ref(y2)
    A    = sg[r1 - r2 - beta * D]
    w    = sg[clip(pi(y1) / pi_old(y1) * pi(y2) / pi_old(y2), 1/c, c)]
    loss = 1/2 * mean over pairs of max(-A w D, -A w clip(D, D_old - eps, D_old + eps))
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a clone without installing

from actor import Actor
from ppo_demo import adapted_kl_coef, found_rate, main, only_sharpens, shaped_scores
from ppo_support.errors import UserError
from ppo_support.options import NoCriticOptions, option
from ppo_support.text.episodes import average
from ppo_support.training.batches import Batch
from ppo_support.training.optimizer import Optimizer, scheduled
from ppo_support.training.rollouts import measure_policy


@dataclass
class P3OOptions(NoCriticOptions):
    samples_per_prompt: int = option(2, "responses to each prompt, taken in pairs", 2)
    kl_coef: float = option(0.1, "beta, the price of a nat of KL", 0, group="rewards")
    score_clip: float = option(10.0, "clip scores to plus or minus this; 0 is off", 0)
    scale_scores: bool = option(True, "divide scores by their running standard deviation")
    lora_rank: int = option(8, "train adapters of this rank; 0 trains all weights", 0)

    clipping: Literal["joint", "token"] = option("joint", "clip D, or each token's log-prob", group="P3O")
    token_average: bool = option(False, "divide the joint loss by tokens, not by twice the pairs")
    scale_advantage: bool = option(False, "divide A by its standard deviation in the minibatch")
    weight_clip: float = option(10.0, "c, the bound on the importance weight", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples_per_prompt % 2 or self.minibatches > self.batch_size // 2:
            raise UserError(
                "P3O needs an even --samples-per-prompt, and a pair for each of the --minibatches"
            )


@dataclass
class Pairs(Batch):
    """Rows 2i and 2i+1 answer the same prompt."""

    old_log_probs: Tensor  # [B, A]
    ref_log_probs: Tensor  # [B, A]
    scores: Tensor  # [B] r


def difference(values: Tensor) -> Tensor:
    """[B] -> [B/2]: the first of each pair minus the second."""
    return values[0::2] - values[1::2]


def pair_advantages(log_probs: Tensor, pairs: Pairs, kl_coef: float) -> Tensor:
    rewards = pairs.scores - kl_coef * (log_probs.detach() - pairs.ref_log_probs).sum(-1)
    return difference(rewards).nan_to_num(0)  # a pair that lacks a score teaches nothing


def p3o_losses(
    log_probs: Tensor, pairs: Pairs, advantages: Tensor, options: P3OOptions
) -> tuple[Tensor, Tensor]:
    """The clipped loss of each pair [B/2] or each token [B, A], and where the clip holds it back."""
    log_weight = (log_probs.detach() - pairs.old_log_probs).sum(-1).view(-1, 2).sum(-1)
    slope = -advantages * log_weight.exp().clamp(1 / options.weight_clip, options.weight_clip)  # -A w
    if options.clipping == "joint":
        new = difference((log_probs - pairs.ref_log_probs).sum(-1))  # D
        old = difference((pairs.old_log_probs - pairs.ref_log_probs).sum(-1))
    else:  # both are zero at padding
        new, old = log_probs, pairs.old_log_probs
        slope = torch.stack([slope, -slope], dim=1).view(-1, 1)
    unclipped, clipped = slope * new, slope * new.clamp(old - options.clip, old + options.clip)
    return torch.maximum(unclipped, clipped), clipped > unclipped


class P3O:
    options_class = P3OOptions

    def __init__(self, actor: Actor, reference: Actor, options: P3OOptions, device: torch.device) -> None:
        self.actor, self.reference, self.options = actor, reference, options
        self.optimizers = {"actor": Optimizer(actor, device, options.actor_betas, options.max_grad_norm)}
        self.state = {"kl_coef": options.kl_coef}

    def learn(self, batch: Batch, step: int, generator: torch.Generator) -> dict[str, float]:
        options, state, optimizer = self.options, self.state, self.optimizers["actor"]
        log_probs, ref_log_probs, metrics = measure_policy(self.actor, self.reference, batch)
        scores = shaped_scores(batch, options, state)[0].float().to(log_probs.device)
        pairs = Pairs(**vars(batch), old_log_probs=log_probs, ref_log_probs=ref_log_probs, scores=scores)

        updates, scale = [], scheduled(step, options.steps, options.warmup_steps, options.schedule, state)
        sharpens = options.lr is None and only_sharpens(scores, log_probs, options.samples_per_prompt)
        for _ in range(options.epochs):
            for minibatch in pairs.minibatches(
                options.minibatches, options.samples_per_prompt, generator, unit=2
            ):
                figures = minibatch.run_backward(self.backward, self.actor)
                signal = math.sqrt(figures.pop("squares") * len(minibatch.episodes))
                if (lr := options.lr) is None:
                    lr = found_rate(optimizer.gradient_sum(), signal, metrics["entropy"], state)
                optimizer.step(scale * lr, lower_half_only=sharpens)
                updates.append(figures | {"lr": scale * lr})

        metrics["kl_coef"] = state["kl_coef"]
        state["kl_coef"] = adapted_kl_coef(state["kl_coef"], metrics["kl"], options.kl_target)
        return metrics | average(updates)

    def backward(self, minibatch: Pairs) -> Counter:
        options, figures, scale = self.options, Counter[str](), 1.0
        if options.scale_advantage and len(minibatch.episodes) > 2:  # A needs the current policy, on all rows
            scale = (
                pair_advantages(minibatch.infer(self.actor), minibatch, self.state["kl_coef"]).std().item()
                or 1.0
            )
        tokens, responses, by_token = (
            minibatch.count_actions(),
            len(minibatch.episodes),
            options.clipping == "token",
        )
        count = tokens if by_token or options.token_average else responses
        for part in minibatch.micro_batches(unit=2):
            log_probs = self.actor(*part.inputs)
            advantages = pair_advantages(log_probs, part, self.state["kl_coef"]) / scale
            losses, held_back = p3o_losses(log_probs, part, advantages, options)
            (loss := losses.sum() / count).backward()
            clip_fraction = held_back.sum() / (tokens if by_token else responses / 2)
            squares = 2 * (advantages / count).square().sum()  # of each response's weight in the loss
            figures.update({"policy_loss": loss.detach(), "clip_fraction": clip_fraction, "squares": squares})
        return figures


if __name__ == "__main__":
    main(P3O)
