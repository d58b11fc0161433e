"""Where a run's figures and notes go: its logs, the terminal, its pictures and a tracker."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ppo_support.errors import explained, require, say
from ppo_support.run.report import write_report
from ppo_support.run.storage import append_log, read_log
from ppo_support.run.watching import plot_curves, reasons_not_to_learn


class Journal:
    """Only the first process has one."""

    def __init__(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self.folder, self.next_report = folder, 0.0
        self.metrics = list(read_log(folder / "metrics.jsonl"))
        self.said = {row["note"] for row in read_log(folder / "notes.jsonl")}
        self.board: Any = None
        self.wandb: Any = None
        if config["report_to"] == "tensorboard":
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = writer(folder / "tensorboard", purge_step=step and step + 1)
        if config["report_to"] == "wandb":
            with explained("cannot start Weights & Biases"):
                name = folder.name
                self.wandb = require("wandb").init(dir=folder, name=name, group=name, config=config)
        self.bar = tqdm(total=config["steps"], initial=step, unit="step")

    def note(self, step: int, notes: list[str], again: bool = False) -> None:
        for note in (note for note in notes if again or note not in self.said):
            say(note)
            self.said.add(note)
            append_log(self.folder / "notes.jsonl", step, [{"note": note}])

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        append_log(self.folder / "metrics.jsonl", step, [metrics])
        self.track("train", step, metrics)
        self.metrics.append(metrics)
        self.note(step, reasons_not_to_learn(self.metrics))
        with suppress(OSError):  # the terminal may have gone
            reward = metrics.get("reward", math.nan)
            self.bar.set_postfix_str(f"reward {reward:+.2f}, KL {metrics['kl']:.2f}", refresh=False)
            self.bar.update()

    def track(self, prefix: str, step: int, metrics: dict[str, float]) -> None:
        named = {f"{prefix}/{name}": value for name, value in metrics.items()}
        for name, value in named.items() if self.board else ():
            self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(named, step=step)

    def draw(self, everything: bool = False) -> None:
        """Otherwise only the report, as often as 1% of the time allows."""
        if everything:
            plot_curves(self.folder)
        if (now := time.perf_counter()) > self.next_report or everything:
            write_report([self.folder], self.folder / "report.html")
            self.next_report = now + 100 * (time.perf_counter() - now) * bool(self.metrics)

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
