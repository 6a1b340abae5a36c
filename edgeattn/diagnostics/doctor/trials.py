"""Using a model in each way that an application does. Each trial returns a sentence and its figures, or raises."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from edgeattn.backends.cuda.driver import Stream, require_gpu
from edgeattn.backends.tensorrt.lane import TensorRtLane
from edgeattn.core.detections import Detections
from edgeattn.core.devices import Device
from edgeattn.core.errors import EdgeAttnError
from edgeattn.diagnostics.bench import bench
from edgeattn.diagnostics.doctor.finding import Outcome
from edgeattn.graph.photos import sample_canvases
from edgeattn.runtime.detector import Detector

THREADS, ROUNDS, SECONDS = 4, 25, 1.0
BEST, PIXELS, SCORE = 10, 1.0, 0.005
"""The same model on the same pixels must repeat its best rows this closely, whatever their scores."""


def threads(model: Path, device: str) -> Outcome:
    with _opened(model, device) as (detector, frames, expected):

        def work(offset: int) -> int:
            def call(turn: int) -> None:
                index = (turn + offset) % len(frames)
                _compare(detector(frames[index]), expected[index], f"called from {THREADS} threads at once")

            return len(_timed(call))

        with ThreadPoolExecutor(THREADS) as pool:
            calls = sum(pool.map(work, range(THREADS)))
        for result, alone in zip(detector.stream(frames), expected, strict=True):
            _compare(result.detections, alone, "in a stream")
    text = f"{calls} calls from {THREADS} threads, and a stream, gave the results of one call at a time"
    return text, {"calls": calls, "lanes": detector.concurrency}


def cuda_graphs(model: Path, device: str) -> Outcome:
    with _opened(model, device) as (detector, frames, expected):
        replayed = _median_ms(detector, frames, expected, "replayed")
        with detector.runner.lane() as lane:  # One thread gets the same lane every time.
            assert isinstance(lane, TensorRtLane)
            if not lane.captured:
                return "this engine cannot be captured, so it runs with plain enqueues", {"plain_ms": replayed}
            lane.drop_graphs()
        plain = _median_ms(detector, frames, expected, "enqueued without its CUDA graph")
    text = f"the same results with the graph ({replayed:.2f} ms a frame) as without it ({plain:.2f} ms)"
    return text, {"graph_ms": replayed, "plain_ms": plain}


def gpu_frames(model: Path, device: str) -> Outcome:
    gpu = require_gpu(Device.of(device).gpu or 0)
    with _opened(model, device) as (detector, frames, expected), gpu.current(), Stream(gpu) as stream:
        on_gpu = []
        for frame in frames:
            stream.upload(address := stream.device_memory(frame.nbytes), frame)
            interface = {"shape": frame.shape, "typestr": "|u1", "data": (address, False), "version": 3}
            on_gpu.append(SimpleNamespace(__cuda_array_interface__=interface))
        stream.synchronize()
        logging.getLogger("edgeattn").addHandler(warnings := BufferingHandler(capacity=100))
        detector(on_gpu[0])  # builds the letterbox's engine, or warns that the host does its work
        logging.getLogger("edgeattn").removeHandler(warnings)
        if warnings.buffer:
            raise EdgeAttnError(warnings.buffer[0].getMessage())
        from_gpu = _median_ms(detector, on_gpu, expected, "given frames on the GPU")
        from_host = _median_ms(detector, frames, expected, "given frames on the host again")
    text = f"the same results from frames on the GPU ({from_gpu:.2f} ms a frame) as on the host ({from_host:.2f} ms)"
    return text, {"gpu_frame_ms": from_gpu, "host_frame_ms": from_host}


def speed(model: Path, device: str) -> Outcome:
    figures = bench(model, device=device, seconds=2 * SECONDS, warmup=SECONDS / 2)
    text = "{:.2f} ms a 1080p frame, and {:.1f} frames/s from {} threads, on {}".format(
        figures["sequential"]["latency_ms"]["total"]["p50"],
        figures["throughput"]["fps"],
        figures["throughput"]["threads"],
        figures["backend"],
    )
    return text, figures


@contextmanager
def _opened(model: Path, device: str) -> Iterator[tuple[Detector, list[np.ndarray], list[Detections]]]:
    """The model, photos and its results on them. Their pixels are doubled, so every letterbox shrinks them alike."""
    with Detector(model, conf=0, device=Device.of(device).for_scoring()) as detector:
        frames = list(sample_canvases(None, detector.info.size_hw).repeat(2, 1).repeat(2, 2))
        yield detector, frames, [detector(frame) for frame in frames]


def _timed(call: Callable[[int], None]) -> list[float]:
    """The seconds of each of `ROUNDS` calls, or of fewer on a slow machine."""
    spent: list[float] = []
    while len(spent) < ROUNDS and (len(spent) < 2 or sum(spent) < SECONDS):
        start = perf_counter()
        call(len(spent))
        spent.append(perf_counter() - start)
    return spent


def _median_ms(detector: Detector, frames: Sequence[Any], expected: Sequence[Detections], how: str) -> float:
    found: list[Detections] = []
    spent = _timed(lambda turn: found.append(detector(frames[turn % len(frames)])))
    for turn, each in enumerate(found):
        _compare(each, expected[turn % len(frames)], how)
    return 1000 * median(spent)


def _compare(found: Detections, expected: Detections, how: str) -> None:
    for rows, others in (expected, found), (found, expected):
        for box, score, class_id in zip(rows.xyxy[:BEST], rows.confidence, rows.class_id, strict=False):
            near = (np.abs(others.xyxy - box).max(1) <= PIXELS) & (np.abs(others.confidence - score) <= SCORE)
            if not (near & (others.class_id == class_id)).any():
                raise EdgeAttnError(
                    f"The model gives other results when it is {how}: only one of the two runs has class {class_id} "
                    f"at {box.round().tolist()} with the score {score:.3f}."
                )
