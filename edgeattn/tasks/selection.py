"""Choosing the rows to keep from an output of any layout, whatever the task."""

from collections.abc import Callable

import cv2
import numpy as np

from edgeattn.core.description.metadata import MAX_DETECTIONS, OutputLayout
from edgeattn.core.errors import EdgeAttnError

NMS_IOU = 0.7
_NEED_NMS = ("candidates", "anchors_nms", "objectness")
_CLASS_SPACING = 1e6
"""Pixels by which each class is moved aside, so that one pass of NMS serves them all."""


def greedy_nms(rows: np.ndarray, iou: float, limit: int, across_classes: bool) -> np.ndarray:
    """Greedy non-maximum suppression of sorted rows. It looks no further down a long list than `limit` needs."""
    boxes = rows[:, :4].astype(np.float64)
    # OpenCV takes any two empty boxes for the same one.
    np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-3, out=boxes[:, 2:])
    if not across_classes:
        boxes[:, 0] += rows[:, 5] * _CLASS_SPACING
    count = 4 * limit
    while True:
        some = boxes[:count]
        kept = cv2.dnn.NMSBoxes(some.tolist(), [1.0] * len(some), 0, iou)  # Its sort is stable.
        if len(kept) >= limit or count >= len(rows):
            return rows[np.ravel(kept)]
        count *= 2


def decode(
    output: np.ndarray,
    layout: OutputLayout,
    conf: float | np.ndarray,
    classes: np.ndarray | None = None,
    iou: float | None = None,
    max_det: int = MAX_DETECTIONS,
    every_class: bool = False,
    extra: int = 0,
    suppress: Callable[[np.ndarray, float, int, bool], np.ndarray] = greedy_nms,
) -> np.ndarray:
    """A new float32 [N, 6 + extra] of rows in canvas pixels, best first. See `detect.Wanted`."""
    nms = layout in _NEED_NMS
    rows = select(output, layout, lowest(conf), every_class or not nms, extra)
    if isinstance(conf, np.ndarray):
        rows = rows[rows[:, 4] > conf[rows[:, 5].astype(int)]]
    if classes is not None:
        rows = rows[(rows[:, 5:6] == classes).any(axis=1)]
    if (nms or iou is not None) and len(rows) > 1:
        rows = suppress(rows, NMS_IOU if iou is None else iou, max_det, not nms)
    return rows[:max_det]


def select(output: np.ndarray, layout: OutputLayout, conf: float, every_class: bool, extra: int = 0) -> np.ndarray:
    """The rows that score above `conf`, best first, before any NMS."""
    output = output.astype(np.float32, copy=False)
    if layout in ("rows", "candidates"):
        _check(output, output[:, 4])
        rows = output.compress(output[:, 4] > conf, axis=0)
        end = rows.shape[1] - extra
        if layout == "rows" or not every_class:
            return np.hstack((rows[:, :6], rows[:, end:])) if extra else rows[:, :6]
        return _sorted_rows(rows[:, :4], rows[:, end:], rows[:, 4:end:2], conf, rows[:, 5:end:2])
    if layout == "objectness":
        _check(output[:, 4], output[:, 4])
        chosen = output.compress(output[:, 4] > conf, axis=0)
        _check(chosen, np.abs(chosen[:, 5:]))
        boxes, scores, rest = chosen[:, :4], chosen[:, 5:] * chosen[:, 4:5], chosen[:, :0]
    else:
        end = len(output) - extra
        _check(output[:4], best := output[4:end].max(axis=0))
        chosen = output.compress(best > conf, axis=1).T
        boxes, scores, rest = chosen[:, :4], chosen[:, 4:end], chosen[:, end:]
        if extra:
            check_finite(rest)
    xyxy = np.hstack((boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2))
    if every_class:
        return _sorted_rows(xyxy, rest, scores, conf)
    return _sorted_rows(xyxy, rest, scores.max(axis=1, keepdims=True), conf, scores.argmax(axis=1)[:, None])


def lowest(conf: float | np.ndarray) -> float:
    return float(conf.min()) if isinstance(conf, np.ndarray) else conf


def check_finite(values: np.ndarray, highest: float = 0) -> None:
    if not (highest < np.inf and np.count_nonzero(np.isfinite(values)) == values.size):  # Quicker than all().
        raise EdgeAttnError(
            "The model's output holds NaN or infinity, which usually means that FP16 overflowed on this image. "
            "Export it again with --images that include this one, or with --precision fp32."
        )


def _check(values: np.ndarray, scores: np.ndarray) -> None:
    check_finite(values, highest := scores.max(initial=0))
    if highest > 1.001:
        raise EdgeAttnError(
            f"The model gives {highest:.3f} where a score from 0 to 1 belongs. Its output was quantized, or has "
            "columns that are not classes. Convert its FP32 ONNX file with: edgeattn deploy --weights MODEL -o out/"
        )


def _sorted_rows(
    xyxy: np.ndarray, rest: np.ndarray, scores: np.ndarray, conf: float, ids: np.ndarray | None = None
) -> np.ndarray:
    """A row for each of `scores` [boxes, classes] above `conf`. `ids` gives their classes, if their columns do not."""
    box, column = np.nonzero(scores > conf)
    order = np.argsort(-scores[box, column], kind="stable")
    box, column = box[order], column[order]
    class_id = column if ids is None else ids[box, column]
    return np.column_stack((xyxy[box], scores[box, column], class_id.astype(np.float32), rest[box]))
