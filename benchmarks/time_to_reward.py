"""Seconds until a five-step mean of the reward reaches a task's threshold, beside TRL 1.12's GRPOTrainer.

    pip install trl==1.12.0
    python -m benchmarks.time_to_reward                                  # every task, three seeds
    python -m benchmarks.time_to_reward sparse --trainers ours --lora-rank 8     # other options go to ours
    python -m benchmarks.time_to_reward sparse --trainers trl --grpo-rate 6e-5

Every trainer gets 32 responses a step, 4 to a prompt, in the same precision and in a process of its own.
A run goes on to twice its steps to the threshold, and to 20 at least; TRL's stops at the threshold unless
--grpo-rate is being tried. Loading is not timed.
"""

import argparse
import contextlib
import io
import math
import os
import tempfile
from statistics import fmean, median
from typing import Any

import torch
import transformers

import ppo_demo
from benchmarks.measure import in_new_process, now, quiet
from benchmarks.tasks import TASKS, Task
from benchmarks.workloads import SMOL
from examples.grpo import GRPO
from ppo_support.errors import require
from ppo_support.run.arguments import parse_arguments
from ppo_support.text.task import Task as RunTask
from ppo_support.training.hardware import choose_device, choose_dtype, place_scorer
from reward import RewardModel

WINDOW, MOST_STEPS = 5, 40  # a run that is not there by then has not got there


class Finished(Exception):
    pass


class Curve:
    """Records each step, and ends the run."""

    def __init__(self, threshold: float, goes_on: bool) -> None:
        self.threshold, self.goes_on, self.started = threshold, goes_on, 0.0
        self.rewards: list[float] = []
        self.steps, self.seconds = math.inf, math.inf  # to the threshold

    def add(self, reward: float) -> None:
        self.rewards.append(reward)
        step = len(self.rewards)
        if WINDOW <= step < self.steps and fmean(self.rewards[-WINDOW:]) >= self.threshold:
            self.steps, self.seconds = step, now() - self.started
        last = max(20, 2 * self.steps) if self.goes_on else self.steps
        if step == (MOST_STEPS if self.steps == math.inf else last):
            raise Finished


def run_ours(task: Task, curve: Curve, seed: int, folder: str, given: dict[str, Any], algorithm: Any) -> None:
    class Timed(algorithm):
        def learn(self, *args: Any) -> dict[str, float]:
            metrics = super().learn(*args)
            curve.add(metrics["reward"])
            return metrics

    def prompts_for(self: Any, step: int) -> Any:
        curve.started = curve.started or now()
        return plain(self, step)

    plain, RunTask.prompts_for = RunTask.prompts_for, prompts_for  # type: ignore[method-assign]
    work = {"prompts": task.prompts, "reward": task.reward, "max_new_tokens": task.max_new_tokens}
    ppo_demo.train(Timed, **work | {"seed": seed, "out": folder, "eval_every": 0, "save_every": 0} | given)


def run_trl(task: Task, curve: Curve, seed: int, folder: str, given: dict[str, Any]) -> None:
    """At its quickest: no checkpointing, no reference model, a fused optimizer."""
    device, precision = choose_device(given.get("device", "auto")), given.get("precision", "auto")
    mixed = choose_dtype(precision, device) == torch.bfloat16
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if mixed else "no"  # on a CPU, bf16=True is not enough
    trl, datasets, reward = require("trl", "trl==1.12.0"), require("datasets"), task.reward
    if isinstance(reward, str):
        place_scorer(scorer := RewardModel.from_pretrained(reward), device, precision)

        def reward(prompts: list[Any], completions: list[Any], **others: Any) -> list[float]:
            return scorer.score(prompts, [each[0]["content"] for each in completions]).tolist()

    class Log(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            curve.started = curve.started or now()

        def on_log(self, *args: Any, **kwargs: Any) -> None:
            curve.add(kwargs["logs"]["reward"])

    config = trl.GRPOConfig(
        folder,
        seed=seed,
        use_cpu=device.type == "cpu",
        bf16=mixed,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=task.grpo_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=4,
        max_completion_length=task.max_new_tokens,
        max_steps=2 * MOST_STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(given.get("model", SMOL), dtype=torch.float32)
    trl.GRPOTrainer(
        model, reward, config, datasets.Dataset.from_list(task.prompts), callbacks=[Log()]
    ).train()


def measure(task: Task, trainer: str, seed: int, given: dict[str, Any], goes_on: bool = True) -> Curve:
    curve, silence = Curve(task.threshold, goes_on), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
        contextlib.suppress(Finished),
    ):
        if trainer == "trl":
            run_trl(task, curve, seed, folder, given)
        elif trainer == "ours":
            run_ours(task, curve, seed, folder, given, ppo_demo.PPO)
        else:
            run_ours(task, curve, seed, folder, given | {"baseline": trainer}, GRPO)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument(
        "--trainers", nargs="+", default=["ours", "trl"], choices=["ours", "trl", "grpo", "rloo"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--grpo-rate", type=float, help="for TRL, in place of the task's best")
    arguments, extra = parser.parse_known_args()
    given = parse_arguments(argv=extra)
    quiet()
    for name in arguments.tasks:
        task = TASKS[name]._replace(grpo_rate=arguments.grpo_rate or TASKS[name].grpo_rate)
        seconds: dict[str, list[float]] = {trainer: [] for trainer in arguments.trainers}
        for seed in arguments.seeds:
            for trainer in arguments.trainers:  # in turns, so that a drifting machine slows all alike
                goes_on = trainer != "trl" or bool(arguments.grpo_rate)
                curve = in_new_process(measure, task, trainer, seed, given, goes_on)
                seconds[trainer].append(curve.seconds)
                end = f"the last ten of {len(curve.rewards)} steps average {fmean(curve.rewards[-10:]):.2f}"
                print(
                    f"  {name}, {trainer}, seed {seed}: {curve.seconds:.0f} s, {curve.steps} steps; {end}",
                    flush=True,
                )
        medians = ", ".join(f"{trainer} {median(each):.0f} s" for trainer, each in seconds.items())
        print(f"{name}, to {task.threshold}: {medians}", flush=True)


if __name__ == "__main__":
    main()
