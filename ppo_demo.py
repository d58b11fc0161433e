"""PPO for language models, top to bottom.

    python ppo_demo.py                                        # teach SmolLM2 to be an optimist
    python ppo_demo.py --model Qwen/Qwen2.5-0.5B-Instruct
    python ppo_demo.py --prompts mine.jsonl --reward mine.py:score

The goal is  max E[score(y)] - beta * KL(pi || pi_ref):  score well, and stay near the start.
A token is an action and a response is an episode. Each step samples responses, scores them, turns
the scores into an advantage for every token, and takes a few clipped gradient steps.

This is PPO (Schulman et al. 2017) with the KL penalty of Ziegler et al. 2019. Unlike there, actor
and critic are separate models with an optimizer each, so no coefficient weighs their losses.
Shapes: B responses, T tokens with the prompt, A actions.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actor import Actor
from critic import Critic
from ppo_support import ranks
from ppo_support.batching import Batch, Episode, in_micro_batches, micro_batches, minibatches
from ppo_support.errors import UserError, exit_with_message
from ppo_support.models import Models, load_models
from ppo_support.options import Options, parse_options
from ppo_support.precision import MasterWeights
from ppo_support.prompts import Prompt
from ppo_support.run import Run
from ppo_support.task import Task

# 1. Roll out: sample a response to each prompt, and score it.


@ranks.share_prompts  # under torchrun, each process takes its share
def roll_out(prompts: list[Prompt], actor: Actor, task: Task, generator: torch.Generator) -> list[Episode]:
    episodes = []
    for group, input_ids, attention_mask in task.encode(prompts):
        generation = actor.generate(
            input_ids, attention_mask, task.options.max_new_tokens, generator, task.should_stop
        )
        episodes += task.decode(group, generation, actor.eos_token_ids)
    for episode, score in zip(episodes, task.reward(episodes), strict=True):
        episode.score = score
    return episodes


# 2. Rewards: one score per response becomes one reward per action.


def shaped_scores(episodes: list[Episode], options: Options, state: dict[str, float]) -> Tensor:
    """[B] scores after three optional steps: clip, scale, and penalize unfinished responses."""
    scores = torch.tensor([episode.score for episode in episodes], dtype=torch.float64, device="cpu")
    if options.score_clip:
        scores = scores.clamp(-options.score_clip, options.score_clip)
    if options.scale_scores:  # by the standard deviation of all scores so far (Welford's method)
        count, mean, squares = (state.get(key, 0.0) for key in ("count", "mean", "squares"))
        for score in scores.tolist():
            count, distance = count + 1, score - mean
            mean += distance / count
            squares += distance * (score - mean)
        state.update(count=count, mean=mean, squares=squares)
        scores = scores / (math.sqrt(squares / count) or 1.0)
    unfinished = scores.new_tensor([not episode.finished for episode in episodes])
    return (scores - options.unfinished_penalty * unfinished).float()


def kl_penalized_rewards(
    scores: Tensor, log_probs: Tensor, ref_log_probs: Tensor, action_mask: Tensor, kl_coef: float
) -> Tensor:
    """[B, A]  r_t = -beta * (log pi(a_t) - log pi_ref(a_t)), plus the score at the last action."""
    action_mask = action_mask.bool()
    is_last = action_mask.cumsum(-1) == action_mask.sum(-1, keepdim=True)
    rewards = -kl_coef * (log_probs - ref_log_probs) + is_last * scores[:, None]
    return rewards.where(action_mask, 0)


def adapted_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """beta <- beta * (1 + 0.1 * clip(KL / target - 1, -0.2, 0.2))  (Ziegler et al. 2019)"""
    return kl_coef * (1 + 0.1 * min(max(kl / target - 1, -0.2), 0.2))


# 3. Advantages: how much better each action turned out than the critic expected.


def gae(
    rewards: Tensor, values: Tensor, action_mask: Tensor, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, each [B, A]  (Schulman et al. 2016)

    delta_t = r_t + gamma * V(s_t+1) - V(s_t)      V is 0 after the last action
    A_t     = delta_t + gamma * lambda * A_t+1
    R_t     = A_t + V(s_t)                         the critic's target
    """
    rewards, values = rewards.where(action_mask.bool(), 0), values.where(action_mask.bool(), 0)
    next_values = nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values  # delta_t
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def masked_mean(values: Tensor, mask: Tensor, count: int | None = None) -> Tensor:
    """The mean over actions. A micro-batch passes its minibatch's `count`, so that the parts add up."""
    return values.where(mask.bool(), 0).sum() / (count or mask.sum())


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)) ** 2, mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the batch's actions, so that the step size ignores the score's unit."""
    whitened = (values - masked_mean(values, mask)) / (masked_variance(values, mask) + 1e-8).sqrt()
    return whitened.where(mask.bool(), 0)


# 4. The clipped losses: moving further than `clip` from the rollout's model earns nothing.


def policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    action_mask: Tensor,
    clip: float = 0.2,
    count: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the share of actions that the clip holds back.

    rho_t = pi(a_t) / pi_old(a_t)
    loss  = mean of max(-A_t * rho_t, -A_t * clip(rho_t, 1 - eps, 1 + eps))
    """
    ratio = (log_probs - old_log_probs).where(action_mask.bool(), 0).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip)
    loss = masked_mean(torch.maximum(unclipped, clipped), action_mask, count)
    return loss, masked_mean((clipped > unclipped).float(), action_mask, count)


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    action_mask: Tensor,
    clip: float = 0.2,
    count: int | None = None,
) -> Tensor:
    """loss = 1/2 * mean of max((V - R)^2, (clip(V, V_old - eps, V_old + eps) - R)^2)"""
    values = values.where(action_mask.bool(), 0)
    clipped = values.clamp(old_values - clip, old_values + clip)
    errors = torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
    return 0.5 * masked_mean(errors, action_mask, count)


