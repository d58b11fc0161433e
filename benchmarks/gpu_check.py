"""The GPU tests, then a step's time and memory in Qwen2.5-0.5B's shape, as a table for a bug report.

    make gpu-check

It needs no network. Without a GPU the same code runs at a tiny size.
"""

import importlib.util
import multiprocessing
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import in_new_process
from benchmarks.speed import PHASES, prepare, run_ours
from benchmarks.trl_ppo import run_trl
from benchmarks.workloads import qwen_config

TRLS_WORK = {
    "samples_per_prompt": 1,
    "epochs": 2,
    "minibatches": 2,
    "critic_layers": "all",
    "lr": 3e-6,
    "kl_coef": 0.05,
}
ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    "--plain": {"plain": True},
    "--lora-rank 8": {"lora_rank": 8},
}


def main() -> None:
    has_gpu, seconds = torch.cuda.is_available(), {}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "tests/test_gpu.py",
        "tests/test_logprobs.py",
    ]
    failed = has_gpu and subprocess.run(command, cwd=Path(__file__).parents[1]).returncode != 0
    has_trl = importlib.util.find_spec("trl") and version("trl").startswith("1.12.")
    rows = ROWS | ({"TRL's work": TRLS_WORK, "TRL 1.12": TRLS_WORK} if has_trl else {})
    tiny = qwen_config(hidden_size=56, intermediate_size=64, num_hidden_layers=2, vocab_size=2000)
    shape, sizes = (None, {}) if has_gpu else (tiny, {"max_new_tokens": 4})
    start_method = "spawn" if has_gpu else "forkserver"  # which imports only once, but can break CUDA
    multiprocessing.set_forkserver_preload(["benchmarks.gpu_check"])

    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    tests = f"the GPU tests {'FAILED' if failed else 'passed'}" if has_gpu else "tiny sizes, and no GPU tests"
    print(f"\n{torch.cuda.get_device_name() if has_gpu else 'No GPU'}; {packages}; {tests}\n")
    print(f"| Run | Seconds a step | Peak GB | {' | '.join(PHASES)} |\n|{'---|' * 6}")
    with tempfile.TemporaryDirectory() as folder:
        default = prepare("qwen-default", Path(folder), sizes | {"steps": 2}, shape=shape)
        for number, (name, changes) in enumerate(rows.items()):
            options = replace(default, out=f"{folder}/{number}", **changes)
            work = (run_trl, options, [8, 8]) if name == "TRL 1.12" else (run_ours, options)
            try:
                step = in_new_process(*work, start_method=start_method)[-1]  # the first warms up
            except Exception as error:  # TRL, or its work, may not fit a small card
                failed |= name in ROWS or not has_gpu
                print(f"| {name} | failed: {' '.join(str(error).split()):.200} |")
                continue
            seconds[name], shares = (
                step["seconds"],
                (f"{step[phase] / step['seconds']:.0%}" for phase in PHASES),
            )
            print(
                f"| {name} | {step['seconds']:.2f} | {step['peak_gb']:.1f} | {' | '.join(shares)} |",
                flush=True,
            )
    if {"TRL's work", "TRL 1.12"} <= seconds.keys():
        ours, theirs = seconds["TRL's work"], seconds["TRL 1.12"]
        print(f"\nOn TRL's work, a step is {theirs / ours:.1f}x as fast as TRL's.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
