"""Locks and callbacks that keep nonlin usable in a forked child process."""

import ctypes
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Protocol


class _Lock(Protocol):
    def acquire(self) -> bool: ...

    def release(self) -> None: ...


def hold_across_fork(lock: _Lock) -> None:
    """Hold a `threading` lock during each fork, so that the child never inherits it from a thread that it lacks."""
    if hasattr(os, "register_at_fork"):
        reinitialize = lock._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=reinitialize)


def call_in_forked_child(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


# The locks are created at import, because a fork can happen before or during the first call. A fork acquires them in
# reverse order of registration, which is also the order in which callers nest them.
# `logging` is imported first, so that a fork takes its lock last: code that holds `compile_lock` may use a logger.
intern_lock = threading.RLock()  # held while an expression is looked up or created
compile_lock = threading.RLock()  # held while LLVM is imported or in use
hold_across_fork(intern_lock)
hold_across_fork(compile_lock)

was_forked = ctypes.c_int64(0)  # read by native code, which may be loaded only after the fork
call_in_forked_child(lambda: setattr(was_forked, "value", 1))
