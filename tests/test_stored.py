"""What a release stored still opens. Never write the samples in stored/ again."""

import functools
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from ppo_support.errors import UserError
from ppo_tools import report, score
from tiny import close


@pytest.fixture(autouse=True, params=["v1", "v2"])
def version(request, tmp_path, monkeypatch):
    shutil.copytree(tiny.ROOT / "tests/stored/v1", tmp_path / "copy")  # both use its models and rows
    monkeypatch.chdir(
        shutil.copytree(tiny.ROOT / "tests/stored" / request.param, tmp_path / "copy", dirs_exist_ok=True)
    )
    return request.param


@pytest.fixture
def resume(version):
    """Format 2 stores absolute paths, and the sample's files have moved since."""
    moved = {"model": "policy", "reward": "scorer", "prompts": "rows.jsonl"} if version == "v2" else {}
    return functools.partial(tiny.run, resume=True, out="run", **moved)


def test_a_stored_run_resumes_as_its_own_release_would_have(resume, version, monkeypatch):
    if version == "v2":  # no release wrote this sample, and its found rate had momentum
        monkeypatch.setattr("ppo_support.options.Options.actor_betas", (0.9, 0.999))
    weights, (first,) = (
        {name: tensor.clone() for name, tensor in tiny.weights("run/model").items()},
        tiny.log("run"),
    )
    shutil.rmtree("run/model")
    resume()
    close(tiny.weights("run/model"), weights, 0)

    assert tiny.log(resume(steps=3))[0] == first
    for actual, expected in zip(tiny.log("run"), tiny.log("", "continued.jsonl"), strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert torch.load("run/checkpoint.pt")["version"] == 2


def test_a_stored_run_refuses_another_model_and_has_a_report(resume):
    with pytest.raises(UserError, match="have changed: --model"):
        resume(model=tiny.save("other", tiny.language_model(seed=5)))
    report.main(["run", "--out=page.html"])
    assert "<polyline" in Path("page.html").read_text()


def test_a_stored_score_file_is_finished():
    output, expected = Path("scored.jsonl"), tiny.log("", "scored.jsonl")
    output.write_bytes(output.read_bytes()[:200])
    settings = {"reward": "scorer", "input": "rows.jsonl", "output": output, "precision": "fp32"}
    score.score_file(score.parse_arguments(tiny.arguments(**settings)))
    assert tiny.log("", output) == [
        row | {"reward": pytest.approx(row["reward"], abs=1e-4)} for row in expected
    ]
