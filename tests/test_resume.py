"""Finished work is never lost, and a resumed run is the same run."""

import json
import os
import resource
import shutil
import signal
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
import torch

import tiny
from ppo_support.errors import Stopped, UserError, exit_with_message
from ppo_support.run import checkpoints, run
from test_run import STATEFUL, assert_same_run


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt")["step"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lengths(completions):
    return [len(set(text.lower())) for text in completions]


@pytest.mark.parametrize("changes", [{"epochs": 2, "minibatches": 2}, {"lora_rank": 4, "precision": "bf16"}])
def test_two_steps_and_two_more_equal_four(settings, tmp_path, changes):
    settings |= STATEFUL | changes
    out = tiny.run(**settings | {"steps": 2})
    tiny.run(resume=True, out=out, steps=4)
    assert_same_run(out, tiny.run(**settings | {"out": tmp_path / "whole"}))


def test_a_run_resumes_whose_upper_layers_have_never_moved(settings, tmp_path, monkeypatch):
    verdicts = iter([True, True, False, True] * 2)
    monkeypatch.setattr("ppo_demo.only_sharpens", lambda *_: next(verdicts))
    settings |= STATEFUL | {"lr": None}
    out = tiny.run(**settings | {"steps": 2})
    actor = torch.load(out / "checkpoint.pt")["learners"]["actor"]
    assert 0 < len(actor["optimizer"]) < len(actor["weights"])
    tiny.run(resume=True, out=out, steps=4)
    assert_same_run(out, tiny.run(**settings | {"out": tmp_path / "whole"}))


