"""Masks: each is a weighted sum of the model's prototypes, above zero and inside its box."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from edgeattn.core.detections import Detections
from edgeattn.core.letterbox import Placement
from edgeattn.core.shapes import Colour, Shapes
from edgeattn.tasks.detect import Detect
from edgeattn.tasks.selection import check_finite

Patch = tuple[int, int, np.ndarray]
"""A mask inside its box: left, top and a bool array."""
_OPACITY = 0.45


class _Piece(NamedTuple):
    """A mask as the model gives it: logits at the prototypes' cells around its box."""

    logits: np.ndarray
    step: tuple[float, float]
    start: tuple[float, float]
    """Pixel x, y of the box lies at start + step * (x, y) in `logits`."""
    left: int
    top: int
    width: int
    height: int

    def pixels(self) -> np.ndarray:
        if not (self.width and self.height):
            return np.zeros((self.height, self.width), bool)
        to_cells = np.array([[self.step[0], 0, self.start[0]], [0, self.step[1], self.start[1]]])
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (self.width, self.height)
        return cv2.warpAffine(self.logits, to_cells, size, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0


def _patch(pieces: Sequence[_Piece]) -> Patch:
    left, top = min(piece.left for piece in pieces), min(piece.top for piece in pieces)
    if len(pieces) == 1:
        return left, top, pieces[0].pixels()
    right, bottom = max(p.left + p.width for p in pieces), max(p.top + p.height for p in pieces)
    union = np.zeros((bottom - top, right - left), bool)
    for piece in pieces:
        union[piece.top - top :, piece.left - left :][: piece.height, : piece.width] |= piece.pixels()
    return left, top, union


def _outlines(left: int, top: int, pixels: np.ndarray) -> list[np.ndarray]:
    if not pixels.size:
        return []
    found = cv2.findContours(pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))[0]
    return [outline[:, 0] for outline in found if len(outline) > 2]


