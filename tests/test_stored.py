"""What a release stored still opens. Commit 96b5ee5 wrote stored/v1: never write it again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from ppo_tools import score
from tiny import close


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/stored/v1", tmp_path / "v1"))


def test_a_stored_run_resumes():
    weights, (first,) = load_file("run/model/model.safetensors"), tiny.log("run")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    shutil.rmtree("run/model")
    tiny.run(resume=True, out="run")
    close(load_file("run/model/model.safetensors"), weights, 0)

    tiny.run(resume=True, out="run", steps=2)
    assert tiny.log("run")[0] == first
    assert tiny.log("run")[1]["kl_coef"] == pytest.approx(0.05 * 0.98)  # step 1 had no KL, so beta fell
    checkpoint = torch.load("run/checkpoint.pt")
    assert checkpoint["state"]["count"] == 8  # the scores of both steps
    assert [learner["optimizer"][0]["step"] for learner in checkpoint["learners"].values()] == [8, 8]


def test_a_stored_score_file_is_finished():
    output, expected = Path("scored.jsonl"), tiny.log("", "scored.jsonl")
    output.write_bytes(output.read_bytes()[:200])
    settings = {"reward": "scorer", "input": "rows.jsonl", "output": output, "precision": "fp32"}
    score.score_file(score.parse_arguments(tiny.arguments(**settings)))
    assert tiny.log("", output) == [
        row | {"reward": pytest.approx(row["reward"], abs=1e-4)} for row in expected
    ]
