import copy

import pytest
import torch

import tiny
from actor import Actor, sample
from ppo_support.fast import accelerate
from ppo_support.training.batches import padded
from tiny import CPU, EOS, FAMILIES, PAD, Episode, close, plain_log_probs

PROMPTS = [[5, 6, 7, 8, 9], [5, 6], [10, EOS, 11]]


def generate(actor, prompts=PROMPTS, max_new_tokens=6, seed=0, **kwargs):
    ids, mask = padded(prompts, "left", actor.model.device)
    return actor.generate(ids, mask, max_new_tokens, torch.Generator().manual_seed(seed), **kwargs)


def responses(generation):
    actions = generation.sequences[:, -generation.action_mask.shape[1] :]
    return [row[mask].tolist() for row, mask in zip(actions, generation.action_mask, strict=True)]


def plain_responses(model, prompts, max_new_tokens, stop_ids, temperature=1.0, seed=0):
    """The same dice, but each row alone, with no cache and no padding."""
    dice = 1 - torch.rand(len(prompts), max_new_tokens, generator=torch.Generator().manual_seed(seed))
    results = []
    for prompt, throws in zip(prompts, dice, strict=True):
        response = []
        while len(response) < max_new_tokens and not (response and response[-1] in stop_ids):
            logits = model(torch.tensor([prompt + response], device=model.device)).logits[0, -1].cpu()
            below = (logits.double() / temperature).softmax(-1).cumsum(-1) < throws[len(response)]
            response.append(int(below.sum()))
        results.append(response)
    return results


def scripted(tokens):
    """An actor that says these tokens in turn."""
    actor, script = Actor(tiny.language_model(eos_token_id=[EOS, 9])), iter(tokens)
    one_hot = torch.eye(len(tiny.TOKENS)).log()
    actor.new_decoder = lambda *_: lambda sequences, mask: one_hot[next(script)].expand(len(sequences), -1)
    return actor


@pytest.mark.parametrize("family", [*FAMILIES, "openai-gpt"])  # the last has no KV cache
def test_matches_the_models_own_forward(family):
    model, batch = tiny.language_model(family), tiny.batch()
    stops = list(range(10, 25))
    actor = Actor(model, temperature=0.7, eos_token_ids=stops)
    actual, expected = (
        actor(*batch.inputs, return_entropy=True),
        plain_log_probs(model, batch.episodes, 0.7),
    )
    close(list(actual), expected)
    close(tiny.gradient(sum(actual).sum(), model), tiny.gradient(sum(expected).sum(), model), 2e-3)
    assert responses(generate(actor, PROMPTS * 2)) == plain_responses(model, PROMPTS * 2, 6, stops, 0.7)


@pytest.mark.parametrize(
    ("family", "changes", "linear"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, False),
        ("cohere", {"logit_scale": 0.25}, False),
        ("granite", {"logits_scaling": 4.0}, False),
        ("phi", {}, True),
    ],
)
def test_what_a_model_does_after_its_head(family, changes, linear):
    model, batch = tiny.language_model(family, initializer_range=0.002, **changes), tiny.batch()
    actor = Actor(model)  # decided while the logits are tiny, and a cap changes nothing
    with torch.no_grad():
        for parameter in model.lm_head.parameters():
            parameter.normal_(0, 4)
    assert actor.linear_head == linear
    close(actor(*batch.inputs), plain_log_probs(model, batch.episodes)[0], 1e-3)
    assert responses(generate(actor)) == plain_responses(model, PROMPTS, 6, [EOS])


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("speed_up", [lambda actor: actor, accelerate])
def test_a_hook_that_is_added_to_the_head_later_is_called(where, speed_up):
    model, batch = tiny.language_model(), tiny.batch()
    actor = speed_up(Actor(model))
    if where == "before":
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] / 3)
    else:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=1.5))
    close(actor(*batch.inputs), plain_log_probs(model, batch.episodes)[0])
    assert responses(generate(actor)) == plain_responses(model, PROMPTS, 6, [EOS])


def test_the_checkpoints_sampling_settings_stay_out():
    model = tiny.language_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)
    first = generate(Actor(model), [[5, 6, 7]] * 8000, 1).sequences[:, -1]
    expected = model(torch.tensor([[5, 6, 7]])).logits[0, -1].softmax(-1)
    assert (first.bincount(minlength=len(expected)) / 8000 - expected).abs().sum() / 2 < 0.05


