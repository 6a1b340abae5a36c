"""How much of the FP32 model's answer a converted model keeps. No labels are needed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edgeattn.core.wording import few
from edgeattn.graph.answers import Answerer
from edgeattn.graph.network import Network
from edgeattn.tasks.choice import task_for

CONFIDENT = 0.25
"""The runtime's default threshold: what a user sees."""
SIMILAR = 0.6
"""The least share of a detection's score with which another counts as the same."""
LEAST_KEPT, MOST_ADDED, LEAST_SCORE_RATIO = 0.9, 0.1, 0.85
LEAST_LIKENESS = 0.8
"""Of masks, keypoints or oriented boxes, on average."""
_FEWEST_A_PICTURE = _FEWEST_A_CLASS = 3
_MOST_ROWS = 1000
"""Of each picture. A head that needs NMS spends about ten on an object."""


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = (
        (np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(-1)
    )
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return shared / np.maximum(areas - shared, 1e-9)


@dataclass(frozen=True)
class Agreement:
    images: int
    detections: int
    """FP32's detections above `CONFIDENT`, or where it has none at all, its best few in each picture."""
    faint: bool
    """FP32 had nothing above `CONFIDENT` in any picture, so the comparison says little."""
    kept: float
    """The share of them found again: same class, IoU of 0.5 or more, and at least `SIMILAR` of the score."""
    iou: float
    """The mean IoU of those that were kept."""
    score_change: float
    """The mean absolute change of score."""
    added: int = 0
    """The converted model's detections above `CONFIDENT` that FP32 does not have, by the same rule."""
    score_ratio: float = 1.0
    """The mean score of the detections that were kept, over FP32's."""
    lost_classes: tuple[str, ...] = ()
    """Classes of which most detections were not kept. A rare class hardly shows in `kept`."""
    aspect: str = ""
    """What the task finds beyond boxes: "mask", "keypoint" or "angle"."""
    likeness: float = 1.0
    """In that, of the detections that were kept: the mean mask IoU, keypoint similarity or overlap of turned boxes."""
    misshapen: int = 0
    """How many of them have a likeness below a half."""

    @property
    def fault(self) -> str | None:
        """Why the converted model may not stand in for FP32, if it may not. One change among a few is chance."""
        if self.faint:
            return "cannot be checked, since FP32 detects nothing"
        if round(self.kept * self.detections) < max(LEAST_KEPT * self.detections - 1, 1):
            return f"keeps {self.kept:.0%} of FP32's {self.detections} detections"
        if self.added > MOST_ADDED * self.detections + 1:
            return f"adds {self.added} false detections to FP32's {self.detections}"
        if not LEAST_SCORE_RATIO <= self.score_ratio <= 1 / LEAST_SCORE_RATIO:
            return f"gives scores that are {self.score_ratio:.0%} of FP32's"
        if not self.likeness >= LEAST_LIKENESS or self.misshapen > MOST_ADDED * self.detections + 1:
            return f"changes the {self.aspect}s (likeness {self.likeness:.2f}, {self.misshapen} below a half)"
        return f"loses most detections of {few(self.lost_classes)}" if self.lost_classes else None


def leaders(rows: np.ndarray) -> np.ndarray:
    """For each row, the best row of the same object: itself, or a better one of its class that overlaps it."""
    same = (iou(rows[:, None, :4], rows[None, :, :4]) >= 0.5) & (rows[:, None, 5] == rows[:, 5])
    return (same | np.eye(len(rows), dtype=bool)).argmax(axis=1)


def objects(rows: np.ndarray, threshold: float = CONFIDENT) -> np.ndarray:
    """One row for each object above `threshold`, whether or not the head needs NMS."""
    rows = rows[rows[:, 4] > threshold][:_MOST_ROWS]
    return rows[leaders(rows) == np.arange(len(rows))] if len(rows) else rows


def _doubles(rows: np.ndarray, threshold: float) -> int:
    return min(int((rows[:, 4] > threshold).sum()), _MOST_ROWS) - len(objects(rows, threshold))


def ranked(network: Network, canvases: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Each picture's best rows, among which is whatever is like one of its `objects`; and any prototypes."""
    for answer in Answerer(network)(canvases):
        rows = np.nan_to_num(answer.rows(3 * _MOST_ROWS))
        # A head that gives plain distances can turn a box inside out, and that would not even overlap itself.
        rows[:, :4] = np.sort(rows[:, :4].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        yield rows, None if answer.prototypes is None else answer.prototypes.astype(np.float16)  # Half the memory.


def _likest(rows: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row, the score, IoU and place of the best of `others` on the same object. The score is 0 if none is."""
    overlaps = iou(rows[:, None, :4], others[None, :, :4])
    scores = others[:, 4] * ((overlaps >= 0.5) & (rows[:, None, 5] == others[:, 5]))
    return scores.max(axis=1), overlaps[np.arange(len(rows)), scores.argmax(axis=1)], scores.argmax(axis=1)


class Reference:
    """FP32's answers on some pictures, computed once however many models are compared with them."""

    def __init__(self, original: Network, canvases: np.ndarray) -> None:
        self._info, self._canvases, self._rows = original.info, canvases, list(ranked(original, canvases))
        self._faint = not any(rows[0, 4] > CONFIDENT for rows, _ in self._rows)

    def compare(self, converted: Network) -> Agreement:
        matches, added, task = [], 0, task_for(self._info)
        for (exact, prototypes), (other, theirs) in zip(self._rows, ranked(converted, self._canvases), strict=True):
            expected, found = exact[:_FEWEST_A_PICTURE] if self._faint else objects(exact), objects(other)
            *match, place = _likest(expected, other)
            alike = task.likeness(expected, other[place], prototypes, theirs)
            matches.append(np.column_stack([expected[:, 4:6], *match, alike]))
            added += int((_likest(found, exact)[0] < SIMILAR * found[:, 4]).sum())
            if not self._info.head.nms:  # Then nothing removes a second box on an object.
                added += max(_doubles(other, CONFIDENT) - _doubles(exact, SIMILAR * CONFIDENT), 0)
        before, class_id, after, overlap, likeness = np.concatenate(matches).T
        kept = (after >= SIMILAR * before) & (after > 0)
        counts, kept_counts = (np.bincount(class_id.astype(int), weights) for weights in (None, kept))
        lost = np.flatnonzero((counts >= _FEWEST_A_CLASS) & (kept_counts < counts / 2))
        return Agreement(
            images=len(self._canvases),
            detections=len(kept),
            faint=self._faint,
            kept=float(kept.mean()),
            iou=float(overlap[kept].mean()) if kept.any() else 0.0,
            score_change=float(np.abs(after - before).mean()),
            added=added,
            score_ratio=float(after[kept].sum() / before[kept].sum()) if before[kept].any() else 0.0,
            lost_classes=tuple(self._info.names[index] for index in lost),
            aspect=task.aspect,
            likeness=float(likeness[kept].mean()) if kept.any() else 1.0,
            misshapen=int((likeness[kept] < 0.5).sum()),
        )


def compare(original: Network, converted: Network, canvases: np.ndarray) -> Agreement:
    return Reference(original, canvases).compare(converted)
