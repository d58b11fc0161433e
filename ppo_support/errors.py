"""Failures that the user can mend, as short messages instead of tracebacks."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError


class UserError(Exception):
    """Its message names the cause."""


class RewardError(UserError):
    """The reward failed. No update is under way then, so the run's state is fit to save."""


def printable(text: str) -> str:
    """Spells out control characters, so that text cannot command the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextmanager
def exit_with_message(
    memory_advice: str = "Lower --micro-batch-tokens to 512, or use --gradient-checkpointing or --lora-rank.",
) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception class for this.
        phrases = ("out of memory", "can't allocate memory")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases):
            sys.exit(f"error: out of memory. {memory_advice}")
        raise


@contextmanager
def explained(what: str) -> Iterator[None]:
    """For calls into libraries that read the user's files, and fail in many ways of their own."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        if isinstance(error.__cause__ or error, HFValidationError):  # a mistyped path was tried as a hub id
            reason = "no such folder, and not a hub id either"
        raise UserError(f"{what}: {reason}") from error


def require(module: str, package: str | None = None) -> Any:
    """Imports an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module} ({error}). Run: pip install {package or module}") from error
