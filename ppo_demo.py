"""PPO for language models, top to bottom.

    python ppo_demo.py                                        # teach SmolLM2 to be an optimist
    python ppo_demo.py --model Qwen/Qwen2.5-0.5B-Instruct
    python ppo_demo.py --prompts mine.jsonl --reward mine.py:score

The goal is  max E[score(y)] - beta * KL(pi || pi_ref):  score well, and stay near the start.
A token is an action and a response is an episode. Each step samples responses, scores them, turns
the scores into an advantage for every token, and takes a clipped gradient step.

This is PPO (Schulman et al. 2017) with the KL penalty of Ziegler et al. 2019. Unlike there, actor and
critic are separate models, scores are relative to the other responses to the same prompt, and the
learning rate is found from the gradient. Shapes: B responses, T tokens with the prompt, A actions.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ppo_support.errors import exit_with_message
from ppo_support.fast import accelerate
from ppo_support.fast.forward import packed_width
from ppo_support.options import Options
from ppo_support.own import Actor, Critic  # actor.py and critic.py, even beside a user's files of those names
from ppo_support.run.arguments import parse_arguments, resolve_options
from ppo_support.run.run import Result, Run
from ppo_support.run.setup import set_up
from ppo_support.text.episodes import average
from ppo_support.training.batches import Batch
from ppo_support.training.hardware import place
from ppo_support.training.models import first_layers, stop_ids, trainable_copy
from ppo_support.training.optimizer import Optimizer, scheduled
from ppo_support.training.rollouts import measure_policy, roll_out

State = dict[str, float]  # what an algorithm remembers from step to step

# 1. Rewards: one score per response becomes one reward per action. Parts 1 to 4 need only torch.


def leave_one_out(scores: Tensor, group: int) -> Tensor:
    """Each row of [B, ...] less the mean of the others in its group. NaN means no score, and becomes 0."""
    scores = scores.unflatten(0, (-1, group if group > 1 else len(scores)))  # lone samples are one group
    scores = scores - scores.nanmedian(1, keepdim=True).values  # so that equal scores give exactly 0
    n = scores.isfinite().sum(1, keepdim=True)
    return ((scores - scores.nanmean(1, keepdim=True)) * n / (n - 1)).nan_to_num(0).flatten(0, 1)


def running_spread(differences: Tensor, state: State) -> float:
    """The scores' own unit: the root mean square over all batches so far in which they differed."""
    if differences.any():
        n = state["batches"] = state.get("batches", 0) + 1
        state["variance"] = state.get("variance", 0) * (1 - 1 / n) + differences.square().mean().item() / n
    return math.sqrt(state.get("variance", 1))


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
    return kl_coef * (1 + 0.1 * min(max(kl / target - 1, -0.2), 0.2)) if target else kl_coef


# 2. Advantages: how much better each action turned out than the critic expected.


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
    return values.where(mask.bool(), 0).sum() / (count or mask.sum().clamp(min=1))


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)) ** 2, mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the batch's actions. It also blows up a batch that holds only noise."""
    whitened = (values - masked_mean(values, mask)) / (masked_variance(values, mask) + 1e-8).sqrt()
    return whitened.where(mask.bool(), 0)


# 3. The clipped losses: moving further than `clip` from the rollout's model earns nothing.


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


# 4. The step size.


def found_rate(gradient_sum: float, signal: float, entropy: float, state: State, reach: float = 8) -> float:
    """A learning rate at which an update moves a response's log-prob by about `reach * entropy` nats.

    Adam moves each weight by about lr, and so the loss by lr * sum |gradient|. `signal` is how far the loss
    moves for one nat. Their ratio, the slope, holds all that differs between models, adapters and lengths.
    A policy that is sure has most to lose, so the step shrinks with the least entropy of a token so far.
    It takes no momentum, which would repeat the first lucky samples after they have done their work.
    """
    if gradient_sum and signal and entropy:
        state["updates"] = state.get("updates", 0) + 1
        state["slopes"] = state.get("slopes", 0) + (gradient_sum / signal) ** 2
        state["entropy"] = min(entropy, state.get("entropy", entropy))
    if "updates" not in state:
        return 0.0
    slope = math.sqrt(state["slopes"] / min(state["updates"], 12))  # from then on it grows, like sqrt(n)
    entropy = min(max(state["entropy"], 0.2), 1.2)  # smaller steps stall, and larger ones mostly add KL
    return min(reach / slope, 2.5e-3) * entropy  # past that rate, slopes no longer predict a step


