"""Two processes under torchrun. This file is also the script that they run."""

import json
import sys
from pathlib import Path

import pytest
import torch

import ppo_support.run.journal
import tiny
from ppo_support.errors import exit_with_message
from ppo_support.training import ranks
from test_algorithm import TWICE, gradients_of_one_step
from test_run import STATEFUL, assert_same_run

CASES = [
    [(3, 2), (6, 19), (2, 1), (9, 9), (4, 4), (1, 12)],
    [(3, 2), (5, 7)],
]  # in the second, one rank idles


def torchrun(*command, check=True):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return tiny.python(
        *launcher, *loopback, *command, check=check, PYTHONPATH=str(tiny.ROOT), GLOO_SOCKET_IFNAME="lo"
    )


def updates(settings):
    settings = settings | TWICE | {"scale_scores": True, "lr": None, "critic_lr": None}
    return [gradients_of_one_step(tiny.build(settings), tiny.batch(case)) for case in CASES]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes(settings, tmp_path):
    done = torchrun(__file__, json.dumps(settings, default=str), check=False)
    assert done.returncode and "error: process 1: the reward fails raised ZeroDivisionError" in done.stderr, (
        done.stderr
    )
    alone = updates(settings)
    for rank in (0, 1):
        for (metrics, gradients), expected in zip(torch.load(tmp_path / f"{rank}.pt"), alone, strict=True):
            assert metrics == pytest.approx(expected[0], abs=1e-4)
            tiny.close(gradients, expected[1])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert [row["step"] for row in tiny.log(tmp_path / "whole")] == [1, 2, 3, 4]
    assert torch.load(tmp_path / "failed/checkpoint.pt")["step"] == 1


def test_gloo_serves_where_there_is_no_nccl(monkeypatch):
    for available, backend in [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")]:
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda available=available: available)
        assert ranks.backend_for(torch.device("cuda")) == backend


def draws(completions):
    """Leaves torch's global generator in another state on each process."""
    return torch.rand(50 * ranks.rank() + len(completions))[: len(completions)]


def fails(completions, trainer_state):
    return [1 / (1 - ranks.rank() * trainer_state.global_step)] * len(completions)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    folder = Path(settings["out"]).parent
    ranks.start(torch.device("cpu"))
    stop, ranks.stop = ranks.stop, lambda *_: None
    ppo_support.run.journal.plot_curves = lambda *_: None
    torch.save(updates(settings), folder / f"{ranks.rank()}.pt")
    tiny.run(**settings | STATEFUL | {"out": folder / "whole"})
    tiny.run(**settings | STATEFUL | {"out": folder / "resumed", "steps": 2})
    tiny.run(resume=True, out=folder / "resumed", steps=4)

    class Counting(tiny.PPO):
        def actor_backward(self, minibatch):
            assert len(set(map(tuple, ranks.gather([e.score for e in minibatch.episodes])))) == 1
            return super().actor_backward(minibatch)

    tiny.run(Counting, **settings | TWICE | {"out": folder / "drawing", "reward": draws})

    ranks.stop = stop
    with exit_with_message():
        tiny.run(**settings | {"out": folder / "failed", "reward": fails})
