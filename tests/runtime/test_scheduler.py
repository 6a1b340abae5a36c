"""How frames of several sources are gathered into batches."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from edgeattn.media.records import Frame
from edgeattn.runtime import scheduler
from edgeattn.runtime.scheduler import Feed, Scheduler


@pytest.fixture
def cameras(monkeypatch):
    """Four of them on an engine with a batch of three, which is running the first one's first frame."""
    monkeypatch.setattr(scheduler, "GATHER_SECONDS", 600)
    feeds = [Feed(number) for number in range(4)]
    shared = Scheduler(feeds, batch=3, workers=4)

    def arrive(*numbers):
        for number in numbers:
            shared.put(feeds[number], Frame(np.zeros(1), "camera", fps=30, arrived=0.0))

    arrive(0)
    running = shared.take()  # An idle engine waits for nothing.
    with ThreadPoolExecutor(1) as pool:
        yield shared, feeds, arrive, running, lambda: pool.submit(shared.take)
        shared.close()


def test_a_busy_engine_gets_a_full_batch(cameras):
    _, _, arrive, _, take = cameras
    arrive(1, 2)
    assert not wait([taken := take()], 0.05).done
    arrive(3)
    assert [job.feed.number for job in taken.result(60)] == [1, 2, 3]


@pytest.mark.parametrize("reason", ["the engine is idle", "the others have ended", "the others have stalled"])
def test_a_part_of_a_batch_runs_when(cameras, monkeypatch, reason):
    shared, feeds, arrive, running, take = cameras
    if "stalled" in reason:
        monkeypatch.setattr(scheduler, "GATHER_SECONDS", 0.01)
    arrive(1)
    wait([taken := take()], 0.05)
    if "idle" in reason:
        shared.finish(running)
    for number in (0, 2, 3) * ("ended" in reason):
        shared.end(feeds[number])
    assert len(taken.result(60)) == 1
