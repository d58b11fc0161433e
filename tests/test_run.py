"""Whole runs of tiny models."""

import dataclasses
import io
import json
import os
import platform
import resource
import sys
from dataclasses import fields
from pathlib import Path

import peft
import pytest
import torch
import transformers

import ppo_demo
import tiny
from benchmarks.workloads import qwen_config
from ppo_support.errors import UserError, exit_with_message, say
from ppo_support.options import Options
from ppo_support.run.storage import replacing
from ppo_support.run.watching import reasons_not_to_learn
from ppo_support.training import memory, models
from test_algorithm import gradients_of_one_step
from tiny import build, close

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
STATEFUL = {"steps": 4, "eval_every": 2, "save_every": 1, "kl_target": 0.01, "scale_scores": True, "lr": None}


def assert_same_run(actual, expected):
    for name in ("metrics.jsonl", "eval.jsonl", "samples.jsonl"):
        assert tiny.log(actual, name) == tiny.log(expected, name)
    for name in ("model", "best"):
        close(*(tiny.weights(folder / name) for folder in (actual, expected)), 0)
    visible = [sorted(set(os.listdir(folder)) - {"curves.png"}) for folder in (actual, expected)]
    assert visible[0] == visible[1]


@pytest.mark.curves
def test_a_run_learns_and_writes_its_folder(settings, capsys):
    out = tiny.run(**settings | {"steps": 12, "batch_size": 32, "lr": 5e-3, "epochs": 1, "eval_every": 5})
    metrics, evaluations = tiny.log(out), tiny.log(out, "eval.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 13)) and set(metrics[0]) >= METRICS
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 1.5
    assert [row["step"] for row in evaluations] == [0, 5, 10, 12] and len(
        tiny.log(out, "samples.jsonl")
    ) == 16
    assert evaluations[0]["kl"] == 0 and all(row["kl"] > 0 for row in evaluations[1:])
    assert set(json.loads((out / "config.json").read_text())) == {f.name for f in fields(Options)} | {
        "versions",
        "algorithm",
        "started",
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
    close(tiny.weights(watched / "best"), tiny.weights(plain / "model"), 0)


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
    ppo, batch = build(settings, model=first / "adapter", lora_rank=2, out=tmp_path / "built"), tiny.batch()
    adapted = transformers.AutoModelForCausalLM.from_pretrained(first / "adapter")
    close(ppo.reference(*batch.inputs), tiny.plain_log_probs(adapted, batch.episodes)[0])
    second = tiny.run(
        **settings | {"model": first / "adapter", "lora_rank": 2, "lr": 0, "out": tmp_path / "second"}
    )
    assert tiny.log(second)[0]["kl"] == 0
    close(tiny.weights(second / "model"), tiny.weights(first / "model"))


def test_lora_holds_the_frozen_weights_once(settings):
    ppo = build(settings, lora_rank=4, precision="bf16")
    frozen = {p.data_ptr() for m in (ppo.actor, ppo.critic) for p in m.parameters() if not p.requires_grad}
    assert frozen == {p.data_ptr() for p in ppo.reference.parameters()}
    for step in (1, 2):  # the critic's head starts at zero, and so passes no gradient on at first
        tiny.learn(ppo, tiny.batch(), step)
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
        ({"reward_weights": [1, 2]}, "one for each --reward"),
        ({"reward_label": "good"}, "for a reward model"),
        ({"steps": "many"}, "--steps must be int"),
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


def test_text_cannot_command_the_terminal(capsys):
    say("é\x1b[2J\x9b\r")
    assert capsys.readouterr().out == "é\\x1b[2J\\x9b\\r\n"


def test_text_survives_a_terminal_that_lacks_its_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("é")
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


def test_a_failed_start_leaves_the_folder_as_it_was(settings, monkeypatch):
    def fails(completions):
        (settings["out"] / "wandb").mkdir()
        raise KeyError

    settings["out"].mkdir()
    monkeypatch.chdir(settings["out"])
    for changes, message in [
        ({"prompts": "typo.txt"}, "cannot read typo.txt"),
        ({"reward": fails}, "KeyError"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.run(**settings | changes | {"out": "."})
        assert os.listdir() == []


def test_out_of_memory_is_called_that(tmp_path):
    with pytest.raises(SystemExit, match="out of memory"), exit_with_message(), replacing(tmp_path / "file"):
        torch.empty(2**60, dtype=torch.uint8)


def test_a_quantized_policy_is_refused(settings, tmp_path):
    tiny.config(quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}).save_pretrained(
        tmp_path
    )
    with pytest.raises(UserError, match="is quantized"):
        tiny.run(**settings | {"model": tmp_path})


def test_an_adapter_with_added_tokens_is_refused_at_load(settings, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])
    model.resize_token_embeddings(90, mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(
        tmp_path / "adapter", save_embedding_layers=True
    )
    with pytest.raises(UserError, match="cannot load the model .*size mismatch"):
        tiny.run(**settings | {"model": tmp_path / "adapter"})


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(settings, tmp_path, monkeypatch):
    qwen_config().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(memory, "capacity", lambda device: 8e9)
    with pytest.raises(UserError, match="needs about 1[0-9].* would fit with --lora-rank 8"):
        tiny.run(**settings | {"model": tmp_path})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_qwen_is_planned_to_fit_a_16_gb_card(dtype, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 15.8e9)
    plan = memory.Plan(qwen_config(), torch.device("cuda"), dtype, 320, 32, 0, 4, False)
    tokens = memory.choose_micro_batch(plan)
    assert plan.weights == 494_032_768 and tokens >= 512 and plan.peak(tokens) < 14e9
    assert memory.choose_micro_batch(dataclasses.replace(plan, device=tiny.CPU)) == tokens // 2


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"reward": lambda completions: [1] * len(completions)}, "Every score is equal"),
        ({"max_new_tokens": 1}, "hits the length cap"),
        ({"temperature": 1e-3}, "Entropy has collapsed"),
    ],
)
def test_a_run_that_cannot_learn_says_why_early_and_once(settings, capsys, changes, warning):
    out = tiny.run(**settings | changes | {"steps": 5})
    assert capsys.readouterr().out.count(warning) == 1 and warning in (out / "report.html").read_text()
    assert [row["step"] for row in tiny.log(out, "notes.jsonl") if warning in row["note"]] == [3]


def test_a_collapse_is_measured_against_the_first_entropy():
    def warnings(*entropies):
        return reasons_not_to_learn([{"entropy": each, "finished_fraction": 1} for each in entropies])

    assert "collapsed" in warnings(2.4, 0.19, 0.11, 0.13)[0]
    assert not warnings(0.3, 0.19, 0.11, 0.13)


def test_a_healthy_run_gives_no_warning(settings):
    assert not (tiny.run(**settings | {"steps": 5, "stop": list("abcdef")}) / "notes.jsonl").exists()
