import functools
import math
import statistics
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector

import ppo_demo
import tiny
from ppo_demo import found_rate, gae, kl_penalized_rewards, leave_one_out, policy_loss, value_loss, whiten
from ppo_support.errors import UserError
from ppo_support.options import Options
from ppo_support.training.batches import Batch, split_by_budget
from ppo_support.training.optimizer import scheduled, upper_half
from tiny import build, close

TWICE = {"epochs": 2, "minibatches": 2, "samples_per_prompt": 2}


def gradients_of_one_step(ppo, batch):
    """The metrics, and every gradient as the optimizers receive it."""
    seen = []
    for optimizer in ppo.optimizers.values():
        optimizer.adam.register_step_pre_hook(
            lambda adam, *_: seen.extend(
                p.grad.flatten().clone() for p in adam.param_groups[0]["params"] if p.grad is not None
            )
        )
    return tiny.learn(ppo, batch), torch.cat(seen)


def random_case(seed):
    torch.manual_seed(seed)
    mask = torch.arange(7) < torch.randint(1, 8, (5, 1))
    return mask, *torch.randn(3, 5, 7).where(mask, torch.nan)


@pytest.mark.parametrize("seed", range(6))
def test_gae_equals_its_definition_as_a_sum(seed):
    mask, rewards, values, _ = random_case(seed)
    gamma, lam = torch.rand(2).tolist()
    expected = torch.zeros(mask.shape)
    for row, length in enumerate(mask.sum(1).tolist()):
        v = [*values[row, :length].tolist(), 0.0]
        deltas = [rewards[row, t] + gamma * v[t + 1] - v[t] for t in range(length)]
        for t in range(length):
            expected[row, t] = sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:]))
    close(gae(rewards, values, mask, gamma, lam), (expected, (expected + values).nan_to_num()))


def test_the_score_lands_on_the_last_action():
    mask, zeros = torch.tensor([[1, 1, 1], [1, 0, 0]]), torch.zeros(2, 3)
    close(
        gae(kl_penalized_rewards(torch.ones(2), zeros, zeros, mask, 0.1), zeros, mask, 1, 1)[1], mask.float()
    )
    rewards = kl_penalized_rewards(torch.tensor([5.0, 7.0]), zeros - 1, zeros - 3, mask, 0.25)
    assert rewards.tolist() == [[-0.5, -0.5, 4.5], [6.5, 0, 0]]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_policy_loss_by_hand(ratio, advantage, loss, slope):
    log_prob, one = torch.tensor([[math.log(ratio)]], requires_grad=True), torch.ones(1, 1)
    actual, clipped = policy_loss(log_prob, 0 * one, advantage * one, one)
    assert (actual.item(), torch.autograd.grad(actual, log_prob)[0].item()) == pytest.approx((loss, slope))
    assert clipped == (slope == 0)


@pytest.mark.parametrize(("value", "loss"), [(0.1, 0.405), (0.9, 0.32), (-1.0, 2.0), (3.0, 2.0)])
def test_value_loss_by_hand(value, loss):
    one = torch.ones(1, 1)
    assert value_loss(value * one, 0 * one, one, one).item() == pytest.approx(loss)


@pytest.mark.parametrize("seed", range(3))
def test_nan_in_padding_changes_nothing(seed):
    def results(mask, new, old, target):
        new.requires_grad_()
        loss = policy_loss(new, old, target, mask)[0] + value_loss(new, old, target, mask)
        rewards = kl_penalized_rewards(torch.ones(5), new, old, mask, 0.1)
        return loss, torch.autograd.grad(loss, new)[0], rewards, whiten(target, mask)

    mask, *tensors = random_case(seed)
    close(results(mask, *(t.clone() for t in tensors)), results(mask, *(t.nan_to_num() for t in tensors)))


