"""A run's folder: claiming it, its config.json, and saving the policy into it."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ppo_support.errors import UserError
from ppo_support.fast import return_freed_memory
from ppo_support.run.storage import check_disk, locked, remove, replacing
from ppo_support.text.task import Task
from ppo_support.training.models import merged, save_for_sampling
from ppo_support.training.optimizer import Optimizer

LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl", "credit.jsonl")  # a resumed run cuts these back
OTHER_FILES = ("config.json", "notes.jsonl", "report.html", "curves.png", "tensorboard", "wandb")


def new_folder() -> Path:
    stamp = time.strftime("runs/%Y%m%d-%H%M%S")
    for n in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path(stamp + f"-{n}" * (n > 1))).mkdir(parents=True)
            break
    return folder


@contextmanager
def claimed(out: str, resume: bool) -> Iterator[Path]:
    """Holds the folder's lock. A start that fails leaves nothing, so that the mended command can run."""
    is_new = not out or not Path(out).exists()
    folder = Path(out) if out else new_folder()
    try:
        with locked(folder / ".lock", folder):
            if not resume and {path.name for path in folder.iterdir()} - {".lock", ".config.json.partial"}:
                raise UserError(f"{folder} is not empty: choose another --out, or continue it with --resume")
            try:
                yield folder
            except Exception:
                metrics = folder / "metrics.jsonl"
                if not resume and not (metrics.exists() and metrics.stat().st_size):
                    for name in (*LOGS, *OTHER_FILES):
                        remove(folder / name)
                raise
    finally:
        if is_new:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()


def write_config(folder: Path, config: dict[str, Any]) -> None:
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(config | {"versions": versions}, indent=2) + "\n")


def check_room(folder: Path, optimizers: dict[str, Optimizer], checkpoints: bool, evaluations: bool) -> None:
    """A file is written beside the one that it replaces, so the largest must fit twice."""
    policy = 4 * sum(weight.numel() for weight in optimizers["actor"].model.parameters())
    checkpoint = 12 * sum(weight.numel() for each in optimizers.values() for weight in each.float32.values())
    sizes = {"model": policy, "best": evaluations * policy, "checkpoint.pt": checkpoints * checkpoint}
    needed = max(sizes.values()) + sum(size for name, size in sizes.items() if not (folder / name).exists())
    check_disk(folder, needed, "Choose another --out, or use --save-every 0 or --lora-rank.")


def save_policy(path: Path, optimizer: Optimizer, task: Task, base: Any) -> None:
    """In float32. With LoRA the adapter is saved too, and merged into `base`, a model or its name."""
    actor: Any = optimizer.model
    adapter = path.with_name({"model": "adapter", "best": "best-adapter"}[path.name])
    with optimizer.float32_in_model():
        if wrapper := vars(model := actor.model).get("adapter"):
            wrapper.peft_config["default"].base_model_name_or_path = getattr(base, "name_or_path", base)
            with replacing(adapter) as partial:
                wrapper.save_pretrained(partial, save_embedding_layers=False)
                task.chat.tokenizer.save_pretrained(partial)
            return_freed_memory()
            model = merged(adapter, base, task.identity["--model"])
        with replacing(path) as partial:
            save_for_sampling(partial, model, task.chat.tokenizer, actor.temperature, actor.eos_token_ids)
