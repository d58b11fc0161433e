"""Scores a model or an adapter on prompts, without training.

    python -m ppo_tools.evaluate --model runs/mine/model --prompts test.jsonl --reward mine.py:score
    python -m ppo_tools.evaluate --model runs/mine/model --baseline HuggingFaceTB/SmolLM2-135M-Instruct

It gives each reward's mean and standard error, and writes the responses out. Without --prompts it takes
the built-in task's held-out ones.
"""

import json
import math
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from tqdm import tqdm
from transformers import set_seed

from ppo_support.errors import UserError, exit_with_message, say
from ppo_support.fast import accelerate
from ppo_support.options import Options
from ppo_support.own import Actor
from ppo_support.run.arguments import add_options, resolve_options
from ppo_support.run.folder import new_folder
from ppo_support.run.setup import check_lengths, load_policy, load_prompts, make_task
from ppo_support.text.task import Task, seed_for
from ppo_support.training.hardware import Hardware, choose_device, choose_dtype, place
from ppo_support.training.models import load_config, load_tokenizer, stop_ids
from ppo_support.training.rollouts import roll_out
from ppo_tools import common

SHARED = """model reward reward_weights reward_label reward_format reward_base prompts prompt_field
system_prompt chat_template chat_template_kwargs max_prompt_tokens max_new_tokens temperature stop device
precision micro_batch_tokens compile plain seed"""
WINDOW = 128  # prompts that are sampled and written together
GREEDY = 1e-6  # a temperature at which only the likeliest token is left


class Policy:
    def __init__(self, name: str, task: Task, options: Options, device: torch.device) -> None:
        tokenizer = load_tokenizer(name)
        chat = replace(
            task.chat, tokenizer=tokenizer, templated=bool(options.chat_template and tokenizer.chat_template)
        )
        self.task, self.temperature = replace(task, chat=chat, top_token=0), options.temperature
        check_lengths(self.task, load_config(name), 0)
        self.hardware = Hardware(
            device, choose_dtype(options.precision, device), options.micro_batch_tokens or 2048
        )
        model = load_policy(name, self.task, self.hardware, options.precision)
        self.actor = Actor(model, options.temperature, stop_ids(model, tokenizer))
        place(self.actor, device, self.hardware.dtype)
        if not options.plain:
            accelerate(self.actor, options.compile)

    def respond(self, start: int, seed: int, greedy: bool) -> Any:
        """Both models throw the same dice, which makes their difference less noisy."""
        set_seed(seed := seed_for("evaluation", seed, start))
        self.actor.temperature = GREEDY if greedy else self.temperature
        prompts, dice = self.task.held_out[start : start + WINDOW], torch.Generator("cpu").manual_seed(seed)
        batch = roll_out(self.actor, prompts, self.task, self.hardware, dice)
        self.actor.temperature = self.temperature
        return batch


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def summary(rows: list[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """A row to which a reward does not apply is left out of that reward's figures."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key in (key for key in row if key == "score" or key.startswith("reward/")):
            name, ours, theirs = (
                "reward" if key == "score" else key,
                row[key],
                row.get("baseline", {}).get(key),
            )
            difference = None if None in (ours, theirs) else ours - theirs
            for label, value in [
                (name, ours),
                (f"{name}, baseline", theirs),
                (f"{name}, difference", difference),
            ]:
                columns.setdefault(label, []).extend([] if value is None else [value])
        columns.setdefault("kl", []).extend([row["kl"]] if "kl" in row else [])
    return {name: mean_and_error(values) for name, values in columns.items() if values}


def evaluate(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = common.new_parser(__doc__)
    add_options(parser, Options, SHARED.split())
    parser.add_argument("--baseline", help="a second model, for the paired difference and the KL")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest token, rather than sample")
    parser.add_argument("--out", help="a new JSONL file for the responses; otherwise one under runs/")
    given = vars(parser.parse_args(argv))
    baseline, greedy, out = (given.pop(name) for name in ("baseline", "greedy", "out"))
    if out and Path(out).exists():
        raise UserError(f"{out} already exists: choose another --out")
    options = resolve_options(Options, given)[0]
    device, prompts = (
        choose_device(options.device),
        load_prompts(replace(options, eval_prompts=options.prompts), {})[1],
    )
    task = make_task(options, {}, prompts, prompts, device, datetime.now())
    policies = [Policy(name, task, options, device) for name in filter(None, (options.model, baseline))]
    ours, theirs = policies[0], policies[-1]
    fitting = [set(map(id, policy.task.held_out)) for policy in policies]
    ours.task.held_out = theirs.task.held_out = [p for p in prompts if all(id(p) in each for each in fitting)]
    has_kl = baseline and ours.task.chat.tokenizer.get_vocab() == theirs.task.chat.tokenizer.get_vocab()
    for note in dict.fromkeys(
        task.notes + ["The tokenizers differ, so there is no KL."] * bool(baseline and not has_kl)
    ):
        say(note)

    rows, path = [], Path(out) if out else new_folder() / "responses.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    for start in tqdm(range(0, len(ours.task.held_out), WINDOW), unit="batch"):
        batch = ours.respond(start, options.seed, greedy)
        new = [episode.row() for episode in batch.episodes]
        for row, episode in zip(
            new, theirs.respond(start, options.seed, greedy).episodes if baseline else [], strict=False
        ):
            row["baseline"] = {key: value for key, value in episode.row().items() if key != "prompt"}
        if has_kl:
            for row, kl in zip(
                new, (batch.infer(ours.actor) - batch.infer(theirs.actor)).sum(-1).tolist(), strict=True
            ):
                row["kl"] = kl
        with path.open("a" if start else "x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in new)
        rows += new

    say(f"On {len(rows)} prompts, {'greedy' if greedy else 'sampled'}, with standard errors:")
    for name, (mean, error) in (results := summary(rows)).items():
        say(f"  {mean:+8.3f} +- {error:.3f}  {'log ratio' if name == 'kl' and greedy else name}")
    say(f"The responses are in {path}")
    return results


if __name__ == "__main__":
    with exit_with_message("Lower --micro-batch-tokens."):
        evaluate()
