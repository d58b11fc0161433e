"""Whole runs of tiny models."""

import io
import json
import os
import platform
import resource
import signal
import sys
from dataclasses import fields
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ppo_demo
import tiny
from ppo_support import models, report, storage
from ppo_support.errors import UserError, exit_with_message
from ppo_support.options import Options, flag, parse_options
from test_algorithm import build, gradients_of_one_step
from tiny import close

METRICS = {
    "step",
    "reward",
    "kl",
    "entropy",
    "policy_loss",
    "value_loss",
    "clip_fraction",
    "explained_variance",
}
METRICS |= {"response_tokens", "finished_fraction"}
STATEFUL = {"steps": 4, "eval_every": 2, "save_every": 1, "kl_target": 0.01, "scale_scores": True}


def assert_same_run(actual, expected):
    for name in ("metrics.jsonl", "eval.jsonl", "samples.jsonl"):
        assert tiny.log(actual, name) == tiny.log(expected, name)
    for name in ("model", "best"):
        close(*(load_file(folder / name / "model.safetensors") for folder in (actual, expected)), 0)
    visible = [sorted(set(os.listdir(folder)) - {"curves.png"}) for folder in (actual, expected)]
    assert visible[0] == visible[1]


def with_reward(settings, body):
    path = settings["out"].parent / "reward.py"
    path.write_text(
        f"import os, signal\ncalls = []\ndef f(completions, **kw):\n    calls.append(kw)\n    {body}\n"
    )
    return settings | {"reward": f"{path}:f"}


@pytest.mark.curves
def test_a_run_learns_and_writes_its_folder(settings, capsys):
    out = tiny.run(**settings | {"steps": 12, "batch_size": 32, "lr": 5e-3, "epochs": 1, "eval_every": 5})
    metrics, evaluations = tiny.log(out), tiny.log(out, "eval.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 13)) and set(metrics[0]) >= METRICS
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 1.5
    assert [row["step"] for row in evaluations] == [0, 5, 10, 12] and len(
        tiny.log(out, "samples.jsonl")
    ) == 16
    assert set(json.loads((out / "config.json").read_text())) == {f.name for f in fields(Options)} | {
        "versions"
    }
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "before" in capsys.readouterr().out
    with pytest.raises(UserError, match="not empty"):
        tiny.run(**settings)
    assert tiny.log(out) == metrics and (out / "config.json").exists()


def test_evaluation_does_not_disturb_training_and_the_best_model_is_kept(settings, tmp_path):
    watched = tiny.run(**settings | {"steps": 5, "eval_every": 1, "lr": 0.1})
    best = max(tiny.log(watched, "eval.jsonl")[1:], key=lambda row: row["reward"])["step"]
    plain = tiny.run(**settings | {"steps": best, "lr": 0.1, "save_every": 0, "out": tmp_path / "plain"})
    assert best < 5 and tiny.log(plain) == tiny.log(watched)[:best] and not (plain / "checkpoint.pt").exists()
    close(load_file(watched / "best/model.safetensors"), load_file(plain / "model/model.safetensors"), 0)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_the_update_and_the_merge_of_an_adapter_do_not_add_up_in_memory(settings, monkeypatch):
    resident, load = [], models.load_causal_lm

    def measure():
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())

    class Hungry(ppo_demo.PPO):
        def learn(self, *args):
            [torch.ones(25_000_000) for _ in range(4)]  # 400 MB, freed at once
            measure()
            return super().learn(*args)

    monkeypatch.setattr(models, "load_causal_lm", lambda name: measure() or load(name))
    tiny.run(algorithm=Hungry, **settings | {"lora_rank": 4})
    assert resident[-1] < max(resident) - 300e6