def test_sampled_kl_approaches_the_exact_one():
    actor, reference = Actor(tiny.language_model(), 0.7), Actor(tiny.language_model(), 0.7)
    with torch.no_grad():
        reference.model.lm_head.weight += torch.randn_like(reference.model.lm_head.weight) * 0.15
        inputs = (*generate(actor, [[5, 6]] * 8000, 1)[:2], 1)
        p, q = (
            (a.model(torch.tensor([[5, 6]])).logits[0, -1] / 0.7).log_softmax(-1) for a in (actor, reference)
        )
        exact = (p.exp() * (p - q)).sum()
        assert exact > 0.3 and abs((actor(*inputs) - reference(*inputs)).mean() - exact) < 0.04


def test_impossible_tokens_are_never_sampled():
    logits = torch.tensor([[-torch.inf, 0.0, -torch.inf, 0.0, -torch.inf]] * 3)
    assert sample(logits, 1.0, torch.tensor([1e-9, 0.5, 1.0])).tolist() == [1, 1, 3]


def test_dropout_stays_off():
    model = tiny.language_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5).train()
    actor, inputs = Actor(model), tiny.batch().inputs
    assert torch.equal(actor(*inputs), copy.deepcopy(actor).train()(*inputs))


def test_masks_come_from_where_a_response_stopped():
    assert responses(generate(scripted([5, EOS, 6]))) == [[5, EOS]] * 3
    assert (
        responses(generate(scripted([PAD, 5, 9, 6]))) == [[PAD, 5, 9]] * 3
    )  # the pad id, and a second stop id
    assert responses(generate(scripted([EOS]))) == [[EOS]] * 3
    capped = generate(scripted([5, 6, 7]), max_new_tokens=3)
    assert responses(capped) == [[5, 6, 7]] * 3
    assert capped.attention_mask[2].tolist() == [0, 0, 1, 1, 1, 1, 1, 1]  # with its prompt's EOS


def test_the_pad_id_may_be_the_eos_id():
    model = tiny.language_model("gpt2", pad_token_id=EOS)
    sequences, mask = torch.tensor([[EOS, 5, EOS, 6, 7, EOS, EOS]]), torch.tensor([[0, 1, 1, 1, 1, 1, 0]])
    expected = plain_log_probs(model, [Episode(None, [5, EOS, 6], [7, EOS], "", True)])[0]
    close(Actor(model)(sequences, mask, 3), torch.cat([expected, torch.zeros(1, 1)], 1))


def test_stop_ids_are_all_that_the_checkpoint_names():
    model = tiny.language_model()
    model.generation_config.eos_token_id = [7, 0]
    assert Actor(model).eos_token_ids == [0, EOS, 7]
    assert Actor(model, eos_token_ids=0).eos_token_ids == [0]
    assert Actor(model, eos_token_ids=[]).eos_token_ids == []


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_sliding_windows(family):
    model = tiny.language_model(family, sliding_window=4)
    actor = Actor(model, eos_token_ids=[12, 13])
    sampled = responses(generate(actor, max_new_tokens=20))
    assert sampled == plain_responses(model, PROMPTS, 20, [12, 13]) and max(map(len, sampled)) == 20
    rows = [
        Episode(None, prompt, response, "", True) for prompt, response in zip(PROMPTS, sampled, strict=True)
    ]
    close(actor(*tiny.batch_of(rows).inputs), plain_log_probs(model, rows)[0])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_prompt_positions_get_no_logits(family):
    actor, batch, saved = (
        Actor(tiny.language_model(family, vocab_size=5000)),
        tiny.batch([(90, 3), (80, 2)]),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        actor(*batch.inputs)
    rows_of_logits = [shape.numel() // 5000 for shape in saved if shape[-1:] == (5000,) and shape[0] != 32]
    assert max(rows_of_logits, default=0) <= (0 if family == "llama" else 6)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="temperature"):
        Actor(tiny.language_model(), temperature=0)
    with pytest.raises(ValueError, match="left"):
        Actor(tiny.language_model()).generate(*padded(PROMPTS, "right", CPU))
