"""Each fast path against the plain one."""

import copy
import functools
import importlib.machinery
import sys
import types

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import ppo_demo
import tiny
from actor import Actor
from critic import Critic
from fake_gpu import as_on_a_gpu, count_operations
from ppo_support.fast import accelerate, decoding, forward, packing
from ppo_support.training.batches import Batch
from ppo_support.training.rollouts import roll_out
from test_actor import PROMPTS, generate, plain_responses, responses
from test_algorithm import gradients_of_one_step
from tiny import FAMILIES, close


@pytest.fixture(params=["cpu", "gpu"])
def layout(request):
    """The branches that this device takes, computed on the CPU."""
    with as_on_a_gpu(request.param == "gpu"):
        yield request.param


def record_inputs(model):
    """The shapes that the first layer gets. A hook would make the fast paths step aside."""
    layer, seen = model.model.layers[0], []
    layer.forward = lambda hidden, *a, plain=layer.forward, **k: (
        seen.append(hidden.shape[:2]) or plain(hidden, *a, **k)
    )
    return seen


def branching_batch(seed=0):
    """Rows that share a system prompt, a whole prompt, the start of a response, or everything."""
    rows = tiny.episodes([(3, 2), (9, 9), (9, 4), (9, 6), (1, 1), (20, 7), (1, 1)], seed)
    rows[2].prompt_ids = rows[3].prompt_ids = rows[1].prompt_ids
    rows[3].response_ids = rows[1].response_ids[:6]
    rows[4].prompt_ids, rows[6] = [30], rows[0]
    return tiny.batch_of(rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_same_log_probs_gradients_and_samples(family, layout, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK", 7)
    plain, batch = tiny.language_model(family), branching_batch(FAMILIES.index(family))
    for parameter in plain.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # a norm's weights start out all alike
    actor = copy.deepcopy(accelerate(Actor(copy.deepcopy(plain), eos_token_ids=range(10))))
    has_sdpa = plain.config._attn_implementation == "sdpa"  # not BLOOM, nor Gemma 2 in newer transformers
    assert ("forward" in vars(actor.model.get_decoder())) == has_sdpa
    actual, expected = actor(*batch.inputs), tiny.plain_log_probs(plain, batch.episodes)[0]
    close(actual, expected)
    weights = torch.randn_like(actual)
    close(
        tiny.gradient((actual * weights).sum(), actor), tiny.gradient((expected * weights).sum(), plain), 1e-3
    )
    prompts = [prompt for prompt in PROMPTS for _ in range(2)]
    assert responses(generate(actor, prompts, 17)) == plain_responses(plain, prompts, 17, range(10))
    assert not actor.new_decoder.failed


@pytest.mark.parametrize("change", ["positions", "hidden states", "embeddings", "hook", "cache"])
def test_a_fast_path_never_changes_the_meaning_of_a_call(change, layout):
    plain, (ids, mask, _) = tiny.language_model(), branching_batch().inputs
    fast = accelerate(Actor(copy.deepcopy(plain))).model

    def result(model):
        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).relu(),
            "use_cache": False,
        }
        if change == "hook":
            model.model.layers[0].register_forward_hook(
                lambda _, __, out: out * torch.arange(len(out))[:, None, None]
            )
        inputs |= {
            "positions": {"position_ids": 3 * inputs["position_ids"]},
            "hidden states": {"output_hidden_states": True},
            "embeddings": {"input_ids": None, "inputs_embeds": model.model.embed_tokens(ids) * 2},
            "cache": {"use_cache": True},
        }.get(change, {})
        output = model.model(**inputs)
        return sorted(output), [each[mask.bool()] for each in output.hidden_states or [output[0]]]

    (keys, actual), (expected_keys, expected) = result(fast), result(plain)
    close(actual, expected)
    assert keys == expected_keys


