import json
import math
import shutil

import pytest
import torch

import tiny
from examples import bare_loop, gsm8k_reward, token_reward
from examples.grpo import GRPO, grpo_advantages
from examples.p3o import P3O, P3OOptions, Pairs
from ppo_support.errors import UserError
from test_algorithm import gradients_of_one_step


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So she has $1,200.00.", "2 * 600\n#### 1200", 1),
        ("First 72, then 7", "#### 72", 0),
        ("It is -$3", "#### -3", 1),
        ("pages 5-3", "#### -3", 0),
        ("about .5", "#### 5", 0),
        ("no idea", "none", 0),
        ([{"role": "assistant", "content": "18"}], 18, 1),
    ],
)
def test_gsm8k_reward(completion, answer, expected):
    assert gsm8k_reward.reward(completions=[completion], answer=[answer], prompts=["?"]) == [expected]


def test_gsm8k_reward_in_a_run(settings, tmp_path):
    prompts = tiny.write_jsonl(
        tmp_path / "sums.jsonl", [{"question": f"{i}?", "answer": f"#### {i}"} for i in range(9)]
    )
    changes = {"prompts": prompts, "prompt_field": "question", "reward": f"{gsm8k_reward.__file__}:reward"}
    assert 0 < max(row["reward"] for row in tiny.log(tiny.run(**settings | changes | {"batch_size": 64}))) < 1


def test_the_bare_loop_learns(files, monkeypatch):
    monkeypatch.setattr(bare_loop, "RATE", 3e-3)
    monkeypatch.setattr(
        bare_loop.RewardModel,
        "score",
        lambda _, __, texts: torch.tensor([sum(map(str.isupper, t)) + 0.0 for t in texts]),
    )
    history = bare_loop.train(str(files / "model"), str(files / "scorer"), 8)
    assert history[-1] > history[0] + 2


def p3o(settings, **changes):
    return tiny.build(settings, P3O, critic_lr=None, **changes)


def loss_by_definition(log_probs, pairs, options):
    eps, c, pair_terms, total = options.clip, options.weight_clip, [], 0
    for i in range(0, len(log_probs), 2):
        (h1, h2), (old1, old2) = (
            (p - pairs.ref_log_probs)[i : i + 2].sum(1) for p in (log_probs, pairs.old_log_probs)
        )
        advantage = (pairs.scores[i] - pairs.scores[i + 1] - options.kl_coef * (h1 - h2)).item()
        weight = min(max(math.exp((h1 - old1 + h2 - old2).item()), 1 / c), c)
        pair_terms.append((i, advantage, weight, h1 - h2, old1 - old2))
    scale = torch.tensor([term[1] for term in pair_terms]).std() if options.scale_advantage else 1
    for i, advantage, weight, d, old_d in pair_terms:
        terms = [(-1, d, old_d)]
        if options.clipping == "token":
            tokens = [(row, t) for row in (i, i + 1) for t in range(len(pairs.episodes[row].response_ids))]
            terms = [
                (1 if row % 2 else -1, log_probs[row, t], pairs.old_log_probs[row, t]) for row, t in tokens
            ]
        for sign, new, old in terms:
            slope = sign * advantage / scale * weight
            total += max(slope * new, slope * min(max(new, old - eps), old + eps))
    by_tokens = options.clipping == "token" or options.token_average
    return total / (pairs.action_mask.sum() if by_tokens else 2 * len(pair_terms))


@pytest.mark.parametrize(
    "variant", [{}, {"clipping": "token"}, {"token_average": True}, {"scale_advantage": True}]
)
def test_p3o_losses_match_their_definition(settings, variant):
    algorithm = p3o(settings, kl_coef=0.3, weight_clip=1.5, **variant)
    batch = tiny.batch([(3, 2), (3, 7), (5, 4), (5, 4), (2, 1), (2, 9), (4, 3), (4, 2)])
    log_probs = algorithm.actor(*batch.inputs)
    old, reference = log_probs.detach() + torch.randn(2, *log_probs.shape) * 0.2 * batch.action_mask
    pairs = Pairs(**vars(batch), old_log_probs=old, ref_log_probs=reference, scores=torch.randn(8))
    figures, expected = algorithm.backward(pairs), loss_by_definition(log_probs, pairs, algorithm.options)
    assert 0 < figures["clip_fraction"] < 1
    tiny.close(figures["policy_loss"], expected)
    tiny.close(left_gradient(algorithm.actor), tiny.gradient(expected, algorithm.actor))
    whole, parts = (
        gradients_of_one_step(p3o(settings, **variant), tiny.batch_of(batch.episodes, n)) for n in (999, 1)
    )
    tiny.close(whole[1], parts[1], 1e-3)


def left_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(("algorithm", "changes"), [(P3O, {}), (GRPO, {}), (GRPO, {"baseline": "rloo"})])
def test_other_algorithms_learn_with_the_found_rate_and_resume(settings, algorithm, changes):
    out = tiny.run(algorithm, **settings | changes | {"critic_lr": None, "lr": None, "batch_size": 32})
    rewards = [row["reward"] for row in tiny.log(tiny.run(algorithm, resume=True, out=out, steps=14))]
    assert (
        len(rewards) == 14
        and rewards[-1] > rewards[0] + 1
        and (out / "adapter").is_dir() == (algorithm is P3O)
    )
    with pytest.raises(UserError):
        tiny.run(resume=True, out=out)
    with pytest.raises(UserError, match="no --critic-lr"):
        tiny.options(P3OOptions, **settings)


