"""Boxes: from a model's outputs for one image to its detections."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edgeattn.core.description.metadata import MAX_DETECTIONS, ModelInfo, OutputLayout, rows_for
from edgeattn.core.detections import Detections
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import Placement
from edgeattn.core.shapes import Shapes
from edgeattn.tasks.selection import decode, greedy_nms, lowest


class Wanted(NamedTuple):
    """Which detections to keep."""

    conf: float | np.ndarray = 0.25
    """The score to exceed: one value, or one for each class."""
    classes: np.ndarray | None = None
    iou: float | None = None
    """NMS's threshold within each class. An NMS-free head has no default, and there it applies across classes."""
    max_det: int = MAX_DETECTIONS
    every_class: bool = False
    """Whether NMS takes an anchor under each class that scores, as scoring AP wants, or only under its best."""


class Decoded(NamedTuple):
    rows: np.ndarray
    capped: bool
    """Whether `max_det` or the end of the model's list was reached, so that there may have been more."""


class Detect:
    """All that depends on what a model finds. Rows begin x1, y1, x2, y2, score, class; other tasks add columns."""

    aspect = ""
    """What messages call the thing that the extra columns describe."""
    suppress = staticmethod(greedy_nms)

    def __init__(self, info: ModelInfo) -> None:
        self.info, self._listed, self._width = info, rows_for(info.output_layout, info.max_det), info.head.width

    def most(self, max_det: int | None) -> int:
        """`max_det` if the model can give that many. The default is the number that it was exported for."""
        if max_det is not None and self._listed and max_det > self.info.max_det:
            raise EdgeAttnError(
                f"This model gives at most {self.info.max_det} detections a frame, so it cannot give {max_det}. "
                f"Export it again with: edgeattn export --max-det {max_det}"
            )
        return self.info.max_det if max_det is None else max_det

    def decode(self, outputs: Mapping[str, np.ndarray], wanted: Wanted) -> Decoded:
        output = self.with_corners(outputs[self.info.output], layout := self.info.output_layout)
        rows = decode(output, layout, *wanted, self._width, self.suppress)
        full = len(output) == self._listed and output[-1, 4] > lowest(wanted.conf)
        return Decoded(rows, bool(full or len(rows) == wanted.max_det))

    @staticmethod
    def with_corners(output: np.ndarray, layout: OutputLayout) -> np.ndarray:
        """The output with its boxes as a detector's of that layout has them."""
        return output

    def to_source(self, rows: np.ndarray, placement: Placement, outputs: Mapping[str, np.ndarray]) -> Detections:
        """They share no memory with `outputs`, from which the rows were decoded."""
        found = Detections.from_rows(rows, placement, self.info.names)
        found.shapes = self._shapes(rows, found, placement, outputs)
        return found

    def _shapes(
        self, rows: np.ndarray, found: Detections, placement: Placement, outputs: Mapping[str, Any]
    ) -> Shapes | None:
        return None

    @staticmethod
    def compare(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """[rows, others]: how far apart each two lie, as a share of the size of the one in `rows`."""
        return np.abs(rows[:, None, :4] - others[:, :4]).mean(axis=2) / size_of(rows)

    def extra_error(self, xyxy: np.ndarray, extra: np.ndarray, found: np.ndarray) -> np.ndarray:
        """How far the extra columns `found` are from `extra`, those of the boxes `xyxy`. At 1 they are useless."""
        return np.zeros(extra.shape[:-1])

    def likeness(self, rows: np.ndarray, others: np.ndarray, prototypes: Any, their_prototypes: Any) -> np.ndarray:
        """From 0 to 1, as IoU is: how alike the shapes are that two models give for the same objects."""
        return np.ones(len(rows))

    def sensitivity(self, rows: np.ndarray, pull: np.ndarray, prototypes: Any) -> list[np.ndarray]:
        """The gradients, at the extra columns and any prototypes, of a sum of the ways in which `likeness` can fall.

        `pull` has the shape of the extra columns, and gives each of those ways its weight and sign.
        """
        return []


def size_of(rows: np.ndarray) -> np.ndarray:
    """[..., 1]: each box's mean side, and a few pixels so that the smallest are not held to the impossible."""
    return np.abs(rows[..., 2:4] - rows[..., :2]).mean(axis=-1, keepdims=True) + 8
