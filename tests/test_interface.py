"""The shell, train() and --config are one interface."""

import json
import threading
from dataclasses import fields

import pytest
import torch

import ppo_demo
import tiny
from ppo_support.errors import UserError
from ppo_support.options import Options, flag
from ppo_support.run.arguments import parse_arguments
from reward import RewardModel
from test_run import assert_same_run
from tiny import close

USERS_SCRIPT = """
import os, sys
import torch, transformers.modeling_utils as modeling, reward, torch._dynamo
before = dict(os.environ), dict(modeling.ALL_ATTENTION_FUNCTIONS)
import actor, ppo_demo, ppo_tools.evaluate, ppo_tools.export_triton, ppo_tools.report, ppo_tools.score
import ppo_tools.split_model, ppo_tools.train_reward
assert (dict(os.environ), dict(modeling.ALL_ATTENTION_FUNCTIONS)) == before
ppo_demo.main()
assert sys.modules["reward"] is reward and actor.MINE
"""


@pytest.mark.curves
def test_the_shell_equals_python_beside_a_users_own_reward_and_actor(settings, tmp_path):
    (tmp_path / "actor.py").write_text("MINE = 3")
    (tmp_path / "reward.py").write_text(
        "import actor\ndef score(completions): return [actor.MINE * len(set(c)) for c in completions]"
    )
    (tmp_path / "script.py").write_text(USERS_SCRIPT)
    settings |= {"eval_every": 1, "lr": None}
    argv = tiny.arguments(**settings | {"reward": "reward.py:score", "out": "shell"})
    tiny.python(
        "script.py",
        *argv,
        cwd=tmp_path,
        PYTHONPATH=str(tiny.ROOT),
        OMP_NUM_THREADS=str(torch.get_num_threads()),
    )
    assert_same_run(tiny.run(**settings | {"reward": f"{tmp_path}/reward.py:score"}), tmp_path / "shell")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_objects_give_the_run_of_their_files_and_resume(settings, files, tmp_path, lora_rank):
    settings |= {"eval_every": 1, "lora_rank": lora_rank, "plain": True}
    expected = tiny.run(**settings | {"reward": files / "scorer", "out": tmp_path / "files"})
    model, results = tiny.language_model(), []
    objects = {"model": model, "tokenizer": tiny.tokenizer(), "prompts": tiny.log(files, "prompts.jsonl")}
    objects["reward"] = RewardModel.from_pretrained(files / "scorer")
    thread = threading.Thread(
        target=lambda: results.append(ppo_demo.train(**settings | objects | {"steps": 1}))
    )
    thread.start()
    thread.join()
    with pytest.raises(UserError, match="handed its model and prompts and reward"):
        ppo_demo.train(resume=True, out=results[0].folder)
    result = ppo_demo.train(resume=True, out=results[0].folder, steps=2, **objects)
    assert_same_run(result.folder, expected)
    assert [row["step"] for row in result.metrics] == [1, 2] and result.tokenizer is objects["tokenizer"]
    close(result.model.state_dict(), tiny.weights(expected / "model"), 0)
    close(model.state_dict(), tiny.language_model().state_dict(), 0)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_runs_config_repeats_it_into_a_new_folder(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tiny.run(**settings | {"eval_every": 1, "stop": ["no", "1e3"]})
    second = tiny.run(config=first / "config.json")
    assert second.parts[0] == "runs"
    assert_same_run(second, first)


def test_a_config_file_and_the_flags_that_override_it(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "\ufefflr: 1e-5\r\nbatch-size: 6\r\nsteps: 3\r\nstop: END\r\nchat_template: no"
    )
    options = tiny.options(config=path, steps=4)
    assert (options.lr, options.batch_size, options.samples_per_prompt, options.steps) == (1e-5, 6, 2, 4)
    assert (options.stop, options.chat_template) == (["END"], False)
    for content, message in [
        ("kl_coeff: 1", "no option 'kl_coeff'. The nearest is 'kl_coef'"),
        ("steps: 2.5", "--steps must be int"),
        ("stop: [1.10]", "--stop must be list"),
        ("- steps", "must map options"),
        ("a: !!python/object/apply:os.getcwd []", "cannot read"),
    ]:
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            tiny.options(config=path)
    (path := tmp_path / "a.json").write_text(json.dumps({"critic_layers": "all", "kl_coef": None}), "utf-16")
    assert tiny.options(config=path).critic_layers == "all"


def test_the_built_in_task_has_no_private_rates():
    demo, own_reward, own = (
        vars(tiny.options()),
        vars(tiny.options(reward="a/b")),
        vars(tiny.options(prompts="a.txt")),
    )
    differing = {name for name in demo if demo[name] != own[name]} - {"prompts", "steps", "max_new_tokens"}
    assert differing == {"reward", "reward_weights", "score_clip", "unfinished_penalty"}
    assert {name for name in own if own_reward[name] != own[name]} == {"prompts", "reward", "max_new_tokens"}


def test_repeated_flags_add_up():
    given = parse_arguments(
        argv=[
            "--stop",
            "a",
            "b",
            "--stop",
            "c",
            "--reward",
            "x",
            "--reward",
            "y",
            "--reward-weights",
            "1",
            "-2",
        ]
    )
    assert given == {"stop": ["a", "b", "c"], "reward": ["x", "y"], "reward_weights": ["1", "-2"]}


def test_help_is_grouped_and_shows_defaults(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(argv=["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert (
        all(flag(f.name) in text for f in fields(Options))
        and "sampling:" in text
        and "(default: 256)" in text
    )