def _one_polygon(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """A label holds one polygon, so each further part hangs on the rest by a line that is walked there and back."""
    whole, *parts = sorted(polygons, key=len, reverse=True) or [np.empty((0, 2))]
    for part in parts:
        here = np.square(whole - part.mean(axis=0)).sum(axis=1).argmin()
        there = np.square(part - whole[here]).sum(axis=1).argmin()
        whole = np.concatenate([whole[: here + 1], part[there:], part[: there + 1], whole[here:]])
    return whole


def _run_lengths(left: int, top: int, pixels: np.ndarray, size_hw: tuple[int, int]) -> str:
    """COCO's compressed form: the lengths of runs down the columns, five bits to a character."""
    height, area = size_hw[0], size_hw[0] * size_hw[1]
    column, row = np.nonzero(np.diff(pixels.T, prepend=False, append=False))
    edges, times = np.unique((left + column) * height + top + row, return_counts=True)
    runs = np.diff(edges[(times == 1) & (edges < area)], prepend=0, append=area)  # A run may go on in the next column.
    runs[3:] -= runs[1:-2].copy()
    shifted = runs[:, None] >> 5 * np.arange(8)
    more = (shifted >> 4 != 0) & (shifted >> 4 != -1)
    used = np.arange(8) <= more.sum(axis=1, keepdims=True)
    return (48 + (shifted & 31) + 32 * more)[used].astype(np.uint8).tobytes().decode()


class Masks(Shapes):
    """Each is a list of pieces: one, unless tiles were joined. Pixels are computed when they are asked for."""

    def __init__(self, each: np.ndarray, size_hw: tuple[int, int]) -> None:
        self.each, self.size_hw = each, size_hw

    def like(self, each: np.ndarray) -> "Masks":
        return Masks(each, self.size_hw)

    def patches(self) -> Iterator[Patch]:
        return map(_patch, self.each)

    @cached_property
    def mask(self) -> np.ndarray:
        masks = np.zeros((len(self.each), *self.size_hw), bool)
        for mask, (left, top, pixels) in zip(masks, self.patches(), strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    @cached_property
    def polygons(self) -> list[list[np.ndarray]]:
        return [_outlines(*patch) for patch in self.patches()]

    def _whole(self, pieces: np.ndarray) -> list[_Piece]:
        return [piece for some in pieces for piece in some]

    def moved(self, left: int, top: int, size_hw: tuple[int, int]) -> "Masks":
        moved = ([piece._replace(left=piece.left + left, top=piece.top + top) for piece in some] for some in self.each)
        return Masks(np.fromiter(moved, object), size_hw)

    def json(self) -> Iterator[str]:
        return (f'"polygons": {json.dumps([part.tolist() for part in parts])}' for parts in self.polygons)

    def coco(self) -> Iterator[dict[str, Any]]:
        for patch in self.patches():
            yield {"segmentation": {"size": list(self.size_hw), "counts": _run_lengths(*patch, self.size_hw)}}

    def labels(self, boxes: np.ndarray, size_hw: tuple[int, int]) -> list[np.ndarray]:
        return [(_one_polygon(parts) / size_hw[::-1]).ravel() for parts in self.polygons]

    def supervision(self) -> dict[str, np.ndarray]:
        return {"mask": self.mask}

    def draw(self, picture: np.ndarray, index: int, colour: Colour, thickness: int, scale: float) -> None:
        left, top, pixels = _patch(self.each[index])
        height, width = (round(side * scale) for side in pixels.shape)
        if (area := picture[round(top * scale) :, round(left * scale) :][:height, :width]).size:
            inside = cv2.resize(pixels.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
            tint = np.column_stack([np.eye(3) * (1 - _OPACITY), np.multiply(colour, _OPACITY)])
            cv2.copyTo(cv2.transform(area, tint), inside[: area.shape[0], : area.shape[1]], area)


def _logits(coefficients: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    return np.einsum("c,chw->hw", coefficients, prototypes)


class Segment(Detect):
    """Rows end in a coefficient for each prototype."""

    aspect = "mask"

    def _shapes(self, rows: np.ndarray, found: Detections, placement: Placement, outputs: Mapping[str, Any]) -> Masks:
        prototypes = outputs[self.info.head.prototypes]
        cells = np.divide(prototypes.shape[:0:-1], self.info.size_hw[::-1])
        corner, size = np.array([placement.left, placement.top]), np.array(placement.resized_hw[::-1])
        step = cells * size / placement.source_hw[::-1]
        origin, (near, far) = corner * cells + step / 2 - 0.5, np.hsplit(np.ceil(found.xyxy).astype(int), 2)
        # Cells that lie wholly in the letterbox's padding are left out.
        inside = np.floor(corner * cells), np.ceil((corner + size) * cells) - 1
        first = np.floor(origin + step * near).clip(*inside).astype(int)
        last = np.ceil(origin + step * (far - 1)).clip(first, inside[1]).astype(int)
        starts, boxes = origin + step * near - first, np.hstack([near, np.maximum(far - near, 0)])
        each, windows = np.empty(len(rows), object), np.hstack([first, last + 1]).tolist()
        for index, ((x1, y1, x2, y2), start, box) in enumerate(zip(windows, starts, boxes.tolist(), strict=True)):
            check_finite(logits := _logits(rows[index, 6:], prototypes[:, y1:y2, x1:x2]))
            each[index] = [_Piece(logits, step, start, *box)]
        return Masks(each, placement.source_hw)

    @staticmethod
    def extra_error(xyxy: np.ndarray, extra: np.ndarray, found: np.ndarray) -> np.ndarray:
        return np.linalg.norm(found - extra, axis=-1) / np.linalg.norm(extra, axis=-1).clip(1e-6)

    def _window(self, row: np.ndarray, prototypes: np.ndarray) -> tuple[slice, slice, slice]:
        """The prototypes' cells under a row's box."""
        x1, y1, x2, y2 = (row[:4] * prototypes.shape[1] / self.info.size_hw[0]).clip(0).astype(int)
        return np.s_[:, y1 : y2 + 1, x1 : x2 + 1]

    def likeness(self, rows: np.ndarray, others: np.ndarray, prototypes: Any, their_prototypes: Any) -> np.ndarray:
        shares = []
        for row, other in zip(rows, others, strict=True):
            window = self._window(row, prototypes)
            ours, theirs = _logits(row[6:], prototypes[window]) > 0, _logits(other[6:], their_prototypes[window]) > 0
            shares.append(((ours & theirs).sum() + 1) / ((ours | theirs).sum() + 1))
        return np.array(shares)

    def sensitivity(self, rows: np.ndarray, pull: np.ndarray, prototypes: Any) -> list[np.ndarray]:
        by_row, by_prototype = np.zeros_like(pull), np.zeros_like(prototypes)
        for index, row in enumerate(rows):
            window = self._window(row, prototypes)
            chance = (1 + np.tanh(_logits(row[6:], prototypes[window]) / 2)) / 2
            # A mask changes at its unsure edge, and each quarter of that may move its own way.
            down, across = (2 * np.arange(side) // side for side in chance.shape)
            edge = np.resize(pull[index], (2, 2))[down][:, across] * chance * (1 - chance) / (chance.sum() + 4)
            by_row[index] = np.einsum("hw,chw->c", edge, prototypes[window])
            by_prototype[window] += row[6:, None, None] * edge
        return [2 * by_row, 2 * by_prototype]