def test_whitening():
    mask, values, _, _ = random_case(0)
    whitened = whiten(values * 7 + 100, mask)[mask]
    assert (whitened.mean().item(), whitened.var(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)
    assert not whiten(torch.full((5, 7), 3.0), mask).any()
    assert whiten(torch.tensor([[3.0]]), torch.ones(1, 1)) == 0


def test_scores_are_clipped_then_scaled_then_penalized():
    options, state, seen = Options(score_clip=1.0, scale_scores=True, unfinished_penalty=2.0), {}, []
    for seed in range(3):
        episodes = tiny.episodes(seed=seed)
        seen += (clipped := [min(max(e.score, -1), 1) for e in episodes])
        expected = [
            s / statistics.pstdev(seen) - 2 * (not e.finished) for s, e in zip(clipped, episodes, strict=True)
        ]
        close(ppo_demo.shaped_scores(tiny.batch_of(episodes), options, state)[0], torch.tensor(expected))
    assert (
        ppo_demo.shaped_scores(tiny.batch_of(episodes[:1]), Options(scale_scores=True), {})[0]
        == episodes[0].score
    )


def test_adaptive_kl_and_schedules():
    assert [ppo_demo.adapted_kl_coef(1.0, kl, 10) for kl in (0, 10, 11, 99)] == pytest.approx(
        [0.98, 1, 1.01, 1.02]
    )
    expected = {"constant": [1, 1, 1], "linear": [1, 2 / 3, 1 / 3], "cosine": [1, 0.75, 0.25]}
    for schedule, falling in expected.items():
        assert [scheduled(step, 5, 2, schedule, {}) for step in range(1, 6)] == pytest.approx(
            [0.5, 1, *falling]
        )


def test_each_model_has_its_own_rate_and_clipped_gradient(settings):
    ppo = build(
        settings, lr=1e-3, critic_lr=1e-2, epochs=1, minibatches=1, max_grad_norm=0.01, warmup_steps=2
    )
    before = ppo.actor.model.lm_head.weight.detach().clone()
    assert gradients_of_one_step(ppo, tiny.batch())[1].norm() == pytest.approx(0.01 * math.sqrt(2), rel=1e-3)
    assert (ppo.actor.model.lm_head.weight - before).abs().max().item() == pytest.approx(5e-4, rel=0.01)
    assert ppo.critic.value_head.weight.abs().max().item() == pytest.approx(5e-3, rel=0.01)
    assert torch.equal(ppo.reference.model.lm_head.weight, before)


def test_micro_batches_and_extra_padding_change_nothing(settings):
    batch, pad = tiny.batch([(3, 2), (6, 9), (2, 4), (9, 9)]), torch.nn.functional.pad
    wider = Batch(
        batch.episodes,
        batch.hardware,
        pad(batch.sequences, (3, 2)),
        pad(batch.attention_mask, (3, 2)),
        pad(batch.action_mask, (0, 2)),
    )
    metrics, gradients = gradients_of_one_step(build(settings, **TWICE), batch)
    for budget, same in [(1, batch), (25, batch), (4096, wider)]:
        batch.hardware.micro_batch_tokens = budget
        other_metrics, other_gradients = gradients_of_one_step(build(settings, **TWICE), same)
        assert other_metrics == pytest.approx(metrics, abs=1e-4)
        close(other_gradients, gradients)


@pytest.mark.parametrize("seed", range(5))
def test_batches_hold_every_row_once_and_keep_the_budget(seed):
    torch.manual_seed(seed)
    batch = tiny.batch(torch.randint(1, 30, (12, 2)).tolist(), budget=120)
    parts = split_by_budget(batch.episodes, batch.hardware, unit=2)
    assert sorted(sum(parts, [])) == list(range(12))
    assert all(batch.select(rows).sequences.numel() <= 120 or len(rows) == 2 for rows in parts)
    orders = [
        [batch.episodes.index(e) for e in part.episodes]
        for part in batch.minibatches(4, 4, torch.Generator(), unit=2)
    ]
    assert sorted(sum(orders, [])) == list(range(12)) and [len(order) for order in orders] == [4, 4, 2, 2]
    assert all(
        a % 2 == 0 and b == a + 1 for order in orders for a, b in zip(order[::2], order[1::2], strict=True)
    )


@pytest.mark.parametrize(
    "changes", [{}, {"lr": None, "critic_lr": None}, {"kl_coef": 1.0, "precision": "bf16"}]
)
@pytest.mark.parametrize("score", [0.1, 37.0, None])
def test_with_no_signal_the_model_stays_where_it_is(settings, changes, score):
    ppo, episodes = build(settings, **changes), [replace(e, score=score) for e in tiny.episodes()]
    episodes[0].response_ids = [tiny.EOS]
    for step in (1, 2):
        assert all(map(math.isfinite, tiny.learn(ppo, tiny.batch_of(episodes), step).values()))
    close(ppo.actor.state_dict(), ppo.reference.state_dict(), 0)


def test_first_ratio_is_one_and_first_kl_zero_despite_dropout(settings, tmp_path):
    model = tiny.save(tmp_path / "gpt2", tiny.language_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5))
    ppo = build(settings, model=model, epochs=1, minibatches=1, clip=1e-5, temperature=0.7)
    ppo.actor.train()
    metrics = tiny.learn(ppo, tiny.batch())
    assert metrics["kl"] == 0 and metrics["clip_fraction"] == 0


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(settings, fault):
    ppo, batch = build(settings), tiny.batch()
    if fault == "loss":
        ppo.critic.value_head.bias.data += math.inf
    else:
        ppo.actor.model.lm_head.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(UserError, match="not finite"):
        tiny.learn(ppo, batch)
    close(ppo.actor.state_dict(), ppo.reference.state_dict(), 0)


