"""A problem whose answer is known: PPO must reach  pi*(y) = pi_ref(y) exp(r(y) / beta) / Z.

The policy is a tiny GPT-2 with 4 tokens, one of them EOS, and at most 3 actions, so that its 40
responses can be listed. The tests use this too.
"""

import itertools
import math
import tempfile
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch import Tensor

import ppo_demo
from ppo_support.text.episodes import Episode
from ppo_support.text.prompts import Prompt
from ppo_support.training.batches import Batch
from ppo_support.training.hardware import Hardware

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


def critic_error(ppo: ppo_demo.PPO) -> float:
    """The mean |V(s) - exact V(s)| over the states that the policy visits."""
    pi, ref = token_log_probs(ppo.actor.model), token_log_probs(ppo.reference.model)
    chance = probabilities(ppo.actor.model).tolist()
    batch = Batch.of(
        [Episode(Prompt("", {}), PROMPT, y, "", True) for y in RESPONSES],
        Hardware(torch.device("cpu"), torch.float32, 999),
    )
    # The critic works on scores less their mean, in units of their spread.
    mean = sum(p * score(y) for p, y in zip(chance, RESPONSES, strict=True))
    values, error, visits = (
        (ppo.critic(*batch.inputs) * ppo.state["variance"] ** 0.5 + mean).tolist(),
        0.0,
        0.0,
    )
    for row, response in enumerate(RESPONSES):
        for t in range(len(response)):
            endings = [i for i, other in enumerate(RESPONSES) if other[:t] == response[:t]]
            total = sum(
                chance[i] * (score(RESPONSES[i]) - BETA * (pi[i] - ref[i])[t:].sum().item()) for i in endings
            )
            error += chance[row] * abs(values[row][t] - total / sum(chance[i] for i in endings))
            visits += chance[row]
    return error / visits


def train(algorithm_class: Any = ppo_demo.PPO, **changes: Any) -> tuple[Any, list[float]]:
    """An ordinary run. Returns the algorithm, and its distances before training and after each step."""

    class Watched(algorithm_class):
        def learn(self, *args: Any) -> dict[str, float]:
            algorithms.append(self)
            distances.append(distance_to_optimum(self))
            return super().learn(*args)

    algorithms: list[Any] = []
    distances: list[float] = []
    torch.manual_seed(changes.get("seed", 0))
    sizes: Any = {"vocab_size": 4, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(eos_token_id=EOS, bos_token_id=EOS, initializer_range=0.1, **sizes)
    letters = Tokenizer(models.BPE({".": 0, "a": 1, "b": 2, "c": 3}, []))
    settings = {"model": transformers.GPT2LMHeadModel(config), "prompts": ["a"], "reward": reward}
    settings["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".")
    settings |= {"steps": 120, "batch_size": 256, "max_new_tokens": 3, "kl_coef": BETA, "lr": 5e-3}
    settings |= {"schedule": "linear", "device": "cpu", "precision": "fp32", "eval_every": 0}
    if algorithm_class is ppo_demo.PPO:
        settings |= {"critic_lr": 2e-3, "samples_per_prompt": 1, "critic_layers": "all"}
    with tempfile.TemporaryDirectory() as folder:
        ppo_demo.train(Watched, out=folder, **settings | changes)
    return algorithms[0], [*distances, distance_to_optimum(algorithms[0])]
