"""ByteTrack (Zhang et al., 2022, arXiv:2110.06864), for frames that need not be evenly spaced."""

import lap
import numpy as np

from edgeattn.runtime.overlap import iou
from edgeattn.runtime.tracking.motion import Motion

LOST_SECONDS, LOST_FRAMES = 1.0, 4
"""A track ends when it has been looked for this long, and in this many frames, without being found."""
GAP_SECONDS, LONGEST_GUESS_SECONDS = 1.0, 5.0
"""Over a gap between frames, standing objects are expected to stay. Over a long one, moving ones are given up."""
_LEAST_IOU, _LEAST_FAINT_IOU = 0.2, 0.5
_OTHER_CLASS = 0.6
"""What an overlap counts for if the class differs. A van may be a car and then a truck, but its box stays the same."""
_NEW, _SHOWN, _UNSHOWN = 0.6, 1.0, 0.8
"""The strength of a track's claim, by its last frame. A second box on an object must not take over the first's id."""
_REACH, _DEVIATIONS, _MOST_RESIZING = (1.5, 3.0), 3.0, 1.6
_TRACK = np.dtype([("id", int), ("class_id", int), ("missed", float), ("claim", float)])
Pairs = tuple[np.ndarray, np.ndarray]


class ByteTrack:
    """The tracks of one source. Ids count from 1 and are never used again."""

    def __init__(self) -> None:
        self._motion, self._tracks, self._next_id = Motion(), np.zeros(0, _TRACK), 1

    def __len__(self) -> int:
        return len(self._tracks)

    def update(self, xyxy: np.ndarray, class_id: np.ndarray, shown: np.ndarray, seconds: float) -> np.ndarray:
        """The id of each box that is `shown`, in a frame `seconds` after the last.

        The other boxes are faint ones, which may carry a track on but never start one.
        """
        if seconds > GAP_SECONDS:
            standing = self._motion.halt_standing()
            if seconds > LONGEST_GUESS_SECONDS:
                self._keep(standing)
        boxes, ids = np.ascontiguousarray(xyxy.T, float), np.zeros(len(xyxy), int)
        matched, found = self._match(boxes, class_id, shown, seconds)
        tracks = self._tracks
        self._motion.correct(matched, boxes[:, found])
        ids[found] = tracks["id"][matched]
        tracks["missed"] += min(seconds, LOST_SECONDS / LOST_FRAMES)
        tracks["missed"][matched] = 0
        np.minimum(tracks["claim"], _UNSHOWN, out=tracks["claim"])
        clear = shown[found]
        tracks["claim"][matched[clear]], tracks["class_id"][matched[clear]] = _SHOWN, class_id[found[clear]]
        if len(matched) < len(tracks):
            self._motion.stop_growing(tracks["missed"] > 0)
            self._keep(tracks["missed"] <= LOST_SECONDS)
        if len(new := (shown & (ids == 0)).nonzero()[0]):
            ids[new] = self._start(boxes[:, new], class_id[new])
        return ids[shown]

    def _match(self, boxes: np.ndarray, class_id: np.ndarray, shown: np.ndarray, seconds: float) -> Pairs:
        """Shown boxes by overlap. Then, for the last frame's tracks, faint ones, and last shown ones by distance."""
        tracks, expected = self._tracks, self._motion.advance(min(seconds, LONGEST_GUESS_SECONDS))
        alike = tracks["class_id"][:, None] == class_id
        overlap = iou(expected[:, :, None], boxes[:, None]) * np.where(alike, 1, _OTHER_CLASS)
        box_of, free = np.full(len(tracks), -1), np.ones(len(shown), bool)

        def assign(rows: np.ndarray, columns: np.ndarray, gain: np.ndarray) -> None:
            row, column = _best_pairs(gain)
            box_of[rows[row]], free[columns[column]] = columns[column], False

        def waiting() -> np.ndarray:
            return ((box_of < 0) & (tracks["missed"] == 0)).nonzero()[0]

        gain = overlap[:, shown]
        assign(np.arange(len(tracks)), shown.nonzero()[0], gain * (gain >= _LEAST_IOU) * tracks["claim"][:, None])
        if len(rows := waiting()) and len(columns := (~shown).nonzero()[0]):
            gain = overlap[rows[:, None], columns]
            assign(rows, columns, gain * (gain >= _LEAST_FAINT_IOU))
            rows = waiting()
        if len(rows) and len(columns := (shown & free).nonzero()[0]) and seconds <= LONGEST_GUESS_SECONDS:
            # At few frames a second, an object of unknown speed leaves its box altogether.
            distance, deviation, resizing = self._motion.compare(rows, boxes[:, columns])
            allowed = alike[rows[:, None], columns] & (resizing < _MOST_RESIZING)
            allowed &= distance < np.clip(_DEVIATIONS * deviation, *_REACH)
            assign(rows, columns, allowed * (_REACH[1] ** 2 - distance**2))
        matched = (box_of >= 0).nonzero()[0]
        return matched, box_of[matched]

    def _start(self, boxes: np.ndarray, class_id: np.ndarray) -> np.ndarray:
        new = np.zeros(len(class_id), _TRACK)
        new["id"], new["class_id"], new["claim"] = self._next_id + np.arange(len(new)), class_id, _NEW
        self._next_id += len(new)
        self._tracks = np.concatenate((self._tracks, new))
        self._motion.add(boxes)
        return new["id"]

    def _keep(self, kept: np.ndarray) -> None:
        if not kept.all():
            self._tracks = self._tracks[kept]
            self._motion.keep(kept)


def _best_pairs(gain: np.ndarray) -> Pairs:
    """The rows and columns, each used once at most, whose gains have the greatest sum. A gain of 0 makes no pair."""
    if not gain.size:
        return np.zeros(0, int), np.zeros(0, int)
    column = lap.lapjv(-gain, extend_cost=True, return_cost=False)[0]
    row = ((column >= 0) & (gain[np.arange(len(gain)), column] > 0)).nonzero()[0]
    return row, column[row]