def test_small_updates_survive_bfloat16(settings, tmp_path):
    model, batch = (
        tiny.save(tmp_path / "bf16", tiny.language_model(num_hidden_layers=1).bfloat16()),
        tiny.batch(),
    )

    def distance(precision):
        ppo = build(
            settings, model=model, precision=precision, lr=1e-6, critic_lr=0, epochs=100, minibatches=1
        )
        masters = list(ppo.optimizers["actor"].float32.values())
        before = torch.nn.utils.parameters_to_vector(masters)
        tiny.learn(ppo, batch)
        close(ppo.actor.model.lm_head.weight, masters[-1].to(ppo.actor.model.dtype), 0)
        return (torch.nn.utils.parameters_to_vector(masters) - before).abs().mean().item()

    assert distance("bf16") == pytest.approx(expected := distance("fp32"), rel=0.05) and expected > 5e-5


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_micro_batch_gradients_add_up_in_float32(settings, name):
    weight = build(settings, precision="bf16").actor.model.get_parameter(name)
    for scale in (1.0, 2**-12):
        (weight.sum() * scale).backward()
    assert weight.dtype == torch.bfloat16 and (weight.grad.float() == 1 + 2**-12).all()


@pytest.mark.parametrize("seed", range(4))
def test_leave_one_out_by_its_definition(seed):
    torch.manual_seed(seed)
    scores = torch.randn(12, dtype=torch.float64).where(torch.rand(12) < 0.7, torch.nan)
    expected = []
    for i, score in enumerate(scores.tolist()):
        others = [
            s for j, s in enumerate(scores.tolist()) if j // 3 == i // 3 and j != i and not math.isnan(s)
        ]
        expected.append(score - statistics.mean(others) if others and not math.isnan(score) else 0)
    close(leave_one_out(scores, 3), torch.tensor(expected), 1e-6)


def test_the_found_rate_by_hand():
    state = {}
    assert found_rate(0, 0, 2, state) == 0
    rates = [found_rate(4e4, 0.5, 1, state) for _ in range(48)]
    assert rates[:12] == pytest.approx([1e-4] * 12) and rates[-1] == pytest.approx(5e-5)
    assert found_rate(1e-9, 0.5, 0.5, state) == pytest.approx(2.5e-5)  # a collapsed policy cannot raise it
    assert found_rate(1e-9, 0.5, 9, state) == pytest.approx(2.5e-5)  # nor can one that falls apart
    assert found_rate(1e-9, 0.5, 0.01, state) == pytest.approx(1e-5)  # a sure one can still learn
    assert found_rate(1, 1, 9, {}) == pytest.approx(3e-3)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"lora_rank": 8, "lora_alpha": 1}])
def test_the_found_rate_moves_any_model_as_far_as_it_says(settings, changes, monkeypatch):
    monkeypatch.setattr(ppo_demo, "found_rate", functools.partial(found_rate, reach=0.05 / 1.2))
    ppo, batch = build(settings, lr=None, **changes), tiny.batch([(3, 5)] * 8)
    for row, episode in enumerate(batch.episodes):
        episode.score = row % 2
    tiny.learn(ppo, batch)
    moved = (batch.infer(ppo.actor) - batch.infer(ppo.reference)).sum(-1)
    assert (moved[1::2] - moved[::2]).mean().item() / 2 == pytest.approx(0.05, rel=0.05)


