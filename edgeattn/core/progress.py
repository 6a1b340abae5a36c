"""Telling the caller what a slow step is doing. The library prints nothing itself."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """Either a sentence for the user, or the state of a long step, which `text` then names."""

    text: str
    done: int | None = None
    """How many items of the step are done. None for a sentence."""
    total: int | None = None
    """How many there are, where that is known. A step's last report has `done == total`."""


Listener = Callable[[Progress], object]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send this thread's reports to `listener`. With None they go where they went before."""
    token = _listener.set(listener or _listener.get())
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def warning_once() -> Iterator[None]:
    """Drop repeated log messages, for a step that opens several forms of one model."""
    log, said = logging.getLogger("edgeattn"), set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def report(text: str, done: int | None = None, total: int | None = None) -> None:
    if listener := _listener.get():
        listener(Progress(text, done, total))


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, reporting each as a part of one step."""
    done = 0
    try:
        for item in items:
            report(description, done, total)
            yield item
            done += 1
    finally:
        report(description, done, done)
