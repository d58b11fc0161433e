"""All that happens between two steps: checkpoints, stops and resuming. The first process writes."""

import math
import shlex
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from transformers import AutoModelForCausalLM, set_seed

from ppo_support.errors import Stopped, UserError, say
from ppo_support.options import Options
from ppo_support.run.arguments import read_config
from ppo_support.run.checkpoints import Progress, changes, load_learners, read_checkpoint, save_checkpoint
from ppo_support.run.folder import LOGS, check_room, claimed, save_policy, write_config
from ppo_support.run.journal import Journal
from ppo_support.run.report import credit_rows
from ppo_support.run.signals import Signals
from ppo_support.run.storage import append_log, flush_to_disk, read_log
from ppo_support.run.watching import show_before_and_after
from ppo_support.text.rewards import TrainerState
from ppo_support.text.task import Task, seed_for
from ppo_support.training import ranks
from ppo_support.training.batches import Batch
from ppo_support.training.hardware import Hardware, choose_device
from ppo_support.training.optimizer import Algorithm

SAVE_SECONDS = 120  # between checkpoints, or 20 times what the last one took if that is more


class Result(NamedTuple):
    model: Any  # the trained policy, as transformers loads it
    tokenizer: Any
    folder: Path
    metrics: list[dict[str, float]]  # for each step

    def __repr__(self) -> str:
        return f"Result(folder={str(self.folder)!r}, steps={len(self.metrics)})"


class Dice(NamedTuple):
    sampling: torch.Generator  # differs in each process
    minibatches: torch.Generator  # the same in all


