"""Two processes under torchrun. This file is also the script that they run."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import ppo_support.run
import tiny
from ppo_support import ranks
from ppo_support.errors import RewardError
from test_algorithm import build, gradients_of_one_step
from test_run import STATEFUL, assert_same_run

CASES = [
    [(3, 2), (6, 19), (2, 1), (9, 9), (4, 4), (1, 12)],
    [(3, 2), (5, 7)],
]  # in the second, one rank idles


def torchrun(*command):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return tiny.python(*launcher, *loopback, *command, PYTHONPATH=str(tiny.ROOT), GLOO_SOCKET_IFNAME="lo")


def updates(settings):
    return [gradients_of_one_step(build(settings, scale_scores=True), tiny.batch(case)) for case in CASES]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes(settings, tmp_path):
    torchrun(__file__, json.dumps(settings, default=str))
    alone = updates(settings)
    for rank in (0, 1):
        for (metrics, gradients), expected in zip(torch.load(tmp_path / f"{rank}.pt"), alone, strict=True):
            assert metrics == pytest.approx(expected[0], abs=1e-4)
            tiny.close(gradients, expected[1])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert [row["step"] for row in tiny.log(tmp_path / "whole")] == [1, 2, 3, 4]
    assert torch.load(tmp_path / "failed/checkpoint.pt")["step"] == 1


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    folder = Path(settings["out"]).parent
    ranks.start(torch.device("cpu"))
    ranks.stop = ppo_support.run.plot_curves = lambda *_: None
    torch.save(updates(settings), folder / f"{ranks.rank()}.pt")
    tiny.run(**settings | STATEFUL | {"out": folder / "whole"})
    tiny.run(**settings | STATEFUL | {"out": folder / "resumed", "steps": 2})
    tiny.run(resume=True, out=folder / "resumed", steps=4)

    failing = folder / f"fails_on_{os.environ['RANK']}.py"  # only the second process, at its second step
    failing.write_text(
        f"n = [0]\ndef f(prompts, **_):\n n[0] += {ranks.rank()}\n return [1 / (2 - n[0])] * len(prompts)"
    )
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        tiny.run(**settings | {"out": folder / "failed", "reward": f"{failing}:f"})
    torch.distributed.destroy_process_group()
