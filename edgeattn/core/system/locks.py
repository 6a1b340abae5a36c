"""Files that exist, locked, only while a process needs them. The system frees the lock of one that is killed.

Windows and a few network file systems have no such locks. There nothing waits, and nothing counts as abandoned.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextmanager
def locked_file(path: Path) -> Iterator[None]:
    """Create `path` and hold it, waiting for any other holder. It is removed afterwards, unless it was renamed."""
    file = _open_locked(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        if file is not None:
            os.close(file)


def _open_locked(path: Path) -> int | None:
    while True:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _lock(file, exclusive=True):
            os.close(file)
            return None
        with suppress(FileNotFoundError):  # The last holder removes the file that we waited for.
            if os.path.samestat(os.fstat(file), path.stat()):
                return file
        os.close(file)


@contextmanager
def holder(path: Path) -> Iterator[bool | None]:
    """Whether a `locked_file` is held, or None if there is no telling. A free one stays free during the block."""
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        try:
            held = False if _lock(file, exclusive=False) else None
        except BlockingIOError:
            held = True
        yield held
    finally:
        os.close(file)


def _lock(file: int, exclusive: bool) -> bool:
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
