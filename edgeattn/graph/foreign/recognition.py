"""Recognising the head of another tool's graph, by what its decoding computes and never by names.

The decoding is cut off and run alone on random logits. A guess at the head stands only if our decoding of the same
logits gives the same boxes and scores. Pictures would prove less: an untrained head gives much the same everywhere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.head import BOX, CLASS, EXTRA, OBJECTNESS, Head
from edgeattn.core.description.layouts import numbered
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.answers import Answer, sigmoid
from edgeattn.graph.editing import (
    FLOAT,
    copy,
    dims,
    name_of,
    reachable,
    set_outputs,
    tidy,
    to_bytes,
    values_by_name,
)
from edgeattn.graph.foreign.columns import anchors_last, class_columns
from edgeattn.graph.heads import anchored, branch_names, expose, split_at_head, stride_of
from edgeattn.tasks.choice import task_for
from edgeattn.tasks.detect import Detect

_BOX_ERROR, _SCORE_ERROR = 0.05, 1e-4
"""In pixels. Constants that were stored in FP16 account for more than FP32's rounding does."""


def is_final(decoding: Sequence[ir.Node]) -> bool:
    return any(node.op_type in ("TopK", "NonMaxSuppression") for node in decoding)


def anchor_maps(model: ir.Model) -> list[ir.Value]:
    """The tensors that leave the last convolutions for the first output, and so not those for prototypes."""
    (ends, _), last = split_at_head(model), [node for node in [model.graph.outputs[0].producer()] if node]
    before = reachable(last, ir.Node.predecessors) | set(last)
    return [value for value in ends if value.producer() in before]


def by_level(ends: Sequence[ir.Value]) -> list[list[ir.Value]]:
    """The maps of each size, finest first."""
    levels: dict[tuple[int, ...], list[ir.Value]] = {}
    for value in ends:
        if len(dims(value)) == 4:
            levels.setdefault(dims(value)[2:], []).append(value)
    return [levels[size] for size in sorted(levels, reverse=True)]


def count_cells(levels: Sequence[Sequence[ir.Value]]) -> int:
    return sum(dims(level[0])[2] * dims(level[0])[3] for level in levels)


def _decode_alone(model: ir.Model, logits: dict[str, np.ndarray]) -> np.ndarray | None:
    """The model's output, given these tensors. None if it depends on the image in some other way too."""
    model = copy(model)
    values = values_by_name(model)
    set_outputs(model, [model.graph.outputs[0]])
    for name, given in logits.items():
        values[name].name = f"{name}/replaced"
        model.graph.inputs.append(fed := ir.val(name, FLOAT, given.shape))
        values[name].replace_all_uses_with(fed)
    model = tidy(model)
    if model.graph.inputs[0].uses():
        return None
    del model.graph.inputs[0]
    return open_session(to_bytes(model), threads=1).run(None, logits)[0]


def _same(output: np.ndarray, answer: Answer, classes: range, objectness: bool) -> bool:
    """`output` is [A, columns], in the order of the answer's anchors."""
    scores = output[:, classes.start : classes.stop] * (output[:, 4:5] if objectness else 1)
    xyxy = np.hstack((output[:, :2] - output[:, 2:4] / 2, output[:, :2] + output[:, 2:4] / 2))
    return (
        scores.shape == answer.logits.shape
        and np.allclose(scores, sigmoid(answer.logits), atol=_SCORE_ERROR)
        and _near(xyxy, answer.xyxy)
        and _near(output[:, output.shape[1] - answer.extra.shape[1] :], answer.extra)
    )


def _near(values: np.ndarray, others: np.ndarray) -> bool:
    return np.allclose(values, others, rtol=1e-4, atol=_BOX_ERROR)


def _same_rows(rows: np.ndarray, answer: Answer) -> bool:
    """Whether each final row is one of the answer's, its best among them. NMS pads its rows with zeros."""
    rows = rows[rows[:, 4] > 0][:100]
    if not len(rows) or not np.isin(rows[:, 5], np.arange(answer.logits.shape[1])).all():
        return False
    anchor = Detect.compare(rows, answer.xyxy).argmin(axis=1)
    scores = np.r_[sigmoid(answer.logits[anchor, rows[:, 5].astype(int)]), sigmoid(answer.logits.max())]
    extra = rows[:, rows.shape[1] - answer.extra.shape[1] :]
    shapes_agree = _near(rows[:, :4], answer.xyxy[anchor]) and _near(extra, answer.extra[anchor])
    return shapes_agree and np.allclose(np.r_[rows[:, 4], rows[:, 4].max()], scores, atol=_SCORE_ERROR)


