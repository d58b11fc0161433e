"""Messages for the terminal, and failures that the user can mend as short messages."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm


class UserError(Exception):
    """Its message names the cause."""


class RewardError(UserError):
    """The user's reward failed."""


class Stopped(KeyboardInterrupt):
    """A signal stopped the work. Its number is the only argument."""


def printable(text: str) -> str:
    """Spells out control characters, so that text cannot command the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Only the first process speaks. A terminal that has gone is no reason to stop."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0):
        encoding = sys.stdout.encoding or "utf-8"
        with suppress(OSError):
            tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for this."""
    said = isinstance(error, RuntimeError) and any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def exit_with_message(memory_advice: str = "Use --lora-rank or --gradient-checkpointing.") -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + stop.args[0] if isinstance(stop, Stopped) else 130)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory. {memory_advice}")
        raise


@contextmanager
def explained(what: str) -> Iterator[None]:
    """For calls into libraries that read or write the user's files, and fail in many ways of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        # torch reports a full disk as a wrong position in its file, while it handles the true cause.
        hides_cause = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)
        reason = " ".join(str(error.__context__ if hides_cause else error).split())[:400]
        if isinstance(error.__cause__ or error, HFValidationError):  # a mistyped path was tried as a hub id
            reason = "no such folder, and not a hub id either"
        raise UserError(f"{what}: {reason or type(error).__name__}") from error


def require(module: str, package: str | None = None) -> Any:
    """Imports an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module} ({error}). Run: pip install {package or module}") from error
