"""report.html: one page, with no script and no request, built from the logs of one run or several."""

import functools
import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from ppo_support.own import text
from ppo_support.run.arguments import OBJECT, RECORDS, read_config
from ppo_support.run.storage import read_log, replacing
from ppo_support.text.chat import Chat
from ppo_support.training.batches import Batch

Row = dict[str, Any]
CURVES = {  # curves.png has the first six
    "reward": ("reward", "Rises, and the held-out dots rise with it."),
    "kl": ("KL (nats a response)", "Grows slowly and levels off. A steep climb often means a hacked reward."),
    "entropy": (
        "entropy (nats a token)",
        "Falls gently. Near 0 nothing new is tried; a jump means steps too large.",
    ),
    "response_tokens": ("tokens a response", "Stays clear of the cap, unless the reward asks for length."),
    "value_loss": ("value loss", "Stays level or falls."),
    "clip_fraction": ("share clipped", "0 with one update a step; otherwise below about 0.3."),
    "explained_variance": (
        "explained variance",
        "Rises above 0 once the critic can tell how a response will end.",
    ),
    "signal_fraction": ("share with a signal", "Above 0 while there is something to learn."),
    "lr": ("learning rate", "Level at first, then falls, unless you have set it."),
}
POINTS, CREDIT_STEPS, TOKENS = 200, 6, 400  # the most that a curve, the page and a response show


def credit_rows(batch: Batch, actor: Callable, chat: Chat) -> list[Row]:
    """The batch's best and worst response, with the update's numbers for each token and what it changed."""
    ranked = sorted(
        (episode for episode in batch.episodes if episode.score is not None), key=lambda e: e.score or 0
    )
    if not (shown := ranked[-1:] + ranked[:-1][:1]):
        return []
    rows = []
    for episode, after in zip(shown, Batch.of(shown, batch.hardware).infer(actor).tolist(), strict=True):
        credit = dict(episode.credit)
        credit["change"] = [
            math.exp(new) - math.exp(old) for new, old in zip(after, credit.pop("log_prob", []), strict=False)
        ]
        rows.append(episode.row() | {"tokens": chat.pieces(episode.response_ids), "credit": credit})
    return rows


def first_and_last(path: Path) -> tuple[list[Row], list[Row]]:
    """The rows of a log's first step and of its last."""
    first: list[Row] = []
    last: list[Row] = []
    for _, rows in itertools.groupby(read_log(path), lambda row: row["step"]):
        last = list(rows)
        first = first or last
    return first, last


def spaced(items: Sequence[Any], most: int) -> list[Any]:
    return [items[i] for i in sorted({n * (len(items) - 1) // (most - 1) for n in range(most)}) if items]


def chart(title: str, hint: str, x: str, y: str, logs: list[tuple[list[Row], list[Row]]]) -> Row | None:
    """For each run a line of means and its held-out dots, in a box of 100 by 100."""

    def points(rows: list[Row]) -> list[tuple[float, float]]:
        pairs = [
            (row[x], row[y]) for row in rows if math.isfinite(row.get(x, math.nan) + row.get(y, math.nan))
        ]
        size = len(pairs) // POINTS + 1
        return [tuple(map(fmean, zip(*pairs[i : i + size], strict=True))) for i in range(0, len(pairs), size)]  # type: ignore[misc]

    series = [[points(rows) for rows in log] for log in logs]
    if not (everything := [point for run in series for line in run for point in line]):
        return None
    (left, right), (low, high) = ((min(values), max(values)) for values in zip(*everything, strict=True))

    def placed(line: list[tuple[float, float]]) -> list[str]:
        return [
            f"{100 * (a - left) / (right - left or 1):.1f},{100 - 100 * (b - low) / (high - low or 1):.1f}"
            for a, b in line
        ]

    runs = [list(map(placed, run)) for run in series]
    return {
        "title": title,
        "hint": hint,
        "x": x,
        "left": left,
        "right": right,
        "low": low,
        "high": high,
        "runs": runs,
    }


def read_run(folder: Path) -> Row:
    config, metrics = read_config(folder / "config.json"), list(read_log(folder / "metrics.jsonl"))
    elapsed = dict(
        zip(
            (row["step"] for row in metrics),
            itertools.accumulate(row["seconds"] for row in metrics),
            strict=True,
        )
    )
    logs = [
        [row | {"seconds": elapsed.get(row["step"], 0)} for row in rows]
        for rows in (metrics, read_log(folder / "eval.jsonl"))
    ]
    credit = [
        list(rows)
        for _, rows in itertools.groupby(read_log(folder / "credit.jsonl"), lambda row: row["step"])
    ]
    before, after = first_and_last(folder / "samples.jsonl")
    recent = (
        after if after and after is not before else [row for rows in credit[-3:] for row in rows] or after
    )
    ranked = sorted((row for row in recent if row["score"] is not None), key=lambda row: -row["score"])
    script = (
        "ppo_demo.py"
        if (algorithm := config.get("algorithm", "PPO")) == "PPO"
        else f"examples/{algorithm.lower()}.py"
    )
    handed = [
        name for name, value in config.items() if OBJECT in (value if isinstance(value, list) else [value])
    ]
    path = str((folder / "config.json").resolve())
    call = f"ppo_demo.train(config={path!r}, {', '.join(f'{name}=...' for name in handed)})"
    notes = list(read_log(folder / "notes.jsonl"))
    return {
        "name": str(folder),
        "config": config
        | {"reward": config["reward"] if isinstance(config["reward"], list) else [config["reward"]]},
        "logs": logs,
        "notes": notes[-50:],
        "pairs": spaced(list(zip(before, after, strict=False)), 128),
        "credit": spaced(credit, CREDIT_STEPS),
        "extremes": {"Best": ranked[:3], "Worst": ranked[3:][::-1][:3]},
        "command": call if handed else f"python {script} --config {shlex.quote(path)}",
    }


def shown(content: Any, most: int = 600) -> str:
    whole = text.plain_text(text.as_messages(content))
    return whole if len(whole) <= most else f"{whole[: most // 2]} […] {whole[-most // 2 :]}"


@functools.cache
def template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "shown": shown,
        "number": lambda value: "none" if value is None else f"{value:.3g}",
    }
    return environment.get_template("report.html")


def write_report(folders: list[Path], out: Path) -> None:
    runs = list(map(read_run, folders))
    logs = [run["logs"] for run in runs]
    parts = sorted({key for log in logs for row in log[0][-20:] for key in row if key.startswith("reward/")})
    charts = [chart(title, hint, "step", key, logs) for key, (title, hint) in CURVES.items()]
    charts[1:1] = [chart(key, "One reward, before its weight.", "step", key, logs) for key in parts]
    if len(runs) > 1:
        hints = {
            "seconds": "Higher and further left is quicker.",
            "kl": "Higher and further left gives up less.",
        }
        charts[1:1] = [chart("reward", hint, x, "reward", logs) for x, hint in hints.items()]
    names = dict.fromkeys(
        name for run in runs for name in run["config"] if name not in (*RECORDS[::2], "out", "resume")
    )
    differing = [name for name in names if len({str(run["config"].get(name)) for run in runs}) > 1]
    page = template().render(
        runs=runs, charts=list(filter(None, charts)), differing=differing, most_tokens=TOKENS
    )
    with replacing(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
