"""Slow writes, off the thread that takes results."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """Runs tasks on threads. `submit` waits when they fall behind, and a task's error surfaces in a later call.

    It surfaces in `close` too, so that what the tasks were writing is never taken to be whole.
    """

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "edgeattn-write")
        self._pending: deque[Future] = deque()
        self._limit = 2 * threads + 2

    def submit(self, task: Callable[..., object], *args: object) -> None:
        self._pending.append(self._pool.submit(task, *args))
        while self._pending and (len(self._pending) > self._limit or self._pending[0].done()):
            self._pending[0].result()
            self._pending.popleft()

    def close(self) -> None:
        self._pool.shutdown()
        while self._pending:
            self._pending.popleft().result()