def move_on(ppo, scores, step=1):
    """How the actor's weights change in a step on these scores."""
    batch, before = tiny.batch([(3, 5)] * 4), parameters_to_vector(ppo.actor.parameters())
    for episode, score in zip(batch.episodes, scores, strict=True):
        episode.score = score
    tiny.learn(ppo, batch, step)
    return parameters_to_vector(ppo.actor.parameters()) - before


@pytest.mark.parametrize(
    ("scores", "surprise", "group", "expected"),
    [
        ([1, 0, 0, 0], [9, 10, 20, 30], 4, True),  # 9 against 20
        ([1, 0, 0, 0], [11, 10, 20, 30], 4, False),
        ([1, 0, 0, 0], [9, 10, 20, 30], 1, True),  # lone samples are one group
        ([1, 0, 0, 0], [9, 10, 20, 30], 2, False),  # 9 against 10
        ([1, 1, 0, 0], [1, 1, 30, 30], 2, False),  # an easy prompt and a hard one say nothing
        ([1, 0, math.nan, 0], [9, 20, 0, 20], 4, True),
    ],
)
@pytest.mark.parametrize(("a", "b"), [(1, 0), (1e-6, 37)])
def test_which_batches_only_sharpen(scores, surprise, group, expected, a, b):
    scores = a * torch.tensor(scores, dtype=torch.float64) + b
    log_probs = -torch.tensor(surprise)[:, None] * torch.tensor([0.25, 0.75, 0])
    assert ppo_demo.only_sharpens(scores, log_probs, group) == expected


def test_layers_are_told_by_their_first_number():
    lower = ["h.0.mlp.experts.63.weight", "h.9.fc1.weight", "h.14.weight"]
    upper = ["wte.weight", "h.15.mlp.experts.0.weight", "h.29.weight", "lm_head.weight"]
    assert upper_half(lower + upper) == upper
    assert upper_half(["wte.weight", "h.0.weight"]) == upper_half(["weight"]) == []


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize(
    ("lr", "short_wins", "rests"), [(None, True, True), (None, False, False), (1e-3, True, False)]
)
def test_a_batch_that_only_sharpens_trains_the_lower_half(settings, changes, lr, short_wins, rests):
    ppo, batch = build(settings, lr=lr, **changes), tiny.batch([(3, 2), (3, 9)] * 2)
    for episode in batch.episodes:
        episode.score = float((len(episode.response_ids) == 2) == short_wins)
    before = {weight: weight.clone() for weight in ppo.actor.parameters()}
    tiny.learn(ppo, batch)
    moved = {weight for weight, was in before.items() if not torch.equal(weight, was)}
    first, _ = ppo.actor.model.get_decoder().layers
    assert moved & set(first.parameters()) and (moved <= set(first.parameters())) == rests


@pytest.mark.parametrize("samples", [1, 4])
def test_the_unfinished_penalty_teaches_as_the_same_reward_would(settings, samples):
    def learned(penalty):
        torch.manual_seed(0)
        ppo = build(settings, lr=None, unfinished_penalty=penalty, samples_per_prompt=samples)
        batch = tiny.batch([(3, 2), (3, 9)] * 2)
        for episode in batch.episodes:
            episode.finished = len(episode.response_ids) == 2
            episode.score = 0.0 if penalty else episode.finished - 1.0
        tiny.learn(ppo, batch)
        return parameters_to_vector(ppo.actor.parameters())

    assert torch.equal(learned(penalty=1.0), learned(penalty=0.0))


def test_batches_without_signal_neither_move_the_model_nor_change_its_next_step(settings):
    prompt, late = build(settings, lr=None), build(settings, lr=None)
    assert not any(move_on(late, [1, 1, 1, 1], step).any() for step in (1, 2))
    moves = [move_on(ppo, [0, 1, 0, 1]) for ppo in (prompt, late)]
    assert moves[0].any() and torch.equal(*moves)
    assert not move_on(late, [1, 1, 1, 1], 2).any()


