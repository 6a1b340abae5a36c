"""What each task's AP needs: its shapes read from the labels, and how alike a detection is to each."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from edgeattn.core.detections import Detections
from edgeattn.evaluation.drawn import Drawn
from edgeattn.evaluation.labels import Marks


class Measure:
    """`extra` is that of the model's head description."""

    shape: ClassVar[str]
    """What the task finds, as a message names one."""
    remedy: ClassVar[str]
    """How each format writes it."""
    optional: ClassVar[bool] = False
    """Whether it is usual to label an object and leave its shape out."""

    def __init__(self, extra: Sequence[int] = ()) -> None:
        self.extra = extra

    def read(self, marks: Marks, drawn: Drawn) -> Any:
        """An object's shape, or None if it has none. A damaged one raises ValueError or TypeError."""
        raise NotImplementedError

    def points(self, shape: Any) -> np.ndarray:
        """[N, 2] in the image's pixels, which reach as far as the shape does."""
        raise NotImplementedError

    def of_box(self, xyxy: np.ndarray, drawn: Drawn) -> Any:
        """The shape that stands for an object that has none, so that a detection of it counts neither way."""
        raise NotImplementedError

    def compare(self, found: Detections, shapes: Sequence[Any], pairs: np.ndarray, crowd: np.ndarray) -> np.ndarray:
        """[detections, shapes] in 0..1, which only has to be right where `pairs` is true."""
        raise NotImplementedError

    def touching(self, boxes: np.ndarray, shapes: Sequence[Any]) -> np.ndarray:
        """[boxes, shapes]: which could overlap."""
        low, high = np.array([(x.min(axis=0), x.max(axis=0)) for x in map(self.points, shapes)]).transpose(1, 0, 2)
        return ((boxes[:, None, :2] <= high + 1) & (boxes[:, None, 2:] >= low - 1)).all(axis=2)


def overlap(shared: float, found: float, labelled: float, crowd: bool) -> float:
    """IoU from three areas. In a crowd, it is the share of the detection that lies inside."""
    return shared and shared / (found if crowd else found + labelled - shared)


def rectangle(xyxy: np.ndarray) -> np.ndarray:
    return xyxy[[[0, 1], [2, 1], [2, 3], [0, 3]]].astype(np.float64)


def placed(points: np.ndarray, drawn: Drawn) -> np.ndarray:
    """Points as they are written, in the image's pixels."""
    if (far := ~(np.abs(points / drawn.frame_wh - 0.5) <= 1.5).all(axis=1)).any():
        raise ValueError("the point ({:g}, {:g}) lies far outside the image".format(*points[far][0]))
    return drawn.to_image(points)


def polygons(outline: Any, drawn: Drawn) -> list[np.ndarray]:
    """The parts of an outline that enclose anything. Some tools leave out the list round a single part."""
    if not isinstance(outline, list):
        raise ValueError("the segmentation is neither a list of polygons nor run lengths")
    parts = [np.array(part, np.float64) for part in (outline if isinstance(outline[0], list) else [outline])]
    if odd := [part for part in parts if part.size % 2 or part.shape[1:] not in ((), (2,))]:
        raise ValueError(f"a polygon's {odd[0].size} numbers are not pairs of x and y")
    return [placed(part.reshape(-1, 2), drawn) for part in parts if part.size >= 6]