@pytest.mark.parametrize("obstacle", [None, "plain", "window", "width", "hook"])
def test_a_pass_takes_more_rows_only_if_their_prompt_is_computed_once(settings, obstacle, monkeypatch):
    model = tiny.language_model("mistral", sliding_window=20 if obstacle == "window" else None)
    monkeypatch.setattr(packing, "MAX_WIDTH", 20 if obstacle == "width" else 1024)
    if obstacle == "hook":
        model.model.layers[1].register_forward_hook(lambda *_: None)
    given = {"model": model, "tokenizer": tiny.tokenizer(), "plain": obstacle == "plain"}
    ppo, rows = tiny.build(settings, **given, micro_batch_tokens=70), tiny.episodes([(28, 4)] * 8)
    for number, row in enumerate(rows):
        row.prompt_ids = rows[number // 4 * 4].prompt_ids
    seen, batch = record_inputs(ppo.actor.model), Batch.of(rows, ppo.first_batch.hardware)
    close(batch.infer(ppo.actor), tiny.plain_log_probs(model, rows)[0])
    assert max(shape.numel() for shape in seen) <= 70
    assert len(seen) == (4 if obstacle else 2)  # two rows of 34 tokens, or a prompt of 30 with its 4 samples


def test_sampling_reads_a_prompt_once_and_drops_finished_rows(layout):
    actor = accelerate(Actor(tiny.language_model(), eos_token_ids=range(20)))
    seen, generation = record_inputs(actor.model), generate(actor, [PROMPTS[0]] * 4 + [[20] * 5] * 4, 15)
    running, rows = generation.action_mask.sum(0).tolist(), [shape[0] for shape in seen]
    assert seen[0].numel() == 10 and rows[-1] < 8
    assert rows[1:] == running[:-1] or layout == "gpu"  # which looks only now and then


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
    actor, batch = accelerate(Actor(tiny.language_model())), branching_batch()
    seen = record_inputs(actor.model)
    actor(*batch.inputs)
    rows = [tuple(e.prompt_ids + e.response_ids[:8]) for e in batch.episodes]  # the last column is not fed
    assert [shape.numel() for shape in seen] == [len({row[: i + 1] for row in rows for i in range(len(row))})]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mistral", {"sliding_window": 8}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_the_fast_paths_step_aside_for_windows_and_convolutions(family, changes, layout):
    model, batch = tiny.language_model(family, **changes), branching_batch()
    expected = tiny.plain_log_probs(model, batch.episodes)[0], plain_responses(model, PROMPTS, 17, [])
    actor = accelerate(Actor(model, eos_token_ids=[]))
    close(actor(*batch.inputs), expected[0])
    assert responses(generate(actor, PROMPTS, 17)) == expected[1]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_graph_decoding_is_the_default_on_a_gpu_and_sees_new_weights(settings, lora_rank):
    actor = tiny.build(settings, lora_rank=lora_rank).actor
    for seed, prompts in enumerate([PROMPTS * 2, [[7] * 125, [8]]]):
        for parameter in actor.parameters():
            parameter.data += torch.randn_like(parameter) * 0.05
        with as_on_a_gpu():
            sampled = responses(generate(actor, prompts, 20, seed))
        assert sampled == plain_responses(actor.model, prompts, 20, [tiny.EOS], seed=seed)
    assert actor.new_decoder.passed and not actor.new_decoder.failed


@pytest.mark.parametrize("fault", ["cannot be built", "replays a stale result"])
def test_a_graph_that_fails_is_said_once_and_decoding_goes_on(fault, monkeypatch, capsys):
    def capture(step, device):
        if fault == "cannot be built":
            raise RuntimeError("operation not permitted when stream is capturing")
        return (logits := step()), lambda: logits

    actor = accelerate(Actor(tiny.language_model(), eos_token_ids=[]))
    with as_on_a_gpu(), monkeypatch.context() as patch:
        patch.setattr(decoding, "run_and_capture", capture)
        sampled = [responses(generate(actor, PROMPTS, 16)) for _ in range(2)]
    assert sampled == [plain_responses(actor.model, PROMPTS, 16, [])] * 2
    assert capsys.readouterr().out.count("without a CUDA graph") == 1


def test_prompts_of_many_lengths_compile_once(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=(counter := CompileCounter()))
    )
    actor = accelerate(Actor(tiny.language_model("qwen2"), eos_token_ids=[]), compile=True)
    for prompts in ([[5] * length, [6, 7]] for length in (3, 20, 77)):
        assert responses(generate(actor, prompts, 6)) == plain_responses(actor.model, prompts, 6, [])
    assert counter.frame_count == 1


