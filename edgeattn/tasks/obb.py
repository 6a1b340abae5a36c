"""Oriented boxes: a box, and the angle by which it is turned about its centre."""

from collections.abc import Iterator, Mapping
from typing import Any

import cv2
import numpy as np

from edgeattn.core.description.metadata import OutputLayout, rows_for
from edgeattn.core.detections import Detections
from edgeattn.core.letterbox import Placement
from edgeattn.core.shapes import Colour, Shapes
from edgeattn.tasks.detect import Detect

_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)
_JSON = f'"corners": [{", ".join(["[%.2f, %.2f]"] * 4)}]'
_BLOCK = 256


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """[N, 4, 2] from [N, 5]: centre, width, height, and the angle in radians from the x axis towards the y axis."""
    (along, across), cos, sin = (_SIGNS * boxes[:, None, 2:4] / 2).T, np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    return boxes[:, None, :2] + np.stack([along * cos - across * sin, along * sin + across * cos]).T


def _spread(boxes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The covariance of the points in each box, as xx, yy and xy, and the root of its determinant."""
    along, across = (np.square(boxes[..., side], dtype=float) / 12 + 1e-6 for side in (2, 3))
    cos, sin = np.cos(boxes[..., 4], dtype=float), np.sin(boxes[..., 4], dtype=float)
    xx = along * cos**2 + across * sin**2
    return xx, along + across - xx, (along - across) * cos * sin, np.sqrt(along * across)


def overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """ProbIoU of boxes [..., 5]: one less the Hellinger distance between Gaussians of their centres and spreads."""
    ours, theirs = _spread(boxes), _spread(others)
    xx, yy, xy = ((a + b) / 2 for a, b in zip(ours[:3], theirs[:3], strict=True))
    x, y, determinant = boxes[..., 0] - others[..., 0], boxes[..., 1] - others[..., 1], xx * yy - xy**2
    apart = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinant
    shared = np.exp(-apart / 8) * np.sqrt(ours[3] * theirs[3] / determinant)
    return 1 - np.sqrt(np.maximum(1 - shared, 0))


def _boxes(rows: np.ndarray) -> np.ndarray:
    return np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2], rows[:, 6:]])


class Corners(Shapes):
    """`each` is [N, 4, 2], in order around the box. They may lie outside the frame."""

    @property
    def corners(self) -> np.ndarray:
        return self.each

    def _whole(self, pieces: np.ndarray) -> np.ndarray:
        return cv2.boxPoints(cv2.minAreaRect(pieces.reshape(-1, 2)))

    def moved(self, left: int, top: int, size_hw: tuple[int, int]) -> Shapes:
        return self.like(self.each + np.array([left, top], self.each.dtype))

    def json(self) -> Iterator[str]:
        return (_JSON % tuple(corners) for corners in self.each.reshape(-1, 8).tolist())

    def coco(self) -> Iterator[dict[str, Any]]:
        return ({"segmentation": [corners]} for corners in self.each.reshape(-1, 8).astype(float).round(2).tolist())

    def labels(self, boxes: np.ndarray, size_hw: tuple[int, int]) -> list[np.ndarray]:
        return list((self.each / size_hw[::-1]).reshape(-1, 8))

    def supervision(self) -> dict[str, np.ndarray]:
        return {"xyxyxyxy": self.each}

    def draw(self, picture: np.ndarray, index: int, colour: Colour, thickness: int, scale: float) -> np.ndarray:
        return self.each[index] * scale


class Obb(Detect):
    """Rows begin with the corners of the box before it is turned, and end in the angle."""

    aspect = "angle"

    @staticmethod
    def with_corners(output: np.ndarray, layout: OutputLayout) -> np.ndarray:
        """Listed rows have the centre and the size, as Ultralytics' do."""
        if rows_for(layout, 1):
            output = output.astype(np.float32)
            output[:, :2] -= output[:, 2:4] / 2
            output[:, 2:4] += output[:, :2]
        return output

    @staticmethod
    def suppress(rows: np.ndarray, iou: float, limit: int, across_classes: bool) -> np.ndarray:
        """A box goes if any better one overlaps it, even one that goes too. These models are validated that way."""
        boxes, kept = _boxes(rows), np.ones(len(rows), bool)
        (x, y), reach = boxes[:, :2].T, np.hypot(boxes[:, 2], boxes[:, 3]) / 2
        for end in range(_BLOCK, len(rows) + _BLOCK, _BLOCK):
            block = np.s_[end - _BLOCK : end, None]
            near = np.maximum(np.abs(x[block] - x[:end]), np.abs(y[block] - y[:end])) < reach[block] + reach[:end]
            near &= across_classes or rows[:, 5][block] == rows[:end, 5]
            worse, better = np.nonzero(np.tril(near, end - _BLOCK - 1))
            worse += end - _BLOCK
            kept[worse[overlap(boxes[worse], boxes[better]) > iou]] = False
            if kept[:end].sum() >= limit:
                return rows[:end][kept[:end]]
        return rows[kept]

    def _shapes(self, rows: np.ndarray, found: Detections, placement: Placement, outputs: Mapping[str, Any]) -> Shapes:
        boxes = _boxes(rows)
        boxes[:, :2] -= placement.left, placement.top
        boxes[:, :4] *= np.tile(np.divide(placement.source_hw, placement.resized_hw)[::-1], 2)
        corners = corners_of(boxes)
        found.xyxy[:] = np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, placement.source_hw[::-1] * 2)
        return Corners(corners)

    @staticmethod
    def extra_error(xyxy: np.ndarray, extra: np.ndarray, found: np.ndarray) -> np.ndarray:
        return np.abs(found - extra)[..., 0]

    def likeness(self, rows: np.ndarray, others: np.ndarray, prototypes: Any, their_prototypes: Any) -> np.ndarray:
        return overlap(_boxes(rows), _boxes(others))

    def sensitivity(self, rows: np.ndarray, pull: np.ndarray, prototypes: Any) -> list[np.ndarray]:
        """Turning matters the more, the longer the box."""
        width, height = np.hsplit(np.abs(rows[:, 2:4] - rows[:, :2]) + 2, 2)
        return [pull * np.hypot(1, width / height - height / width) / 2]
