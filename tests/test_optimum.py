import pytest

from benchmarks import optimum
from examples.grpo import GRPO
from examples.p3o import P3O


def test_ppo_reaches_the_known_optimum_and_its_critic_the_exact_values():
    ppo, (start, *_, end) = optimum.train()
    print(f"total variation {start:.3f} -> {end:.4f}, critic error {optimum.critic_error(ppo):.4f}")
    assert abs(optimum.probabilities(ppo.actor.model).sum() - 1) < 1e-6  # no response is missing
    assert start > 0.2 and end < 0.02
    assert optimum.critic_error(ppo) < 0.02


@pytest.mark.parametrize(
    ("algorithm", "changes"), [(P3O, {"lora_rank": 0, "scale_scores": False}), (GRPO, {"baseline": "rloo"})]
)
def test_p3o_and_rloo_reach_it_too(algorithm, changes):
    start, *_, end = optimum.train(algorithm, **changes)[1]
    print(f"total variation {start:.3f} -> {end:.4f}")
    assert start > 0.2 and end < 0.02