@pytest.mark.parametrize("build", ["right", "wrong", "for another torch"])
def test_flash_attention_is_used_only_after_its_trial_and_never_for_decoding(build, monkeypatch, capsys):
    def flash_attn_func(*states, causal, softmax_scale=None):
        calls.append(states[0].shape[1])
        states = (each.transpose(1, 2) for each in states)
        return packing.grouped_sdpa(*states, is_causal=build == "right", scale=softmax_scale).transpose(1, 2)

    calls, module = [], types.ModuleType("flash_attn")
    module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    if build != "for another torch":
        module.flash_attn_func = flash_attn_func
    plain, batch = tiny.language_model("qwen2", initializer_range=0.1), tiny.batch()
    actor = accelerate(Actor(copy.deepcopy(plain).bfloat16()))
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(forward, "flash_attention", functools.cache(forward.flash_attention.__wrapped__))
    with as_on_a_gpu():
        close(actor(*batch.inputs), tiny.plain_log_probs(plain, batch.episodes)[0], 0.02)
        generate(actor)
    assert calls[1:] == [batch.sequences.shape[1] - 1] * 2 * (build == "right")
    assert ("not used" in capsys.readouterr().out) == (build != "right")


def test_cudnn_attention_is_off_only_inside_our_calls(settings, files):
    seen = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen.add(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    ppo, task = tiny.build(settings), tiny.task(**settings | {"reward": files / "scorer"})
    with Watch():
        tiny.learn(
            ppo, roll_out(ppo.actor, task.prompts_for(1), task, ppo.first_batch.hardware, torch.Generator())
        )
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_micro_batch_never_waits_for_a_device():
    """A meta tensor has no values, so anything that reads one on the host fails."""
    model = tiny.language_model("qwen2")
    actor, critic = accelerate(Actor(model)).to("meta"), Critic(model.model)
    for part in tiny.batch_of(tiny.episodes(), 30, "meta").micro_batches():
        log_probs, values, mask = actor(*part.inputs), critic(*part.inputs), part.action_mask
        old = log_probs.detach()
        ppo_demo.policy_loss(log_probs, old, old, mask, 0.2, 9)[0].backward()
        ppo_demo.value_loss(values, old, old, mask, 0.2, 9).backward()
    assert model.lm_head.weight.grad.is_meta and critic.value_head.weight.grad.is_meta


def test_a_decoded_token_waits_for_the_host_once_in_eight():
    actor = accelerate(Actor(tiny.language_model("qwen2"), eos_token_ids=[]))
    with as_on_a_gpu():
        generate(actor, max_new_tokens=16)
        short, long = (count_operations(lambda n=n: generate(actor, max_new_tokens=n)) for n in (16, 32))
    assert long["waits"] - short["waits"] == 2 and long["launches"] - short["launches"] < 16 * 30


def test_no_tensor_is_made_on_the_default_device(settings, files, layout):
    settings |= {"reward": files / "scorer", "stop": "zz", "scale_scores": True, "lr": None}
    task = tiny.task(**settings)

    def one_step(default_device):
        ppo, generator = tiny.build(settings), torch.Generator().manual_seed(0)
        with torch.device(default_device):
            batch = roll_out(ppo.actor, task.prompts_for(1), task, ppo.first_batch.hardware, generator)
            return ppo.learn(batch, 1, generator)

    assert one_step("meta") == one_step("cpu")


def test_a_plain_run_has_no_fast_path_and_the_same_gradients(settings):
    plain, fast = tiny.build(settings, plain=True), tiny.build(settings)
    assert not any("forward" in vars(module) for module in [*plain.actor.modules(), *plain.critic.modules()])
    close(*(gradients_of_one_step(ppo, ppo.first_batch)[1] for ppo in (plain, fast)))


@pytest.mark.parametrize("where", ["sampling", "inference", "backward"])
def test_running_out_of_memory_halves_the_pass_with_the_same_result(
    settings, tmp_path, where, monkeypatch, capsys
):
    expected = tiny.run(**settings | {"out": tmp_path / "roomy"})
    name, calls = "generate" if where == "sampling" else "forward", []
    plain = getattr(Actor, name)

    def cramped(self, ids, *args, **kwargs):
        result = plain(self, ids, *args, **kwargs)
        calls.extend([ids] * (torch.is_grad_enabled() == (where == "backward") or where == "sampling"))
        if (
            len(calls) == 2 and calls[-1] is ids
        ):  # in backward, after a first micro-batch has left its gradient
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(Actor, name, cramped)
    actual = tiny.run(**settings | {"micro_batch_tokens": 60})
    assert "going on with --micro-batch-tokens 30" in capsys.readouterr().out
    assert tiny.log(actual) == [pytest.approx(row, abs=1e-4) for row in tiny.log(expected)]
