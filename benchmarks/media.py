"""Frames, folders and clips of a chosen size, made from real photos and video."""

import shutil
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from edgeattn.core.files import atomic_path
from edgeattn.media.sources.images import list_images, read_image, spread
from edgeattn.media.sources.resolve import read_frames
from edgeattn.media.writers.recorder import Recorder

SIZES = {"480p": (640, 480), "720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}
DISTINCT = 16
"""Enough frames that none is still in the processor's cache when its turn comes again."""


def repeated(items: Sequence | np.ndarray, count: int) -> list:
    return list(islice(cycle(items), count))


def write_frames(path: Path, images: Path, size: str) -> None:
    frames = [cv2.resize(read_image(file), SIZES[size]) for file in spread(list_images(images), DISTINCT)]
    with atomic_path(path) as partial:
        np.save(partial, np.stack(frames))


def write_folder(path: Path, images: Path, count: int) -> None:
    copy_files(path, repeated(spread(list_images(images), count), count))


def copy_files(path: Path, files: Iterable[Path]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.mkdir(exist_ok=True)
    for index, file in enumerate(files):
        shutil.copyfile(file, partial / f"{index:05}{file.suffix}")
    partial.rename(path)


def write_clip(path: Path, video: Path, count: int, size: str | None = None) -> None:
    """H.264 of `count` frames from all through `video`, since its start may show nothing."""
    wanted = set(spread(range(sum(1 for _ in read_frames(video))), count))
    frames = [frame.bgr for frame in read_frames(video) if frame.index in wanted]
    width, height = SIZES[size] if size else frames[0].shape[1::-1]
    with atomic_path(path) as partial:
        recorder = Recorder(partial, (height, width), 30)
        for index, frame in enumerate(repeated(frames, count)):
            recorder.add(cv2.resize(frame, (width, height)), index / 30)
        recorder.close()
