"""What people watch: messages, responses before and after, the curves, TensorBoard and W&B."""

import gc
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ppo_support import ranks
from ppo_support.errors import explained, printable, require
from ppo_support.options import Options
from reward import as_messages

CURVES = {
    "reward": "reward",
    "kl": "KL (nats a response)",
    "entropy": "entropy (nats a token)",
    "response_tokens": "tokens a response",
    "value_loss": "value loss",
    "clip_fraction": "share clipped",
}


def say(text: str) -> None:
    if ranks.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def show_before_and_after(folder: Path, shown: int = 6) -> None:
    if not (results := list(read_log(folder / "eval.jsonl"))):
        return
    ends = {"before": results[0], "after": results[-1]}
    samples = {
        name: [row for row in read_log(folder / "samples.jsonl") if row["step"] == result["step"]]
        for name, result in ends.items()
    }
    count = len(samples["after"])
    for i in sorted({n * (count - 1) // (shown - 1) for n in range(shown)}):
        say(f"\n{as_messages(samples['after'][i]['prompt'])[-1]['content'][-300:]}")
        for name, rows in samples.items():
            say(f"  {name:6} {rows[i]['score']:+5.1f}  {' '.join(rows[i]['response'].split())[:300]}")
    say(f"\nOn {count} held-out prompts:")
    for name, result in ends.items():
        shares = f"{result['positive_fraction']:.0%} above 0, {result['finished_fraction']:.0%} finished"
        say(f"  {name:6} reward {result['reward']:+.2f}, {shares}, KL {result['kl']:.1f}")


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 6), layout="constrained")
    logs = {"training": ("metrics.jsonl", ".-"), "held out": ("eval.jsonl", "o")}
    for axes, (key, title) in zip(figure.subplots(2, 3).flat, CURVES.items(), strict=True):
        for label, (name, style) in logs.items():
            if points := [(row["step"], row[key]) for row in read_log(folder / name) if key in row]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=title, xlabel="step", visible=bool(axes.lines))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.axes[0].legend()
    figure.savefig(folder / "curves.png")
    del figure, axes
    gc.collect()  # a figure is full of cycles, and holds 20 MB that would pile up with each checkpoint


class Tracker:
    """--report-to"""

    def __init__(self, options: Options, first_step: int) -> None:
        self.board = self.wandb = None
        if options.report_to == "tensorboard":
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = writer(Path(options.out, "tensorboard"), purge_step=first_step)
        if options.report_to == "wandb":
            with explained("cannot start Weights & Biases"):
                name = Path(options.out).name
                self.wandb = require("wandb").init(
                    dir=options.out, name=name, group=name, config=asdict(options)
                )

    def log(self, prefix: str, step: int, metrics: dict[str, float]) -> None:
        named = {f"{prefix}/{name}": value for name, value in metrics.items()}
        for name, value in named.items() if self.board else ():
            self.board.add_scalar(name, value, step)  # type: ignore[union-attr]
        if self.wandb:
            self.wandb.log(named, step=step)

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
