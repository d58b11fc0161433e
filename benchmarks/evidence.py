"""The pictures in the README and docs/evidence.md, with their figures.

python -m benchmarks.evidence {demo,optimum,kl,trl} [FOLDER]

Runs are kept in FOLDER (runs/evidence), and a finished one is not repeated.
"""

import json
import sys
from collections import Counter
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks import optimum
from benchmarks.measure import in_new_process, quiet
from benchmarks.trl_ppo import run_trl
from benchmarks.workloads import GPT2, TOPICS
from ppo_demo import train
from ppo_support.options import Options
from ppo_support.run.arguments import resolve_options
from ppo_support.run.storage import read_log
from ppo_support.text import optimist

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def new_figure(*panels: tuple[str, str]) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(6, 3.6 * len(panels)), 3), layout="constrained")
    for axes, (x, y) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def options_for(folder: Path, **settings: Any) -> Options:
    return resolve_options(Options, settings | {"out": folder})[0]


def run(options: Options) -> None:
    train(**asdict(options))


def finished_run(options: Options) -> list[dict[str, Any]]:
    if not Path(options.out, "model").exists():
        in_new_process(run, options)
    return list(read_log(Path(options.out, "metrics.jsonl")))[: options.steps]


def column(rows: list[dict[str, Any]], key: str, window: int = 1) -> list[float]:
    return [mean(row[key] for row in rows[max(0, i + 1 - window) : i + 1]) for i in range(len(rows))]


def describe_held_out(folder: Path, step: int) -> None:
    result = next(row for row in read_log(folder / "eval.jsonl") if row["step"] == step)
    rows = [row for row in read_log(folder / "samples.jsonl") if row["step"] == step]
    texts, sentiment = [row["response"] for row in rows], f"reward/{Path(optimist.SENTIMENT).name}"
    result["positive"] = mean(row.get(sentiment, row["score"]) > 0 for row in rows)
    opening, count = Counter(" ".join(text.split()[:2]) for text in texts).most_common(1)[0]
    print(folder.name, {key: round(value, 3) for key, value in result.items()})
    print(f"  {len(set(texts))} of {len(texts)} differ; {count} open with {opening!r}; such as {texts[:3]}")


def demo(folder: Path) -> Figure:
    figure, axes = new_figure(
        ("step", "reward"), ("step", "share positive and on topic"), ("step", "KL (nats a response)")
    )
    for seed in range(3):
        rows = finished_run(options := options_for(folder / f"seed{seed}", seed=seed))
        for panel, key in zip(axes, ("reward", "positive_fraction", "kl"), strict=True):
            panel.plot(column(rows, "step"), column(rows, key), label=f"seed {seed}")
        for step in (0, options.steps):
            describe_held_out(Path(options.out), step)
    return figure


def known_optimum(folder: Path) -> Figure:
    figure, (axes,) = new_figure(("step", "total variation from the optimum"))
    for label, kl_coef in {"PPO": optimum.BETA, "with half the KL penalty": optimum.BETA / 2}.items():
        distances = optimum.train(kl_coef=kl_coef)[1]
        axes.semilogy(distances, label=label)
        print(f"{label}: {distances[0]:.3f} -> {distances[-1]:.3f}")
    return figure


def gpt2_options(folder: Path, kl_coef: float) -> Options:
    """Short continuations, with TRL's form of PPO. It has one rate for both models."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "openings.txt").write_text("\n".join(f"{topic.capitalize()} is" for topic in TOPICS))
    work = {"model": GPT2, "prompts": folder / "openings.txt", "steps": 24, "max_new_tokens": 10}
    rates = {"epochs": 1, "lr": 6e-5, "critic_lr": 6e-5, "kl_coef": kl_coef, "save_every": 0}
    classic = {
        "normalize": "advantages",
        "samples_per_prompt": 1,
        "critic_layers": "all",
        "minibatches": 2,
        "lam": 0.95,
    }
    return options_for(folder / f"kl{kl_coef}", **work, **rates, **classic)


def kl_sweep(folder: Path) -> Figure:
    figure, (axes,) = new_figure(("KL (nats a response)", "reward, mean of 4 steps"))
    for kl_coef in (0.0, 0.3, 1.0, 3.0):
        rows = finished_run(options := gpt2_options(folder, kl_coef))
        axes.plot(column(rows, "kl", 4), column(rows, "reward", 4), ".-", label=f"--kl-coef {kl_coef}")
        describe_held_out(Path(options.out), options.steps)
    return figure


def against_trl(folder: Path) -> Figure:
    options, saved = gpt2_options(folder, 0.3), folder / "trl.json"
    if not saved.exists():
        theirs = gpt2_options(folder, 0.3)
        theirs.out = str(folder / "trl")
        saved.write_text(json.dumps(in_new_process(run_trl, theirs, [16] * options.steps)))
    figure, axes = new_figure(
        ("step", "reward, mean of 4 steps"), ("KL (nats a response)", ""), ("seconds", "")
    )
    for label, rows in {
        "Plain PPO": finished_run(options),
        "TRL 1.12": json.loads(saved.read_text()),
    }.items():
        steps, seconds = range(1, len(rows) + 1), list(accumulate(column(rows, "seconds")))
        reward, kl = column(rows, "reward", 4), column(rows, "kl", 4)
        for panel, x in zip(axes, (steps, kl, seconds), strict=True):
            panel.plot(x, reward, ".-", label=label)
        print(f"{label}: reward {reward[-1]:.2f} at KL {kl[-1]:.1f}, after {seconds[-1]:.0f} s")
    return figure


def main(name: str, folder: str = "runs/evidence") -> None:
    quiet()
    figure = {"demo": demo, "optimum": known_optimum, "kl": kl_sweep, "trl": against_trl}[name](Path(folder))
    figure.axes[0].legend(frameon=False, loc="lower right" if name == "kl" else "best")
    IMAGES.mkdir(parents=True, exist_ok=True)
    figure.savefig(IMAGES / f"{name}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
