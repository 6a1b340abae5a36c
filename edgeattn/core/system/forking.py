"""Objects whose threads a forked process does not inherit."""

import os
import weakref
from typing import Protocol


class Threaded(Protocol):
    def after_fork(self) -> None:
        """Called in the child, where every lock may be held and no other thread exists."""


_watched: "weakref.WeakSet[Threaded]" = weakref.WeakSet()


def watch(owner: Threaded) -> None:
    _watched.add(owner)


def abandon(inherited: object) -> None:
    """Keep `inherited` from being destroyed, even at exit: its destructor would wait for threads that are not here."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _in_child() -> None:
    for owner in list(_watched):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