def test_grpo_advantages_by_hand():
    scores = torch.tensor([1, 0, 0, 0, 5, 5, 5, 5, 3, torch.nan, 1, 2])
    tiny.close(
        grpo_advantages(scores, 4), torch.tensor([1.5, -0.5, -0.5, -0.5, 0, 0, 0, 0, 1, 0, -1, 0]), 1e-3
    )


@pytest.mark.parametrize("beta", [0, 0.3])
def test_grpos_gradient_is_trls(settings, tmp_path, beta):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    ours, batch = tiny.build(settings, GRPO, critic_lr=None, kl_coef=beta, max_grad_norm=1e9), tiny.batch()
    ours.reference.model.lm_head.weight.data *= 0.9
    actual = gradients_of_one_step(ours, batch)[1]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "use_bias_correction_kl": False}
    config = trl.GRPOConfig(
        str(tmp_path / "trl"), beta=beta, use_cpu=True, bf16=False, report_to="none", **sizes
    )
    trainer = trl.GRPOTrainer(
        str(settings["model"]), len, config, datasets.Dataset.from_dict({"prompt": ["a"]})
    )
    scores, width = torch.tensor([episode.score for episode in batch.episodes]), batch.action_mask.shape[1]
    inputs = {
        "advantages": (scores - scores.mean()) / (scores.std() + 1e-4),
        "num_items_in_batch": batch.action_mask.sum(),
    }
    for name, columns in {"prompt": slice(-width), "completion": slice(-width, None)}.items():
        inputs |= {
            f"{name}_ids": batch.sequences[:, columns],
            f"{name}_mask": batch.attention_mask[:, columns],
        }
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(trainer.model, inputs | {"ref_per_token_logps": batch.infer(ours.reference)})
    tiny.close(actual, tiny.gradient(loss, trainer.model))


def test_rewards_for_each_token_learn_faster_than_their_total():
    by_token, at_the_end = (
        token_reward.curve(reward, seed=0, steps=15, lam=0.5)
        for reward in (token_reward.each_token, token_reward.total)
    )
    assert by_token[-1] > at_the_end[-1] + 0.1


@pytest.mark.curves
def test_the_notebook_runs(files, tmp_path, monkeypatch, capsys):
    pytest.importorskip("IPython")
    monkeypatch.chdir(tmp_path)
    cells = json.loads((tiny.ROOT / "examples/colab.ipynb").read_bytes())["cells"]
    install, *code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    variables = {}
    for cell in code:
        exec(
            cell.replace("Qwen/Qwen2.5-0.5B-Instruct", str(files / "model")).replace("steps=30", "steps=2"),
            variables,
        )
    assert "pip install" in install and len(variables["result"].metrics) == 2
    assert "Credit for each token" in variables["page"] and variables["answer"] in capsys.readouterr().out


COPIED = {
    "logprobs.py": """
        from logprobs import log_probs_from_logits
        assert torch.allclose(log_probs_from_logits(torch.zeros(1, 3, 8), ids).exp(), torch.tensor(1 / 8))""",
    "critic.py": """
        from critic import Critic
        assert Critic.from_pretrained(model)(ids, ids > 0, 2).tolist() == [[0, 0]]""",
    "reward.py": """
        from reward import RewardModel
        assert RewardModel.from_pretrained(scorer).score(["a", "a"], ["b", "c"]).diff().abs() > 0""",
    "actor.py logprobs.py": """
        from actor import Actor
        actor = Actor.from_pretrained(model)
        sequences, mask, actions = actor.generate(ids, ids > 0, max_new_tokens=4)
        before, optimizer = actor.model.lm_head.weight.clone(), torch.optim.AdamW(actor.parameters(), 1e-6)
        for _ in range(100):  # from a bfloat16 checkpoint, each step should move a weight by about 1e-6
            optimizer.zero_grad()
            actor(sequences, mask, actions.shape[1]).sum().backward()
            optimizer.step()
        assert 9e-5 < (actor.model.lm_head.weight - before).abs().mean() < 11e-5""",
}
IN_EACH_FOLDER = """
import os, sys, textwrap, torch
model, scorer, ids = sys.argv[1], sys.argv[2], torch.tensor([[5, 6, 7]])
for folder in sys.argv[3:]:
    sys.path.insert(0, folder)
    exec(textwrap.dedent(open(folder + "/use").read()))
    ours = [name for name in ("actor", "critic", "reward", "logprobs", "ppo_support") if name in sys.modules]
    assert all(os.path.dirname(sys.modules.pop(name).__file__) == folder for name in ours)
    sys.path.remove(folder)
"""


def test_each_model_file_works_when_copied_alone(files, tmp_path):
    folders = [tmp_path / str(i) for i in range(len(COPIED))]
    for folder, (names, use) in zip(folders, COPIED.items(), strict=True):
        folder.mkdir()
        (folder / "use").write_text(use)
        for name in names.split():
            shutil.copy(tiny.ROOT / name, folder)
    model = tiny.save(tmp_path / "bf16", tiny.language_model().bfloat16())
    assert (
        tiny.python("-I", "-c", IN_EACH_FOLDER, model, files / "scorer", *folders, cwd=tmp_path).stdout == ""
    )
