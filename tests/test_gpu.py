"""pytest -m gpu: needs a CUDA GPU, and no network. The kernel's test is in test_logprobs.py."""

import copy

import pytest
import torch

import tiny
from actor import Actor
from ppo_support.models import use_flash_attention
from ppo_support.precision import place
from ppo_support.stand_ins import tune
from ppo_support.static_decoder import StaticDecoder
from test_actor import PROMPTS, generate, plain_responses, responses

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def test_log_probs_and_gradients_match_the_plain_forward():
    plain, batch = tiny.language_model("qwen2", vocab_size=20_001), tiny.Batch.of(tiny.episodes(), CUDA)
    fast = copy.deepcopy(plain)
    tune(fast.model, CUDA)
    actual, expected = (
        Actor(fast.cuda())(*batch.model_inputs()),
        tiny.plain_log_probs(plain.cuda(), batch.episodes)[0],
    )
    tiny.close(actual, expected)
    tiny.close(tiny.gradient(actual.sum(), fast), tiny.gradient(expected.sum(), plain), 1e-3)


def test_the_graph_is_captured_and_sees_new_weights():
    counters = torch._dynamo.utils.counters
    counters.clear()
    actor = Actor(tiny.language_model("qwen2").cuda(), eos_token_ids=range(4))
    actor.decoder = StaticDecoder(actor.model)
    for seed in range(3):
        expected = plain_responses(actor.model, PROMPTS, 20, range(4), seed=seed)
        assert responses(generate(actor, PROMPTS, 20, seed)) == expected
        with torch.no_grad():
            for parameter in actor.parameters():
                parameter += torch.randn_like(parameter) * 0.05
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("changes", [{}, {"compile": True}, {"lora_rank": 8, "gradient_checkpointing": True}])
def test_a_whole_run_learns(settings, changes):
    sizes = {
        "device": "cuda",
        "precision": "auto",
        "steps": 20,
        "batch_size": 32,
        "lr": 3e-3,
        "eval_every": 10,
    }
    metrics = tiny.log(tiny.run(**settings | sizes | changes))
    assert abs(metrics[0]["kl"]) < 0.01 and metrics[-1]["reward"] > metrics[0]["reward"] + 1.5


def test_flash_attention_matches_sdpa_on_padded_batches():
    pytest.importorskip("flash_attn")
    sdpa, batch = tiny.language_model("qwen2", initializer_range=0.1), tiny.Batch.of(tiny.episodes(), CUDA)
    flash = copy.deepcopy(sdpa)
    tune(flash.model, CUDA)
    for model in (sdpa, flash):
        place(model, CUDA, torch.bfloat16)
    use_flash_attention(flash)
    assert flash.config._attn_implementation == "flash_attention_2"
    tiny.close(*(Actor(model)(*batch.model_inputs()) for model in (flash, sdpa)), 0.02)
    prompts = [tensor[:, : -batch.action_mask.shape[1]] for tensor in (batch.sequences, batch.attention_mask)]
    actors = [Actor(model) for model in (flash, sdpa)]
    with torch.no_grad():
        for actor in actors:
            actor.decoder.start(actor.next_logits, *prompts, 2)
        tiny.close(*(a.decoder.step(a.next_logits, prompts[0][:, -1]).softmax(-1) for a in actors), 0.005)
