"""A case in which the critic beats having none: one sample a prompt, and prompts of unequal worth.

python -m benchmarks.critic

It is the tiny model of examples/token_reward.py, paid for saying 7, and three times its prompt's digit.
"""

from statistics import fmean
from typing import Any

from examples.token_reward import curve


def share_of_sevens(seed: int, **options: Any) -> float:
    shares = []

    def reward(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
        shares.append(fmean(ids.count(7) / len(ids) for ids in completion_ids))
        return [3 * int(prompt) + ids.count(7) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    work = {"prompts": list("0123456789"), "samples_per_prompt": 1, "max_new_tokens": 4, "kl_coef": 0}
    curve(reward, seed, 150, **work, **options)
    return fmean(shares[-5:])


if __name__ == "__main__":
    for name, rate in {"with the critic": None, "with none (--critic-lr 0)": 0}.items():
        print(name, *(f"{share_of_sevens(seed, critic_lr=rate):.0%}" for seed in range(3)))
