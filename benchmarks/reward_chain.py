"""The whole RLHF chain on SmolLM2: its own samples, model-labelled pairs, a reward model, then PPO.

python -m benchmarks.reward_chain FOLDER

Pairs and a reward model that are already in FOLDER are used again.
"""

import itertools
import json
import sys
from pathlib import Path

from benchmarks.measure import in_new_process, quiet
from benchmarks.workloads import SMOL
from ppo_demo import train
from ppo_support.run.storage import read_log
from ppo_support.text import optimist
from ppo_tools import evaluate
from ppo_tools.common import new_folder
from ppo_tools.train_reward import parse_arguments, train_reward
from reward import RewardModel


def write_pairs(folder: Path) -> None:
    """Each sample against one of the same prompt to which the classifier gives the other label."""
    for name, topics, samples in [
        ("training", optimist.TRAINING_TOPICS, 8),
        ("held_out", optimist.HELD_OUT_TOPICS, 5),
    ]:
        prompts, responses = folder / f"{name}.txt", folder / f"{name}-responses.jsonl"
        prompts.write_text("\n".join(prompt for prompt in optimist.prompts(topics) for _ in range(samples)))
        evaluate.evaluate([f"--prompts={prompts}", "--max-new-tokens=32", f"--out={responses}"])
        with (folder / f"{name}.jsonl").open("w") as file:
            for prompt, group in itertools.groupby(read_log(responses), lambda row: row["prompt"]):
                scored = [(row["response"], row["score"]) for row in group]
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
    fitting = parse_arguments([f"--model={SMOL}", *flags, f"--out={folder}/reward"])
    if not (folder / "reward").exists():
        in_new_process(train_reward, fitting)

    train(reward=folder / "reward", steps=16, save_every=0, out=folder / "run")
    judge = RewardModel.from_pretrained(optimist.SENTIMENT)
    for step, group in itertools.groupby(read_log(folder / "run/samples.jsonl"), lambda row: row["step"]):
        rows = list(group)
        scores = judge.score([row["prompt"] for row in rows], [row["response"] for row in rows])
        print(f"step {step}: the classifier finds {(scores > 0).float().mean():.0%} of {len(rows)} positive")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
