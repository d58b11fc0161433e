"""The whole RLHF chain on SmolLM2: its own samples, model-labelled pairs, a reward model, then PPO.

python -m benchmarks.reward_chain FOLDER
"""

import itertools
import json
import sys
from pathlib import Path

import torch

from benchmarks.measure import in_new_process, quiet
from ppo_demo import roll_out, train
from ppo_support import optimist
from ppo_support.models import load_models
from ppo_support.options import flag, parse_options
from ppo_support.report import read_log
from ppo_support.task import Task
from ppo_tools.train_reward import parse_arguments, train_reward
from reward import RewardModel

SAMPLES = 4


def write_pairs(folder: Path) -> None:
    """Every positive sample against every negative one of the same prompt, as the classifier labels them."""
    options = parse_options([])
    task, generator = Task(options), torch.Generator().manual_seed(0)
    actor = load_models(options, task, with_critic=False).actor
    for name, prompts in {"training": task.training, "held_out": task.held_out}.items():
        episodes = roll_out([prompt for prompt in prompts for _ in range(SAMPLES)], actor, task, generator)
        with (folder / f"{name}.jsonl").open("w") as file:
            for start in range(0, len(episodes), SAMPLES):
                for a, b in itertools.permutations(episodes[start : start + SAMPLES], 2):
                    if a.score > 0 > b.score:
                        pair = {"prompt": a.prompt.content, "chosen": a.response, "rejected": b.response}
                        print(json.dumps(pair), file=file)


def main(folder: Path) -> None:
    quiet()
    folder.mkdir(parents=True)
    in_new_process(write_pairs, folder)
    files = [f"--pairs={folder}/training.jsonl", f"--eval-pairs={folder}/held_out.jsonl"]
    fitting = parse_arguments([f"--model={parse_options([]).model}", *files, f"--out={folder}/reward"])
    print(in_new_process(train_reward, fitting))

    settings = optimist.SETTINGS | {"steps": 16, "kl_coef": 0.1, "save_every": 0}
    settings |= {"reward": folder / "reward", "out": folder / "run"}  # type: ignore[dict-item]
    train(parse_options([f"{flag(key)}={value}" for key, value in settings.items()]))
    judge = RewardModel.from_pretrained(optimist.REWARD)
    for step, group in itertools.groupby(read_log(folder / "run/samples.jsonl"), lambda row: row["step"]):
        rows = list(group)
        scores = judge.score([row["prompt"] for row in rows], [row["response"] for row in rows])
        print(f"step {step}: the classifier finds {(scores > 0).float().mean():.0%} of {len(rows)} positive")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
