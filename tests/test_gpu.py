"""pytest -m gpu: needs a CUDA GPU, and no network. The kernel's test is in test_logprobs.py."""

import copy

import pytest
import torch

import tiny
from actor import Actor
from ppo_support.fast import accelerate, forward
from ppo_support.training.hardware import place
from test_actor import PROMPTS, generate, plain_responses, responses

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def test_log_probs_and_gradients_match_the_plain_forward():
    plain = tiny.language_model("qwen2", vocab_size=20_001).cuda()
    actor, batch = accelerate(Actor(copy.deepcopy(plain))), tiny.batch_of(tiny.episodes(), device=CUDA)
    actual, expected = actor(*batch.inputs), tiny.plain_log_probs(plain, batch.episodes)[0]
    tiny.close(actual, expected)
    tiny.close(tiny.gradient(actual.sum(), actor), tiny.gradient(expected.sum(), plain), 1e-3)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_graph_is_captured_and_sees_new_weights(settings, lora_rank):
    actor = tiny.build(settings, device="cuda", lora_rank=lora_rank).actor
    actor.eos_token_ids = []
    for seed in range(3):
        assert responses(generate(actor, PROMPTS, 20, seed)) == plain_responses(
            actor.model, PROMPTS, 20, [], seed=seed
        )
        for parameter in actor.parameters():
            parameter.data += torch.randn_like(parameter) * 0.05
    assert actor.new_decoder.passed and not actor.new_decoder.failed


@pytest.mark.parametrize("changes", [{}, {"compile": True}, {"lora_rank": 8, "gradient_checkpointing": True}])
def test_a_whole_run_learns(settings, changes, capsys):
    sizes = {"steps": 20, "batch_size": 32, "max_new_tokens": 16, "lr": 3e-3, "eval_every": 10}
    metrics = tiny.log(tiny.run(**settings | sizes | changes | {"device": "cuda", "precision": "auto"}))
    assert abs(metrics[0]["kl"]) < 0.01 and metrics[-1]["reward"] > metrics[0]["reward"] + 1.5
    assert "without a CUDA graph" not in capsys.readouterr().out


def test_flash_attention_matches_sdpa_on_padded_batches():
    pytest.importorskip("flash_attn")
    actors = [Actor(tiny.language_model("qwen2", initializer_range=0.1)) for _ in range(2)]
    for actor in actors:
        place(actor, CUDA, torch.bfloat16)
    inputs = tiny.batch_of(tiny.episodes(), device=CUDA).inputs
    tiny.close(accelerate(actors[0])(*inputs), actors[1](*inputs), 0.02)
    assert forward.flash_attention(inputs[0].device, 4, 2, 8)