# 5. One gradient step on one model.


def lr_scale(step: int, options: Options) -> float:
    """The schedule, for steps from 1: a linear warm-up, then constant or falling toward zero."""
    if step <= options.warmup_steps:
        return step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (options.steps - options.warmup_steps)
    scales = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return scales[options.schedule]


class Learner:
    """AdamW on float32 weights, whatever precision the model computes in."""

    def __init__(self, weights: MasterWeights, lr: float, options: Options) -> None:
        self.weights, self.lr, self.options = weights, lr, options
        betas = (0.9, options.adam_beta2)
        self.optimizer = torch.optim.AdamW(weights.float32, lr, betas, weight_decay=0.0, fused=True)

    def update(self, objective: Callable, minibatch: Batch, step: int, unit: int = 1) -> dict[str, float]:
        """One optimizer step. `objective(micro_batch)` gives its share of the loss and of the log's figures.

        Each `unit` of adjacent rows stays in one micro-batch, for losses that compare responses.
        """
        shares: Counter[str] = Counter()
        for micro_batch in micro_batches(minibatch, self.options.micro_batch_tokens, unit):
            loss, figures = objective(micro_batch)
            loss.backward()
            shares.update({name: value.detach() for name, value in figures.items()})
        totals = ranks.add_up(shares)

        self.weights.collect_gradients()
        norm = nn.utils.clip_grad_norm_(self.weights.float32, self.options.max_grad_norm)
        if not all(map(math.isfinite, [norm.item(), *totals.values()])):
            raise UserError(
                f"step {step}: a loss or gradient is not finite ({totals}, gradient norm {norm:g}), and "
                "was not applied. Try a lower --lr or --critic-lr, --score-clip, or --precision fp32."
            )
        self.optimizer.param_groups[0]["lr"] = self.lr * lr_scale(step, self.options)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.weights.copy_to_model()
        return totals


# 6. PPO: learn from one batch of episodes.


@dataclass
class Rollout(Batch):
    """Batch's sequences [B, T], attention_mask [B, T] and action_mask [B, A], with:"""

    old_log_probs: Tensor  # [B, A] log pi_old(a_t | s_t)
    old_values: Tensor  # [B, A] V_old(s_t)
    advantages: Tensor  # [B, A] A_t, whitened
    returns: Tensor  # [B, A] R_t


