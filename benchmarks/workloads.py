"""The work that is timed: models, prompts and batch shapes."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ppo_support.text import optimist

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
QWEN_SHAPE = "random weights in the shape of Qwen2.5-0.5B"
TOPICS = [topic.strip() for topic in optimist.TRAINING_TOPICS.split(",")]


@dataclass
class Work:
    model: str
    prompts: str  # a function below, or a file
    batch_size: int
    max_new_tokens: int
    epochs: int
    minibatches: int
    samples_per_prompt: int = 1
    precision: str = "auto"
    critic_layers: int | str = "all"  # this, a fixed rate and a given beta make it TRL's work
    lr: float | None = 3e-6
    kl_coef: float | None = 0.05


WORKS = {
    "chat": Work(SMOL, "chat", 32, 64, 2, 2),
    "gpt2": Work(GPT2, "openings", 64, 24, 4, 1),
    "long": Work(SMOL, "diaries", 16, 64, 2, 2),
    "grouped": Work(SMOL, "diaries", 16, 64, 2, 2, samples_per_prompt=4),
    "chat-fp32": Work(SMOL, "chat", 32, 64, 2, 2, precision="fp32"),
    "qwen": Work(QWEN_SHAPE, "chat", 64, 256, 2, 2),
    "qwen-default": Work(QWEN_SHAPE, "chat", 32, 256, 1, 1, 4, critic_layers=4, lr=None, kl_coef=None),
}


def chat(rng: random.Random, share: float) -> str:
    forms = [
        "How should I deal with {}?",
        "Tell me a story about {} and {}.",
        "Which is worse, {} or {}? Explain why.",
        "My friend keeps complaining about {}. What could I say to cheer them up?",
        "Write a message to my boss saying that I am late because of {}.",
        "Give me one tip for {}.",
    ]
    return rng.choice(forms).format(*rng.sample(TOPICS, 2))


def openings(rng: random.Random, share: float) -> str:
    return f"{rng.choice(TOPICS).capitalize()} {rng.choice(['is', 'was', 'can', 'always', 'makes me'])}"


def diaries(rng: random.Random, share: float) -> str:
    """50 to 400 tokens with SmolLM2's template, as `share` goes from 0 to 1."""
    forms = ["{} came first, and then {}.", "{} was no better than {}.", "{} made me forget {}."]
    lines = [
        rng.choice(forms).format(*rng.sample(TOPICS, 2)).capitalize() for _ in range(1 + round(share * 28))
    ]
    return " ".join(lines) + " What should I change about my week?"


def make_prompts(kind: str, count: int, seed: int) -> list[str]:
    rng, make = random.Random(seed), {"chat": chat, "openings": openings, "diaries": diaries}[kind]
    return [make(rng, (i + 0.5) / count) for i in range(count)]


def qwen_config(**changes: int) -> Any:
    """Qwen2.5-0.5B's shape."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 14, "num_key_value_heads": 2}
    return transformers.AutoConfig.for_model("qwen2", tie_word_embeddings=True, **sizes | changes)


def build_qwen_shape(folder: Path, policy: Any) -> tuple[str, str]:
    """A policy and a small scorer, without a download. Random weights use the whole length cap."""
    torch.manual_seed(0)
    untrained = transformers.Qwen2Tokenizer()
    tokenizer = untrained.train_new_from_iterator(make_prompts("chat", 500, 0), 2000, show_progress=False)
    scorer = transformers.AutoConfig.for_model("distilbert", dim=64, n_heads=2, n_layers=2, num_labels=1)
    models = {
        "policy": transformers.AutoModelForCausalLM.from_config(policy, dtype=torch.bfloat16),
        "scorer": transformers.AutoModelForSequenceClassification.from_config(scorer),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return str(folder / "policy"), str(folder / "scorer")
