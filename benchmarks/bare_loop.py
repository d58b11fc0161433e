"""examples/bare_loop.py against the demo, on the same work in float32.

python -m benchmarks.bare_loop
"""

import contextlib
import io
import tempfile

import ppo_demo
from actor import Actor
from benchmarks.measure import in_new_process, now
from benchmarks.workloads import GPT2
from examples import bare_loop


def seconds_a_step(is_bare: bool, steps: int = 4) -> float:
    """From the second step's start to the last one's."""
    starts, generate = [], Actor.generate
    Actor.generate = lambda *args: starts.append(now()) or generate(*args)  # type: ignore
    work = {
        "model": GPT2,
        "prompts": bare_loop.PROMPTS,
        "eval_prompts": ["It"],
        "reward": bare_loop.SENTIMENT,
    }
    sizes = {
        "max_new_tokens": 12,
        "epochs": 2,
        "samples_per_prompt": 1,
        "critic_layers": "all",
        "kl_coef": 0.3,
    }
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        if is_bare:
            bare_loop.train(steps=steps)
        else:
            ppo_demo.train(
                **work, **sizes, steps=steps, precision="fp32", eval_every=0, save_every=0, out=out
            )
    return (starts[-1] - starts[1]) / (steps - 2)


if __name__ == "__main__":
    bare, demo = (in_new_process(seconds_a_step, is_bare) for is_bare in (True, False))
    print(f"the bare loop takes {bare:.1f} s a step, and the demo {demo:.1f} s: {bare / demo:.2f}x")
