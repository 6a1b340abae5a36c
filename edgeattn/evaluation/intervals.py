"""How much of a difference in AP is the luck of which images were labelled: a paired bootstrap over images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from faster_coco_eval.core import mask as coco_masks
from faster_coco_eval.core.cocoeval import Params

from edgeattn.core.detections import Detections
from edgeattn.evaluation.labels import Dataset, Sample
from edgeattn.evaluation.scores import MAX_PER_CLASS, Likeness

RESAMPLES = 400
FEWEST_IMAGES = 5
"""With objects in fewer images than this, resampling says nothing, and there is no interval."""
_COCO = Params("bbox")
_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Change:
    """A difference in AP, and its 95% interval. All are in 0..1, and negative is a loss."""

    ap: float
    low: float | None
    high: float | None
    images: int
    """How many images hold the objects that it rests on."""

    @property
    def is_noise(self) -> bool:
        """Whether other images of the same kind might as well show no difference, or the opposite one."""
        return self.low is None or self.high is None or self.low <= 0 <= self.high

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{100 * self.ap:+.2f} (too few images for an interval)"
        return f"{100 * self.ap:+.2f} ({100 * self.low:+.2f} to {100 * self.high:+.2f})"


class Ranking(NamedTuple):
    """One class's detections in all images, best first. The library that scores them does not tell their matches."""

    image: np.ndarray
    right: np.ndarray
    ignored: np.ndarray
    """Both are [IoU thresholds, detections]."""
    objects: np.ndarray
    """How many each image has."""

    def ap(self, weights: np.ndarray) -> np.ndarray:
        """COCO's AP if each image is taken as many times as a row of `weights` says. NaN if that leaves no object."""
        objects, total = weights @ self.objects, np.zeros(len(weights))
        taken = weights[:, self.image]
        listed = taken.cumsum(axis=1, dtype=np.int32)
        for right, ignored in zip(map(np.flatnonzero, self.right), map(np.flatnonzero, self.ignored), strict=True):
            found, counted = taken[:, right].cumsum(axis=1), listed[:, right]
            if len(ignored):
                passed = np.pad(taken[:, ignored].cumsum(axis=1), ((0, 0), (1, 0)))
                counted = counted - passed[:, np.searchsorted(ignored, right)]
            best_later = np.maximum.accumulate((found / np.maximum(counted, 1))[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(_COCO.recThrs, found / np.maximum(objects, 1)[:, None], "right")
            total += (best_later * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
        return np.where(objects > 0, total / (len(_COCO.recThrs) * len(_COCO.iouThrs)), np.nan)


def rankings(
    dataset: Dataset, detections: Sequence[Detections], likeness: Sequence[Likeness] | None = None
) -> Iterator[Ranking]:
    """One for each class that has objects. The arguments are those of `score`."""
    for class_id in np.flatnonzero(dataset.box_counts()).tolist():
        scores, outcomes, objects = [], [], []
        for image, (sample, found) in enumerate(zip(dataset.samples, detections, strict=True)):
            rows, own = np.flatnonzero(found.class_id == class_id), sample.class_id == class_id
            rows = rows[np.argsort(-found.confidence[rows], kind="stable")[:MAX_PER_CLASS]]
            optional = (sample.crowd | sample.difficult)[own]
            alike = np.zeros((len(rows), len(optional)))
            if alike.size:
                alike = likeness[image][class_id] if likeness else _overlaps(found.xyxy[rows], sample, own)
            scores.append(found.confidence[rows])
            outcomes.append(_match(alike, optional, sample.crowd[own]))
            objects.append(np.count_nonzero(~optional))
        order = np.argsort(-np.concatenate(scores), kind="stable")
        images = np.repeat(np.arange(len(scores)), list(map(len, scores)))
        right, ignored = np.concatenate(outcomes, axis=2)[..., order]
        end = np.flatnonzero(right.any(axis=0)).max(initial=-1) + 1  # What follows the last find changes nothing.
        yield Ranking(images[order[:end]], right[:, :end], ignored[:, :end], np.array(objects))


def _overlaps(xyxy: np.ndarray, sample: Sample, own: np.ndarray) -> np.ndarray:
    boxes = (np.hstack([each[:, :2], each[:, 2:].astype(float) - each[:, :2]]) for each in (xyxy, sample.xyxy[own]))
    return np.asarray(coco_masks.iou(*boxes, sample.crowd[own].astype(int).tolist()))


def _match(alike: np.ndarray, optional: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """[right or ignored, thresholds, detections]. Each takes the likest free object, and an optional one last."""
    levels = np.arange(len(_COCO.iouThrs))
    outcome = np.zeros((2, len(levels), len(alike)), bool)
    free = np.ones((len(levels), len(optional)), bool)
    for row in np.flatnonzero((alike >= _COCO.iouThrs[0]).any(axis=1)):
        worth = (free & (alike[row] >= _COCO.iouThrs[:, None])) * (alike[row] + ~optional)
        at = levels[worth.any(axis=1)]
        taken = len(optional) - 1 - worth[at, ::-1].argmax(axis=1)
        outcome[optional[taken].astype(int), at, row] = True
        free[at, taken] = crowd[taken]
    return outcome


class Resampled:
    """Each class's AP on the images as they are, and on sets drawn from them. Every model gets the same sets."""

    def __init__(self, classes: Sequence[Ranking]) -> None:
        self._holding = np.stack([each.objects > 0 for each in classes])
        count = self._holding.shape[1]
        drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        weights = np.vstack([np.ones(count), drawn]).astype(np.int16)
        columns = []
        for each in classes:
            parts = min(1 + len(weights) * len(each.image) // _AT_ONCE, len(weights))
            columns.append(np.concatenate([each.ap(some) for some in np.array_split(weights, parts)]))
        self._ap = np.stack(columns, axis=1)

    def change_from(self, reference: "Resampled") -> tuple[Change, list[Change]]:
        """Overall, and for each class."""
        changes = self._ap - reference._ap
        overall = np.nanmean(changes[~np.isnan(changes).all(axis=1)], axis=1)
        by_class = zip(changes.T, self._holding, strict=True)
        return _change(overall, self._holding.max(axis=0)), [_change(*each) for each in by_class]


def _change(values: np.ndarray, holding: np.ndarray) -> Change:
    """Student's interval on the bootstrap's standard error, since its percentiles are too narrow for few images."""
    measured, images = float(values[0]), int(holding.sum())
    if images < FEWEST_IMAGES:
        return Change(measured, None, None, images)
    freedom = images - 1
    quantile = 1.96 + 2.37 / freedom + 3.5 / freedom**2  # Student's 97.5% point, to within 0.01
    reach = quantile * float(np.nanstd(values[1:])) * (images / freedom) ** 0.5
    return Change(measured, measured - reach, measured + reach, images)