@pytest.mark.parametrize(("lr", "is_repeated"), [(None, False), (1e-3, True)])
def test_only_a_given_rate_repeats_earlier_gradients(settings, lr, is_repeated):
    ppo = build(settings, lr=lr)
    move_on(ppo, [0, 1, 0, 1])
    first, *others = ppo.actor.parameters()
    first.grad, before = torch.ones_like(first), parameters_to_vector(others)
    ppo.optimizers["actor"].step(1e-3)
    assert (parameters_to_vector(others) != before).any() == is_repeated


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(("a", "b", "beta"), [(1, 37, None), (1e-4, -12, None), (300, 0, 0.2)])
def test_the_rewards_offset_and_unit_do_not_matter(settings, tmp_path, a, b, beta, samples):
    def learned(a, b):
        def reward(completions):
            return [a * sum(map(str.isupper, text)) + b for text in completions]

        changes = {"steps": 4, "lr": None, "critic_lr": None, "samples_per_prompt": samples, "reward": reward}
        out = tiny.run(**settings | changes | {"kl_coef": beta and a * beta, "out": tmp_path / f"{a},{b}"})
        return torch.cat(
            [(weight - start[name]).flatten() for name, weight in tiny.weights(out / "model").items()]
        )

    start = tiny.weights(settings["model"])
    plain = learned(1, 0)  # Adam blows rounding up in the odd weight, so the whole move is compared
    assert (learned(a, b) - plain).norm() < 2e-3 * plain.norm() and plain.abs().mean() > 1e-3


def test_a_response_without_a_score_teaches_nothing(settings):
    def update(response):
        episodes = tiny.episodes()
        episodes[1] = replace(episodes[1], score=None, response_ids=response)
        return gradients_of_one_step(build(settings, kl_coef=0.1), tiny.batch_of(episodes))

    (metrics, gradients), (_, others) = update([5, 6]), update([9, 9, 30, 31])
    close(gradients, others)
    assert metrics["unscored_fraction"] == 0.25 and gradients.any()


@pytest.mark.parametrize(("kl_coef", "rows"), [(None, 2), (0.1, 4)])
def test_groups_with_equal_scores_need_no_backward_unless_beta_is_given(settings, kl_coef, rows):
    ppo, batch, seen = build(settings, samples_per_prompt=2, kl_coef=kl_coef), tiny.batch(), []
    tiny.learn(ppo, batch)
    batch.episodes[0].score = batch.episodes[1].score
    ppo.actor.register_forward_hook(
        lambda _, inputs, out: seen.append(len(inputs[0]) * torch.is_grad_enabled())
    )
    tiny.learn(ppo, batch, 2)
    assert sum(seen) == rows


def test_scores_that_the_clip_makes_equal_are_no_signal(settings):
    ppo, batch = build(settings, lr=None, samples_per_prompt=2, score_clip=1.0), tiny.batch()
    for step, scores, share in ((1, [0, 2, 3, 4], 0.5), (2, [2, 5, -3, -4], 0)):
        before = parameters_to_vector(ppo.actor.parameters())
        for episode, score in zip(batch.episodes, scores, strict=True):
            episode.score = score
        assert tiny.learn(ppo, batch, step)["signal_fraction"] == share
        assert torch.equal(parameters_to_vector(ppo.actor.parameters()), before) == (share == 0)


def test_token_scores_enter_at_their_own_positions(settings):
    ppo, batch = build(settings, samples_per_prompt=2, lam=0), tiny.batch([(2, 3), (2, 2)])
    for episode, tokens, end in zip(batch.episodes, ([3, 0, 1], [0, 2]), (2, 0), strict=True):
        episode.token_scores, episode.score = tokens, sum(tokens) + end
    tiny.learn(ppo, batch)
    # Each less the other response's at that position, in units of 6 - 2. What is left is paid at the end.
    assert [e.credit["advantage"] for e in batch.episodes] == [[3 / 4, -2 / 4, 3 / 4], [-3 / 4, -1 / 4]]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_short_critic_is_the_models_first_layers(settings, tmp_path, family):
    model, ids = tiny.language_model(family, num_hidden_layers=3), torch.tensor([[5, 6, 7]])
    ppo = build(settings, model=tiny.save(tmp_path / "deep", model), critic_layers=2)
    two = transformers.AutoModel.from_pretrained(
        tmp_path / "deep", config=tiny.config(family, num_hidden_layers=2)
    )
    close(ppo.critic.backbone(ids, use_cache=False)[0], two(ids)[0])
    close(ppo.reference.model(ids).logits, model(ids).logits)
    embeddings = ppo.critic.backbone.get_input_embeddings().weight
    assert embeddings is ppo.reference.model.get_input_embeddings().weight and not embeddings.requires_grad
