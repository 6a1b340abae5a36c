"""The pictures in which a lower precision differs most from FP32, and how."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edgeattn.calibration.agreement import CONFIDENT, iou
from edgeattn.core.description.metadata import Precision
from edgeattn.core.detections import Detections
from edgeattn.core.devices import Device
from edgeattn.evaluation.labels import Sample
from edgeattn.runtime.detector import Detector

FAINT = 0.05
"""Detections down to this are looked at, to tell one that slipped under the threshold from one that is gone."""
_SAME_OBJECT, _SAME_SHAPE, _SAME_SCORE = 0.5, 0.85, 0.1
_MOST = 1000


@dataclass(frozen=True)
class Difference:
    """An object that FP32 or the other precision shows at the default threshold."""

    name: str
    xyxy: Sequence[float]
    fp32_score: float
    score: float
    """Either is 0 if that precision has nothing there."""
    likeness: float
    """From 0 to 1, as IoU is: of the two boxes, or of the masks, keypoints or corners if those differ more."""
    labelled: bool | None = None
    """Whether the labels have an object of its class there. None with no labels."""

    @property
    def kind(self) -> Literal["lost", "added", "moved", "rescored"] | None:
        """None if a viewer would see no difference."""
        if min(self.fp32_score, self.score) <= CONFIDENT:
            return "lost" if self.score <= CONFIDENT else "added"
        if self.likeness < _SAME_SHAPE:
            return "moved"
        return "rescored" if abs(self.score - self.fp32_score) > _SAME_SCORE else None

    @property
    def size(self) -> float:
        return abs(self.score - self.fp32_score) + min(self.score, self.fp32_score) * (1 - self.likeness)


@dataclass(frozen=True, eq=False)
class Picture:
    name: str
    found: Mapping[Precision, Detections]
    differences: Mapping[Precision, Sequence[Difference]]
    """Those that show, for each precision but FP32, the largest first."""
    size: float
    """What pictures are ranked by."""
    labels: Detections | None = None

    @classmethod
    def of(cls, name: str, found: Mapping[Precision, Detections], sample: Sample | None = None) -> "Picture":
        """`sample` must have the model's class ids."""
        labels = Detections(sample.xyxy, np.ones(len(sample.xyxy)), sample.class_id) if sample else None
        every: dict[Precision, list[Difference]] = {
            precision: sorted(_differences(found["fp32"], own, labels), key=lambda each: -each.size)
            for precision, own in found.items()
            if precision != "fp32"
        }
        # The slight ones only break ties, or a crowded picture would always win.
        size = sum(each.size * (1 if each.kind else 1e-3) for some in every.values() for each in some)
        showing = {precision: [each for each in some if each.kind] for precision, some in every.items()}
        confident = {precision: own[own.confidence > CONFIDENT] for precision, own in found.items()}
        return cls(name, confident, showing, size, labels)


def most_different(pictures: Sequence[Picture], count: int) -> list[int]:
    """Their positions, the most different first; and where nothing differs, those with the most detections."""
    return sorted(range(len(pictures)), key=lambda at: (-pictures[at].size, -len(pictures[at].found["fp32"])))[:count]


def detect_faintly(path: Path, device: str, frames: Iterable[np.ndarray]) -> list[Detections]:
    with Detector(path, conf=FAINT, device=Device.of(device).for_scoring()) as detector:
        return [detector(frame) for frame in frames]


def _overlaps(first: Detections, second: Detections) -> np.ndarray:
    return iou(first.xyxy[:, None], second.xyxy[None]) * (first.class_id[:, None] == second.class_id)


def _differences(exact: Detections, other: Detections, labels: Detections | None) -> Iterator[Difference]:
    exact, other = (each[np.flatnonzero(each.confidence > FAINT)[:_MOST]] for each in (exact, other))
    overlaps, before, after = _overlaps(exact, other), exact.confidence[:, None], other.confidence[None]
    rows, columns = np.nonzero((overlaps >= _SAME_OBJECT) & (np.maximum(before, after) > CONFIDENT))
    # Pairs that both show come first, so that an object is not called lost for its faint double.
    worth = (overlaps - np.abs(before - after) + (np.minimum(before, after) > CONFIDENT))[rows, columns]
    partners: dict[int, int] = {}
    for at in np.argsort(-worth, kind="stable"):
        if rows[at] not in partners and columns[at] not in partners.values():
            partners[int(rows[at])] = int(columns[at])

    def difference(one: Detections, fp32_score: float, score: float, likeness: float = 0) -> Difference:
        labelled = None if labels is None else bool((_overlaps(one, labels) >= _SAME_OBJECT).any())
        box = [round(side, 1) for side in one.xyxy[0].tolist()]
        return Difference(one.class_name[0], box, float(fp32_score), float(score), float(likeness), labelled)

    for row, column in partners.items():
        likeness = min(overlaps[row, column], _shape_likeness(first := exact[row], other[column]))
        yield difference(first, exact.confidence[row], other.confidence[column], likeness)
    for row in sorted(set(np.flatnonzero(exact.confidence > CONFIDENT).tolist()) - partners.keys()):
        yield difference(exact[row], exact.confidence[row], 0)
    for column in sorted(set(np.flatnonzero(other.confidence > CONFIDENT).tolist()) - set(partners.values())):
        yield difference(other[column], 0, other.confidence[column])


def _shape_likeness(first: Detections, second: Detections) -> float:
    """Of one detection each."""
    if first.mask is not None and second.mask is not None:
        corners = np.vstack([first.xyxy, second.xyxy]).reshape(-1, 2).astype(int)
        (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0) + 1
        ours, theirs = (mask[0, top:bottom, left:right] for mask in (first.mask, second.mask))
        return 1 - int((ours ^ theirs).sum()) / max(int((ours | theirs).sum()), 1)
    if first.keypoints is not None and second.keypoints is not None:
        apart = np.linalg.norm((first.keypoints - second.keypoints)[0, :, :2], axis=1)[first.keypoints[0, :, 2] > 0.5]
    elif first.corners is not None and second.corners is not None:  # Either may begin at any corner.
        apart = np.linalg.norm(first.corners[0, :, None] - second.corners[0], axis=2).min(axis=1)
    else:
        return 1
    # A box that is moved by a twentieth of its side loses about as much IoU as this gives.
    side = max(float((first.xyxy[0, 2:] - first.xyxy[0, :2]).mean()), 1)
    return max(1 - 2.5 * float(apart.mean()) / side, 0) if len(apart) else 1
