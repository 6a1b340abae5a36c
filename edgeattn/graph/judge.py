"""Judging a model's rows against the reference: one by one, boxes and scores apart, within the measured noise.

Top-k may break ties either way, so a row does not say which anchor it came from. It is right if some anchor has both
its box and its score. How near they must be depends on the anchor, as rounding moves an unsure box far and a sure one
hardly at all. Errors too small to show in one row show in the median of many.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgeattn.graph.answers import LOGIT_LIMIT, Answer, logit
from edgeattn.graph.limits import LIMITS, Arithmetic, Limits
from edgeattn.tasks.detect import Detect

ROWS = 300
"""How many of a picture's best rows are judged."""
_LEADING, _CONFIDENT = 5, -1.1
"""A row leads if it is among the first few of its picture, or scores above 0.25."""
_RUN = 100
"""Rows in one median. They are taken in the anchors' order, so that a level of the head has medians of its own."""


@dataclass(frozen=True)
class Verdict:
    rows: int
    """How many were judged."""
    strain: dict[str, float]
    """For each thing that can be wrong, its error as a share of what is allowed."""

    @property
    def passed(self) -> bool:
        return all(share <= 1 for share in self.strain.values())

    def __str__(self) -> str:
        if not self.rows:
            return "its output holds NaN, infinity or unknown classes"
        if self.passed:
            return f"{self.rows:,} rows agree, within {max(self.strain.values()):.0%} of the error allowed"
        faults = [f"{name} ({share:.3g} times the limit)" for name, share in self.strain.items() if not share <= 1]
        return ", ".join(faults)


