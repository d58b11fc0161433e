"""Seconds per step and peak memory, of this project and of TRL 1.12's PPOTrainer, on the same work.

    pip install trl==1.12.0
    python -m benchmarks.speed                 # the CPU rows of docs/performance.md
    python -m benchmarks.speed qwen            # for a GPU; needs no network
    python -m benchmarks.speed chat --alone --lora-rank 16      # other options go to ppo_demo.py

Each side runs in a process of its own: one step to warm up, then the timed ones.
"""

import argparse
import contextlib
import io
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch

import ppo_demo
from actor import Actor
from benchmarks import bfloat16
from benchmarks.measure import Stopwatch, in_new_process, peak_gb, quiet
from benchmarks.trl_ppo import run_trl
from benchmarks.workloads import QWEN_SHAPE, WORKS, build_qwen_shape, make_prompts, qwen_config
from ppo_support.options import Options
from ppo_support.run import setup
from ppo_support.run.arguments import parse_arguments, resolve_options
from ppo_support.text import optimist
from ppo_support.text.rewards import Rewards
from ppo_support.training.batches import Batch
from ppo_support.training.optimizer import Optimizer

PHASES = ("sampling", "scorer", "update")


def run_ours(options: Options) -> list[dict[str, float]]:
    """The demo's own loop, with a stopwatch around its parts."""
    clock, estimate, choose = Stopwatch(), {}, setup.choose_micro_batch
    clock.watch(Actor, "generate", "sampling")
    clock.watch(Rewards, "score", "scorer")
    for owner, name in [(Batch, "run_backward"), (Optimizer, "gradient_sum"), (Optimizer, "step")]:
        clock.watch(owner, name, "update")

    def choose_and_tell(plan: Any, *args: Any) -> int:
        estimate["estimate_gb"] = plan.peak(tokens := choose(plan, *args)) / 1e9
        return tokens

    class Timed(ppo_demo.PPO):
        def learn(self, *args: Any) -> dict[str, float]:
            metrics = super().learn(*args) | dict(clock)
            clock.clear()
            return metrics

    setup.choose_micro_batch = choose_and_tell  # type: ignore[assignment]
    in_bfloat16 = options.precision == "bf16"
    emulation = bfloat16.emulate_if_absent(options.device) if in_bfloat16 else contextlib.nullcontext()
    with emulation, contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = ppo_demo.train(Timed, **asdict(options))
    return [row | estimate | {"peak_gb": peak_gb()} for row in result.metrics]


def best_micro_batch(options: Options) -> int:
    """Times TRL's update on one minibatch: whole, in halves and in quarters."""
    rows = options.batch_size // options.minibatches
    trial = Path(options.out).with_name("trial.json")  # one minibatch's prompts, so every size gets the same
    trial.write_text(json.dumps(json.loads(Path(str(options.prompts)).read_text())[:: options.minibatches]))
    options = replace(options, prompts=str(trial), batch_size=rows, epochs=1, minibatches=1)
    sizes = [rows // 4, rows // 4, rows // 2, rows]  # the first warms up
    steps = in_new_process(run_trl, options, sizes)
    seconds = {size: step["update"] for size, step in zip(sizes, steps, strict=True)}
    print("  TRL's update by micro-batch size:", ", ".join(f"{n}: {s:.1f} s" for n, s in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def report(name: str, steps: list[dict[str, float]]) -> tuple[float, float]:
    steps = steps[1:] or steps
    average = {key: mean(step[key] for step in steps) for key in ("seconds", "response_tokens", *PHASES)}
    phases = {phase: average[phase] for phase in PHASES}
    phases["other passes"] = average["seconds"] - sum(phases.values())
    estimate = f" (estimated {steps[-1]['estimate_gb']:.2f})" if "estimate_gb" in steps[-1] else ""
    print(
        f"  {name:9} {average['seconds']:6.1f} s a step, peak {steps[-1]['peak_gb']:.2f} GB{estimate}, "
        f"{average['response_tokens']:.0f} tokens a response; "
        + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases.items()),
        flush=True,
    )
    return average["seconds"], steps[-1]["peak_gb"]


def prepare(name: str, folder: Path, changes: dict[str, Any], seed: int = 0, shape: Any = None) -> Options:
    work = asdict(WORKS[name]) | {"reward": optimist.SENTIMENT}
    if work["model"] == QWEN_SHAPE:
        work["model"], work["reward"] = in_new_process(build_qwen_shape, folder, shape or qwen_config())
    files = {
        "prompts": folder / "prompts.json",
        "eval_prompts": folder / "prompts.json",
        "out": folder / "ours",
    }
    options = resolve_options(Options, work | files | {"eval_every": 0, "save_every": 0} | changes)[0]
    prompts = make_prompts(work["prompts"], options.batch_size // options.samples_per_prompt, seed)
    files["prompts"].write_text(json.dumps(prompts))
    return options


def side_by_side(name: str, arguments: Any, extra: list[str], folder: Path) -> None:
    options = prepare(
        name, folder, {"steps": 1 + arguments.steps} | parse_arguments(argv=extra), arguments.seed
    )
    is_absent = in_new_process(bfloat16.is_absent, options.device)  # this process must not hold the GPU
    hardware = f"on hardware {'without' if is_absent else 'with'} bfloat16"
    print(f"{name} {hardware}: {WORKS[name]} {' '.join(extra)}", flush=True)
    if is_absent and options.precision == "bf16" and not arguments.alone:
        raise SystemExit("Emulated bfloat16 measures memory, not time: add --alone.")

    seconds, memory = report("Plain PPO", in_new_process(run_ours, options))
    if not arguments.alone:
        options = replace(options, out=str(folder / "trl"))
        micro = arguments.trl_micro_batch or best_micro_batch(options)
        trl_seconds, trl_memory = report("TRL", in_new_process(run_trl, options, [micro] * options.steps))
        ratios = f"{trl_seconds / seconds:.2f}x as fast, in {memory / trl_memory:.0%} of the memory"
        print(f"  {ratios} (TRL's micro-batch: {micro})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--steps", type=int, default=1, help="timed steps; 0 reports the warm-up")
    parser.add_argument("--seed", type=int, default=0, help="of the prompts")
    parser.add_argument("--trl-micro-batch", type=int, help="skips the search for TRL's best size")
    parser.add_argument("--alone", action="store_true", help="without TRL")
    arguments, extra = parser.parse_known_args()
    quiet()
    on_cpu = [name for name in WORKS if "qwen" not in name]
    for name in arguments.works or (["qwen"] if torch.cuda.is_available() else on_cpu):
        with tempfile.TemporaryDirectory() as folder:
            side_by_side(name, arguments, extra, Path(folder))


if __name__ == "__main__":
    main()
