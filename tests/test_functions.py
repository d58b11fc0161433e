"""A reward function is other people's code, written for TRL."""

import asyncio
import sys

import pytest
import torch

import tiny
from ppo_support.errors import RewardError, exit_with_message

SOURCE = """
import multiprocessing, sys
def inner():
    return {}["deep"]
def size(text):
    return len(text)
def pooled(method, texts):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(size, texts)
def f(completions, completion_ids, trainer_state):
    return BODY if trainer_state.global_step == 2 else range(8)
"""


def with_reward(settings, body):
    (path := settings["out"].parent / "mine.py").write_text(SOURCE.replace("BODY", body))
    return settings | {"reward": f"{path}:f", "steps": 3}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1]", "1 scores for 8"),
        ("[float('nan')] * 8", "gave nan"),
        ("['good'] * 8", "list of numbers"),
        ("[[0] * (len(ids) + 1) for ids in completion_ids]", r"\d numbers for a completion of \d tokens"),
        ("inner()", "(?s)line 11, in f.*line 4, in inner.*KeyError"),
        ("sys.exit(0)", "raised SystemExit"),
        ("exec('raise GeneratorExit')", "raised GeneratorExit"),
        ("(inner() for text in completions)", "in inner"),
    ],
)
def test_a_failing_reward_is_said_and_saves_the_last_good_step(settings, body, message):
    with pytest.raises(SystemExit, match=message) as stopped, exit_with_message():
        tiny.run(**with_reward(settings, body))
    assert (
        "ppo_support" not in stopped.value.code and torch.load(settings["out"] / "checkpoint.pt")["step"] == 2
    )
    with_reward(settings, "range(8)")
    assert len(tiny.log(tiny.run(resume=True, out=settings["out"]))) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_reward_may_use_a_pool(settings, method):
    assert tiny.log(tiny.run(**with_reward(settings, f"pooled({method!r}, ['abc'] * 8)")))[2]["reward"] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_terminate_ends_a_rewards_child(settings):
    def reward(completions):
        (
            child := torch.multiprocessing.get_context("fork").Process(
                target=__import__("time").sleep, args=(9,)
            )
        ).start()
        child.terminate()
        child.join()
        return [child.exitcode] * 8

    assert [row["reward"] for row in tiny.log(tiny.run(**settings | {"reward": reward}))] == [-15, -15]


def test_a_reward_function_is_called_as_trl_calls_it(settings):
    def reward(completions, trainer_state, log_metric, log_extra, **others):
        calls.append((completions, trainer_state, others))
        log_metric("mine", 4)
        log_extra("why", ["so"] * len(completions))
        return [0] * len(completions)

    calls, chat = [], [{"role": "user", "content": "Hi"}]
    changes = {
        "prompts": [{"prompt": chat, "answer": 42}],
        "eval_prompts": [{"prompt": "Ho", "answer": 1}],
        "eval_every": 9,
    }
    out = tiny.run(**settings | changes | {"reward": reward, "stop": "a", "max_new_tokens": 60})
    completions, state, arguments = calls[2]
    texts = tiny.tokenizer().batch_decode(arguments.pop("completion_ids"), skip_special_tokens=True)
    assert arguments == {"prompts": [chat] * 8, "answer": [42] * 8} and (
        state.global_step,
        state.max_steps,
    ) == (1, 2)
    assert completions == [[{"role": "assistant", "content": text.removesuffix("a")}] for text in texts]
    assert any(text.endswith("a") for text in texts)
    assert tiny.log(out)[0]["mine"] == 4 and tiny.log(out, "samples.jsonl")[0]["why"] == "so"


def test_several_rewards_are_weighted_and_logged_by_name(settings, files):
    def halves(completions):
        return [None, 3] * 4

    def tokens(completion_ids):
        return [[1] * len(ids) for ids in completion_ids]

    rewards = {"reward": [files / "scorer", halves, tokens], "reward_weights": [2, -1, 0.5]}
    row = tiny.log(tiny.run(**settings | rewards))[0]
    assert (row["reward/halves"], row["reward/tokens"]) == (3, row["response_tokens"])
    assert row["reward"] == pytest.approx(2 * row["reward/scorer"] - 1.5 + row["response_tokens"] / 2)


def test_async_rewards_run_together_even_inside_a_running_loop(settings):
    async def waits(completions):
        await asyncio.wait_for(event.wait(), 5)
        return [1] * 8

    async def sets(completions):
        event.set()
        return [2] * 8

    async def cell():
        return tiny.run(**settings | {"reward": [waits, sets]})

    async def exits(completions):
        sys.exit()

    event = asyncio.Event()
    assert tiny.log(out := asyncio.run(cell()))[1]["reward"] == 3
    with pytest.raises(RewardError, match="exits raised SystemExit"):
        tiny.run(**settings | {"reward": exits, "out": out / "other"})


def test_trls_own_functions_run_unchanged(settings):
    rewards = pytest.importorskip("trl.rewards")
    changes = {"prompts": [[{"role": "user", "content": "Hi"}]], "max_new_tokens": 1}
    changes["reward"] = ["trl.rewards:think_format_reward", rewards.get_soft_overlong_punishment(2, 2)]
    row = tiny.log(tiny.run(**settings | changes))[0]
    assert (row["reward/think_format_reward"], row["reward"]) == (0, -0.5)