@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 0), ("gpt2", 0), ("llama", 4), ("gpt2", 4)])
def test_the_saved_model_is_the_trained_one(settings, tmp_path, family, lora_rank):
    start = tiny.language_model(family, tie_word_embeddings=True, vocab_size=99)  # more rows than tokens
    model, kept = tiny.save(tmp_path / "start", start, tiny.tokenizer(None)), []

    class Keep(ppo_demo.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            kept.append(self.actor.model)

    out = tiny.run(algorithm=Keep, **settings | {"model": model, "lora_rank": lora_rank})
    ids = torch.tensor([[5, 6, 7]])
    load = transformers.AutoModelForCausalLM.from_pretrained
    close(load(out / "model")(ids).logits, kept[0](ids).logits)
    if lora_rank:
        close(peft.PeftModel.from_pretrained(load(model), out / "adapter")(ids).logits, kept[0](ids).logits)
    assert (kept[0](ids).logits - start(ids).logits).abs().max() > 0.01
    assert transformers.AutoTokenizer.from_pretrained(out / "model").encode("a") == [tiny.BOS, 5]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_bfloat16_run_saves_float32(settings, lora_rank):
    out = tiny.run(**settings | {"precision": "bf16", "lora_rank": lora_rank, "lr": 1e-6})
    saved = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    assert saved.dtype == torch.float32 and tiny.log(out)[0]["kl"] == 0
    close(saved.state_dict(), tiny.language_model().state_dict(), 5e-5)  # not rounded on the way


def test_a_starting_adapter_is_part_of_the_reference(settings, tmp_path):
    first = tiny.run(**settings | {"lora_rank": 4})
    ppo, batch = build(settings, model=first / "adapter", lora_rank=2), tiny.batch()
    adapted = transformers.AutoModelForCausalLM.from_pretrained(first / "adapter")
    close(ppo.reference(*batch.model_inputs()), tiny.plain_log_probs(adapted, batch.episodes)[0])
    second = tiny.run(
        **settings | {"model": first / "adapter", "lora_rank": 2, "lr": 0, "out": tmp_path / "second"}
    )
    assert tiny.log(second)[0]["kl"] == 0
    close(load_file(second / "model/model.safetensors"), load_file(first / "model/model.safetensors"))


def test_lora_holds_the_frozen_weights_once(settings):
    ppo = build(settings, lora_rank=4, precision="bf16")
    frozen = {p.data_ptr() for m in (ppo.actor, ppo.critic) for p in m.parameters() if not p.requires_grad}
    assert frozen == {p.data_ptr() for p in ppo.reference.parameters()}
    ppo.learn(tiny.batch(), 1)
    for network in (ppo.actor, ppo.critic):
        assert all(p.any() for name, p in network.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradient_checkpointing_recomputes_with_equal_gradients(settings, lora_rank):
    def measure(on):
        ppo, calls = (
            build(settings, lora_rank=lora_rank, **({"gradient_checkpointing": True} if on else {})),
            [],
        )
        for backbone in (ppo.actor.model.model, ppo.critic.backbone):
            backbone.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        return gradients_of_one_step(ppo, tiny.batch())[1], sum(calls)

    (plain, once), (recomputed, twice) = measure(False), measure(True)
    close(recomputed, plain, 1e-6)
    assert twice == 2 * once > 0


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 4, "precision": "bf16"}])
def test_two_steps_and_two_more_equal_four(settings, tmp_path, changes):
    settings |= STATEFUL | changes
    out = tiny.run(**settings | {"steps": 2})
    tiny.run(resume=True, out=out, steps=4)
    assert_same_run(out, tiny.run(**settings | {"out": tmp_path / "whole"}))


