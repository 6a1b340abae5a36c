"""Saving annotated images and videos."""

from contextlib import ExitStack, closing

import cv2
import numpy as np

from edgeattn.backends.cuda.frames import on_host
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.frames import as_frame
from edgeattn.core.own_files import OwnFolder
from edgeattn.core.system.machine import usable_cores
from edgeattn.media.records import Result
from edgeattn.media.sources.images import IMAGE_SUFFIXES
from edgeattn.media.writers.background import Background
from edgeattn.media.writers.output_names import Key, dated, page_name, unique_names

LIVE_FILE_SECONDS = 3600
"""A camera gets a new file this often, since the index of an open one grows in memory."""
_KEPT_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def plan_pictures(names: dict[Key, str]) -> dict[Key, str]:
    def suffix_for(old: str) -> str | None:
        return None if old in _KEPT_SUFFIXES else ".jpg" if old in IMAGE_SUFFIXES else ".mp4"

    return unique_names(names, suffix_for)


def annotated(result: Result) -> np.ndarray:
    return result.detections.draw(on_host(as_frame(result.bgr)))


class AnnotatedCopies:
    """Images are drawn and encoded on all cores, and each video on a thread of its own."""

    def __init__(self, folder: OwnFolder, files: dict[Key, str]) -> None:
        self._folder, self._files = folder, files
        self._stills = Background(min(usable_cores(), 16))
        self._videos: dict[int, _Video] = {}

    def write(self, result: Result) -> None:
        name = self._files[result.part, result.source]
        if result.seconds is None:
            self._stills.submit(self._save_still, result, page_name(name, result.index))
            return
        video = self._videos.get(result.part)
        if video and not video.continues_with(result):
            self._videos.pop(result.part).close()
        if result.part not in self._videos:
            self._videos[result.part] = _Video(self._folder, name, result)
        self._videos[result.part].write(result)

    def _save_still(self, result: Result, name: str) -> None:
        path = self._folder.folder / name
        ok, content = cv2.imencode(path.suffix, annotated(result))
        if not ok:
            raise EdgeAttnError(f"Cannot write {path}: its format cannot hold this size. Convert the source to PNG.")
        self._folder.write(name, content.tobytes())

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._stills.close)
            for video in self._videos.values():
                stack.callback(video.close)


class _Video:
    """A file's copy takes its name once it is closed. A camera's is written in place, and is never replaced."""

    def __init__(self, folder: OwnFolder, name: str, first: Result) -> None:
        from edgeattn.media.writers.recorder import Recorder

        self._start, self._shape = first.seconds or 0.0, first.bgr.shape
        path = folder.folder / name
        with ExitStack() as stack:
            if first.age is None:
                written = stack.enter_context(folder.replacing(name))
            else:
                written = path = dated(folder.prepare(path.parent) / path.name, path.suffix)
            self._recorder = stack.enter_context(closing(Recorder(written, first.bgr.shape[:2], first.fps, path)))
            self._thread = stack.enter_context(closing(Background(1)))
            self._stack = stack.pop_all()

    def continues_with(self, result: Result) -> bool:
        if result.age is None:
            return result.index > 0
        return result.bgr.shape == self._shape and (result.seconds or 0) - self._start < LIVE_FILE_SECONDS

    def write(self, result: Result) -> None:
        self._thread.submit(self._add, result)

    def _add(self, result: Result) -> None:
        self._recorder.add(annotated(result), (result.seconds or 0) - self._start)

    def close(self) -> None:
        self._stack.close()
