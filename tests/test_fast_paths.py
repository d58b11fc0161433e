"""Each fast path against the plain one."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import tiny
from actor import Actor
from critic import Critic
from ppo_support import models, packing, stand_ins
from ppo_support.batching import micro_batches
from ppo_support.precision import MasterWeights
from ppo_support.static_decoder import StaticDecoder
from test_actor import PROMPTS, generate, plain_responses, responses
from tiny import FAMILIES, close


def branching_batch(seed=0):
    """Rows that share a system prompt, a whole prompt, the start of a response, or everything."""
    rows = tiny.episodes([(3, 2), (9, 9), (9, 4), (9, 6), (1, 1), (20, 7), (1, 1)], seed)
    rows[2].prompt_ids = rows[3].prompt_ids = rows[1].prompt_ids
    rows[3].response_ids = rows[1].response_ids[:6]
    rows[4].prompt_ids, rows[6] = [30], rows[0]
    return tiny.Batch.of(rows, "cpu")


@pytest.mark.parametrize("layout", ["cpu", "cuda"])  # the layout that this device gets, computed on the CPU
@pytest.mark.parametrize("family", FAMILIES)
def test_same_log_probs_gradients_and_samples(family, layout, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK", 7)
    monkeypatch.setattr(stand_ins, "SPARE_TOKENS", 2)
    plain, batch = tiny.language_model(family), branching_batch(FAMILIES.index(family))
    for parameter in plain.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # a norm's weights start out all alike
    fast = copy.deepcopy(plain)
    stand_ins.tune(fast.get_decoder(), torch.device(layout))
    has_sdpa = plain.config._attn_implementation == "sdpa"  # not BLOOM, nor Gemma 2 in newer transformers
    assert packing.is_packed(fast.get_decoder()) == (layout == "cpu" and has_sdpa)
    assert layout == "cpu" or "forward" in vars(fast.get_decoder())
    actor = Actor(copy.deepcopy(fast), eos_token_ids=range(10))
    actual, expected = actor(*batch.model_inputs()), tiny.plain_log_probs(plain, batch.episodes)[0]
    close(actual, expected)
    weights = torch.randn_like(actual)
    close(
        tiny.gradient((actual * weights).sum(), actor), tiny.gradient((expected * weights).sum(), plain), 1e-3
    )
    if layout == "cpu":
        actor.decoder = stand_ins.InPlaceDecoder(actor.model)
    assert responses(generate(actor, PROMPTS * 2)) == plain_responses(plain, PROMPTS * 2, 6, range(10))


def test_decoding_leaves_the_cache_where_it_is():
    actor, (ids, mask) = Actor(tiny.language_model()), tiny.batch().model_inputs()[:2]
    decoder = stand_ins.InPlaceDecoder(actor.model)
    with torch.no_grad():
        decoder.start(actor.next_logits, ids, mask, 3)
        before = decoder.cache.layers[0].keys
        decoder.step(actor.next_logits, ids[:, 0])
    after = decoder.cache.layers[0].keys
    assert after.data_ptr() == before.data_ptr() and after.shape[2] == before.shape[2] + 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "opt"])  # tied, untied, scaled, offset
def test_sparse_embedding_gradients_add_up_to_the_dense_ones(family):
    plain, batch = tiny.language_model(family), branching_batch()
    actor = Actor(copy.deepcopy(plain))
    weights = MasterWeights(actor)
    for part in micro_batches(batch, 30):
        actor(*part.model_inputs()).sum().backward()
    weights.collect_gradients()
    assert actor.model.get_input_embeddings().sparse
    expected = tiny.gradient(tiny.plain_log_probs(plain, batch.episodes)[0].sum(), plain)
    close(torch.cat([master.grad.flatten() for master in weights.float32]), expected, 1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_each_packed_token_sees_its_own_prefix_and_little_padding(seed, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK", 3 + seed)
    torch.manual_seed(seed)
    ids, mask = torch.randint(2, (12, 30)), torch.arange(30) <= torch.randint(30, (12, 1))
    *_, ends, index = packing.prefix_tree(ids, mask)
    queries, keys, masks = packing.attention_blocks(ends)
    blocks = [block for run in masks for block in run]
    sizes = torch.tensor([block.shape for block in blocks]).T.tolist()
    seen = {}
    for asking, offered, visible in zip(queries.split(sizes[0]), keys.split(sizes[1]), blocks, strict=True):
        seen |= {int(query): offered[row].tolist() for query, row in zip(asking, visible, strict=True)}
        assert (~visible.any(0)).sum() < packing.BLOCK
    paths = [row[real].tolist() for row, real in zip(index, mask, strict=True)]
    assert seen == {token: path[: i + 1] for path in paths for i, token in enumerate(path)}


@pytest.mark.parametrize("kv_heads", [6, 2, 1])
def test_attention_by_products_is_sdpa(kv_heads):
    states = [torch.randn(3, *shape, 8, requires_grad=True) for shape in [(6, 5), *[(kv_heads, 9)] * 2]]
    mask = (torch.rand(3, 1, 5, 9) < 0.5).index_fill(3, torch.tensor(4), True).float().log()
    actual = packing.attention_by_products(*states, mask, 0.3)
    expected = torch.nn.functional.scaled_dot_product_attention(*states, mask, scale=0.3, enable_gqa=True)
    weights = torch.randn_like(actual)
    close(actual, expected)
    close(torch.autograd.grad(actual, states, weights), torch.autograd.grad(expected, states, weights))


def test_each_distinct_prefix_is_computed_once():
    model, batch, seen = tiny.language_model(), branching_batch(), []
    packing.speed_up(model.model, torch.device("cpu"))
    model.model.layers[0].register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].shape[:2].numel())
    )
    model.model(batch.sequences, batch.attention_mask, use_cache=False)
    rows = [tuple(e.prompt_ids + e.response_ids) for e in batch.episodes]
    assert seen == [len({row[: i + 1] for row in rows for i in range(len(row))})]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mistral", {"sliding_window": 8}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_packing_steps_aside_for_windows_and_convolutions(family, changes):
    model, batch = tiny.language_model(family, **changes), branching_batch()
    expected = tiny.plain_log_probs(model, batch.episodes)[0]
    packing.speed_up(model.model, torch.device("cpu"))
    close(Actor(model)(*batch.model_inputs()), expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_static_decoder_compiles_once_and_sees_new_weights(family):
    torch.compiler.reset()
    actor, counter = Actor(tiny.language_model(family), eos_token_ids=range(8)), CompileCounter()
    packing.speed_up(actor.model.get_decoder(), torch.device("cuda"))
    assert StaticDecoder.suits(actor.model)
    actor.decoder = StaticDecoder(actor.model, counter)
    for seed, prompts in enumerate([PROMPTS * 2, [[7] * 9, [8]], PROMPTS]):
        sampled = responses(generate(actor, prompts, 20, seed))
        assert sampled == plain_responses(actor.model, prompts, 20, range(8), seed=seed)
        with torch.no_grad():
            for parameter in actor.parameters():
                parameter += torch.randn_like(parameter) * 0.05
    assert counter.frame_count == 1  # one graph, with no break and no recompilation
    assert responses(generate(actor, [[9] * 125], 9)) == plain_responses(
        actor.model, [[9] * 125], 9, range(8)
    )


def test_the_static_decoder_steps_aside_for_a_window():
    assert not StaticDecoder.suits(tiny.language_model("mistral", sliding_window=4))


def test_a_micro_batch_never_waits_for_a_device():
    """A meta tensor has no values, so anything that reads one on the host fails."""
    from ppo_demo import policy_loss, value_loss

    model = tiny.language_model("qwen2")
    packing.speed_up(model.model, torch.device("cuda"))
    actor, critic = Actor(model).to("meta"), Critic(model.model)
    for part in micro_batches(tiny.Batch.of(tiny.episodes(), torch.device("meta")), 30):
        log_probs, values, mask = actor(*part.model_inputs()), critic(*part.model_inputs()), part.action_mask
        old = log_probs.detach()
        (
            policy_loss(log_probs, old, old, mask, 0.2, 9)[0] + value_loss(values, old, old, mask, 0.2, 9)
        ).backward()
    assert model.lm_head.weight.grad.is_meta and critic.value_head.weight.grad.is_meta


@pytest.mark.parametrize("layout", ["cpu", "cuda"])
def test_no_tensor_is_made_on_the_default_device(settings, files, layout, monkeypatch):
    from ppo_demo import PPO, roll_out
    from ppo_support.task import Task

    monkeypatch.setattr(stand_ins, "speed_up", lambda model, _: packing.speed_up(model, torch.device(layout)))
    options = tiny.options(**settings | {"reward": files / "scorer", "stop": "zz", "scale_scores": True})
    task = Task(options)

    def one_step(default_device):
        ppo, generator = PPO(models.load_models(options, task), options), torch.Generator().manual_seed(0)
        with torch.device(default_device):
            return ppo.learn(
                tiny.Batch.of(roll_out(task.prompts_for(1), ppo.actor, task, generator), task.device), 1
            )

    assert one_step("meta") == one_step("cpu")
