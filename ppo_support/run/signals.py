"""Ctrl-C, SIGTERM and a terminal that closes stop a job at a moment when its work can be saved."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from ppo_support.errors import Stopped

NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Signals:
    """In its block a signal raises Stopped if `is_safe()`, and is otherwise left in `received`."""

    def __init__(self, is_safe: Callable[[], bool] = bool) -> None:
        self.is_safe, self.received = is_safe, 0
        self.before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other can have handlers
            spare_children()
            heeded = [number for number in NUMBERS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self.before = {number: signal.signal(number, self) for number in heeded}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def __call__(self, number: int, frame: Any) -> None:
        again, first, self.received = self.received == number == signal.SIGINT, not self.received, number
        if again or (first and self.is_safe()):
            raise Stopped(number)
        with suppress(OSError):
            os.write(2, b"\nStopping as soon as the work is saved. Ctrl-C again leaves at once.\n")


@functools.cache
def spare_children() -> None:
    """A reward's forked workers must not keep our handlers, or terminate() would never end them."""
    masks = threading.local()

    def block() -> None:  # until the child has its own handlers
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, NUMBERS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def reset() -> None:
        for number in NUMBERS:
            if isinstance(handler := signal.getsignal(number), Signals):
                signal.signal(number, handler.before.get(number, signal.SIG_DFL))
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