KILLER = """
import os, signal, sys
import peft, ppo_demo, ppo_support.run.journal, torch, transformers.models.llama.modeling_llama
ppo_support.run.journal.plot_curves = lambda folder: None
torch.set_num_threads(1)  # a process with threads cannot fork
out, arguments = sys.argv[1], sys.argv[2:]

def run(name, moment):
    '''In a child that is killed at its nth change to the folder. Says whether it was.'''
    config = f"{out}/{name}/config.json"
    if (child := os.fork()) == 0:
        def watch(event, details):
            nonlocal moment
            writes = event == "open" and any(letter in (details[1] or "") for letter in "wa+")
            if (writes or event in ("os.rename", "shutil.rmtree")) and os.path.exists(config):
                if (moment := moment - 1) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(watch)
        given = ["--resume"] if os.path.exists(config) else arguments
        ppo_demo.train(**ppo_demo.parse_arguments(argv=[*given, f"--out={out}/{name}"]))
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL), status
    return status != 0

run("whole", -1)
moment = 1
while run(moment, moment):
    run(moment, -1)
    moment += int(os.environ.get("KILL_STRIDE", 11))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_run_killed_at_any_moment_resumes_bit_for_bit(settings, tmp_path):
    settings |= STATEFUL | {"steps": 3, "out": None, "schedule": "linear", "epochs": 1}
    tiny.python("-c", KILLER, tmp_path, *tiny.arguments(**settings), OMP_NUM_THREADS="1")
    killed = [folder for folder in tmp_path.iterdir() if folder.name != "whole"]
    assert len(killed) > 6
    for folder in killed:
        assert_same_run(folder, tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_whole(settings):
    out = tiny.run(**settings)
    before, limits = (out / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    save = torch.save

    def cramped(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="File too large"):
        patch.setattr(torch, "save", cramped)
        tiny.run(resume=True, out=out, steps=3)
    assert (out / "checkpoint.pt").read_bytes() == before and not list(out.glob(".*"))
    assert [row["step"] for row in tiny.log(tiny.run(resume=True, out=out))] == [1, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("moment", ["scoring", "update"])
def test_a_signal_saves_the_last_whole_step(settings, tmp_path, monkeypatch, number, moment):
    class Broken:  # as under `| tee`, which Ctrl-C has ended
        encoding = "utf-8"

        def write(self, *text):
            raise BrokenPipeError

        flush = write

    def stop():
        patch.setattr(sys, "stdout", Broken())
        os.kill(os.getpid(), number)

    def reward(completions, trainer_state):
        if armed and moment == "scoring" and trainer_state.global_step == 2:
            stop()
            time.sleep(100)  # it hangs
        return lengths(completions)

    class PPO(tiny.PPO):
        def critic_backward(self, minibatch):
            if moment == "update" and self.optimizers["actor"].steps_begun == 2:
                stop()
            return super().critic_backward(minibatch)

    settings |= STATEFUL | {"reward": reward, "save_every": None, "eval_every": 4}
    handler, armed = signal.signal(number, signal.default_int_handler), True
    with monkeypatch.context() as patch, pytest.raises(Stopped) as stopped:
        tiny.run(PPO, **settings)
    assert signal.signal(number, handler) is signal.default_int_handler and saved_step(settings["out"]) == 2
    armed = False
    assert_same_run(tiny.run(**settings, resume=True), tiny.run(**settings | {"out": tmp_path / "whole"}))
    with pytest.raises(SystemExit, match=str(128 + number)), exit_with_message():
        raise stopped.value


@pytest.mark.parametrize(("phase", "saved"), [("actor_backward", True), ("critic_backward", False)])
def test_out_of_memory_saves_only_a_whole_state(settings, tmp_path, monkeypatch, phase, saved):
    plain = getattr(tiny.PPO, phase)

    def cramped(self, minibatch):
        if self.optimizers["critic"].steps_begun == 2:
            raise torch.OutOfMemoryError
        return plain(self, minibatch)

    settings |= STATEFUL | {"save_every": None}
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(tiny.PPO, phase, cramped)
        tiny.run(**settings)
    assert (settings["out"] / "checkpoint.pt").exists() == saved
    assert_same_run(
        tiny.run(resume=True, out=settings["out"]), tiny.run(**settings | {"out": tmp_path / "whole"})
    )


def test_by_default_a_run_saves_by_the_clock(settings, monkeypatch):
    def reward(completions, trainer_state):
        seen.append((settings["out"] / "checkpoint.pt").exists() and saved_step(settings["out"]))
        late[0] += 100
        return lengths(completions)

    seen, late = [], [0]
    monkeypatch.setattr(time, "perf_counter", lambda plain=time.perf_counter: plain() + late[0])
    tiny.run(**settings | {"reward": reward, "steps": 5})
    assert seen == [0, 0, 2, 2, 4] and saved_step(settings["out"]) == 5


def test_a_small_disk_is_found_before_the_first_step(settings, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, plain=shutil.disk_usage: plain(path)._replace(free=300_000)
    )
    with pytest.raises(UserError, match="its disk has"):
        tiny.run(**settings | {"reward": lambda completions: 1 / 0})


def test_two_runs_never_share_a_folder(settings, tmp_path, monkeypatch):
    def reward(completions):
        with pytest.raises(UserError, match="another job"):
            tiny.run(resume=True, out=settings["out"], reward=reward)
        return lengths(completions)

    assert len(tiny.log(tiny.run(**settings | {"reward": reward}))) == 2
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda form, *_: form.replace("%", ""))
    assert tiny.run(**settings | {"out": ""}) != tiny.run(**settings | {"out": ""})


def test_what_has_changed_is_refused_by_name_and_nothing_is_touched(settings, files, tmp_path):
    rows = [{"prompt": f"p{i}", "answer": i} for i in range(9)]
    paths = {
        "model": tmp_path / "model",
        "reward": tmp_path / "scorer",
        "prompts": tmp_path / "prompts.jsonl",
    }

    def write(model=0, spread=0.2, rows=rows, template=tiny.TEMPLATE):
        tiny.save(paths["model"], tiny.language_model(seed=model), tiny.tokenizer(template))
        tiny.save(paths["reward"], tiny.classifier(initializer_range=spread))
        tiny.write_jsonl(paths["prompts"], rows)

    write()
    before = contents(out := tiny.run(**settings | paths | {"lora_rank": 2}))
    for edit, changes, message in [
        ({"model": 1}, {}, "changed: --model"),
        ({"spread": 0.1}, {}, "changed: --reward"),
        ({"rows": rows[::-1]}, {}, "changed: --prompts"),
        ({"rows": [row | {"answer": 0} for row in rows]}, {}, "changed: the prompts' other columns"),
        ({"template": tiny.TEMPLATE + "."}, {}, "changed: the tokenizer"),
        ({}, {"algorithm": type("Other", (tiny.PPO,), {})}, "changed: the algorithm"),
        ({}, {"clip": 0.5, "seed": 1}, "--clip 0.2, --seed 0"),
        ({}, {"steps": 1}, "--steps 1 is below"),
        ({}, {"out": tmp_path / "typo"}, "does not exist"),
    ]:
        write(**edit)
        with pytest.raises(UserError, match=message):
            tiny.run(**{"resume": True, "out": out} | changes)
    assert contents(out) == before
    moved = {name: path.rename(path.with_name(f"moved-{path.name}")) for name, path in paths.items()}
    assert len(tiny.log(tiny.run(resume=True, out=out, steps=3, **moved))) == 3


def test_a_checkpoint_runs_no_code_and_a_later_format_is_refused(settings, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    out = tiny.run(**settings)
    for content, message in [
        ({"version": checkpoints.VERSION + 1}, "has format"),
        (Payload(), "cannot load"),
    ]:
        torch.save(content, out / "checkpoint.pt")
        with pytest.raises(UserError, match=message):
            tiny.run(resume=True, out=out)
    assert not (tmp_path / "ran").exists() and len(tiny.log(out)) == 2


def test_rates_beta_and_the_rewards_code_may_change_and_that_is_logged(settings, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text("def f(completions): return range(8)")
    out = tiny.run(**settings | {"reward": f"{path}:f"})
    path.write_text("def f(completions): return range(0, 80, 10)")
    last = tiny.log(tiny.run(resume=True, out=out, steps=3, lr=1e-5, kl_coef=7))[-1]
    assert (last["lr"], last["kl_coef"], last["reward"]) == (1e-5, 7, 35)
    notes, said = (
        [row["note"] for row in tiny.log(out, "notes.jsonl") if row["step"] == 2],
        capsys.readouterr().out,
    )
    assert notes == [
        "--lr changes from 0.001 to 1e-05.",
        "--kl-coef changes from its default to 7.0.",
        "The reward's code has been edited.",
    ]
    assert all(note in said for note in notes)


def test_a_longer_run_never_raises_a_falling_rate(settings):
    out = tiny.run(**settings | {"schedule": "linear", "steps": 3})
    rates = [row["lr"] for row in tiny.log(tiny.run(resume=True, out=out, steps=8))]
    assert rates == pytest.approx(
        [1e-3 * share for share in (1, 2 / 3, 1 / 3, 1 / 3, 1 / 3, 1 / 3, 1 / 4, 1 / 8)]
    )


def test_the_template_keeps_the_runs_first_date_and_its_arguments(settings, tmp_path, monkeypatch):
    class Tomorrow(datetime):
        now = classmethod(lambda cls: cls(2099, 1, 1))

    class PPO(tiny.PPO):
        def learn(self, batch, *args):
            starts.append(tiny.tokenizer().decode(batch.episodes[0].prompt_ids[:6]))
            return super().learn(batch, *args)

    template, starts = "{{ strftime_now('%Y') }}{{ 'no' if enable_thinking is false }}" + tiny.TEMPLATE, []
    model = tiny.save(tmp_path / "dated", tiny.language_model(), tiny.tokenizer(template))
    out = tiny.run(PPO, **settings | {"model": model, "chat_template_kwargs": '{"enable_thinking": false}'})
    monkeypatch.setattr(run, "datetime", Tomorrow)
    tiny.run(PPO, resume=True, out=out, steps=3)
    assert (
        starts == [json.loads((out / "config.json").read_text())["started"][:4] + "no"] * 3
        and "2099" not in starts[0]
    )
