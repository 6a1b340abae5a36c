"""A frame on its way to the detector, and the same frame with what was found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgeattn.core.errors import EdgeAttnError

if TYPE_CHECKING:
    from edgeattn.core.detections import Detections


class UnreadableError(EdgeAttnError):
    """A file was passed over, wholly or in part, while the rest went on."""


@dataclass(slots=True)
class Frame:
    bgr: np.ndarray
    source: str
    """The file's path, or a camera's address with its secrets hidden."""
    index: int = 0
    """The frame's number in its source, from 0. The numbers of a live source skip dropped frames."""
    seconds: float | None = None
    """Time since the source's first frame; None for an image, a page of one, or an array."""
    fps: float = 0.0
    arrived: float | None = None
    """Live frames only: `time.perf_counter()` when the camera or decoder handed it over."""
    read_seconds: float = 0.0
    decoder: str = ""
    """What decoded it, if it is of a video or a camera."""
    reconnections: int = 0
    """How often its live source has come back so far."""


@dataclass(slots=True)
class Result:
    """What `Detector.stream` yields. The fields from `bgr` to `fps` are those of `Frame`."""

    detections: "Detections"
    bgr: np.ndarray
    source: str
    index: int
    seconds: float | None = None
    fps: float = 0.0
    part: int = 0
    """Which of the sources that run side by side it came from."""
    age: float | None = None
    """Live frames only: seconds from the frame's arrival to this result's."""
    dropped: int = 0
    """Live frames passed over since this source's previous result."""