def only_sharpens(scores: Tensor, log_probs: Tensor, group: int) -> bool:
    """Whether the better responses are far likelier already: their -log pi is under half the worse ones'.

    The upper layers would answer that by making the policy sure of whatever it favours, right or wrong,
    and a policy that is sure tries nothing else. So such a batch trains only the lower half.
    """
    gains, surprise = leave_one_out(scores, group), -log_probs.sum(-1).to(scores)  # [B], [B]
    return bool(2 * gains.relu() @ surprise < (-gains).relu() @ surprise)


# 5. PPO: learn from one batch of episodes.


def shaped_scores(batch: Batch, options: Options, state: State) -> tuple[Tensor, Tensor]:
    """Scores [B] after three optional steps, and the parts of them [B, A] that single tokens earned."""
    scores, token_scores = batch.earned()  # float64, and NaN where no reward applies
    if options.score_clip:
        scores = scores.clamp(-options.score_clip, options.score_clip)
    if options.scale_scores:  # by the standard deviation of all scores so far (Welford's method)
        count, mean, squares = (state.get(key, 0.0) for key in ("count", "mean", "squares"))
        for score in scores[scores.isfinite()].tolist():
            count, distance = count + 1, score - mean
            mean += distance / count
            squares += distance * (score - mean)
        state.update(count=count, mean=mean, squares=squares)
        deviation = math.sqrt(squares / count) if squares else 1.0
        scores, token_scores = scores / deviation, token_scores / deviation
    unfinished = scores.new_tensor([not episode.finished for episode in batch.episodes])
    return scores - options.unfinished_penalty * unfinished, token_scores


@dataclass
class Rollout(Batch):
    """Batch's sequences [B, T], attention_mask [B, T] and action_mask [B, A], with:"""

    old_log_probs: Tensor  # [B, A] log pi_old(a_t | s_t)
    old_values: Tensor  # [B, A] V_old(s_t)
    advantages: Tensor  # [B, A] A_t
    returns: Tensor  # [B, A] R_t


