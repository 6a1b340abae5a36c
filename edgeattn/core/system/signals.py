"""Handling signals for the length of a block."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def handling(handler: Any, *numbers: int) -> Iterator[None]:
    """Only the main thread may set a handler, so on any other the signals stay as they are."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
