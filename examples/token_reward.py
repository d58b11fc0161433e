"""A reward for each token, against the same total paid at the end. A tiny model learns to count upward.

    python examples/token_reward.py

A reward function may give a list for a completion, with a number for each of its `completion_ids`.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a clone without installing

from ppo_demo import train

LENGTH = 32


def each_token(completion_ids: list[list[int]], **others: Any) -> list[list[float]]:
    """A digit earns a share if it follows the one before it. A digit's id is its value."""
    return [
        [(b == (a + 1) % 10) / LENGTH for a, b in zip([0, *ids], ids, strict=False)] for ids in completion_ids
    ]


def total(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return list(map(sum, each_token(completion_ids)))


def curve(reward: Callable, seed: int, steps: int, **options: Any) -> list[float]:
    torch.manual_seed(seed)
    sizes = {
        "vocab_size": 10,
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=False))
    digits = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE({str(i): i for i in range(10)}, []))
    )
    options = {
        "prompts": ["0"],
        "max_new_tokens": LENGTH,
        "batch_size": 16,
        "eval_every": 0,
        "precision": "fp32",
    } | options
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        result = train(
            model=model, tokenizer=digits, reward=reward, steps=steps, seed=seed, out=out, **options
        )
    return [row["reward"] for row in result.metrics]


if __name__ == "__main__":
    for lam in (1.0, 0.5):  # a lower lambda keeps credit nearer to where it was earned
        for function in (each_token, total):
            ends = [fmean(curve(function, seed, 30, lam=lam)[-3:]) for seed in range(3)]
            print(f"--lam {lam}, {function.__name__}: right after 30 steps", *(f"{end:.0%}" for end in ends))
