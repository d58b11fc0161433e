"""A PPO loop of one's own, from the model files and four functions: no options, logs or checkpoints.

python examples/bare_loop.py [MODEL [REWARD_MODEL [STEPS]]]
"""

import copy
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a clone without installing

from actor import Actor
from critic import Critic
from ppo_demo import gae, kl_penalized_rewards, policy_loss, value_loss, whiten
from ppo_support.fast import accelerate
from reward import RewardModel

PROMPTS = ["The movie was", "My day has been", "This restaurant is", "The service here"] * 8
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RATE = 3e-5


def train(
    model: str = "openai-community/gpt2", scorer: str = SENTIMENT, steps: int | str = 20
) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    actor, critic = Actor.from_pretrained(model).to(device), Critic.from_pretrained(model).to(device)
    reference = copy.deepcopy(actor).requires_grad_(False)
    reward_model = RewardModel.from_pretrained(scorer).to(device)
    for network in (actor, critic, reference, reward_model):
        accelerate(network)  # only for speed: the loop is the same without it
    groups = [{"params": actor.parameters(), "lr": RATE}, {"params": critic.parameters(), "lr": 3 * RATE}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)

    history = []
    for step in range(1, int(steps) + 1):
        sequences, attention_mask, mask = actor.generate(prompts.input_ids, prompts.attention_mask, 12)
        inputs = (sequences, attention_mask, mask.shape[1])
        actions = [row[real] for row, real in zip(sequences[:, -mask.shape[1] :], mask, strict=True)]
        scores = reward_model.score(PROMPTS, tokenizer.batch_decode(actions, skip_special_tokens=True))

        with torch.no_grad():
            old_log_probs, old_values = actor(*inputs), critic(*inputs)
            rewards = kl_penalized_rewards(scores, old_log_probs, reference(*inputs), mask, kl_coef=0.3)
            advantages, returns = gae(rewards, old_values, mask)

        for _ in range(2):
            policy_loss(actor(*inputs), old_log_probs, whiten(advantages, mask), mask)[0].backward()
            value_loss(critic(*inputs), old_values, returns, mask).backward()
            for network in (actor, critic):
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()

        history.append(scores.mean().item())
        print(f"step {step}: reward {history[-1]:+.2f}")
    return history


if __name__ == "__main__":
    train(*sys.argv[1:])
