import pytest
import torch
import transformers

import tiny

transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Only the tests marked for it see a GPU, so that the rest mean the same on every machine."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for child processes
        for backend in (torch.cuda, torch.mps):
            monkeypatch.setattr(backend, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tiny.save(folder / "model", tiny.language_model())
    tiny.save(folder / "scorer", tiny.classifier())
    tiny.write_jsonl(
        folder / "prompts.jsonl", [{"prompt": f"Say {'o' * (i % 5)}{i}", "n": i} for i in range(40)]
    )
    (folder / "reward.py").write_text(
        "import random\n"
        "def vowels(completions, **others):\n"
        "    return [sum(c in 'aeiouAEIOU' for c in text) + 0.01 * random.random() for text in completions]\n"
    )
    return folder


@pytest.fixture
def settings(files, tmp_path):
    """A whole run, in a fraction of a second."""
    paths = {"model": files / "model", "prompts": files / "prompts.jsonl", "out": tmp_path / "run"}
    sizes = {"steps": 2, "batch_size": 8, "max_new_tokens": 8, "lr": 1e-3, "critic_lr": 1e-3, "eval_every": 0}
    return paths | sizes | {"reward": f"{files}/reward.py:vowels", "device": "cpu", "precision": "fp32"}


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only the tests marked for it draw."""
    if "curves" not in request.keywords:
        monkeypatch.setattr("ppo_support.run.journal.plot_curves", lambda folder: None)
