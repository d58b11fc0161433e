"""actor.py, critic.py and reward.py, even where the user has files of those names, which stay theirs."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

NAMES = ("logprobs", "actor", "critic", "reward")  # each may import those before it


@contextmanager
def set_aside(names: Iterable[str]) -> Iterator[None]:
    """These modules can be imported anew in the block, and are as before afterwards."""
    before = {name: sys.modules.pop(name, None) for name in names}
    try:
        yield
    finally:
        for name, module in before.items():
            sys.modules.pop(name, None)
            sys.modules.update({name: module} if module else {})


def our_file(name: str) -> Path:
    return Path(__file__).resolve().parents[1] / f"{name}.py"


def is_taken(name: str) -> bool:
    module = sys.modules.get(name)
    found = (
        getattr(module, "__file__", "") if module else getattr(importlib.util.find_spec(name), "origin", "")
    )
    return not found or Path(found).resolve() != our_file(name)


def import_privately(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{__name__}_{name}", our_file(name))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


TAKEN = [name for name in NAMES if is_taken(name)]
with set_aside(TAKEN):
    for taken in TAKEN:
        sys.modules[taken] = import_privately(taken)
    import reward as text  # its helpers for text serve the policy too
    from actor import ATTENTION, Actor, Decoder, Generation, has_hooks
    from critic import Critic
    from reward import Encoding, Messages, RewardModel

__all__ = ["ATTENTION", "Actor", "Critic", "Decoder", "Encoding", "Generation", "Messages", "RewardModel"]
__all__ += ["has_hooks", "text"]
