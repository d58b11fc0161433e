"""report.html: one page, with no script and no request, built from the logs of one run or several."""

import functools
import itertools
import math
import shlex
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ppo_support.own import text
from ppo_support.run.arguments import OBJECT, read_config
from ppo_support.run.storage import read_log, replacing
from ppo_support.text.chat import Chat
from ppo_support.training.batches import Batch

Row = dict[str, Any]
CURVES = {  # curves.png has the first six
    "reward": ("reward", "Rises, and the held-out dots rise with it."),
    "kl": ("KL (nats a response)", "Grows slowly and levels off. A steep climb often means a hacked reward."),
    "entropy": ("entropy (nats a token)", "Falls gently. At 0 nothing new is tried; a jump is a crash."),
    "response_tokens": ("tokens a response", "Stays clear of the cap, unless the reward asks for length."),
    "value_loss": ("value loss", "Stays level or falls."),
    "clip_fraction": ("share clipped", "0 with one update a step; otherwise below about 0.3."),
    "explained_variance": ("explained variance", "Rises as the critic learns how responses will end."),
    "signal_fraction": ("share with a signal", "Above 0 while there is something to learn."),
    "lr": ("learning rate", "Falls with the entropy, unless you have set it."),
}
POINTS, CREDIT_STEPS, TOKENS = 200, 6, 400  # the most that a curve, the page and a response show


def credit_rows(batch: Batch, actor: Callable, chat: Chat) -> list[Row]:
    """The batch's best and worst response, with the update's numbers for each token and what it changed."""
    ranked = sorted((e for e in batch.episodes if e.score is not None), key=lambda e: e.score or 0)
    if not (shown := ranked[-1:] + ranked[:-1][:1]):
        return []
    rows = []
    for episode, after in zip(shown, Batch.of(shown, batch.hardware).infer(actor).tolist(), strict=True):
        credit = dict(episode.credit)
        pairs = zip(after, credit.pop("log_prob", []), strict=False)
        credit["change"] = [math.exp(new) - math.exp(old) for new, old in pairs]
        rows.append(episode.row() | {"tokens": chat.pieces(episode.response_ids), "credit": credit})
    return rows


def by_step(path: Path) -> Iterator[list[Row]]:
    return (list(rows) for _, rows in itertools.groupby(read_log(path), lambda row: row["step"]))


def first_and_last(path: Path) -> tuple[list[Row], list[Row]]:
    first = next(steps := by_step(path), [])
    return first, (deque(steps, maxlen=1) or [first])[0]


def spaced(items: Sequence[Any], most: int) -> list[Any]:
    return [items[i] for i in sorted({n * (len(items) - 1) // (most - 1) for n in range(most)}) if items]


def chart(title: str, hint: str, x: str, y: str, logs: list[list[list[Row]]]) -> Row | None:
    """For each run a line of means and its held-out dots, in a box of 100 by 100."""

    def points(rows: list[Row]) -> np.ndarray:
        pairs = np.array([(row[x], row[y]) for row in rows if x in row and y in row], float).reshape(-1, 2)
        pairs = pairs[np.isfinite(pairs).all(1)]
        return np.array([p.mean(0) for p in np.array_split(pairs, POINTS)]) if len(pairs) > POINTS else pairs

    series = [list(map(points, log)) for log in logs]
    if not len(everything := np.concatenate([line for run in series for line in run])):
        return None
    low, high = everything.min(0), everything.max(0)
    scale, flat = 100 / np.where(high > low, high - low, 1), 50 * (high == low)
    runs = [
        [[f"{a:.1f},{100 - b:.1f}" for a, b in (line - low) * scale + flat] for line in run] for run in series
    ]
    return {"title": title, "hint": hint, "x": x, "low": low, "high": high, "runs": runs}


def repeating_command(path: Path, config: Row) -> str:
    if handed := [f"{name}=..." for name, value in config.items() if OBJECT in str(value)]:
        return f"ppo_demo.train(config={str(path)!r}, {', '.join(handed)})"
    name = config.get("algorithm", "PPO").lower()
    return (
        f"python {'ppo_demo' if name == 'ppo' else f'examples/{name}'}.py --config {shlex.quote(str(path))}"
    )


def read_run(folder: Path) -> Row:
    config, credit = read_config(folder / "config.json"), list(by_step(folder / "credit.jsonl"))
    logs = [list(read_log(folder / name)) for name in ("metrics.jsonl", "eval.jsonl")]
    elapsed = [0, *itertools.accumulate(row["seconds"] for row in logs[0])]
    for row in logs[0] + logs[1]:
        row["seconds"] = elapsed[min(row["step"], len(elapsed) - 1)]
    before, after = first_and_last(folder / "samples.jsonl")
    recent = after if after is not before else sum(credit[-3:], []) or after
    ranked = sorted((row for row in recent if row["score"] is not None), key=lambda row: -row["score"])
    return {
        "name": str(folder),
        "config": config,
        "logs": logs,
        "notes": list(read_log(folder / "notes.jsonl"))[-50:],
        "pairs": spaced(list(zip(before, after, strict=False)), 128),
        "credit": spaced(credit, CREDIT_STEPS),
        "extremes": {"Best": ranked[:3], "Worst": ranked[3:][::-1][:3]},
        "command": repeating_command(folder.resolve() / "config.json", config),
    }


def shown(content: Any, most: int = 600) -> str:
    whole = text.plain_text(text.as_messages(content))
    return whole if len(whole) <= most else f"{whole[: most // 2]} […] {whole[-most // 2 :]}"


@functools.cache
def template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(shown=shown, number=lambda value: "none" if value is None else f"{value:.3g}")
    return environment.get_template("report.html")


def write_report(folders: list[Path], out: Path) -> None:
    runs = list(map(read_run, folders))
    logs = [run["logs"] for run in runs]
    parts = sorted({key for log in logs for row in log[0][-20:] for key in row if key.startswith("reward/")})
    charts = [chart(title, hint, "step", key, logs) for key, (title, hint) in CURVES.items()]
    charts[1:1] = [chart(key, "One reward, before its weight.", "step", key, logs) for key in parts]
    if len(runs) > 1:
        charts[1:1] = [
            chart("reward", "Higher and to the left is better.", x, "reward", logs) for x in ("seconds", "kl")
        ]
    names = {name for run in runs for name in run["config"]} - {"versions", "started", "out", "resume"}
    differing = [name for name in sorted(names) if len({str(run["config"].get(name)) for run in runs}) > 1]
    page = template().render(runs=runs, charts=filter(None, charts), differing=differing, most_tokens=TOKENS)
    with replacing(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