class Run:
    def __init__(self, options: Options, algorithm_name: str) -> None:
        self.options, self.algorithm_name = options, algorithm_name
        self.step, self.saved, self.evaluated = 0, 0, -1  # the last step that was finished, saved, evaluated
        self.progress: Progress | None = None  # as of the last moment between two pieces of work
        self.working = False  # on a step or an evaluation, which can be given up
        self.cleanup, self.signals = ExitStack(), Signals(lambda: self.working and self.is_whole())

    def __enter__(self) -> Self:
        options, self.device = self.options, choose_device(self.options.device)
        with ExitStack() as cleanup:
            ranks.start(self.device)
            cleanup.push(lambda kind, error, traceback: ranks.stop(error))
            cleanup.enter_context(torch.enable_grad())
            self.folder = ranks.on_first(lambda: cleanup.enter_context(claimed(options.out, options.resume)))
            self.before = read_config(self.folder / "config.json") if options.resume else {}
            started = ranks.on_first(lambda: self.before.get("started", str(datetime.now())))
            self.started = datetime.fromisoformat(started)
            self.config = asdict(options) | {"out": str(self.folder), "started": started}
            self.config["algorithm"] = self.algorithm_name
            if not options.resume:
                ranks.on_first(lambda: write_config(self.folder, self.config))
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.working = False
        try:
            if error is not None and self.progress and ranks.rank() == 0:
                if self.progress["step"] > self.saved and self.is_whole():
                    self.save()
                if self.saved:
                    again = f"--resume --out {shlex.quote(str(self.folder))}"
                    say(f"Step {self.saved} is saved. To continue: {again}")
        except Exception as second:
            say(f"The run could not be saved: {second}")
        finally:
            self.cleanup.__exit__(kind, error, traceback)

    def begin(self, algorithm: Algorithm, task: Task, hardware: Hardware, base: Any) -> None:
        """Loads the checkpoint, if there is one. Nothing is touched until all checks have passed."""
        options, folder, self.algorithm, self.task, self.base = (
            self.options,
            self.folder,
            algorithm,
            task,
            base,
        )
        task.identity["the algorithm"] = self.config["algorithm"]
        sizes, changed = self.restore() if (folder / "checkpoint.pt").exists() else ({}, [])
        if (folder / "model").exists() and self.step == 0:
            raise UserError(f"{folder} has no checkpoint: start a new run with its model/ as --model")
        precision = str(hardware.dtype).removeprefix("torch.")
        say(f"Training {options.model} on {hardware.device} in {precision}. The run is in {folder}")
        if options.eval_every and not task.held_out:
            task.notes.append("There is no prompt to hold out: give --eval-prompts for evaluations.")
        elif options.eval_every and not task.is_held_out:
            task.notes.append("Every prompt is also in --eval-prompts, so the evaluations are not held out.")
        self.cleanup.enter_context(self.signals)
        self.next_save = time.perf_counter() + SAVE_SECONDS

        def rewind() -> None:
            check_room(folder, algorithm.optimizers, options.save_every != 0, options.eval_every > 0)
            for name in LOGS:
                with (folder / name).open("ab") as file:
                    file.truncate(min(sizes.get(name, 0), file.tell()))
            self.journal = self.cleanup.enter_context(closing(Journal(folder, self.config, self.step)))
            self.journal.note(self.step, task.notes)
            self.journal.note(self.step, changed, again=True)
            self.mark()
            if changed or (
                self.step and "algorithm" not in self.before
            ):  # so that it agrees with config.json
                self.save()
            write_config(folder, self.config)

        ranks.on_first(rewind)
        self.mark()

    def restore(self) -> tuple[dict[str, int], list[str]]:
        """The logs' sizes at the checkpoint, and what is different now."""
        learners, progress = read_checkpoint(self.folder / "checkpoint.pt", self.before)
        changed = changes(progress["identity"], self.task.identity, self.before, self.config)
        if progress["step"] > self.options.steps:
            raise UserError(f"--steps {self.options.steps} is below the run's step {progress['step']}")
        load_learners(learners, self.algorithm.optimizers)
        self.algorithm.state, self.evaluated = progress["state"], progress["evaluated"]
        self.step = self.saved = progress["step"]
        if self.options.kl_coef != self.before["kl_coef"]:
            self.algorithm.state["kl_coef"] = self.options.first_kl_coef
        return progress["log_sizes"], changed

    def mark(self) -> None:
        """Weights, state and logs agree at this moment."""
        sizes = {name: (self.folder / name).stat().st_size for name in LOGS}
        state, identity = dict(self.algorithm.state), self.task.identity
        self.progress = Progress(
            step=self.step, evaluated=self.evaluated, log_sizes=sizes, state=state, identity=identity
        )
        self.updates_at_mark = self.count_updates()

    def count_updates(self) -> int:
        return sum(optimizer.steps_begun for optimizer in self.algorithm.optimizers.values())

    def is_whole(self) -> bool:
        return self.count_updates() == self.updates_at_mark

    def is_due(self, every: int) -> bool:
        return every > 0 and (self.step % every == 0 or self.step == self.options.steps)

    def evaluation_is_due(self) -> bool:
        is_new = self.step > self.evaluated and not max(ranks.gather(self.signals.received))
        return is_new and self.is_due(self.options.eval_every) and bool(self.task.held_out)

    def start(self, purpose: str) -> Dice:
        """Every evaluation throws the same dice. The global generators are seeded for reward functions."""
        key = (purpose, self.options.seed, self.step + 1 if purpose == "training" else 0)
        set_seed(seed_for(*key))
        self.task.rewards.state = TrainerState(self.step, self.options.steps)
        self.working, self.clock = True, time.perf_counter()
        seeds = seed_for(*key, ranks.rank()), seed_for(*key)
        return Dice(*(torch.Generator("cpu").manual_seed(seed) for seed in seeds))

    def log_step(self, metrics: dict[str, float], batch: Batch) -> None:
        self.working, step = False, self.step + 1
        if "signal_fraction" not in metrics:  # PPO gives its own, of the shaped scores
            differ = batch.scores_differ(*batch.earned(), self.options.samples_per_prompt)
            metrics["signal_fraction"] = differ.float().mean().item()
        metrics["seconds"] = time.perf_counter() - self.clock
        ranks.on_first(lambda: self.journal.log_step(step, metrics))
        self.step = step
        self.mark()
        if step in (1, 4, 16) or self.is_due(50):
            rows = credit_rows(batch, self.algorithm.optimizers["actor"].model, self.task.chat)
            ranks.on_first(lambda: append_log(self.folder / "credit.jsonl", step, rows))
            self.mark()

    def log_evaluation(self, metrics: dict[str, float], batch: Batch) -> None:
        def write() -> None:
            rows = [*(row for row in read_log(self.folder / "eval.jsonl") if row["step"] > 0), metrics]
            if self.step > 0 and max(rows, key=lambda row: row.get("reward", -math.inf)) is metrics:
                save_policy(self.folder / "best", self.algorithm.optimizers["actor"], self.task, self.base)
            append_log(self.folder / "samples.jsonl", self.step, [each.row() for each in batch.episodes])
            append_log(self.folder / "eval.jsonl", self.step, [metrics])
            self.journal.track("eval", self.step, metrics)

        self.working = False
        ranks.on_first(write)
        self.evaluated = self.step
        self.mark()

    def save_if_due(self) -> None:
        """Also keeps the report current, and stops if a signal has asked for that."""
        every, is_last = self.options.save_every, self.step == self.options.steps
        is_due = (time.perf_counter() > self.next_save or is_last) if every is None else self.is_due(every)
        if ranks.rank() == 0 and is_due and self.step > self.saved:
            self.save()
        elif ranks.rank() == 0:
            self.journal.draw()
        if (number := max(ranks.gather(self.signals.received))) and not is_last:
            raise Stopped(number)

    def save(self) -> None:
        assert self.progress
        began = time.perf_counter()
        for name in LOGS:
            flush_to_disk(self.folder / name)
        save_checkpoint(self.folder / "checkpoint.pt", self.algorithm.optimizers, self.progress)
        self.saved = self.progress["step"]
        self.journal.draw(everything=self.saved < self.options.steps)  # `finish` draws the last
        self.next_save = time.perf_counter() + max(SAVE_SECONDS, 20 * (time.perf_counter() - began))

    def finish(self) -> Result:
        def write() -> None:
            save_policy(path, self.algorithm.optimizers["actor"], self.task, self.base)
            self.journal.draw(everything=True)
            self.journal.bar.close()
            show_before_and_after(self.folder, "held-out" if self.task.is_held_out else "training")
            say(f"\nThe model is in {path}. Open {self.folder / 'report.html'} to see how it learned.")

        path = self.folder / "model"
        ranks.on_first(write)
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        metrics = list(read_log(self.folder / "metrics.jsonl"))
        return Result(model, self.task.chat.tokenizer, self.folder, metrics)
