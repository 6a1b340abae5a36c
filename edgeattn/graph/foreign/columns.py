"""Which columns of another tool's output are boxes, objectness and classes, judged by their values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeattn.core.description.layouts import UNNAMED_CLASSES
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.decoding import around, halves
from edgeattn.graph.editing import FLOAT, Editor, dims


def class_columns(table: np.ndarray, first: int, classes: int | None) -> range | None:
    """Among the columns from `first` on, which are classes. None if the values do not show it.

    Scores lie in 0..1. Extra columns, such as landmarks, do not all do so, and stand after the classes or before them.
    """
    bounded = (table[:, first:].min(axis=0) >= 0) & (table[:, first:].max(axis=0) <= 1)
    if bounded.all():
        return range(first, table.shape[1]) if len(bounded) and classes in (None, len(bounded)) else None
    leading, trailing = int(bounded.argmin()), int(bounded[::-1].argmin())
    if leading and classes in (None, leading):
        return range(first, first + leading)
    if trailing and (classes or trailing) <= trailing:
        return range(table.shape[1] - (classes or trailing), table.shape[1])
    return None


@dataclass(frozen=True)
class Columns:
    """How to read an output whose decoding is not recognised."""

    transposed: bool
    """Whether it is [B, columns, anchors]."""
    corners: bool
    """Whether boxes are x1, y1, x2, y2, and not centre and size."""
    objectness: bool
    classes: range
    final: bool = False
    """Whether each row has one score and a class id."""

    @classmethod
    def of(
        cls, output: np.ndarray, classes: int | None, final: bool, cells: int, label: str, extra: int = 0
    ) -> "Columns":
        """`output` comes from real pictures. `cells` counts the positions in the head's maps.

        The last `extra` columns are known to be the task's.
        """
        transposed = not final and anchors_last(output, cells)
        table = np.concatenate(output.transpose(0, 2, 1) if transposed else output)
        table = table[:, : table.shape[1] - extra]
        if table.shape[1] < 5 + final or not np.isfinite(table).all():
            raise unreadable(label, output, "it is too narrow for a box and a score, or holds NaN or infinity")
        corners = final or bool((table[:, 2:4] >= table[:, :2]).mean() > 0.99)
        if table[:, :4].max() < 8 or (not corners and (np.median(table[:, 2:4]) < 0 or table[:, :2].std() < 2)):
            raise unreadable(label, output, "its first four columns are not boxes in pixels")
        if final:
            ids = table[:, 5]
            if not class_columns(table[:, :5], 4, 1) or not np.isin(ids, np.arange(classes or UNNAMED_CLASSES)).all():
                raise unreadable(label, output, "its fifth and sixth columns are not a score and a class")
            return cls(False, True, False, range(classes or UNNAMED_CLASSES), True)
        if table.shape[1] == 6 and np.array_equal(table[:, 5], table[:, 5].round()):
            raise unreadable(label, output, "its last column holds class ids, but its rows are not final ones")
        several = output.shape[1] > cells > 0
        objectness = not transposed and (table.shape[1] > 4 + classes if classes else several)
        found = class_columns(table, 4 + objectness, classes)
        if not found or (objectness and not class_columns(table[:, :5], 4, 1)):
            raise unreadable(label, output, f"it is not clear which columns are its {classes or 'unnamed'} classes")
        if not (classes or transposed or several):
            raise unreadable(label, output, "only the number of classes can show whether it has objectness")
        return cls(transposed, corners, objectness, found)

    def add_to(self, edit: Editor, output: ir.Value, extra: int) -> list[ir.Value]:
        """Corners [B, A, 4], scores [B, A, classes], and the last `extra` columns if there are any."""
        table = edit("Transpose", output, perm=[0, 2, 1]) if self.transposed else output

        def part(start: int, stop: int) -> ir.Value:
            return edit("Slice", table, [start], [stop], [2])

        boxes = part(0, 4)
        if not self.corners:
            centre, size = halves(edit, boxes)
            boxes = around(edit, centre, edit("Mul", size, np.array(0.5, np.float32)))
        if self.final:
            scores = edit("Cast", edit("Equal", part(5, 6), np.array(self.classes, np.float32)), to=FLOAT)
        else:
            scores = part(self.classes.start, self.classes.stop)
        scores = edit("Mul", scores, part(4, 5)) if self.final or self.objectness else scores
        width = dims(output)[2 - self.transposed]
        return [boxes, scores, *([part(width - extra, width)] if extra else [])]


def anchors_last(output: np.ndarray, cells: int) -> bool:
    """Whether a dense output is [B, columns, anchors]. Anchors are a multiple of the cells, or else the longer axis."""
    fits = [cells > 0 and side % cells == 0 for side in output.shape[1:]]
    return fits[1] if any(fits) else output.shape[2] >= output.shape[1]


def unreadable(label: str, output: np.ndarray, reason: str) -> EdgeAttnError:
    return EdgeAttnError(
        f"{label} gives {list(output.shape[1:])} for an image, which cannot be read as a YOLO detector's output: "
        f"{reason}. Export it with its decoding and without NMS. If it has no class names, give "
        "them with: edgeattn deploy --weights MODEL.onnx --names FILE -o out/"
    )
