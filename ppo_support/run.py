"""A run's folder, and all that happens between two steps: logs, evaluation, checkpoints and signals."""

import json
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from tqdm import tqdm
from transformers import set_seed

from ppo_support import ranks
from ppo_support.errors import RewardError, UserError
from ppo_support.models import Models, save_policy
from ppo_support.options import Options
from ppo_support.precision import choose_device
from ppo_support.report import Tracker, plot_curves, read_log, say, show_before_and_after
from ppo_support.storage import flush_to_disk, load_checkpoint, remove, replacing, save_checkpoint
from ppo_support.task import Task, seed_for

LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl")


class Run:
    """Every process runs this, and the first one writes."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.step = 0  # the last finished step
        self.evaluated = -1  # the last evaluated step
        self.signal = 0
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        ranks.start(choose_device(self.options.device))
        self.options.out = ranks.gather(self.options.out)[0]  # the default name holds each process's clock
        self.folder = Path(self.options.out)
        if not self.options.resume:
            ranks.on_first(self.claim_folder)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.cleanup:
            if isinstance(error, RewardError) and self.step > 0:
                ranks.on_first(self.save)
                say(f"Step {self.step} is saved. {self.how_to_resume()}")
            elif (
                isinstance(error, Exception)
                and self.step == 0
                and not self.options.resume
                and ranks.rank() == 0
            ):
                for name in ("config.json", "tensorboard", *LOGS):  # so that the mended command can run
                    remove(self.folder / name)
                if not any(self.folder.iterdir()):
                    self.folder.rmdir()
        ranks.stop()

    def claim_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != ".config.json.partial" for path in self.folder.iterdir()):
            raise UserError(f"{self.folder} is not empty: choose another --out, or continue it with --resume")
        self.write_config()

    def write_config(self) -> None:
        versions = {name: version(name) for name in ("torch", "transformers", "peft")}
        with replacing(self.folder / "config.json") as partial:
            partial.write_text(json.dumps(asdict(self.options) | {"versions": versions}, indent=2) + "\n")

    def steps(
        self, task: Task, models: Models, algorithm: Any, evaluate: Callable
    ) -> Iterator[tuple[int, torch.Generator]]:
        """Yields each step that is left, with its generator for sampling. The caller then calls `log`."""
        options, self.task, self.models, self.algorithm = self.options, task, models, algorithm
        self.restore()
        say(
            f"Training {options.model} on {task.device} in {str(task.dtype)[6:]}. The run is in {self.folder}"
        )
        if options.eval_every and not task.held_out:
            say("A single prompt leaves none to hold out: give --eval-prompts for evaluations.")
        for number in (signal.SIGINT, signal.SIGTERM):
            self.cleanup.callback(signal.signal, number, signal.signal(number, self.request_stop))
        self.bar = tqdm(total=options.steps, initial=self.step, unit="step", disable=ranks.rank() > 0)
        self.cleanup.enter_context(self.bar)

        saved = self.step
        while True:
            if self.is_due(options.eval_every) and self.step > self.evaluated and task.held_out:
                self.record_evaluation(*evaluate(self.seed("evaluation", 0)))
            stop_signal = max(ranks.gather(self.signal))
            if (stop_signal or self.is_due(options.save_every)) and self.step > saved:
                ranks.on_first(self.save)
            if self.step == options.steps:
                break
            if stop_signal:
                say(f"Stopped after step {self.step}. {self.how_to_resume()}")
                raise SystemExit(128 + stop_signal)
            self.started = time.perf_counter()
            yield self.step + 1, self.seed("training", self.step + 1)

        self.bar.close()
        ranks.on_first(self.finish)

    def is_due(self, every: int) -> bool:
        return every > 0 and (self.step % every == 0 or self.step == self.options.steps)

    def seed(self, purpose: str, step: int) -> torch.Generator:
        """The global generators agree across processes, for minibatches. Sampling differs in each."""
        set_seed(seed_for(purpose, self.options.seed, step))
        return torch.Generator("cpu").manual_seed(seed_for(purpose, self.options.seed, step, ranks.rank()))

    def request_stop(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        os.write(2, b"\nStopping after this step. Ctrl-C again leaves at once.\n")

    def how_to_resume(self) -> str:
        return f"To continue: --resume --out {shlex.quote(str(self.folder))}"

    def log(self, metrics: dict[str, float]) -> None:
        self.step += 1
        metrics = metrics | {"seconds": time.perf_counter() - self.started}
        if ranks.rank() == 0:
            self.append("metrics.jsonl", [metrics])
            self.tracker.log("train", self.step, metrics)
        self.bar.set_postfix_str(f"reward {metrics['reward']:+.2f}, KL {metrics['kl']:.2f}", refresh=False)
        self.bar.update()

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": self.step} | row) + "\n" for row in rows)

    def record_evaluation(self, episodes: list[Any], metrics: dict[str, float]) -> None:
        def write() -> None:
            earlier = [row["reward"] for row in read_log(self.folder / "eval.jsonl") if row["step"] > 0]
            if self.step > 0 and all(metrics["reward"] > reward for reward in earlier):
                self.save_policy("best", "best-adapter")
            samples = [
                {"prompt": e.prompt.content, "response": e.response, "score": e.score, "finished": e.finished}
                for e in episodes
            ]
            self.append("samples.jsonl", samples)
            self.append("eval.jsonl", [metrics])
            self.tracker.log("eval", self.step, metrics)

        ranks.on_first(write)
        self.evaluated = self.step

    def save_policy(self, name: str, adapter_name: str) -> None:
        save_policy(self.folder / name, self.folder / adapter_name, self.models, self.task)

    def save(self) -> None:
        for name in LOGS:
            flush_to_disk(self.folder / name)
        sizes = {name: (self.folder / name).stat().st_size for name in LOGS}
        progress = {
            "step": self.step,
            "evaluated": self.evaluated,
            "log_sizes": sizes,
            "prompts": self.prompts,
        }
        save_checkpoint(self.folder / "checkpoint.pt", self.algorithm, progress)
        plot_curves(self.folder)

    def restore(self) -> None:
        """Loads the checkpoint, if there is one, and cuts the logs back to it."""
        self.prompts, sizes = self.task.fingerprint(), dict.fromkeys(LOGS, 0)
        if (checkpoint := self.folder / "checkpoint.pt").exists():
            progress = load_checkpoint(checkpoint, self.algorithm)
            if progress["prompts"] != self.prompts:
                raise UserError("the --prompts or --eval-prompts have changed since this run started")
            if progress["step"] > self.options.steps:
                raise UserError(f"--steps {self.options.steps} is below the run's step {progress['step']}")
            self.step, self.evaluated, sizes = progress["step"], progress["evaluated"], progress["log_sizes"]
        if (self.folder / "model").exists() and self.step == 0:
            raise UserError(
                f"{self.folder} finished without a checkpoint: start a new run with its model/ as --model"
            )

        def rewind() -> None:
            self.tracker = Tracker(self.options, self.step + 1 if self.step else 0)
            self.cleanup.callback(self.tracker.close)
            self.write_config()
            for name, size in sizes.items():
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(size, file.tell()))

        ranks.on_first(rewind)

    def finish(self) -> None:
        plot_curves(self.folder)
        self.save_policy("model", "adapter")
        show_before_and_after(self.folder)
        say(f"\nThe model is in {self.folder / 'model'}, and its curves in {self.folder / 'curves.png'}")
