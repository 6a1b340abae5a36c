"""The IoU of oriented boxes, from the exact area that they share."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from edgeattn.core.detections import Detections
from edgeattn.evaluation.drawn import Drawn
from edgeattn.evaluation.labels import Marks
from edgeattn.evaluation.shapes.measure import Measure, overlap, polygons, rectangle

Polygon = list[complex]


class RotatedIoU(Measure):
    shape = "oriented box"
    remedy = 'A YOLO line is a class and four corners; a COCO annotation has them as the polygon of its "segmentation".'

    def read(self, marks: Marks, drawn: Drawn) -> np.ndarray | None:
        """The smallest rectangle round the points, which is what such a model is trained to give."""
        if not marks.outline or isinstance(marks.outline, dict) or not (parts := polygons(marks.outline, drawn)):
            return None
        box = cv2.minAreaRect(np.concatenate(parts).astype(np.float32))
        return cv2.boxPoints(box) if min(box[1]) > 0 else None

    def points(self, shape: np.ndarray) -> np.ndarray:
        return shape

    def of_box(self, xyxy: np.ndarray, drawn: Drawn) -> np.ndarray:
        return rectangle(xyxy)

    def compare(self, found: Detections, shapes: Sequence[Any], pairs: np.ndarray, crowd: np.ndarray) -> np.ndarray:
        corners: Any = found.corners
        alike, reach = np.zeros(pairs.shape), np.hstack([corners.min(axis=1), corners.max(axis=1)])
        for row, column in np.argwhere(pairs & self.touching(reach, shapes)):
            ours, theirs = _polygon(corners[row]), _polygon(shapes[column])
            if area := _area(ours):
                alike[row, column] = overlap(_area(_cut(ours, theirs)), area, _area(theirs), crowd[column])
        return alike


def _polygon(corners: np.ndarray) -> Polygon:
    """Its corners in the order that gives a positive area."""
    points = [complex(*corner) for corner in corners.tolist()]
    return points if _area(points) > 0 else points[::-1]


def _sides(polygon: Polygon) -> list[tuple[complex, complex]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(first: complex, second: complex) -> float:
    return (first.conjugate() * second).imag


def _area(polygon: Polygon) -> float:
    return sum(_cross(*side) for side in _sides(polygon)) / 2


def _cut(polygon: Polygon, convex: Polygon) -> Polygon:
    """The part of `polygon` inside `convex`. OpenCV's `intersectConvexConvex` can fail where two sides coincide."""
    for start, end in _sides(convex):
        sides, polygon = _sides(polygon), []
        for here, there in sides:
            near, far = _cross(end - start, here - start), _cross(end - start, there - start)
            if near >= 0:
                polygon.append(here)
            if near * far < 0:
                polygon.append(here + (there - here) * near / (near - far))
    return polygon
