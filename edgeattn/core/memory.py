"""Telling a lack of memory from the other reasons for which reading or running something fails."""

import errno
import re
from contextlib import suppress

from edgeattn.core.errors import EdgeAttnError

_WORDINGS = re.compile(
    r"can(no|')t allocate memory|(out of|not enough|insufficient) memory|bad_alloc|failed to allocate|alloc failed",
    re.IGNORECASE,
)
"""PyTorch, ONNX Runtime, OpenCV and protobuf raise their everyday classes, and say it only in words."""


def check_memory(error: BaseException, doing: str) -> None:
    """Raise the right error if `error` came of running out of memory. Call it before blaming a file."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, MemoryError) or getattr(cause, "errno", 0) == errno.ENOMEM or _WORDINGS.search(str(cause)):
            raise EdgeAttnError(
                f"Ran out of memory while {doing}. Close other programs, add swap or raise the memory limit, and try "
                "again."
            ) from error
        cause = cause.__cause__ or cause.__context__


def return_free_memory() -> None:
    """glibc keeps what each thread has freed, so a process that keeps starting decoders would creep upwards."""
    import ctypes

    with suppress(OSError, AttributeError):  # Other C libraries lack it.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
