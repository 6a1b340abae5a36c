import itertools
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import Detector, EdgeAttnError
from edgeattn.runtime import scheduler
from tests.support.media import (
    PERIOD,
    ROOT,
    number_of,
    numbered,
    our_threads,
    posix_only,
    wait_until,
    write_image,
    write_video,
)
from tests.support.tiny import picture, write_tiny


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    with Detector(write_tiny(tmp_path_factory.mktemp("model") / "four.onnx", batch=4), device="cpu") as opened:
        opened.concurrency = 3
        yield opened


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1, max_size=4))
def test_every_frame_arrives_in_its_sources_order(batched, shapes):
    lists = [[numbered(number) for number in range(count)] for count, _ in shapes]
    seen = [[] for _ in shapes]
    for result in batched.stream(*(iter(f) if lazy else f for f, (_, lazy) in zip(lists, shapes, strict=True))):
        seen[result.part].append((result.index, number_of(result)))
    assert seen == [[(number, number % PERIOD) for number in range(count)] for count, _ in shapes]


def test_a_slow_consumer_loses_no_frame_of_a_file(detector, tmp_path):
    seen = []
    for result in detector.stream(write_video(tmp_path / "a.mp4", fps=500)):
        time.sleep(0.005)
        seen.append((result.index, number_of(result), result.age, round(result.seconds * 500)))
    assert seen == [(number, number, None, number) for number in range(PERIOD)]


@pytest.mark.parametrize("kind", ["folder", "video"])
def test_batches_are_full(batched, tmp_path, monkeypatch, kind):
    for number in range(10):
        write_image(tmp_path / "folder" / f"{number}.png", numbered(number))
    write_video(tmp_path / "video", 10)
    sizes, run_batch = [], batched.run_batch
    monkeypatch.setattr(
        batched, "run_batch", lambda frames, *rest: sizes.append(len(frames)) or run_batch(frames, *rest)
    )
    assert [number_of(result) for result in batched.stream(tmp_path / kind)] == list(range(10))
    assert sorted(sizes) == [2, 4, 4]


def test_several_frames_are_in_flight(detector, monkeypatch):
    together, run_batch = threading.Barrier(3, timeout=30), detector.run_batch
    monkeypatch.setattr(detector, "run_batch", lambda *args: (together.wait(), run_batch(*args))[1])
    detector.concurrency = 3
    assert len(list(detector.stream([numbered(0)] * 6))) == 6


def test_sources_take_turns(detector, tmp_path):
    path = write_image(tmp_path / "a.jpg")
    results = detector.stream(*[[path] * 50] * 3)
    assert Counter(result.part for result in itertools.islice(results, 30)) == {0: 10, 1: 10, 2: 10}


def test_a_stalled_source_holds_up_no_other(detector):
    release = threading.Event()
    with detector.stream((numbered(0) for _ in iter(release.wait, True)), [numbered(0)] * 30) as results:
        assert [result.index for result in itertools.islice(results, 30)] == list(range(30))
        release.set()


@pytest.mark.parametrize("side", [128, 768])
def test_an_iterable_may_reuse_its_buffer(detector, side):
    frames = [np.kron(numbered(number), np.ones((side // 128, side // 128, 1), np.uint8)) for number in range(12)]

    def camera():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for result, frame in zip(list(detector.stream(camera())), frames, strict=True):
        assert np.array_equal(result.bgr, frame) and np.array_equal(result.detections.xyxy, detector(frame).xyxy)


def test_a_reused_gpu_buffer_is_detected_in_before_it_changes(detector, monkeypatch):
    class OnGpu:
        __cuda_array_interface__ = None

    def camera(buffer):
        for number in range(PERIOD):
            buffer.pixels = numbered(number)
            yield buffer

    run_batch = detector.run_batch
    monkeypatch.setattr(detector, "run_batch", lambda frames, *rest: run_batch([f.pixels for f in frames], *rest))
    assert [number_of(result) for result in detector.stream(camera(OnGpu()))] == list(range(PERIOD))


@pytest.mark.parametrize(("budget", "most"), [(scheduler.MEMORY_BUDGET, 9), (1, 3)])
def test_reading_ahead_is_bounded(detector, monkeypatch, budget, most):
    monkeypatch.setattr(scheduler, "MEMORY_BUDGET", budget)
    detector.concurrency, counter = 2, itertools.count()
    with detector.stream(picture() for _ in counter) as results:
        next(results)
        time.sleep(0.2)
        assert next(counter) <= most


def test_leaving_early_frees_the_threads(detector, tmp_path):
    for _ in detector.stream(write_video(tmp_path / "a.mp4"), itertools.repeat(picture())):
        assert our_threads()
        break
    wait_until(lambda: not our_threads())


def test_a_program_that_never_closes_its_stream_exits_cleanly(model, tmp_path):
    code = "import sys, edgeattn; results = edgeattn.Detector(sys.argv[1]).stream(sys.argv[2]); next(results)"
    command = [sys.executable, "-c", code, model, write_video(tmp_path / "a.mp4", 200)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_errors_come_in_their_turn(detector):
    def failing():
        yield numbered(3)
        raise OSError("unplugged")

    for source, error in (failing(), OSError), ([numbered(3), None], EdgeAttnError):
        results = detector.stream(source)
        assert number_of(next(results)) == 3
        with pytest.raises(error):
            next(results)
        assert list(results) == []


def test_unreadable_files_are_named_after_the_rest_have_run(detector, tmp_path):
    write_image(tmp_path / "c.png")
    for name in "a.jpg", "b.mp4":
        (tmp_path / name).write_text("junk")
    results, errors = [], []
    with pytest.raises(EdgeAttnError, match=r"(?s)a\.jpg.*b\.mp4"):
        results.extend(detector.stream(tmp_path))
    results.extend(detector.stream(tmp_path, on_error=errors.append))
    assert len(results) == len(errors) == 2


FORKING = """
import os, signal, sys, edgeattn
stream = edgeattn.Detector(sys.argv[1], device="cpu").stream(sys.argv[2])
next(stream)
with stream._pipeline.scheduler._lock:  # As one of its threads may hold it.
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
    else:
        signal.alarm(20)
        try:
            next(stream)
        except edgeattn.EdgeAttnError as error:
            print("forked" in str(error))
        stream.close()
        sys.exit()
print(status, len(list(stream)))
"""


@posix_only
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(model, tmp_path):
    command = [sys.executable, "-c", FORKING, model, write_video(tmp_path / "a.mp4", 100)]
    assert subprocess.check_output(command, cwd=ROOT, timeout=120).split() == [b"True", b"0", b"99"]


def test_a_photo_does_not_load_the_video_library(model, tmp_path):
    code = "import sys, edgeattn; next(edgeattn.Detector(sys.argv[1]).stream(sys.argv[2])); exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, model, write_image(tmp_path / "a.jpg")], cwd=ROOT, check=True)
