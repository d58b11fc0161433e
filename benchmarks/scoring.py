"""ppo_tools.score against transformers' text-classification pipeline at its best batch size.

python -m benchmarks.scoring --reward DECODER_REWARD_MODEL --input rows.jsonl --precision bf16
"""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.measure import in_new_process, now, quiet
from ppo_support.run.storage import read_log
from ppo_support.training.hardware import choose_device, choose_dtype
from ppo_tools.score import parse_arguments, read_input, score_file
from reward import as_messages

TRIAL_ROWS = 32


def run_pipeline(arguments: Any) -> tuple[float, int, list[float]]:
    device = choose_device(arguments.device)
    dtype = choose_dtype(arguments.precision, device)
    pipeline = transformers.pipeline("text-classification", arguments.reward, dtype=dtype, device=device)
    pipeline.tokenizer.padding_side = "right"

    def timed(size: int, rows: int | None) -> tuple[float, int, list[float]]:
        started, chosen = now(), itertools.islice(read_input(arguments), rows)
        chats = [[*as_messages(p), {"role": "assistant", "content": output}] for _, p, output, _ in chosen]
        texts = pipeline.tokenizer.apply_chat_template(chats, tokenize=False)
        results = pipeline(texts, batch_size=size, function_to_apply="none", add_special_tokens=False)
        return now() - started, size, [result["score"] for result in results]

    timed(4, 8)  # warms up
    return timed(min(timed(size, TRIAL_ROWS) for size in (1, 2, 4, 8, 32))[1], None)


def main() -> None:
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        arguments = parse_arguments([*sys.argv[1:], f"--output={folder}/scored.jsonl"])
        seconds = in_new_process(score_file, arguments)
        ours = torch.tensor([row["reward"] for row in read_log(Path(arguments.output))])
    their_seconds, size, theirs = in_new_process(run_pipeline, arguments)
    print(f"score {seconds:.1f} s; pipeline {their_seconds:.1f} s at batch size {size}")
    errors = (ours - torch.tensor(theirs)).abs()
    print(f"{their_seconds / seconds:.2f}x as fast; scores differ by {errors.mean():.2g} on average")
    print(f"and by {errors.max():.2g} at most, against a standard deviation of {ours.std():.2g}")


if __name__ == "__main__":
    main()