class PPO:
    needs_critic = True  # examples/p3o.py puts an algorithm without one in this class's place

    def __init__(self, models: Models, options: Options) -> None:
        self.options = options
        self.actor: Actor = models.actor
        self.reference: Actor = models.reference  # the actor as it started, frozen
        self.critic: Critic = models.critic
        self.learners = {
            "actor": Learner(models.weights["actor"], options.lr, options),
            "critic": Learner(models.weights["critic"], options.critic_lr, options),
        }
        self.state = {"kl_coef": options.kl_coef}  # with the learners, all that a checkpoint holds

    def learn(self, batch: Batch, step: int) -> dict[str, float]:
        options, mask = self.options, batch.action_mask
        log_probs, ref_log_probs, metrics = compare(self.actor, self.reference, batch, options)
        values = in_micro_batches(self.critic, batch, options.micro_batch_tokens)

        scores = shaped_scores(batch.episodes, options, self.state).to(mask.device)
        rewards = kl_penalized_rewards(scores, log_probs, ref_log_probs, mask, self.state["kl_coef"])
        advantages, returns = gae(rewards, values, mask, options.gamma, options.lam)
        rollout = Rollout(
            **vars(batch),
            old_log_probs=log_probs,
            old_values=values,
            advantages=whiten(advantages, mask),
            returns=returns,
        )

        updates = []
        for _ in range(options.epochs):
            for minibatch in minibatches(rollout, options.minibatches, options.samples_per_prompt):
                count = minibatch.count_actions()
                actor = self.learners["actor"].update(partial(self.actor_loss, count), minibatch, step)
                critic = self.learners["critic"].update(partial(self.critic_loss, count), minibatch, step)
                updates.append(actor | critic)

        unexplained = masked_variance(advantages, mask) / (masked_variance(returns, mask) + 1e-8)
        metrics |= {"explained_variance": 1 - unexplained.item(), "kl_coef": self.state["kl_coef"]}
        if options.kl_target:
            self.state["kl_coef"] = adapted_kl_coef(metrics["kl_coef"], metrics["kl"], options.kl_target)
        return metrics | average(updates)

    def actor_loss(self, count: int, part: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs = self.actor(*part.model_inputs())
        loss, clip_fraction = policy_loss(
            log_probs, part.old_log_probs, part.advantages, part.action_mask, self.options.clip, count
        )
        return loss, {"policy_loss": loss, "clip_fraction": clip_fraction}

    def critic_loss(self, count: int, part: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        values = self.critic(*part.model_inputs())
        clip = self.options.value_clip
        loss = value_loss(values, part.old_values, part.returns, part.action_mask, clip, count)
        return loss, {"value_loss": loss}


def compare(
    actor: Actor, reference: Actor, batch: Batch, options: Options
) -> tuple[Tensor, Tensor, dict[str, float]]:
    """Log-probs [B, A] under the actor and under the reference, and the batch's metrics."""
    budget = options.micro_batch_tokens
    log_probs, entropy = in_micro_batches(partial(actor, return_entropy=True), batch, budget, outputs=2)
    ref_log_probs = in_micro_batches(reference, batch, budget)
    metrics = average([episode.metrics() for episode in batch.episodes])
    metrics["kl"] = (log_probs - ref_log_probs).sum(-1).mean().item()  # nats a response
    metrics["entropy"] = masked_mean(entropy, batch.action_mask).item()  # nats a token
    return log_probs, ref_log_probs, metrics


def average(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


# 7. The loop.


def train(options: Options, algorithm_class: Any = PPO) -> None:
    with Run(options) as run:
        task = Task(options)
        models = load_models(options, task, algorithm_class.needs_critic)
        algorithm = algorithm_class(models, options)

        def sample(prompts: list[Prompt], generator: torch.Generator) -> Batch:
            return Batch.of(roll_out(prompts, models.actor, task, generator), task.device)

        def evaluate(generator: torch.Generator) -> tuple[list[Episode], dict[str, float]]:
            batch = sample(task.held_out, generator)
            return batch.episodes, compare(models.actor, models.reference, batch, options)[2]

        # Between steps, `run` evaluates and saves. A resumed run starts where it was.
        for step, generator in run.steps(task, models, algorithm, evaluate):
            batch = sample(task.prompts_for(step), generator)
            run.log(algorithm.learn(batch, step))


def main() -> None:
    with exit_with_message():
        train(parse_options())


if __name__ == "__main__":
    main()
