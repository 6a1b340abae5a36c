"""COCO's object keypoint similarity (OKS)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval.core.cocoeval import Params

from edgeattn.core.detections import Detections
from edgeattn.evaluation.drawn import Drawn
from edgeattn.evaluation.labels import SHARE_OF_BOX, Marks
from edgeattn.evaluation.shapes.measure import Measure, placed

PERSON_SIGMAS = Params("keypoints").kpt_oks_sigmas


class _Keypoints(NamedTuple):
    labelled: Any
    """Which of the model's keypoints these are."""
    low: np.ndarray
    high: np.ndarray
    """[N, 2]: the corners of the place where each is right, which is a point but for an object that has none."""
    variance: np.ndarray


class KeypointSimilarity(Measure):
    shape = "keypoints"
    remedy = (
        "YOLO labels need kpt_shape in data.yaml, and then a line is a class, a box and each keypoint. A COCO "
        'annotation has "keypoints", as x, y and visibility; COCO keeps them in the files named person_keypoints.'
    )
    optional = True

    def read(self, marks: Marks, drawn: Drawn) -> _Keypoints | None:
        if marks.keypoints is None:
            return None
        values: np.ndarray = np.array(marks.keypoints, np.float64).ravel()
        if "kpt_shape" in marks.stated:
            points, columns = _stated_shape(marks.stated["kpt_shape"])
            if len(values) != points * columns:
                raise ValueError(f"{len(values)} numbers follow the box, where kpt_shape asks for {points * columns}")
        elif len(values) % (columns := 3):
            raise ValueError(f"the keypoints have {len(values)} numbers, which is not three each")
        values = values.reshape(-1, columns)
        if columns == 3 and (wrong := values[~((values[:, 2] >= 0) & (values[:, 2] <= 2)), 2]).size:
            raise ValueError(f"a keypoint's visibility is {wrong[0]:g}, not 0, 1 or 2")
        # With no visibility, a keypoint is left out by a negative coordinate, or by two zeros.
        labelled = values[:, 2] > 0 if columns == 3 else ~(values < 0).any(axis=1) & values.any(axis=1)
        if not labelled.any():
            return None
        if len(values) != (count := self.extra[0]):
            raise ValueError(f"there are {len(values)} keypoints, and the model gives {count}. Use its own data set")
        xy = placed(values[labelled, :2], drawn)
        area = marks.area * drawn.area_scale
        return _Keypoints(labelled, xy, xy, self._variance(area, marks.stated.get("kpt_oks_sigmas"))[labelled])

    def _variance(self, area: float, stated: Any = None) -> np.ndarray:
        count = self.extra[0]
        usual = PERSON_SIGMAS if count == len(PERSON_SIGMAS) else np.full(count, 1 / count)
        sigmas = np.array(stated, np.float64).ravel() if stated else usual
        if len(sigmas) != count or not (sigmas > 0).all():
            raise ValueError(f"kpt_oks_sigmas is not {count} positive numbers")
        return area * (2 * sigmas) ** 2

    def points(self, shape: _Keypoints) -> np.ndarray:
        return shape.low

    def of_box(self, xyxy: np.ndarray, drawn: Drawn) -> _Keypoints:
        size = xyxy[2:] - xyxy[:2]
        return _Keypoints(slice(None), xyxy[:2] - size, xyxy[2:] + size, self._variance(SHARE_OF_BOX * size.prod()))

    def compare(self, found: Detections, shapes: Sequence[Any], pairs: np.ndarray, crowd: np.ndarray) -> np.ndarray:
        keypoints: Any = found.keypoints
        alike = np.zeros(pairs.shape)
        for column, shape in enumerate(shapes):
            xy = keypoints[:, shape.labelled, :2]
            squares = ((xy - xy.clip(shape.low, shape.high)) ** 2).sum(axis=2)
            alike[:, column] = np.exp(-squares / (2 * shape.variance)).mean(axis=1)
        return alike


def _stated_shape(stated: Any) -> tuple[int, int]:
    match stated:
        case [str(points), "2" | "3" as columns] if points.isdecimal():
            return int(points), int(columns)
    raise ValueError("kpt_shape in data.yaml is not a count of keypoints and 2 or 3, such as [17, 3]")
