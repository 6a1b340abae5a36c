"""Which frames of a stream follow one another, and how far apart they are."""

from pathlib import PurePath

from edgeattn.core.detections import Detections
from edgeattn.media.records import Frame
from edgeattn.runtime.tracking.bytetrack import ByteTrack
from edgeattn.runtime.wanted import is_above
from edgeattn.tasks.detect import Wanted

FAINT_CONF = 0.1
"""Boxes that score from this up to the caller's threshold are seen by the tracker, and by nobody else."""
ASSUMED_FPS = 30.0
_JITTER_SECONDS = 0.25


class Tracker:
    """Gives ids to the results of one part of a stream, afresh for each video and each folder of images."""

    def __init__(self, wanted: Wanted) -> None:
        self._conf, self._tracks = wanted.conf, ByteTrack()
        self._last: Frame | None = None

    def __call__(self, found: Detections, frame: Frame) -> Detections:
        """Those of `found` that the caller wants, with their ids."""
        seconds = self._last and _seconds_between(self._last, frame)
        if seconds is None:
            self._tracks = ByteTrack()
        self._last, shown = frame, is_above(found.confidence, found.class_id, self._conf)
        ids = self._tracks.update(found.xyxy, found.class_id, shown, seconds or 0.0)
        found = found[shown]
        found.tracker_id = ids
        return found


def _seconds_between(last: Frame, frame: Frame) -> float | None:
    """None if `frame` begins another sequence."""
    if frame.source != last.source or frame.index <= last.index:
        are_images = frame.seconds is None and last.seconds is None and not last.index
        return 1 / ASSUMED_FPS if are_images and PurePath(frame.source).parent == PurePath(last.source).parent else None
    counted = (frame.index - last.index) / (frame.fps or ASSUMED_FPS)
    if frame.seconds is None or last.seconds is None:
        return counted
    timed = frame.seconds - last.seconds
    # Live frames arrive in bursts, so their numbers are the better clock. But no number is used up while disconnected.
    return counted if frame.arrived is not None and timed < counted + _JITTER_SECONDS else timed
