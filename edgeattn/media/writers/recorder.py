"""Writing H.264 MP4, which browsers and ordinary players open. OpenCV's wheels cannot."""

import struct
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import writing
from edgeattn.core.letterbox import letterbox

MAX_SIDE = 16384
_TICK = Fraction(1, 90_000)
_BT601 = 6
_QUICKEST = {"preset": "ultrafast", "qp": "25"}
"""A fixed quantiser spares x264 its trial encoding of each frame, which is a third of its time."""


class Recorder:
    """Frames keep their own times, so a recording with dropped frames plays at the true speed.

    Errors speak of `name`, where `path` is only a partial file.
    """

    def __init__(self, path: Path, size_hw: tuple[int, ...], fps: float, name: Path | None = None) -> None:
        self.path, self._name, self._size_hw, self._last_tick = path, name or path, (size_hw[0], size_hw[1]), -1
        if max(size_hw) > MAX_SIDE:
            raise EdgeAttnError(f"Cannot write {self._name}: H.264 holds {MAX_SIDE} pixels a side. Shrink the source.")
        with writing(self._name):
            path.parent.mkdir(parents=True, exist_ok=True)
            # In fragments until it is closed, so that a power cut leaves a file that plays.
            options = {"movflags": "hybrid_fragmented+frag_keyframe+empty_moov", "flush_packets": "1"}
            self._file = av.open(str(path.absolute()), "w", "mp4", options=options)
        self._video = self._file.add_stream("libx264", Fraction(fps).limit_denominator(1001), _QUICKEST)
        codec = self._video.codec_context
        codec.height, codec.width = (side + side % 2 for side in size_hw)
        codec.pix_fmt, codec.colorspace, codec.gop_size = "yuv420p", _BT601, max(1, round(2 * fps))
        codec.time_base = self._video.time_base = _TICK

    def add(self, bgr: np.ndarray, seconds: float) -> None:
        height, width = self._size_hw
        if bgr.shape[:2] != self._size_hw:  # A broadcast may change its size midway.
            bgr = letterbox(bgr, self._size_hw)[0]
        if height % 2 or width % 2:
            bgr = cv2.copyMakeBorder(bgr, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes: np.ndarray = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")  # Unlike from_ndarray, it copies nothing.
        self._last_tick = max(round(seconds / _TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TICK
        with writing(self._name):
            self._file.mux(self._video.encode(frame))

    def close(self) -> None:
        with writing(self._name):
            try:
                with self._file:
                    self._file.mux(self._video.encode())
            except OSError:
                with suppress(OSError):
                    _drop_torn_end(self.path)
                raise


def _drop_torn_end(path: Path) -> None:
    """Keep the whole fragments. FFmpeg opens nothing of a file that a full disk cut in a fragment's header."""
    with path.open("r+b") as file:
        size, start, whole, previous = path.stat().st_size, 0, 0, b""
        while start + 8 <= size:
            file.seek(start)
            length, kind = struct.unpack(">I4s", file.read(8))
            if length < 8:  # The size is in another form, which only a finished file has.
                return
            start += length
            if previous == b"moof" and start <= size:
                whole = start
            previous = kind
        if whole:
            file.truncate(whole)
