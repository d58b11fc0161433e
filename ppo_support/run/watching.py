"""What people watch while a run goes on: warnings, responses before and after, and curves.png."""

import gc
from pathlib import Path

from ppo_support.errors import say
from ppo_support.own import text
from ppo_support.run.report import CURVES, first_and_last
from ppo_support.run.storage import read_log
from ppo_support.text.episodes import average


def reasons_not_to_learn(metrics: list[dict[str, float]], patience: int = 3) -> list[str]:
    if len(metrics) < patience:
        return []
    recent = average(metrics[-patience:])
    reasons = {
        "Every score is equal among a prompt's responses, so there is nothing to learn. Check the reward on "
        "samples.jsonl and any --score-clip, or give partial credit, easier prompts or more "
        "--samples-per-prompt.": not any(row.get("signal_fraction", 1) for row in metrics),
        "Nearly every response hits the length cap, so the reward sees cut text. Unless you mean that, "
        "raise --max-new-tokens, or set --stop or --unfinished-penalty.": recent["finished_fraction"] < 0.05,
        "Entropy has collapsed: a prompt's responses hardly differ, so little more can be learned. If the "
        "reward is still low, start again with another --seed, or an --lr of a tenth of the first ones.": (
            recent["entropy"] < max(0.05, 0.1 * metrics[0]["entropy"])
        ),
    }
    return [reason for reason, holds in reasons.items() if holds]


def show_before_and_after(folder: Path, kind: str, shown: int = 6) -> None:
    if not (results := list(read_log(folder / "eval.jsonl"))):
        return
    pairs = list(zip(*first_and_last(folder / "samples.jsonl"), strict=False))
    for i in sorted({n * (len(pairs) - 1) // (shown - 1) for n in range(shown)}):
        say(f"\n{text.as_messages(pairs[i][0]['prompt'])[-1]['content'][-300:]}")
        for name, row in zip(("before", "after"), pairs[i], strict=True):
            score = " none" if row["score"] is None else f"{row['score']:+5.1f}"
            say(f"  {name:6} {score}  {' '.join(row['response'].split())[:300]}")
    say(f"\nOn {len(pairs)} {kind} prompts:")
    for name, result in (("before", results[0]), ("after", results[-1])):
        rewards = [f"{key} {value:+.2f}" for key, value in result.items() if key.split("/")[0] == "reward"]
        shares = (
            f"{result.get('positive_fraction', 0):.0%} above 0, {result['finished_fraction']:.0%} finished"
        )
        say(f"  {name:6} {', '.join([*rewards, shares])}, KL {result['kl']:.1f}")


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 6), layout="constrained")
    logs = {"training": ("metrics.jsonl", ".-"), "held out": ("eval.jsonl", "o")}
    for axes, (key, (title, _)) in zip(figure.subplots(2, 3).flat, CURVES.items(), strict=False):
        for label, (name, style) in logs.items():
            if points := [(row["step"], row[key]) for row in read_log(folder / name) if key in row]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=title, xlabel="step", visible=bool(axes.lines))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if figure.axes[0].lines:
        figure.axes[0].legend()
    figure.savefig(folder / "curves.png")
    del figure, axes
    gc.collect()  # a figure is full of cycles, and holds 20 MB that would pile up with each checkpoint
