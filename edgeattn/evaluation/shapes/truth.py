"""A data set's shapes for one task, checked before any image is run."""

from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.core.description.head import Head
from edgeattn.core.detections import Detections
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.wording import counted
from edgeattn.evaluation.conventions import MOST_OUTSIDE
from edgeattn.evaluation.labels import Dataset, Marks, Sample
from edgeattn.evaluation.scores import MAX_PER_CLASS, Likeness
from edgeattn.evaluation.shapes.corners import RotatedIoU
from edgeattn.evaluation.shapes.keypoints import KeypointSimilarity
from edgeattn.evaluation.shapes.masks import MaskIoU

MEASURES = {"segment": MaskIoU, "pose": KeypointSimilarity, "obb": RotatedIoU}
MOST_LACKING = 0.02
"""The share of objects that may have only a box. Published data sets have a few; more means mixed labels."""


class Truth:
    """`dataset` marks the objects that have no shape as difficult, and `lacking` counts them."""

    def __init__(self, dataset: Dataset, head: Head) -> None:
        self._measure, self._shapes = MEASURES[head.task](head.extra), dict[Sample, list[Any]]()
        lacking, astray, samples = list[Marks](), list[Marks](), []
        for sample in dataset.samples:
            shapes, ignored = [self._read(marks, sample) for marks in sample.marks], sample.difficult.copy()
            for index, (marks, xyxy) in enumerate(zip(sample.marks, sample.xyxy, strict=True)):
                if shapes[index] is None:
                    shapes[index] = self._measure.of_box(xyxy, sample.drawn)
                    lacking += [marks] * (not (ignored[index] or sample.crowd[index]))
                    ignored[index] |= not sample.crowd[index]
                elif _is_astray(self._measure.points(shapes[index]), xyxy):
                    astray.append(marks)
            self._shapes[sample] = shapes
            samples.append(replace(sample, difficult=ignored))
        self.dataset, self.lacking = replace(dataset, samples=tuple(samples)), len(lacking)
        self._check(head.task, lacking, astray, int(dataset.box_counts().sum()))

    def _read(self, marks: Marks, sample: Sample) -> Any:
        try:
            return self._measure.read(marks, sample.drawn)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise EdgeAttnError(f"{marks.where}: {cause}. {self._measure.remedy}") from error

    def _check(self, task: str, lacking: list[Marks], astray: list[Marks], objects: int) -> None:
        shape, remedy = self._measure.shape, self._measure.remedy
        if len(lacking) == objects:
            raise EdgeAttnError(
                f"The model's task is {task}, but no object in the labels has its {shape} (the first: "
                f"{lacking[0].where}). Give labels of that task. {remedy}"
            )
        if not self._measure.optional and len(lacking) > MOST_LACKING * objects:
            raise EdgeAttnError(
                f"{lacking[0].where}: the object has a box and no {shape}; that is so for {len(lacking)} of "
                f"{counted(objects, 'object')}. Label them all alike. {remedy}"
            )
        if len(astray) > max(MOST_OUTSIDE * (objects - len(lacking)), 1):
            raise EdgeAttnError(
                f"{astray[0].where}: the object's box is far from its {shape}; that is so for {len(astray)} of "
                f"{counted(objects, 'object')}. Write both in the same units, with x before y. {remedy}"
            )

    def compare(self, sample: Sample, found: Detections) -> Likeness:
        pairs = found.class_id[:, None] == sample.class_id
        if not pairs.any():
            return {}
        alike = self._measure.compare(found, self._shapes[sample], pairs, sample.crowd)
        ranked = np.argsort(-found.confidence, kind="stable")
        return {
            class_id: alike[ranked[found.class_id[ranked] == class_id][:MAX_PER_CLASS]][:, sample.class_id == class_id]
            for class_id in set(sample.class_id.tolist()) & set(found.class_id.tolist())
        }


def _is_astray(points: np.ndarray, xyxy: np.ndarray) -> bool:
    margin = (xyxy[2:] - xyxy[:2]).max() / 2 + 2
    return bool(((points < xyxy[:2] - margin) | (points > xyxy[2:] + margin)).any())
