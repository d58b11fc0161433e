"""A reward function is other people's code: it may fork, spawn, exit or raise anything."""

import asyncio
import hashlib
import importlib
import inspect
import sys
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ppo_support import own
from ppo_support.errors import RewardError, Stopped, UserError


def names_a_function(source: str) -> bool:
    """file.py:function, or package.module:function"""
    module, _, name = source.rpartition(":")
    is_dotted = all(part.isidentifier() for part in [*module.split("."), name])
    return ".py:" in source or source.endswith(".py") or (is_dotted and not Path(source).exists())


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Whatever it raises, an exit too, becomes a RewardError with the user's part of the traceback."""
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # puts it back if the code switches it
            yield
    except (Stopped, RewardError):
        raise
    except BaseException as error:
        ours, told = str(Path(__file__).parent), traceback.TracebackException.from_exception(error)
        hidden = (ours, "<frozen", contextmanager.__code__.co_filename, stubs().name)
        told.stack[:] = [frame for frame in told.stack if not frame.filename.startswith(hidden)]
        is_clash = isinstance(error, ImportError | AttributeError) and any(
            f"{kind} '{name}'" in str(error) for name in own.NAMES for kind in ("from", "module")
        )
        clash = f"\nPlain PPO also has modules called {', '.join(own.NAMES)}: rename yours." * is_clash
        raise RewardError(
            f"{what} {type(error).__name__}\n{''.join(told.format()).strip()}{clash}"
        ) from error


@cache
def stubs() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="ppo-rewards-")


def load_function(source: str) -> Callable:
    location, _, name = source.rpartition(":")
    if not location or not name.isidentifier():
        raise UserError(f"--reward {source}: name the function too, as in file.py:function")
    if not location.endswith(".py") and Path(f"{location}.py").exists():
        location += ".py"
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"cannot load {location}: there is no such file")
    with users_code(f"cannot load {location}:"):
        module = (
            import_file(Path(location).resolve()) if location.endswith(".py") else import_module(location)
        )
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{location} has no function {name!r}")
    return function


def import_module(name: str) -> Any:
    add_to_path(str(Path.cwd()))
    return importlib.import_module(name)


def add_to_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def import_file(path: Path) -> Any:
    """Under a name of its own, since it may be called reward.py. A stub lets spawned children import it."""
    name = f"user_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    stub = f"import {__name__}\n{__name__}.run_file({str(path)!a}, globals())\n"
    Path(stubs().name, f"{name}.py").write_text(stub)
    add_to_path(stubs().name)
    sys.modules.pop(name, None)  # it may have been edited
    importlib.invalidate_caches()
    return importlib.import_module(name)


def run_file(file: str, variables: dict[str, Any]) -> None:
    """Its own neighbours come first while it loads, even one with the name of one of our files."""
    path, variables["__file__"] = Path(file), file
    sys.path.insert(0, str(path.parent))
    neighbours = [name for name in own.NAMES if name != path.stem and path.with_name(f"{name}.py").exists()]
    try:
        with own.set_aside(neighbours):
            exec(compile(path.read_bytes(), file, "exec"), variables)
    finally:
        sys.path.remove(str(path.parent))
        add_to_path(str(path.parent))


def accepted(function: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def await_all(awaitables: dict[str, Awaitable], loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    """Together, and on another thread, since a notebook's own runs a loop already."""

    async def one(name: str) -> Any:
        with users_code(f"the reward {name} raised"):
            return await awaitables[name]

    async def together() -> dict[str, Any]:
        return dict(zip(awaitables, await asyncio.gather(*map(one, awaitables)), strict=True))

    def work() -> None:
        try:
            with users_code("a reward raised"):
                outcome.set_result(loop.run_until_complete(together()))
        except RewardError as error:
            outcome.set_exception(error)

    outcome: Future[dict[str, Any]] = Future()
    threading.Thread(target=work, daemon=True).start()  # a daemon, so that one that hangs can be left
    return outcome.result()
