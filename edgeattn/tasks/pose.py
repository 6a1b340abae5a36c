"""Keypoints: x, y and a confidence for each joint or landmark of an object."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from edgeattn.core.detections import Detections
from edgeattn.core.letterbox import Placement
from edgeattn.core.shapes import Colour, Shapes
from edgeattn.tasks.detect import Detect, size_of

VISIBLE = 0.5
"""The confidence above which a keypoint is drawn."""
_PERSON = 17
_LIMBS = (3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)
"""Chains of COCO's keypoints: the face, the arms, the legs and the flanks."""
_SPREAD = 0.1
"""As a share of its object's size, how far a typical keypoint of COCO's is off where its similarity is 0.6."""


class Keypoints(Shapes):
    """`each` is [N, K, 3]. Unless they are `scored`, the model gives no confidence and it is 1."""

    def __init__(self, each: np.ndarray, scored: bool = True) -> None:
        self.each, self.scored = each, scored

    @property
    def keypoints(self) -> np.ndarray:
        return self.each

    def _whole(self, pieces: np.ndarray) -> np.ndarray:
        return pieces[pieces[..., 2].argmax(axis=0), np.arange(pieces.shape[1])]

    def moved(self, left: int, top: int, size_hw: tuple[int, int]) -> Shapes:
        return self.like(self.each + np.array([left, top, 0], self.each.dtype))

    def json(self) -> Iterator[str]:
        form = f'"keypoints": [{", ".join(["[%.2f, %.2f, %.4f]"] * self.each.shape[1])}]'
        return (form % tuple(points.ravel().tolist()) for points in self.each)

    def coco(self) -> Iterator[dict[str, Any]]:
        return ({"keypoints": points.ravel().tolist()} for points in self.each.astype(float).round(3))

    def labels(self, boxes: np.ndarray, size_hw: tuple[int, int]) -> list[np.ndarray]:
        fractions = (self.each / (*size_hw[::-1], 1))[..., : 2 + self.scored]
        return [np.append(box, points) for box, points in zip(boxes, fractions, strict=True)]

    def supervision(self) -> dict[str, np.ndarray]:
        return {"keypoints": self.each}

    def draw(self, picture: np.ndarray, index: int, colour: Colour, thickness: int, scale: float) -> None:
        points = self.each[index].tolist()
        seen = {at: (round(x * scale), round(y * scale)) for at, (x, y, sure) in enumerate(points) if sure > VISIBLE}
        for limb in _LIMBS if len(points) == _PERSON else ():
            for start, end in pairwise(limb):
                if start in seen and end in seen:
                    cv2.line(picture, seen[start], seen[end], colour, thickness, cv2.LINE_AA)
        for point in seen.values():
            cv2.circle(picture, point, thickness + 2, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
            cv2.circle(picture, point, thickness + 1, colour, cv2.FILLED, cv2.LINE_AA)


class Pose(Detect):
    """Rows end in each keypoint's x and y in canvas pixels, and its confidence if the model has one."""

    aspect = "keypoint"

    def _points(self, extra: np.ndarray) -> np.ndarray:
        """A new [..., K, 3]."""
        count, given = self.info.head.extra
        points = np.ones((*extra.shape[:-1], count, 3), np.float32)
        points[..., :given] = extra.reshape(*extra.shape[:-1], count, given)
        return points

    def _shapes(self, rows: np.ndarray, found: Detections, placement: Placement, outputs: Mapping[str, Any]) -> Shapes:
        points = self._points(rows[:, 6:])
        points[..., :2] = placement.to_source(np.tile(points[..., :2], 2))[..., :2]
        return Keypoints(points, self.info.head.extra[1] == 3)

    def extra_error(self, xyxy: np.ndarray, extra: np.ndarray, found: np.ndarray) -> np.ndarray:
        change = np.abs(self._points(found) - self._points(extra))
        return (change[..., :2].sum(axis=-1) / size_of(xyxy) + change[..., 2] / 2).max(axis=-1)

    def likeness(self, rows: np.ndarray, others: np.ndarray, prototypes: Any, their_prototypes: Any) -> np.ndarray:
        """COCO's keypoint similarity, over those that either is sure of, and less by any change of confidence."""
        ours, theirs = self._points(rows[:, 6:]), self._points(others[:, 6:])
        distance = np.linalg.norm(ours[..., :2] - theirs[..., :2], axis=-1) / (_SPREAD * size_of(rows))
        alike = np.exp(-np.square(distance) / 2) * (1 - np.abs(ours[..., 2] - theirs[..., 2]))
        return np.average(alike, axis=-1, weights=np.maximum(ours[..., 2], theirs[..., 2]) + 1e-6)

    def sensitivity(self, rows: np.ndarray, pull: np.ndarray, prototypes: Any) -> list[np.ndarray]:
        count, given = self.info.head.extra
        weights = self._points(rows[:, 6:])
        weights[..., :2] = weights[..., 2:] / (4 * _SPREAD * size_of(rows)[..., None])
        weights[..., 2] = 0.25
        return [pull * weights[..., :given].reshape(pull.shape) / count**0.5]
