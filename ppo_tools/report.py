"""Sets runs side by side on one page, against steps, seconds and KL, with the options in which they differ.

python -m ppo_tools.report runs/first runs/second --out both.html
"""

from pathlib import Path

from ppo_support.errors import UserError, exit_with_message, explained, say
from ppo_support.run.report import write_report
from ppo_tools import common


def main(argv: list[str] | None = None) -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' folders")
    parser.add_argument("--out", required=True, type=Path, help="an HTML file")
    arguments = parser.parse_args(argv)
    for folder in arguments.runs:
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} is not a run's folder: it has no metrics.jsonl")
    if arguments.out.exists():
        with arguments.out.open("rb") as file:
            if b"<title>Plain PPO: " not in file.read(2000):
                raise UserError(f"{arguments.out} exists, and is not a report: choose another --out")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with explained("cannot read these runs"):
        write_report(arguments.runs, arguments.out)
    say(f"Wrote {arguments.out}")


if __name__ == "__main__":
    with exit_with_message("Name fewer runs."):
        main()
