"""A problem whose answer is known: PPO must reach  pi*(y) = pi_ref(y) exp(r(y) / beta) / Z.

The policy is a tiny GPT-2 with 4 tokens, one of them EOS, and at most 3 actions, so that its 40
responses can be listed. The tests use this too.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch import Tensor

from ppo_demo import PPO, roll_out
from ppo_support.batching import Batch, Episode
from ppo_support.models import load_models
from ppo_support.options import Options
from ppo_support.prompts import Prompt
from ppo_support.task import Task

EOS, PROMPT, BETA = 0, [1], 0.5
RESPONSES = [
    list(ids)
    for length in (1, 2, 3)
    for ids in itertools.product(range(4), repeat=length)
    if EOS not in ids[:-1] and (ids[-1] == EOS or length == 3)
]


def score(ids: list[int]) -> float:
    """Arbitrary, and not a sum over tokens."""
    return math.sin(sum(token * 5**position for position, token in enumerate(ids)) + len(ids))


def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [score(ids) for ids in completion_ids]


@torch.no_grad()
def token_log_probs(model: Any) -> list[Tensor]:
    """For each response, through the model's own forward."""
    ids = torch.tensor([(PROMPT + response + [EOS] * 2)[:4] for response in RESPONSES])
    picked = model(ids[:, :-1]).logits.double().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [row[: len(response)] for row, response in zip(picked, RESPONSES, strict=True)]


def probabilities(model: Any) -> Tensor:
    return torch.stack([row.sum() for row in token_log_probs(model)]).exp()


def distance_to_optimum(algorithm: Any) -> float:
    """Total variation."""
    best = probabilities(algorithm.reference.model) * torch.tensor(
        [math.exp(score(y) / BETA) for y in RESPONSES]
    )
    return (probabilities(algorithm.actor.model) - best / best.sum()).abs().sum().item() / 2


def critic_error(ppo: PPO) -> float:
    """The mean |V(s) - exact V(s)| over the states that the policy visits."""
    pi, ref = token_log_probs(ppo.actor.model), token_log_probs(ppo.reference.model)
    chance = probabilities(ppo.actor.model).tolist()
    batch = Batch.of([Episode(Prompt("", {}), PROMPT, y, "", True) for y in RESPONSES], torch.device("cpu"))
    values, error, visits = ppo.critic(*batch.model_inputs()).tolist(), 0.0, 0.0
    for row, response in enumerate(RESPONSES):
        for t in range(len(response)):
            endings = [i for i, other in enumerate(RESPONSES) if other[:t] == response[:t]]
            total = sum(
                chance[i] * (score(RESPONSES[i]) - BETA * (pi[i] - ref[i])[t:].sum().item()) for i in endings
            )
            error += chance[row] * abs(values[row][t] - total / sum(chance[i] for i in endings))
            visits += chance[row]
    return error / visits


def train(
    folder: Path, algorithm_class: Any = PPO, options_class: Any = Options, **changes: Any
) -> Iterator[Any]:
    """The product's own roll-out and update. Yields the algorithm before training and after each step."""
    torch.manual_seed(changes.get("seed", 0))
    sizes: Any = {"vocab_size": 4, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(eos_token_id=EOS, bos_token_id=EOS, initializer_range=0.1, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    letters = Tokenizer(models.BPE({".": 0, "a": 1, "b": 2, "c": 3}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".").save_pretrained(folder)
    (folder / "prompt.txt").write_text("a")

    settings = {"model": str(folder), "prompts": str(folder / "prompt.txt"), "reward": f"{__file__}:reward"}
    options = options_class(
        **settings
        | {
            "steps": 120,
            "batch_size": 256,
            "max_new_tokens": 3,
            "epochs": 1,
            "minibatches": 1,
            "kl_coef": BETA,
        }
        | {"lr": 5e-3, "critic_lr": 5e-3, "schedule": "linear", "device": "cpu", "precision": "fp32"}
        | changes
    )
    task, generator = Task(options), torch.Generator().manual_seed(options.seed)
    algorithm = algorithm_class(load_models(options, task, algorithm_class.needs_critic), options)
    yield algorithm
    for step in range(1, options.steps + 1):
        episodes = roll_out(task.prompts_for(step), algorithm.actor, task, generator)
        algorithm.learn(Batch.of(episodes, task.device), step)
        yield algorithm
