"""The few tests that download: about 1 GB, once."""

import pytest
import torch

import tiny
from benchmarks.bfloat16 import emulate_if_absent
from ppo_demo import compare, roll_out
from ppo_support.models import load_causal_lm, load_models
from ppo_support.task import Task

pytestmark = pytest.mark.download


@pytest.fixture(autouse=True)
def bfloat16():
    with emulate_if_absent("cpu"):
        yield


@pytest.mark.parametrize(
    ("model", "bound"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 0.05), ("openai-community/gpt2", 0.15)]
)
def test_bfloat16_stays_close_to_float32(model, bound):
    options = tiny.options(
        model=model, precision="bf16", device="cpu", batch_size=6, max_new_tokens=16, steps=1
    )
    task = Task(options)
    models = load_models(options, task, with_critic=False)
    episodes = roll_out(task.prompts_for(1), models.actor, task, torch.Generator().manual_seed(0))
    batch = tiny.Batch.of(episodes, task.device)
    old, _, metrics = compare(models.actor, models.reference, batch, options)

    rows = [4, 1, 2]  # a minibatch is laid out differently from the whole batch, and so rounds differently
    part, plain = batch.select(rows), load_causal_lm(model)
    new, exact = models.actor(*part.model_inputs()), tiny.plain_log_probs(plain, part.episodes)[0]
    ratio_error = ((new - old[rows, : new.shape[1]]).exp() - 1).abs()[part.action_mask]
    error = (new - exact).abs()[part.action_mask]
    advantages = torch.randn(len(rows), 1)
    fast, slow = (
        tiny.gradient((advantages * new).sum(), models.actor),
        tiny.gradient((advantages * exact).sum(), plain),
    )
    lengths = fast.square().sum().sqrt() * slow.square().sum().sqrt()
    angle = ((fast * slow).sum() / lengths).acos().rad2deg()
    print(f"ratio error {ratio_error.mean():.4f}, at most {ratio_error.max():.3f}")
    print(f"log-prob error {error.mean():.4f}, gradient angle {angle:.1f} degrees")
    assert abs(metrics["kl"]) < 1e-4
    assert ratio_error.mean() < 0.03 and ratio_error.max() < 0.2  # noise alone never reaches the clip
    assert error.mean() < bound and angle < 8

    good, bad = task.reward(
        [tiny.Episode(task.held_out[0], [], [], text, True) for text in ("I love it.", "Awful.")]
    )
    assert good > 4 and bad < -4


def test_auto_precision_leaves_bfloat16_where_it_is_too_coarse():
    for model, suits in {"EleutherAI/pythia-70m": False, "openai-community/gpt2": True}.items():
        options = tiny.options(model=model, device="cpu", steps=1)
        task = Task(options)
        task.dtype = torch.bfloat16  # as on hardware that has it
        assert (load_models(options, task, with_critic=False).actor.model.dtype == torch.bfloat16) == suits
