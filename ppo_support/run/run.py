"""All that happens between two steps: logs, checkpoints, stops and resuming. The first process writes."""

import math
import shlex
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, set_seed

from ppo_support.errors import Stopped, UserError, say
from ppo_support.options import Options, flag
from ppo_support.run.arguments import RATES, read_config
from ppo_support.run.checkpoints import Progress, load_learners, read_checkpoint, save_checkpoint
from ppo_support.run.folder import LOGS, check_room, claimed, save_policy, write_config
from ppo_support.run.report import credit_rows, write_report
from ppo_support.run.signals import Signals
from ppo_support.run.storage import append_log, flush_to_disk, read_log
from ppo_support.run.watching import Tracker, plot_curves, reasons_not_to_learn, show_before_and_after
from ppo_support.text.episodes import Episode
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
            self.started = datetime.fromisoformat(
                ranks.gather(self.before.get("started", str(datetime.now())))[0]
            )
            self.config = asdict(options) | {"out": str(self.folder), "started": str(self.started)}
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
                    say(
                        f"Step {self.saved} is saved. To continue: --resume --out {shlex.quote(str(self.folder))}"
                    )
        except Exception as second:
            say(f"The run could not be saved: {second}")
        finally:
            self.cleanup.__exit__(kind, error, traceback)

    def begin(self, algorithm: Algorithm, task: Task, hardware: Hardware, base: Any) -> None:
        """Loads the checkpoint, if there is one. Nothing is touched until all checks have passed."""
        options, self.algorithm, self.task, self.base = self.options, algorithm, task, base
        self.identity = task.identity | {"the algorithm": self.algorithm_name}
        sizes, notes = self.restore() if (self.folder / "checkpoint.pt").exists() else ({}, [])
        if (self.folder / "model").exists() and self.step == 0:
            raise UserError(
                f"{self.folder} finished without a checkpoint: start a new run with its model/ as --model"
            )
        say(
            f"Training {options.model} on {hardware.device} in {str(hardware.dtype)[6:]}. The run is in {self.folder}"
        )
        if options.eval_every and not task.held_out:
            notes.append("There is no prompt to hold out: give --eval-prompts for evaluations.")
        elif options.eval_every and not task.is_held_out:
            notes.append("Every prompt is also in --eval-prompts, so the evaluations are not held out.")
        self.cleanup.enter_context(self.signals)
        self.notes = {row["note"] for row in read_log(self.folder / "notes.jsonl")}
        self.next_save, self.next_report = time.perf_counter() + SAVE_SECONDS, 0.0

        def rewind() -> None:
            check_room(self.folder, algorithm.optimizers, options.save_every != 0, options.eval_every > 0)
            self.tracker = Tracker(
                options.report_to, self.folder, self.config, self.step + 1 if self.step else 0
            )
            self.cleanup.callback(self.tracker.close)
            for name in LOGS:
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(sizes.get(name, 0), file.tell()))
            self.mark()
            if self.step and (notes or "algorithm" not in self.before):  # so that it agrees with config.json
                self.save()
            write_config(self.folder, self.config)

        ranks.on_first(rewind)
        self.metrics = list(read_log(self.folder / "metrics.jsonl"))
        self.note([note for note in task.notes if note not in self.notes] + notes)
        self.mark()
        self.bar = tqdm(total=options.steps, initial=self.step, unit="step", disable=ranks.rank() > 0)
        self.cleanup.enter_context(self.bar)

    def restore(self) -> tuple[dict[str, int], list[str]]:
        """The logs' sizes at the checkpoint, and what is different now."""
        options, before = self.options, self.before
        learners, progress = read_checkpoint(self.folder / "checkpoint.pt", before)
        changed = [name for name, was in progress["identity"].items() if self.identity[name] != was]
        if "--model" not in progress["identity"]:  # format 1 knows these only by their paths
            paths = {"model": [options.model], "reward": options.reward, "reward_base": [options.reward_base]}
            changed += [flag(name) for name, now in paths.items() if before[name] not in (now, *now[:1])]
        if refused := [name for name in changed if name != "code"]:
            raise UserError(
                f"since this run started, these have changed: {', '.join(refused)}. Start a new run."
            )
        if progress["step"] > options.steps:
            raise UserError(f"--steps {options.steps} is below the run's step {progress['step']}")
        load_learners(learners, self.algorithm.optimizers)
        self.algorithm.state, self.evaluated = progress["state"], progress["evaluated"]
        self.step = self.saved = progress["step"]
        if options.kl_coef != before["kl_coef"]:
            self.algorithm.state["kl_coef"] = options.first_kl_coef
        rates = [name for name in RATES if self.config[name] != before[name]]
        notes = [
            f"{flag(name)} changes from {before[name]} to {self.config[name]}.".replace("None", "its default")
            for name in rates
        ]
        return progress["log_sizes"], notes + ["The reward's code has been edited."] * ("code" in changed)

    def mark(self) -> None:
        """Weights, state and logs agree at this moment."""
        sizes = {name: (self.folder / name).stat().st_size for name in LOGS}
        state, updates = dict(self.algorithm.state), self.count_updates()
        self.progress = Progress(
            step=self.step, evaluated=self.evaluated, log_sizes=sizes, state=state, identity=self.identity
        )
        self.updates_at_mark = updates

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
        metrics = metrics | {
            "signal_fraction": batch.scores_differ(self.options.samples_per_prompt).float().mean().item()
        }
        metrics["seconds"] = time.perf_counter() - self.clock
        if ranks.rank() == 0:
            append_log(self.folder / "metrics.jsonl", step, [metrics])
            self.tracker.log("train", step, metrics)
        self.step = step
        self.mark()
        self.metrics.append({"step": step} | metrics)
        if step in (1, 4, 16) or self.is_due(50):
            rows = credit_rows(batch, self.algorithm.optimizers["actor"].model, self.task.chat)
            ranks.on_first(lambda: append_log(self.folder / "credit.jsonl", step, rows))
            self.mark()
        self.note([reason for reason in reasons_not_to_learn(self.metrics) if reason not in self.notes])
        with suppress(OSError):  # the terminal may have gone
            self.bar.set_postfix_str(
                f"reward {metrics.get('reward', math.nan):+.2f}, KL {metrics['kl']:.2f}", refresh=False
            )
            self.bar.update()

    def log_evaluation(self, episodes: list[Episode], metrics: dict[str, float]) -> None:
        def write() -> None:
            earlier = [
                row.get("reward", -math.inf) for row in read_log(self.folder / "eval.jsonl") if row["step"]
            ]
            if self.step > 0 and all(metrics.get("reward", -math.inf) > reward for reward in earlier):
                self.save_policy("best", "best-adapter")
            append_log(self.folder / "samples.jsonl", self.step, [episode.row() for episode in episodes])
            append_log(self.folder / "eval.jsonl", self.step, [metrics])
            self.tracker.log("eval", self.step, metrics)

        self.working = False
        ranks.on_first(write)
        self.evaluated = self.step
        self.mark()

    def note(self, notes: list[str]) -> None:
        self.notes.update(notes)
        for note in notes if ranks.rank() == 0 else []:
            say(note)
            append_log(self.folder / "notes.jsonl", self.step, [{"note": note}])

    def save_if_due(self) -> None:
        """Also keeps the report current, and stops if a signal has asked for that."""
        every, now, is_last = self.options.save_every, time.perf_counter(), self.step == self.options.steps
        is_due = (now > self.next_save or is_last) if every is None else self.is_due(every)
        if ranks.rank() == 0 and is_due and self.step > self.saved:
            self.save()
        elif ranks.rank() == 0 and now > self.next_report:
            write_report([self.folder], self.folder / "report.html")
            self.next_report = now + 100 * (time.perf_counter() - now) * (self.step > 0)  # 1% of the time
        if (number := max(ranks.gather(self.signals.received))) and not is_last:
            raise Stopped(number)

    def save(self) -> None:
        assert self.progress
        began = time.perf_counter()
        for name in LOGS:
            flush_to_disk(self.folder / name)
        save_checkpoint(self.folder / "checkpoint.pt", self.algorithm.optimizers, self.progress)
        self.saved = self.progress["step"]
        if self.saved < self.options.steps:  # `finish` draws the last
            self.draw()
        self.next_save = time.perf_counter() + max(SAVE_SECONDS, 20 * (time.perf_counter() - began))

    def draw(self) -> None:
        plot_curves(self.folder)
        write_report([self.folder], self.folder / "report.html")

    def save_policy(self, name: str, adapter: str) -> None:
        optimizer, tokenizer = self.algorithm.optimizers["actor"], self.task.chat.tokenizer
        save_policy(
            self.folder / name,
            self.folder / adapter,
            optimizer,
            tokenizer,
            self.base,
            self.identity["--model"],
        )

    def finish(self) -> Result:
        def write() -> None:
            self.save_policy("model", "adapter")
            self.draw()
            show_before_and_after(self.folder, "held-out" if self.task.is_held_out else "training")

        with suppress(OSError):
            self.bar.close()
        ranks.on_first(write)
        say(
            f"\nThe model is in {self.folder / 'model'}. Open {self.folder / 'report.html'} to see how it learned."
        )
        model = AutoModelForCausalLM.from_pretrained(self.folder / "model", dtype=torch.float32)
        return Result(
            model, self.task.chat.tokenizer, self.folder, list(read_log(self.folder / "metrics.jsonl"))
        )
