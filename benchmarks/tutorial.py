"""Runs the code of docs/tutorial.md and docs/why.md. As a command, it draws their pictures.

python -m benchmarks.tutorial
"""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
WHY = PAGE.with_name("why.md")
BLOCKS = re.compile(r"```python\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)


def run_page(text: str) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """What each block prints beside what the page says it prints, and the variables at the end."""
    outputs: list[tuple[str, str]] = []
    variables: dict[str, Any] = {}
    for code, shown in BLOCKS.findall(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, variables)
        outputs.append((printed.getvalue(), shown))
    torch.set_printoptions(profile="default")
    return outputs, variables


def draw(name: str, tokens: list[list[str]], panels: dict[str, torch.Tensor], number_format: str) -> None:
    """Each panel's values fill the last columns."""
    figure = Figure(figsize=(9, 1.6 * len(panels)), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(len(panels)), panels.items(), strict=True):
        cells = torch.nn.functional.pad(
            values.float(), (len(tokens[0]) - values.shape[1], 0), value=torch.nan
        )
        limit = 2 * values.abs().max().item()
        axes.pcolormesh(cells, cmap="RdBu", vmin=-limit, vmax=limit, edgecolors="white", linewidth=2)
        for row, words in enumerate(tokens):
            for column, (word, value) in enumerate(zip(words, cells[row], strict=True)):
                number = "" if value.isnan() else format(value.item(), number_format)
                axes.text(
                    column + 0.5, row + 0.5, f"{word}\n{number}", ha="center", va="center", parse_math=False
                )
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.axis("off")
    figure.savefig(PAGE.parent / "images" / name)


def draw_curves(name: str, curves: dict[str, torch.Tensor]) -> None:
    figure = Figure(figsize=(5.5, 2.3), layout="constrained")
    axes = figure.subplots()
    for (label, curve), style in zip(curves.items(), ("--", "-", ":"), strict=False):
        axes.plot(range(1, len(curve) + 1), curve, style, label=label)
    axes.set(xlabel="step", ylabel="share of right tokens", ylim=(0.2, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PAGE.parent / "images" / f"why-{name}.png")


if __name__ == "__main__":
    for picture in run_page(WHY.read_text(encoding="utf-8"))[1]["curves"].items():
        draw_curves(*picture)
    page = run_page(PAGE.read_text(encoding="utf-8"))[1]
    masks = {
        "attention_mask [B, T]": page["attention_mask"],
        "action_mask [B, A]": page["action_mask"].long(),
    }
    draw("masks.png", page["tokens"], masks, ".0f")
    advantages = {"advantages": page["advantages"], "whitened": page["whitened"]}
    draw("advantages.png", page["tokens"], advantages, "+.2f")