KILLER = """
import os, signal, sys
import peft, ppo_demo, ppo_support.run, torch, transformers.models.llama.modeling_llama
ppo_support.run.plot_curves = lambda folder: None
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
        ppo_demo.train(ppo_demo.parse_options([*given, f"--out={out}/{name}"]))
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL), status
    return status != 0

run("whole", -1)
moment = 1
while run(moment, moment):
    run(moment, -1)
    moment += int(os.environ.get("KILL_STRIDE", 9))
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

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="disk full"):
        patch.setattr(torch, "save", cramped)
        tiny.run(resume=True, out=out, steps=3)
    assert (out / "checkpoint.pt").read_bytes() == before and not list(out.glob(".*"))
    assert [row["step"] for row in tiny.log(tiny.run(resume=True, out=out))] == [1, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves(settings, number):
    body = f"return [len(calls) == 2 and os.kill(os.getpid(), {int(number)}) or 0] * len(completions)"
    with pytest.raises(SystemExit) as stopped:
        tiny.run(**with_reward(settings, body) | {"steps": 9, "save_every": 0})
    assert stopped.value.code == 128 + number
    assert torch.load(settings["out"] / "checkpoint.pt")["step"] == len(tiny.log(settings["out"])) == 2


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1]", "1 scores for 8"),
        ("[float('nan')] * 8", "gave nan"),
        ("[None] * 8", "list of numbers"),
        ("1 / 0", "ZeroDivisionError at line 5"),
    ],
)
def test_a_failing_reward_saves_the_last_good_step(settings, result, message):
    with pytest.raises(UserError, match=message):
        tiny.run(**with_reward(settings, f"return {result} if len(calls) == 3 else range(8)") | {"steps": 4})
    assert torch.load(settings["out"] / "checkpoint.pt")["step"] == 2
    assert len(tiny.log(tiny.run(resume=True, out=settings["out"]))) == 4


def test_a_reward_function_is_called_as_trl_calls_it(settings, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    prompts = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"prompt": chat, "answer": 42}])
    body = "calls.append(completions); return [0] * 8"
    tiny.run(
        **with_reward(settings, body) | {"prompts": prompts, "steps": 1, "stop": "a", "max_new_tokens": 60}
    )
    arguments, completions = sys.modules["user_reward"].calls
    texts = [
        tiny.tokenizer().decode(ids, skip_special_tokens=True) for ids in arguments.pop("completion_ids")
    ]
    assert arguments == {"prompts": [chat] * 8, "answer": [42] * 8}
    assert completions == [[{"role": "assistant", "content": text.removesuffix("a")}] for text in texts]
    assert any(text.endswith("a") for text in texts)


def test_what_resume_refuses(settings, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("a\nb\nc")
    out = tiny.run(**settings | {"prompts": prompts})
    for changes, message in [
        ({"lr": 0.5, "seed": 1}, "--lr 0.001, --seed 0"),
        ({"steps": 1}, "--steps 1 is below"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.run(resume=True, out=out, **changes)
    with pytest.raises(UserError, match="does not exist"):
        tiny.run(resume=True, out=tmp_path / "typo")
    prompts.write_text("a\nb\nd")
    with pytest.raises(UserError, match="have changed"):
        tiny.run(resume=True, out=out)

    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for content, message in [
        ({"version": storage.CHECKPOINT_VERSION + 1}, "has format"),
        (Payload(), "cannot load"),
    ]:
        torch.save(content, out / "checkpoint.pt")
        with pytest.raises(UserError, match=message):
            tiny.run(resume=True, out=out)
    assert not (tmp_path / "ran").exists() and len(tiny.log(out)) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "/no/such/model"}, "cannot load the model /no/such/model: no such folder"),
        ({"reward": "/no/such/model"}, "cannot load the reward model /no/such/model: no such folder"),
        ({"reward": "missing.py:f"}, "cannot load missing.py"),
        ({"prompts": "missing.csv"}, "cannot read missing.csv"),
        ({"max_new_tokens": 150}, "context of 160"),
        ({"max_prompt_tokens": 5}, "leaves no room"),
        ({"temperature": 0}, "--temperature must be"),
        ({"lr": "nan"}, "--lr must be"),
        ({"minibatches": 9}, "--minibatches 9"),
        ({"samples_per_prompt": 3}, "must divide"),
        ({"device": "abacus"}, "--device abacus"),
    ],
)
def test_bad_input_gives_a_short_message_and_leaves_nothing(settings, changes, message):
    with pytest.raises(SystemExit, match=message) as stopped, exit_with_message():
        tiny.run(**settings | changes)
    assert len(stopped.value.code) < 500 and not settings["out"].exists()


def test_a_recurrent_model_is_refused(settings, tmp_path):
    transformers.RwkvConfig().save_pretrained(tmp_path / "rwkv")  # it would ignore the attention mask
    tiny.tokenizer().save_pretrained(tmp_path / "rwkv")
    with pytest.raises(UserError, match="not a decoder-only transformer"):
        tiny.run(**settings | {"model": tmp_path / "rwkv"})


def test_out_of_memory_names_the_option():
    with pytest.raises(SystemExit, match="--micro-batch-tokens"), exit_with_message():
        torch.empty(2**60, dtype=torch.uint8)


def test_the_demos_settings_stay_with_the_demo():
    demo, own_reward, own_prompts = tiny.options(), tiny.options(reward="a/b"), tiny.options(prompts="a.txt")
    assert demo.score_clip and demo.max_new_tokens < 256 and own_prompts.max_new_tokens == 256
    assert own_reward.score_clip == own_prompts.score_clip == 0 and own_reward.lr == Options.lr < demo.lr
    assert tiny.options(lora_rank=8, lr=1e-5).lr == 1e-5 and tiny.options(lora_rank=8).lr > demo.lr


def test_repeated_stop_strings_add_up():
    assert parse_options(["--stop", "a", "b", "--stop", "c"]).stop == ["a", "b", "c"]


def test_help_is_grouped_and_shows_defaults(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert (
        all(flag(f.name) in text for f in fields(Options))
        and "sampling:" in text
        and "(default: 0.95)" in text
    )


def test_text_cannot_command_the_terminal(capsys):
    report.say("é\x1b[2J\x9b\r")
    assert capsys.readouterr().out == "é\\x1b[2J\\x9b\\r\n"


def test_text_survives_a_terminal_that_lacks_its_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    report.say("é")
    assert sys.stdout.buffer.getvalue().strip() == b"\\xe9"


def test_tensorboard(settings):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out = tiny.run(**settings | {"report_to": "tensorboard"})
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("train/reward")
    assert [event.value for event in logged] == pytest.approx([row["reward"] for row in tiny.log(out)])


def test_weights_and_biases(settings, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
    }.items():
        monkeypatch.setenv(name, value)
    out = tiny.run(**settings | {"report_to": "wandb"})
    wandb.teardown()
    assert b"train/reward" in next(out.glob("wandb/offline-*/*.wandb")).read_bytes()
