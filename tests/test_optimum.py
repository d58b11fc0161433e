from benchmarks import optimum
from examples.p3o import P3O, P3OOptions


def first_and_last_distance(steps):
    algorithm = next(steps)
    start = optimum.distance_to_optimum(algorithm)
    list(steps)
    return algorithm, start, optimum.distance_to_optimum(algorithm)


def test_ppo_reaches_the_known_optimum_and_its_critic_the_exact_values(tmp_path):
    ppo, start, end = first_and_last_distance(optimum.train(tmp_path))
    print(f"total variation {start:.3f} -> {end:.4f}, critic error {optimum.critic_error(ppo):.4f}")
    assert abs(optimum.probabilities(ppo.actor.model).sum() - 1) < 1e-6  # no response is missing
    assert start > 0.2 and end < 0.02
    assert optimum.critic_error(ppo) < 0.02


def test_p3o_reaches_the_known_optimum(tmp_path):
    steps = optimum.train(tmp_path, P3O, P3OOptions, lora_rank=0, scale_scores=False)
    _, start, end = first_and_last_distance(steps)
    print(f"total variation {start:.3f} -> {end:.4f}")
    assert start > 0.2 and end < 0.02
