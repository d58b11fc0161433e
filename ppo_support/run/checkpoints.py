"""The format of checkpoint.pt. Loading one runs no code."""

from pathlib import Path
from typing import Any, TypedDict

import torch

from ppo_support.errors import UserError, explained
from ppo_support.options import flag
from ppo_support.run.arguments import RATES
from ppo_support.run.storage import replacing
from ppo_support.training.optimizer import Optimizer, scheduled

VERSION = 2


class Progress(TypedDict):
    step: int  # the last finished step
    evaluated: int  # the last evaluated step
    log_sizes: dict[str, int]  # in bytes
    state: dict[str, float]  # the algorithm's
    identity: dict[str, str]  # digests of the model, the data and the rewards


def save_checkpoint(path: Path, optimizers: dict[str, Optimizer], progress: Progress) -> None:
    learners = {
        name: {"weights": optimizer.float32, "optimizer": optimizer.adam.state_dict()["state"]}
        for name, optimizer in optimizers.items()
    }
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"version": VERSION, "learners": learners, **progress}, file)


def read_checkpoint(path: Path, config: dict[str, Any]) -> tuple[dict[str, Any], Progress]:
    """Each optimizer's tensors, and the progress. `config` is the run's, as it was saved."""
    with explained(f"cannot load {path}"):
        saved = torch.load(path, "cpu", weights_only=True)
        if (version := saved.pop("version")) not in (1, VERSION):
            raise UserError(f"{path} has format {version}, but this release reads up to {VERSION}")
        if version == 1:
            saved["identity"] = {"--prompts or --eval-prompts": saved.pop("prompts")}
            scheduled(
                saved["step"], config["steps"], config["warmup_steps"], config["schedule"], saved["state"]
            )
        return saved.pop("learners"), saved


def changes(
    was: dict[str, str], now: dict[str, str], before: dict[str, Any], config: dict[str, Any]
) -> list[str]:
    """Compares two identities and two configurations. Says what may differ, and refuses the rest."""
    refused = [name for name in was if now[name] != was[name] and name != "code"]
    if "--model" not in was:  # format 1 knows these only by their paths
        refused += [flag(name) for name in ("model", "reward", "reward_base") if config[name] != before[name]]
    if refused:
        raise UserError(f"since this run started, these have changed: {', '.join(refused)}. Start a new run.")
    rates = [name for name in RATES if config[name] != before[name]]
    notes = [f"{flag(name)} changes from {before[name]} to {config[name]}." for name in rates]
    notes += ["The reward's code has been edited."] * (was.get("code", now["code"]) != now["code"])
    return [note.replace("None", "its default") for note in notes]


def load_learners(learners: dict[str, Any], optimizers: dict[str, Optimizer]) -> None:
    if learners.keys() != optimizers.keys():
        raise UserError("the algorithm has changed since this run started, which --resume cannot follow")
    with explained("the checkpoint does not fit the model"):
        for name, optimizer in optimizers.items():
            for key, weight in optimizer.float32.items():
                weight.copy_(learners[name]["weights"].pop(key))
            optimizer.copy_to_model()
            optimizer.adam.load_state_dict(
                optimizer.adam.state_dict() | {"state": learners[name]["optimizer"]}
            )
