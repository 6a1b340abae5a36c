"""Which frame runs next, and which result is delivered next, when several sources share one engine."""

import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from edgeattn.core.detections import Detections
from edgeattn.media.records import Frame

MEMORY_BUDGET = 1 << 30
"""Roughly the bytes of frames that may be running or undelivered. As many again may be read ahead."""
_POLL_SECONDS = 0.1
GATHER_SECONDS = 0.04
"""The longest that a part of a batch waits for the rest. It is a camera's frame time, in which all others deliver."""

Item = Path | Frame | Exception
"""An image file yet to be decoded, a frame, or a failure to report in its turn."""


@dataclass(eq=False)
class Feed:
    """One source's queues: items read ahead, then jobs that are running or undelivered, both in order."""

    number: int
    waiting: deque[Item] = field(default_factory=deque)
    jobs: deque["Job"] = field(default_factory=deque)
    reading: bool = True
    patient: bool = False
    """More is sure to come soon, so it pays to wait for a full batch."""
    live: bool = False
    frame_bytes: int = 1
    last_turn: int = 0
    next_index: int = 0


@dataclass(slots=True, eq=False)
class Job:
    feed: Feed
    item: Item
    detections: Detections | None = None
    done_at: float | None = None
    """On the clock that runs only while the consumer is busy elsewhere."""


class Scheduler:
    """Readers `put`, workers `take` and `finish`, and one consumer calls `deliver`.

    Sources take turns. A live source holds only its newest frame, and gives it to a worker at the last moment.
    A part of a batch runs at once on an idle engine. Beside another it would only slow both, so it waits to be filled.
    """

    def __init__(self, feeds: list[Feed], batch: int, workers: int) -> None:
        self.stopped = False
        self._feeds, self._batch, self._workers = feeds.copy(), batch, workers
        self._lock = threading.Lock()
        self._work, self._result = threading.Condition(self._lock), threading.Condition(self._lock)
        self._room = {feed: threading.Condition(self._lock) for feed in feeds}
        self._turn, self._busy_seconds, self._left_at = 0, 0.0, 0.0
        self._running, self._gathering_until = 0, 0.0

    def put(self, feed: Feed, item: Item, borrowed: bool = False) -> None:
        """Queue an item, and return when the source may read on: if `borrowed`, only once it has been detected in."""
        with self._lock:
            if isinstance(item, Frame):
                feed.frame_bytes = getattr(item.bgr, "nbytes", 1)
                if item.arrived is not None:
                    feed.live = True
                    feed.waiting.clear()
            feed.waiting.append(item)
            self._work.notify()
            while not self.stopped and not feed.live and self._must_pause(feed, borrowed):
                self._room[feed].wait()

    def end(self, feed: Feed) -> None:
        with self._lock:
            feed.reading = False
            self._work.notify()
            self._result.notify()

    def take(self) -> list[Job]:
        """Up to a batch of jobs, shared among the sources that have some. Empty once stopped."""
        with self._lock:
            ready: list[Feed] = []
            while not self.stopped:
                ready = [feed for feed in self._feeds if self._is_ready(feed)]
                if ready and (seconds := self._gathering_seconds(ready)) <= 0:
                    break
                self._work.wait(seconds if ready else None)
            self._running, self._gathering_until = self._running + 1, 0.0
            jobs: list[Job] = []
            while not self.stopped and ready and len(jobs) < self._batch:
                feed = min(ready, key=lambda feed: (len(feed.jobs), feed.last_turn))
                jobs.append(Job(feed, feed.waiting.popleft()))
                feed.jobs.append(jobs[-1])
                if feed.reading:
                    self._room[feed].notify()
                if not feed.waiting or len(feed.jobs) >= self._window(feed):
                    ready.remove(feed)
            if ready:
                self._work.notify()
            return jobs

    def finish(self, jobs: list[Job]) -> None:
        with self._lock:
            now = self._busy_seconds + (perf_counter() - self._left_at if self._left_at else 0)
            self._running -= 1
            if self._gathering_until:
                self._work.notify()
            for job in jobs:
                job.done_at = now
                if job.feed.reading and not job.feed.waiting:
                    self._room[job.feed].notify()
                if job is job.feed.jobs[0]:
                    self._result.notify()

    def deliver(self) -> Job | None:
        """The next finished job of the source whose turn it is, or None at the end."""
        with self._lock:
            self._busy_seconds += perf_counter() - self._left_at if self._left_at else 0
            self._left_at = 0.0
            while not self.stopped:
                self._feeds = [feed for feed in self._feeds if feed.reading or feed.waiting or feed.jobs]
                if not self._feeds:
                    break
                due = [feed for feed in self._feeds if feed.jobs or self._is_ready(feed)]
                feed = min(due or self._feeds, key=lambda feed: feed.last_turn)
                if not feed.jobs or feed.jobs[0].done_at is None:
                    self._result.wait(_POLL_SECONDS)  # A signal handler can set `stopped`, but cannot take the lock.
                    continue
                job = feed.jobs.popleft()
                self._work.notify()
                if not self._is_stale(job):
                    self._turn = feed.last_turn = self._turn + 1
                    self._left_at = perf_counter()
                    return job
        return None

    def close(self) -> None:
        with self._lock:
            self.stopped = True
            for condition in self._work, self._result, *self._room.values():
                condition.notify_all()

    def _window(self, feed: Feed) -> int:
        """How many jobs a source may have: enough to keep the workers busy, within its share of memory."""
        share = -(-self._workers * self._batch // len(self._feeds))
        if feed.live:
            return share
        return max(self._batch, min(2 * share, MEMORY_BUDGET // len(self._feeds) // feed.frame_bytes))

    def _is_ready(self, feed: Feed) -> bool:
        if not feed.waiting:
            return False
        wanted = self._batch if feed.patient and not feed.live else 1
        return (len(feed.waiting) >= wanted or not feed.reading) and len(feed.jobs) + wanted <= self._window(feed)

    def _gathering_seconds(self, ready: list[Feed]) -> float:
        """How much longer it pays to wait for more frames."""
        if not self._running or self._batch == 1:
            return 0
        room = {feed: self._window(feed) - len(feed.jobs) for feed in self._feeds}
        if sum(min(len(feed.waiting), room[feed]) for feed in ready) >= self._batch:
            return 0
        if not any(
            feed.reading and len(feed.waiting) < min(room[feed], 1 if feed.live else self._batch) for feed in room
        ):
            return 0
        self._gathering_until = self._gathering_until or perf_counter() + GATHER_SECONDS
        return self._gathering_until - perf_counter()

    def _must_pause(self, feed: Feed, borrowed: bool) -> bool:
        if borrowed:
            return bool(feed.waiting) or any(job.done_at is None for job in feed.jobs)
        return len(feed.waiting) >= self._window(feed)

    def _is_stale(self, job: Job) -> bool:
        """Whether a live result lay unclaimed for half a frame time, and a newer frame can replace it."""
        frame, feed = job.item, job.feed
        if not (feed.live and isinstance(frame, Frame) and (feed.waiting or feed.jobs)) or job.done_at is None:
            return False
        return self._busy_seconds - job.done_at > 0.5 / frame.fps
