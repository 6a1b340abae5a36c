"""Mask IoU. Labels stay polygons or run lengths until their image is scored, and then cover only their own box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from faster_coco_eval.core import mask as coco_masks

from edgeattn.core.detections import Detections
from edgeattn.evaluation.drawn import Drawn
from edgeattn.evaluation.labels import Marks
from edgeattn.evaluation.shapes.measure import Measure, overlap, polygons, rectangle
from edgeattn.tasks.segment import Patch


class _Polygons(NamedTuple):
    parts: list[np.ndarray]
    drawn: Drawn

    def points(self) -> np.ndarray:
        return np.concatenate(self.parts)

    def patch(self) -> Patch:
        points, size = self.points(), np.array(self.drawn.image_wh)
        corner = np.floor(points.min(axis=0)).clip(0, size - 1).astype(int)
        width, height = (np.ceil(points.max(axis=0) + 1).clip(corner + 1, size) - corner).astype(int).tolist()
        parts = coco_masks.frPyObjects([(part - corner).ravel().tolist() for part in self.parts], height, width)
        return corner[0], corner[1], coco_masks.decode(coco_masks.merge(parts)).astype(bool)


class _Runs(NamedTuple):
    lengths: np.ndarray
    """Of background and object in turn, column by column."""
    drawn: Drawn

    def points(self) -> np.ndarray:
        ends, height = np.cumsum(self.lengths), int(self.drawn.frame_wh[1])
        pixels = np.concatenate([ends[:-1:2], ends[1::2] - 1])[np.tile(self.lengths[1::2] > 0, 2)]
        columns, rows = np.divmod(pixels, height)
        if (np.diff(columns.reshape(2, -1), axis=0) > 0).any():  # A run goes on in the next column.
            rows[[0, -1]] = 0, height - 1
        return self.drawn.to_image(np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]], float))

    def patch(self) -> Patch:
        values = (np.arange(len(self.lengths)) % 2).astype(np.uint8)
        whole: Any = np.repeat(values, self.lengths).reshape(int(self.drawn.frame_wh[0]), -1).T
        if not self.drawn.is_image:
            centres = np.array([[0, 0], [1, 0], [0, 1]], np.float32)
            matrix = cv2.getAffineTransform(centres, (self.drawn.to_image(centres + 0.5) - 0.5).astype(np.float32))
            whole = cv2.warpAffine(whole, matrix, self.drawn.image_wh, flags=cv2.INTER_NEAREST)
        left, top, width, height = cv2.boundingRect(whole)
        return left, top, whole[top : top + height, left : left + width].astype(bool)


def _unpacked(text: str) -> np.ndarray:
    """COCO's compressed run lengths. Its own decoder does not check that they fit the image.

    A number is written five bits a character, lowest first; the sixth bit says that more follow. From the fourth on,
    each is the difference from the last but one.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or (codes >> 6).any() or codes[-1] & 32:
        raise ValueError("the mask's counts are not COCO's compressed run lengths")
    ends = np.flatnonzero(codes & 32 == 0)
    sizes = np.diff(ends, prepend=-1)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(ends + 1 - sizes, sizes))
    lengths = np.add.reduceat((codes & 31) << shifts, ends + 1 - sizes) - ((codes[ends] & 16) << (shifts[ends] + 1))
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


class MaskIoU(Measure):
    shape = "mask"
    remedy = 'A YOLO line is a class and a polygon; a COCO annotation has a "segmentation", as polygons or run lengths.'

    def read(self, marks: Marks, drawn: Drawn) -> _Polygons | _Runs | None:
        if not marks.outline:
            return None
        if not isinstance(marks.outline, dict):
            parts = polygons(marks.outline, drawn)
            return _Polygons(parts, drawn) if parts else None
        counts, (height, width) = marks.outline["counts"], map(int, marks.outline["size"])
        if (width, height) != drawn.frame_wh:
            raise ValueError(f"the mask is {width}x{height}, and its image {drawn.frame_wh[0]:g}x{drawn.frame_wh[1]:g}")
        lengths = _unpacked(counts) if isinstance(counts, str) else np.array(counts, np.int64).ravel()
        if lengths.sum() != width * height or not ((lengths >= 0) & (lengths <= width * height)).all():
            raise ValueError(f"the mask's run lengths do not add up to its {width}x{height} pixels")
        return _Runs(lengths, drawn) if lengths[1::2].any() else None

    def points(self, shape: _Polygons | _Runs) -> np.ndarray:
        return shape.points()

    def of_box(self, xyxy: np.ndarray, drawn: Drawn) -> _Polygons:
        return _Polygons([rectangle(xyxy).clip(0, drawn.image_wh)], drawn)

    def compare(self, found: Detections, shapes: Sequence[Any], pairs: np.ndarray, crowd: np.ndarray) -> np.ndarray:
        """Only the masks of detections that could match are ever computed."""
        pairs, alike = pairs & self.touching(found.xyxy, shapes), np.zeros(pairs.shape)
        labelled = {column: shapes[column].patch() for column in np.flatnonzero(pairs.any(axis=0)).tolist()}
        areas = {column: int(np.count_nonzero(patch[2])) for column, patch in labelled.items()}
        rows = np.flatnonzero(pairs.any(axis=1))
        masks: Any = found[rows].shapes
        for row, patch in zip(rows, masks.patches(), strict=True):
            area = int(np.count_nonzero(patch[2]))
            for column in np.flatnonzero(pairs[row]).tolist():
                alike[row, column] = overlap(_shared(patch, labelled[column]), area, areas[column], crowd[column])
        return alike


def _shared(*patches: Patch) -> int:
    left, top = (max(patch[axis] for patch in patches) for axis in (0, 1))
    first, second = (pixels[top - y :, left - x :] for x, y, pixels in patches)
    height, width = map(min, first.shape, second.shape)
    return int(np.count_nonzero(first[:height, :width] & second[:height, :width]))