class PPO:
    options_class = Options

    def __init__(self, actor: Actor, reference: Actor, options: Options, device: torch.device) -> None:
        self.actor, self.reference, self.options = actor, reference, options
        backbone = first_layers(reference.model.get_decoder(), options.critic_layers)
        frozen = [] if options.critic_layers == "all" else [backbone.get_input_embeddings()]
        self.critic = Critic(trainable_copy(backbone, options.lora_rank, options.lora_alpha, frozen))
        self.optimizers = {
            "actor": Optimizer(self.actor, device, options.actor_betas, options.max_grad_norm),
            "critic": Optimizer(self.critic, device, (0.9, options.adam_beta2), options.max_grad_norm),
        }
        self.state = {"kl_coef": options.first_kl_coef}  # with the optimizers, all that a checkpoint holds

    def learn(self, batch: Batch, step: int, generator: torch.Generator) -> dict[str, float]:
        options, state, mask = self.options, self.state, batch.action_mask
        group = options.samples_per_prompt
        log_probs, ref_log_probs, metrics = measure_policy(self.actor, self.reference, batch)
        values = batch.infer(self.critic)

        scores, token_scores = shaped_scores(batch, options, state)
        rewards, metrics["kl_coef"] = self.rewards(scores, token_scores, log_probs, ref_log_probs, mask)
        advantages, returns = gae(rewards, values, mask, options.gamma, options.lam)
        unexplained = masked_variance(advantages, mask) / masked_variance(returns, mask)
        metrics["explained_variance"] = 1 - unexplained.nan_to_num(1, 1).item()
        differ = batch.scores_differ(scores, token_scores, group)
        metrics["signal_fraction"] = differ.float().mean().item()
        if options.normalize == "advantages":
            advantages = whiten(advantages, mask)
        elif options.kl_coef is None:  # equal scores teach nothing. Only a given beta is charged on them too
            advantages = advantages * differ
        batch.credit(advantage=advantages, value=values)  # for report.html
        rollout = Rollout(
            **vars(batch), old_log_probs=log_probs, old_values=values, advantages=advantages, returns=returns
        )

        updates, scale = [], scheduled(step, options.steps, options.warmup_steps, options.schedule, state)
        actor_optimizer, critic_optimizer = self.optimizers.values()
        sharpens = options.lr is None and only_sharpens(scores, log_probs, group)
        for _ in range(options.epochs):
            for minibatch in rollout.minibatches(options.minibatches, group, generator):
                figures = minibatch.run_backward(self.actor_backward, self.actor)
                if (lr := options.lr) is None:
                    signal = minibatch.signal(minibatch.advantages)
                    lr = found_rate(actor_optimizer.gradient_sum(), signal, metrics["entropy"], state)
                actor_optimizer.step(scale * lr, lower_half_only=sharpens)

                # Only now the critic, so that one model's gradients exist at a time.
                figures |= minibatch.run_backward(self.critic_backward, self.critic)
                critic_optimizer.step(scale * (3 * lr if options.critic_lr is None else options.critic_lr))
                updates.append(figures | {"lr": scale * lr})

        state["kl_coef"] = adapted_kl_coef(state["kl_coef"], metrics["kl"], options.kl_target)
        return metrics | average(updates)

    def rewards(
        self, scores: Tensor, token_scores: Tensor, log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor
    ) -> tuple[Tensor, float]:
        """r_t [B, A], with the scores' offset and unit taken out; and beta, in the scores' unit."""
        options, group, unit = self.options, self.options.samples_per_prompt, 1.0
        if options.normalize == "scores":
            scores, token_scores = leave_one_out(scores, group), leave_one_out(token_scores, group)
            unit = running_spread(scores, self.state)
        beta = self.state["kl_coef"] * (unit if options.kl_coef is None else 1)
        scores, token_scores = ((each / unit).float().to(mask.device) for each in (scores, token_scores))
        token_scores = token_scores.where(mask, 0)
        rest = scores - token_scores.sum(-1)  # is paid at the end
        return token_scores + kl_penalized_rewards(rest, log_probs, ref_log_probs, mask, beta / unit), beta

    def actor_backward(self, minibatch: Rollout) -> Counter:
        figures = Counter(policy_loss=0, clip_fraction=0)
        clip, count = self.options.clip, minibatch.count_actions()
        for part in minibatch.micro_batches(needed=minibatch.advantages):  # only to save memory
            log_probs, mask = self.actor(*part.inputs), part.action_mask
            loss, clipped = policy_loss(log_probs, part.old_log_probs, part.advantages, mask, clip, count)
            loss.backward()
            figures.update({"policy_loss": loss.detach(), "clip_fraction": clipped})
        return figures

    def critic_backward(self, minibatch: Rollout) -> Counter:
        figures, clip, count = Counter[str](), self.options.value_clip, minibatch.count_actions()
        for part in minibatch.micro_batches():
            values = self.critic(*part.inputs)
            loss = value_loss(values, part.old_values, part.returns, part.action_mask, clip, count)
            loss.backward()
            figures.update({"value_loss": loss.detach()})
        return figures


# 6. The loop.


def train(algorithm_class: Any = PPO, /, **given: Any) -> Result:
    """A whole run, with the shell's options. `model`, `tokenizer`, `prompts` and `reward` may be objects."""
    options, objects = resolve_options(algorithm_class.options_class, given)
    with Run(options, algorithm_class.__name__) as run:
        model, task, hardware = set_up(options, objects, run.device, run.started)
        sampling = options.temperature, stop_ids(model, task.chat.tokenizer)
        reference = Actor(model, *sampling)  # the actor as it starts, frozen
        actor = Actor(trainable_copy(model, options.lora_rank, options.lora_alpha), *sampling)
        algorithm = algorithm_class(actor, reference, options, hardware.device)
        networks = [reference, *(optimizer.model for optimizer in algorithm.optimizers.values())]
        for network in networks:
            place(network, hardware.device, hardware.dtype, options.gradient_checkpointing)
            if not options.plain:
                accelerate(network, options.compile)
        hardware.packed_width = min(map(packed_width, networks))  # shared prompts let a pass take more rows

        run.begin(algorithm, task, hardware, objects.get("model", options.model))  # or picks up where it was
        while True:
            if run.evaluation_is_due():
                dice = run.start("evaluation")
                batch = roll_out(actor, task.held_out, task, hardware, dice.sampling)
                start = reference if run.step else actor  # they are equal at first, so one pass is enough
                run.log_evaluation(measure_policy(actor, start, batch)[2], batch)
            run.save_if_due()
            if run.step == options.steps:
                return run.finish()
            step, dice = run.step + 1, run.start("training")
            batch = roll_out(actor, task.prompts_for(step), task, hardware, dice.sampling)
            run.log_step(algorithm.learn(batch, step, dice.minibatches), batch)


def main(algorithm_class: Any = PPO) -> None:
    with exit_with_message():
        train(algorithm_class, **parse_arguments(algorithm_class.options_class))


if __name__ == "__main__":
    main()