class _Trial:
    """A graph's decoding, run once on random logits, against which guesses are tried."""

    def __init__(self, levels: list[list[ir.Value]], logits: dict[str, np.ndarray], info: ModelInfo) -> None:
        self.levels, self.logits, self.info = levels, logits, info
        self.classes = len(info.names) or None
        self.strides = tuple(stride_of(level[0], info.size_hw) for level in levels)

    def answer(self, head: Head, branches: dict[str, list[np.ndarray]], classes: int) -> Answer:
        names = {branch: tuple(f"{branch}{index}" for index in range(len(self.levels))) for branch in branches}
        tensors = {name: x[:1] for key, maps in branches.items() for name, x in zip(names[key], maps, strict=True)}
        head = replace(head, branches=names, strides=self.strides, prototypes="")
        return Answer.from_branches(tensors, replace(self.info, names=numbered(classes), batch=1, head=head))[0]

    def anchor_free(self) -> Iterator[tuple[list[dict[str, ir.Value]], Head, Answer]]:
        """Each way to take one map of every level for each branch, and to decode the extra one."""
        task, names = self.info.head, branch_names(self.info.head)
        orders = permutations(range(min(map(len, self.levels))), len(names))
        for order, direct in product(orders, (False, True) if task.extra else (False,)):
            levels = [{name: level[at] for name, at in zip(names, order, strict=True)} for level in self.levels]
            (sides, classes), *others = {(dims(level[BOX])[1], dims(level[CLASS])[1]) for level in levels}
            wide_enough = not task.extra or all(dims(level[EXTRA])[1] == task.width for level in levels)
            if not others and wide_enough and sides % 4 == 0 and self.classes in (None, classes):
                maps = {key: [self.logits[name_of(level[key])] for level in levels] for key in names}
                head = replace(task, bins=sides // 4, direct=direct)
                yield levels, head, self.answer(head, maps, classes)

    def anchored(self, table: np.ndarray) -> tuple[list[np.ndarray], range] | None:
        """The anchor boxes and class columns, if `table` [A, columns] is YOLOv5's decoding of each level's one map."""
        width, per_cell = table.shape[1], len(table) // count_cells(self.levels)
        classes = class_columns(table, 5, self.classes)
        if not classes or any([dims(value)[1] for value in level] != [per_cell * width] for level in self.levels):
            return None
        branches: dict[str, list[np.ndarray]] = {BOX: [], OBJECTNESS: [], CLASS: []}
        anchors, reordered, rest = [], [], table
        for (value,) in self.levels:
            raw = self.logits[name_of(value)][0].reshape(per_cell, width, *dims(value)[2:])
            decoded, rest = np.split(rest, [raw.size // width])
            decoded = decoded.reshape(per_cell, -1, width)
            growth = (2 * sigmoid(raw[:, 2:4].reshape(per_cell, 2, -1).transpose(0, 2, 1))) ** 2
            anchors.append(np.median(decoded[..., 2:4] / growth, axis=1).astype(float).round(4))
            reordered.append(decoded.transpose(1, 0, 2).reshape(-1, width))
            for branch, columns in zip(branches.values(), (range(4), [4], classes), strict=True):
                branch.append(raw[:, list(columns)].reshape(1, -1, *raw.shape[2:]))
        answer = self.answer(Head(bins=1, anchors=tuple(level.tolist() for level in anchors)), branches, len(classes))
        return (anchors, classes) if _same(np.concatenate(reordered), answer, classes, True) else None


def recognise(model: ir.Model, info: ModelInfo, nms: bool) -> tuple[Head, int] | None:
    """If the head is one that we can decode, make its branches the model's outputs; give it and its class count."""
    ends, decoding = anchor_maps(model), split_at_head(model)[1]
    levels, final, random = by_level(ends), is_final(decoding), np.random.default_rng(0)
    # The best of many logits would all score 1 if they lay around zero.
    logits = {name_of(x): random.standard_normal(dims(x), np.float32) * 2 - 5 * final for x in ends}
    if not levels or any(x.is_graph_output() for x in ends) or (output := _decode_alone(model, logits)) is None:
        return None
    trial = _Trial(levels, logits, info)
    table = output[0].T if not final and anchors_last(output, count_cells(levels)) else output[0]
    if table.shape[1] < 5 + final or not (final or len(table) % count_cells(levels) == 0):
        return None
    if final:
        table = task_for(info).with_corners(table, "rows")
    for branches, head, answer in trial.anchor_free():
        classes = range(4, 4 + answer.logits.shape[1])
        # With no names to count, a map of one channel might be objectness, or anything else.
        counted = trial.classes or final or class_columns(table, 4, None) == classes
        if counted and (_same_rows(table, answer) if final else _same(table, answer, classes, False)):
            return expose(model, branches, replace(info, head=head), nms), len(classes)
    if not final and not info.head.extra and (found := trial.anchored(table)):
        anchors, classes = found
        parted = anchored(model, [value for (value,) in levels], len(anchors[0]), classes)
        return expose(model, parted, info, nms, [level.tolist() for level in anchors]), len(classes)
    return None
