"""The whole RLHF chain on SmolLM2: its own samples, model-labelled pairs, a reward model, then PPO.

python -m benchmarks.reward_chain FOLDER

Pairs and a reward model that are already in FOLDER are used again.
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from ppo_support.models import load_models
from ppo_support.report import read_log
from ppo_support.task import Task

from benchmarks.measure import in_new_process, quiet
from ppo_demo import roll_out, train
from ppo_support import optimist
from ppo_support.options import flag, parse_options
from ppo_tools.common import new_folder
from ppo_tools.train_reward import parse_arguments, train_reward
from reward import RewardModel


def write_pairs(folder: Path) -> None:
    """Each sample against one of the same prompt to which the classifier gives the other label."""
    options = parse_options([])
    task, generator = Task(options), torch.Generator().manual_seed(0)
    actor = load_models(options, task, with_critic=False).actor
    for name, prompts, samples in [("training", task.training, 8), ("held_out", task.held_out, 5)]:
        episodes = roll_out([prompt for prompt in prompts for _ in range(samples)], actor, task, generator)
        with (folder / f"{name}.jsonl").open("w") as file:
            for prompt, group in itertools.groupby(episodes, lambda episode: episode.prompt.content):
                scored = [(episode.response, episode.score) for episode in group]
                good, bad = ([text for text, score in scored if score * sign > 0] for sign in (1, -1))
                pairs = zip(itertools.cycle(good), itertools.cycle(bad))
                for chosen, rejected in itertools.islice(pairs, max(len(good), len(bad))):
                    print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


def main(folder: Path) -> None:
    quiet()
    if not folder.exists():
        with new_folder(folder) as partial:
            in_new_process(write_pairs, partial)
    flags = [f"--pairs={folder}/training.jsonl", f"--eval-pairs={folder}/held_out.jsonl", "--lr=1e-4"]
    fitting = parse_arguments([f"--model={parse_options([]).model}", *flags, f"--out={folder}/reward"])
    if not (folder / "reward").exists():
        in_new_process(train_reward, fitting)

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