def _side_errors(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """As shares of the smaller box's width and height. Their magnitudes add up to about 1 - IoU."""
    size = np.minimum(*(np.abs(box[..., 2:] - box[..., :2]) for box in (expected, found))).clip(4)
    return (found - expected) / np.concatenate([size, size], axis=-1)


def _shape_errors(task: Detect | None, shape: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """In the box, and in the extra columns. A shape is a box and those columns."""
    extra = task.extra_error(shape[..., :4], shape[..., 4:], found[..., 4:]) if task else 0.0
    return np.abs(_side_errors(shape[..., :4], found[..., :4])).sum(axis=-1), extra


def _gap(logits: np.ndarray, found: np.ndarray) -> np.ndarray:
    return np.abs(found.clip(-LOGIT_LIMIT, LOGIT_LIMIT) - logits.clip(-LOGIT_LIMIT, LOGIT_LIMIT))


def _rms(errors: ArrayLike) -> np.ndarray:
    return np.sqrt(np.mean(np.square(np.nan_to_num(errors)), axis=0))


def _prototype_error(prototypes: np.ndarray, found: np.ndarray) -> float:
    """That of the worst channel, row or column, as a share of their typical value."""
    squares = np.square(found - prototypes, dtype=float)
    worst = np.max([squares.mean(axis=axes).max() for axes in ((1, 2), (0, 2), (0, 1))])
    return float(np.sqrt(worst / (np.square(prototypes).mean() + 1e-12)))


class _Picture:
    """One picture's reference answer, and its noise."""

    def __init__(self, answer: Answer, reruns: Sequence[Answer], limits: Limits, task: Detect | None) -> None:
        self.answer, self.reruns, self.limits, self.task = answer, reruns or [answer], limits, task
        self.shapes, *others = (np.hstack([run.xyxy, run.extra]) for run in (answer, *self.reruns))
        self._shape_noise = _rms([np.broadcast_arrays(*_shape_errors(task, self.shapes, other)) for other in others])
        self._pooled = np.median(self._own_noise(*answer.best(ROWS)), axis=0)

    def best(self, count: int, once: bool) -> tuple[np.ndarray, np.ndarray]:
        """The anchors and classes of the rows that a faultless run would give."""
        if not once:
            return self.answer.best(count)
        anchors = np.argsort(-self.answer.logits.max(axis=1), kind="stable")[:count]
        return anchors, self.answer.logits[anchors].argmax(axis=1)

    def _own_noise(self, anchors: np.ndarray | slice, classes: np.ndarray | int) -> np.ndarray:
        (box, extra), exact = self._shape_noise[:, anchors], self.answer.logits[anchors, classes]
        return np.column_stack([box, _rms([_gap(exact, run.logits[anchors, classes]) for run in self.reruns]), extra])

    def errors(self, anchors: np.ndarray, classes: np.ndarray, shapes: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """[..., 3]: in the box, the score and the extra columns. Matching and limits go by this."""
        box, extra = _shape_errors(self.task, self.shapes[anchors], shapes)
        return np.stack(np.broadcast_arrays(box, _gap(self.answer.logits[anchors, classes], logits), extra), axis=-1)

    def prototype_strain(self, found: np.ndarray) -> float:
        exact, *others = (np.asarray(run.prototypes) for run in (self.answer, *self.reruns))
        noise = _rms([_prototype_error(exact, other) for other in others])
        return _prototype_error(exact, found) / self.limits.leading.at(noise)[2]

    def noise(self, anchors: np.ndarray | slice, classes: np.ndarray | int) -> np.ndarray:
        """A few runs can leave an anchor still by chance, so that of the typical row is added."""
        return np.hypot(self._own_noise(anchors, classes), self._pooled)

    def match(self, shapes: np.ndarray, logits: np.ndarray, classes: np.ndarray, leads: np.ndarray) -> np.ndarray:
        """The anchor that explains each row best."""
        anchors = np.empty(len(shapes), int)
        for class_id in np.unique(classes):
            noise, expected = self.noise(slice(None), class_id), self.answer.logits[:, class_id]
            limits = self.limits.faint.at(noise), self.limits.leading.at(noise)
            typical, clipped = self.limits.median.at(noise), expected.clip(-LOGIT_LIMIT, LOGIT_LIMIT)
            for row in np.flatnonzero(classes == class_id):
                limit = limits[int(leads[row])]
                # Few anchors have the score. Only a row that none of them explains needs the search of all.
                for near in np.flatnonzero(np.abs(clipped - logits[row]) <= limit[:, 1]), np.arange(len(limit)):
                    errors = self.errors(near, class_id, shapes[row], logits[row])
                    strain = (errors / limit[near]).max(axis=1)
                    if (least := strain.min(initial=np.inf)) <= 1:
                        break
                distance = (errors / typical[near]).sum(axis=1)
                anchors[row] = near[np.where(strain <= max(least, 1), distance, np.inf).argmin()]
        return anchors

    def missing(
        self, best: tuple[np.ndarray, np.ndarray], shapes: np.ndarray, logits: np.ndarray, classes: np.ndarray
    ) -> float:
        """How far the worst leading row of the reference is from having been found."""
        anchors, wanted = best
        expected, limit = self.answer.logits[anchors, wanted], self.limits.leading.at(self.noise(anchors, wanted))
        limit[:, 1] *= (
            2  # Only the rows found can stand in for a score that fell, while any anchor can for one that rose.
        )
        cutoff = max(logits[: len(anchors)].min(), -LOGIT_LIMIT)
        due = _leads(expected) & (expected.clip(max=LOGIT_LIMIT) - limit[:, 1] > cutoff)
        errors = self.errors(anchors[due, None], wanted[due, None], shapes, logits)[..., :2]
        strain = np.where(wanted[due, None] == classes, (errors / limit[due, None, :2]).max(axis=2), np.inf)
        return float(strain.min(axis=1).max(initial=0))


def _leads(logits: np.ndarray) -> np.ndarray:
    return (np.arange(len(logits)) < _LEADING) | (logits > _CONFIDENT)


class Judge:
    """`answers` has one for each picture. Each of `reruns` has them again, from a faithful run in `precision`.

    The extra columns of a `task` are judged too.
    """

    def __init__(
        self,
        answers: Sequence[Answer],
        precision: Arithmetic,
        reruns: Sequence[Sequence[Answer]] = (),
        task: Detect | None = None,
    ) -> None:
        self._limits = LIMITS[precision]
        self._pictures = [_Picture(one, runs, self._limits, task) for one, *runs in zip(answers, *reruns, strict=True)]
        self._aspects = ["box", "score", *([task.aspect] if task and task.aspect else [])]

    def __call__(
        self, found: Iterable[np.ndarray], once: bool = False, listed: int = ROWS, prototypes: Iterable[np.ndarray] = ()
    ) -> Verdict:
        """`found` has each picture's rows: its best, best first, with no threshold or NMS, and then any others.

        With `once`, the best rows hold each anchor once, under its best class. At most `listed` are the best.
        """
        limits, columns, missing, gaps = self._limits, [], [], []
        for picture, rows in zip(self._pictures, found, strict=True):
            answer, best = picture.answer, picture.best(min(len(rows), listed, ROWS), once)
            classes = rows[:, 5]
            if not (len(rows) and np.isfinite(rows).all() and np.isin(classes, range(answer.logits.shape[1])).all()):
                return Verdict(0, {"the output is unusable": np.inf})
            shapes, logits, classes = np.delete(rows, [4, 5], axis=1), logit(rows[:, 4]), classes.astype(int)
            anchors = picture.match(shapes, logits, classes, leads := _leads(logits))
            errors = picture.errors(anchors, classes, shapes, logits)
            errors[(rows[:, 4] < 0) | (rows[:, 4] > 1.001), 1] = np.inf
            sides = _side_errors(answer.xyxy[anchors], rows[:, :4])
            columns.append((anchors, leads, errors, picture.noise(anchors, classes), sides))
            missing.append(picture.missing(best, shapes, logits, classes))
            ranked = answer.logits[best]
            gaps.append((logits[: len(ranked)] - ranked)[np.abs(ranked) < LOGIT_LIMIT - 1])

        anchors, leads, errors, noise, sides = map(np.concatenate, zip(*columns, strict=True))
        leading = (errors / limits.leading.at(noise))[leads].max(axis=0)
        strays = int(limits.strays * len(leads))
        faint = np.sort(np.where(leads[:, None], 0, errors / limits.faint.at(noise)), axis=0)[-1 - strays]
        runs = np.array_split(np.argsort(anchors, kind="stable"), max(len(anchors) // _RUN, 1))
        median = np.max([np.median(errors[run] / limits.median.at(noise[run]), axis=0) for run in runs], axis=0)
        gap = np.concatenate(gaps)
        drift = np.abs(np.median(sides, axis=0)).sum(), abs(np.median(gap)) if gap.size else 0
        median[:2] = np.maximum(median[:2], np.divide(drift, limits.drift))
        strain = {"a detection is missed": max(missing)}
        for index, aspect in enumerate(self._aspects):
            strain[f"{'an' if aspect[0] in 'aeiou' else 'a'} {aspect} is off"] = max(leading[index], faint[index])
            strain[f"the typical {aspect} is off"] = median[index]
        if shares := [picture.prototype_strain(x) for picture, x in zip(self._pictures, prototypes, strict=False)]:
            strain["the masks' prototypes are off"] = np.max(shares)
        return Verdict(len(anchors), {name: float(share) for name, share in strain.items()})
