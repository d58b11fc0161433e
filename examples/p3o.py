"""P3O, Pairwise Proximal Policy Optimization (Wu et al. 2023, arXiv 2310.00212).

    python examples/p3o.py            # takes the options of ppo_demo.py, and writes the same folder

Two responses to one prompt are compared, so there is no critic. It also shows how to add an
algorithm: subclass Options, and give `train` a class with `learn`, `learners` and `state`.

With log-probs summed over a response, and sg stopping the gradient:

    D    = log pi(y1) / pi_ref(y1) - log pi(y2) / pi_ref(y2)
    A    = sg[r1 - r2 - beta * D]
    w    = sg[clip(pi(y1) / pi_old(y1) * pi(y2) / pi_old(y2), 1/c, c)]
    loss = 1/2 * mean over pairs of max(-A w D, -A w clip(D, D_old - eps, D_old + eps))
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a clone without installing

from ppo_demo import Learner, adapted_kl_coef, average, compare, shaped_scores, train
from ppo_support.batching import Batch, in_micro_batches, minibatches
from ppo_support.errors import UserError, exit_with_message
from ppo_support.models import Models
from ppo_support.options import Options, flag, option, parse_options


@dataclass
class P3OOptions(Options):
    samples_per_prompt: int = option(2, "responses to each prompt, taken in pairs", 2)
    kl_coef: float = option(0.01, "beta, the price of a nat of KL", 0, group="rewards")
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

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        if unused := given.keys() & {"critic_lr", "value_clip", "gamma", "lam"}:
            raise UserError(f"P3O has no critic, so no {', '.join(map(flag, sorted(unused)))}")
        defaults = super().defaults_for(given)
        if "kl_coef" in defaults:  # the built-in task's value is for scores that are not scaled down
            defaults["kl_coef"] = 0.1
        return defaults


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
    return difference(pairs.scores - kl_coef * (log_probs.detach() - pairs.ref_log_probs).sum(-1))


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
    needs_critic = False

    def __init__(self, models: Models, options: P3OOptions) -> None:
        self.actor, self.reference, self.options = models.actor, models.reference, options
        self.learners = {"actor": Learner(models.weights["actor"], options.lr, options)}
        self.state = {"kl_coef": options.kl_coef}

    def learn(self, batch: Batch, step: int) -> dict[str, float]:
        options = self.options
        log_probs, ref_log_probs, metrics = compare(self.actor, self.reference, batch, options)
        scores = shaped_scores(batch.episodes, options, self.state).to(log_probs.device)
        pairs = Pairs(**vars(batch), old_log_probs=log_probs, ref_log_probs=ref_log_probs, scores=scores)

        updates = []
        for _ in range(options.epochs):
            for minibatch in minibatches(pairs, options.minibatches, options.samples_per_prompt, unit=2):
                objective = partial(self.loss, minibatch, self.advantage_scale(minibatch))
                updates.append(self.learners["actor"].update(objective, minibatch, step, unit=2))

        metrics["kl_coef"] = self.state["kl_coef"]
        if options.kl_target:
            self.state["kl_coef"] = adapted_kl_coef(metrics["kl_coef"], metrics["kl"], options.kl_target)
        return metrics | average(updates)

    def advantage_scale(self, minibatch: Pairs) -> float:
        """A depends on the current policy, so its spread over all micro-batches takes a pass of its own."""
        if not self.options.scale_advantage or len(minibatch.episodes) == 2:
            return 1.0
        log_probs = in_micro_batches(self.actor, minibatch, self.options.micro_batch_tokens)
        return pair_advantages(log_probs, minibatch, self.state["kl_coef"]).std().item() or 1.0

    def loss(self, minibatch: Pairs, scale: float, part: Pairs) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs = self.actor(*part.model_inputs())
        advantages = pair_advantages(log_probs, part, self.state["kl_coef"]) / scale
        losses, held_back = p3o_losses(log_probs, part, advantages, self.options)
        tokens, responses = minibatch.count_actions(), len(minibatch.episodes)
        by_token = self.options.clipping == "token"
        loss = losses.sum() / (tokens if by_token or self.options.token_average else responses)
        clip_fraction = held_back.sum() / (tokens if by_token else responses / 2)
        return loss, {"policy_loss": loss, "clip_fraction": clip_fraction}


if __name__ == "__main__":
    with exit_with_message():
        train(parse_options(options_class=P3OOptions), P3O)
