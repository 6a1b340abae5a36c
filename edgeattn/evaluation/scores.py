"""COCO's average precision, through faster-coco-eval."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from edgeattn.core.detections import Detections
from edgeattn.evaluation.labels import Dataset, Tally

CONFIDENCE = 0.001
"""The threshold to detect at for scoring: AP ranks detections, so it wants nearly all of them."""
MAX_PER_CLASS = 100
_MEASURES = {"detect": "AP", "segment": "mask AP", "pose": "keypoint AP", "obb": "rotated AP"}
Table = dict[str, np.ndarray]
Likeness = dict[int, np.ndarray]
"""For each class in an image, what stands for IoU: [its best `MAX_PER_CLASS` detections in order, its objects]."""


@dataclass(frozen=True)
class ClassScore:
    name: str
    boxes: int
    ap: float
    ap50: float


@dataclass(frozen=True)
class Scores:
    """All in 0..1. `ap` is averaged over IoU 0.50 to 0.95; a size with no labelled objects has None."""

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    images: int
    per_class: tuple[ClassScore, ...]
    """The classes that have labelled objects."""
    unscored: tuple[str, ...] = ()
    """Labelled classes that the model does not have."""
    backend: str = ""
    read: Tally = Tally()  # noqa: RUF009 (it is frozen)
    """What the label files held, the classes in `unscored` included."""
    task: str = "detect"
    """The model's. The figures above are its task's own: of boxes, masks, keypoints or oriented boxes."""
    box: "Scores | None" = None
    """For the other tasks, the scores of the upright boxes."""
    without_shape: int = 0
    """Objects that have only a box, and so count in `box` alone."""

    @property
    def measure(self) -> str:
        """What `ap` is called, such as "mask AP"."""
        return _MEASURES[self.task]


def score(dataset: Dataset, detections: Iterable[Detections], likeness: Sequence[Likeness] | None = None) -> Scores:
    """Score one `Detections` for each sample. Both must use the same class ids: see `match_classes`.

    They are matched by their boxes, or else by each sample's `likeness`.
    """
    truths, guesses = [], []
    for image, (sample, found) in enumerate(zip(dataset.samples, detections, strict=True)):
        # An area outside every size range makes COCO ignore a box and its match, which is what "difficult" means.
        area = np.where(sample.difficult, -1.0, sample.area)
        truths.append(_columns(image, sample.xyxy, sample.class_id, area=area, iscrowd=sample.crowd.astype(int)))
        area = (found.xyxy[:, 2:] - found.xyxy[:, :2]).prod(axis=1)
        guesses.append(_columns(image, found.xyxy, found.class_id, area=area, score=found.confidence))
    tables = [{key: np.concatenate([part[key] for part in parts]) for key in parts[0]} for parts in (truths, guesses)]

    # COCO's classes are independent, and one at a time its lists of dictionaries take a fraction of the memory.
    counts = dataset.box_counts()
    labelled = np.flatnonzero(counts).tolist()
    precision = np.stack([_precision(class_id, tables, likeness) for class_id in labelled])
    per_class = tuple(
        ClassScore(dataset.names[class_id], int(counts[class_id]), _mean(each[..., 0]), _mean(each[0, :, 0]))
        for class_id, each in zip(labelled, precision, strict=True)
    )
    every_size, *by_size = np.moveaxis(precision, -1, 0)
    small, medium, large = (_mean(each) if each.max() >= 0 else None for each in by_size)
    overall = _mean(every_size), _mean(every_size[:, 0]), _mean(every_size[:, 5])
    return Scores(*overall, small, medium, large, len(dataset.samples), per_class, read=dataset.tally)


def _columns(image: int, xyxy: np.ndarray, class_id: np.ndarray, **others: np.ndarray) -> Table:
    bbox = np.concatenate([xyxy[:, :2], xyxy[:, 2:].astype(np.float64) - xyxy[:, :2]], axis=1)
    return {"image_id": np.full(len(xyxy), image), "category_id": class_id, "bbox": bbox, **others}


def _precision(class_id: int, tables: list[Table], likeness: Sequence[Likeness] | None) -> np.ndarray:
    """One class's precision by IoU, recall and size (all, small, medium, large); -1 for a size that no object has."""
    lists = []
    for table in tables:
        chosen = table["category_id"] == class_id
        rows = zip(*(column[chosen].tolist() for column in table.values()), strict=True)
        lists.append([dict(zip(table, row, strict=True), id=number) for number, row in enumerate(rows, 1)])
    images = {entry["image_id"] for entries in lists for entry in entries}
    common = {"images": [{"id": image} for image in images], "categories": [{"id": class_id}]}
    judge = COCOeval_faster(*(COCO({**common, "annotations": entries}) for entries in lists), "bbox")
    judge.params.maxDets = [MAX_PER_CLASS]
    if likeness is not None:
        judge.computeIoU = lambda image, _: likeness[image].get(class_id, [])
    judge.evaluate()
    judge.accumulate()
    return np.asarray(judge.eval["precision"])[:, :, 0, :, -1]


def _mean(precision: np.ndarray) -> float:
    return float(precision[precision >= 0].mean())
