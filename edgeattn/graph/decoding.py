"""The one definition of how a head's branches become boxes and scores. It is ONNX, also when numpy arrays need it."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.core.description.head import BOX, CLASS, CORNERS, EXTRA, OBJECTNESS, SCORE
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.editing import Editor, dims, name_of

DECODE = "/decode"
"""The scope of the nodes that always run in FP32: FP16 would move corners in half-pixel steps."""


def by_anchor(
    edit: Editor, maps: Sequence[ir.Value], channels: int, extra: Sequence[np.ndarray] = (), name: str = ""
) -> ir.Value:
    """Join [B, anchors a cell * C, H, W] maps into [B, A, C]."""
    batch = dims(maps[0])[0]
    flat = [edit("Reshape", edit("Transpose", level, perm=[0, 2, 3, 1]), [batch, -1, channels]) for level in maps]
    return edit("Concat", *flat, *extra, axis=1, name=name)


def take(
    edit: Editor, rows: ir.Value, shape: tuple[int, int, int], index: ir.Value, dtype: type = np.int64
) -> ir.Value:
    """rows[b, index[b, k]], with a plain Gather: GatherElements would need its indices expanded to every channel."""
    batch, count, channels = shape
    if batch > 1:
        index = edit("Add", index, (np.arange(batch)[:, None] * count).astype(dtype))
    return edit("Gather", edit("Reshape", rows, [-1, channels]), index, axis=0)


def halves(edit: Editor, boxes: ir.Value) -> Sequence[ir.Value]:
    return edit.node("Split", [boxes, [2, 2]], {"axis": 2}, outputs=2).outputs


def around(edit: Editor, centre: ir.Value, half_size: ir.Value) -> ir.Value:
    return edit("Concat", edit("Sub", centre, half_size), edit("Add", centre, half_size), axis=2)


def centred(edit: Editor, corners: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Centres and sizes."""
    low, high = halves(edit, corners)
    return edit("Mul", edit("Add", low, high), np.array(0.5, np.float32)), edit("Sub", high, low)


class Decoder:
    """Adds decoding to a trunk: at every anchor, or `at` the anchors [B, K] that top-k chose. Tasks extend it."""

    def __init__(self, trunk: ir.Model, info: ModelInfo) -> None:
        self.outputs = outputs = {name_of(value): value for value in trunk.graph.outputs}
        self.maps = {branch: [outputs[name] for name in names] for branch, names in info.head.branches.items()}
        self.head, self.batch, self.classes = info.head, info.batch, len(info.names)
        self.exact = Editor(trunk, DECODE)
        self.select = self.exact if self.head.own_decoding else Editor(trunk, "/select")
        self._widths = {BOX: 4 * self.head.bins, OBJECTNESS: 1, CLASS: self.classes, CORNERS: 4, SCORE: self.classes}
        self._widths[EXTRA], self._extras = self.head.width, dict[ir.Value | None, ir.Value]()
        self._joined = {name: maps[0] for name, maps in self.maps.items() if self.head.own_decoding}
        self._by_class = SCORE if self.head.own_decoding else CLASS
        self._logits = self._by_class == CLASS and OBJECTNESS not in self.maps
        self.count = sum(int(np.prod(dims(level)[1:])) for level in self.maps[self._by_class]) // self.classes
        self.on_demand: Callable[[Sequence[ir.Value], ir.Value], ir.Value] | None = None
        """Computes a branch's maps at the chosen anchors alone."""

    def branch(self, name: str, at: ir.Value | None = None) -> ir.Value:
        """[B, anchors, C]."""
        if at and self.on_demand and name in (BOX, EXTRA):
            return self.on_demand(self.maps[name], at)
        if name not in self._joined:
            self._joined[name] = by_anchor(self.select, self.maps[name], self._widths[name])
        shape = self.batch, self.count, self._widths[name]
        return self._joined[name] if at is None else take(self.select, self._joined[name], shape, at)

    def _grid(self) -> list[np.ndarray]:
        """`origin` and `step`, both [A, 4]. A box is origin + step * what its logits give."""
        origins, steps = [], []
        for index, (level, stride) in enumerate(zip(self.maps[CLASS], self.head.strides, strict=True)):
            height, width = dims(level)[2:]
            cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2)
            if self.head.anchors:  # The centre, and half the size.
                origin = np.pad((cells - 0.5) * stride, ((0, 0), (0, 2)))
                step = [[2 * stride, 2 * stride, 2 * across, 2 * down] for across, down in self.head.anchors[index]]
            else:
                origin, step = np.tile((cells + 0.5) * stride, 2), [[-stride, -stride, stride, stride]]
            origins.append(np.repeat(origin, len(step), axis=0))
            steps.append(np.tile(step, (len(cells), 1)))
        return [np.concatenate(table).astype(np.float32) for table in (origins, steps)]

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Each anchor's centre and stride, both [A, 2], in a head without anchor boxes."""
        origin, step = self._grid()
        return origin[:, 2:], step[:, 2:]

    def table(self, values: np.ndarray, at: ir.Value | None) -> ir.Value | np.ndarray:
        """Constants that differ from anchor to anchor."""
        return values if at is None else self.exact("Gather", values, at, axis=0)

    def corners(self, at: ir.Value | None = None, logits: ir.Value | None = None) -> ir.Value:
        """[B, anchors, 4]. `logits` stand in for the box branch."""
        if self.head.own_decoding:
            return self.branch(CORNERS, at)
        return self._decode_corners(logits or self.branch(BOX, at), at)

    def _decode_corners(self, logits: ir.Value, at: ir.Value | None) -> ir.Value:
        edit, bins, x = self.exact, self.head.bins, logits
        origin, step = (self.table(values, at) for values in self._grid())
        if self.head.anchors:
            shift, size = halves(edit, edit("Sigmoid", x))
            x = edit("Concat", shift, edit("Mul", size, size), axis=2)
            return around(edit, *halves(edit, edit("Add", edit("Mul", x, step), origin)))
        if bins > 1:
            chances = edit("Softmax", edit("Reshape", x, [self.batch, -1, 4, bins]), axis=3)
            x = edit("ReduceSum", edit("Mul", chances, np.arange(bins, dtype=np.float32)), [3], keepdims=0)
        return edit("Add", edit("Mul", x, step), origin)

    def listed(self, corners: ir.Value) -> ir.Value:
        """Boxes as the rows of an output have them."""
        return corners

    def extra(self, at: ir.Value | None = None) -> list[ir.Value]:
        """The columns [B, anchors, width] that the task adds, if it adds any."""
        if EXTRA not in self.maps:
            return []
        if at not in self._extras:
            raw = self.branch(EXTRA, at)
            self._extras[at] = raw if self.head.own_decoding else self._decode_extra(raw, at)
        return [self._extras[at]]

    def _decode_extra(self, raw: ir.Value, at: ir.Value | None) -> ir.Value:
        return raw

    def shared(self) -> list[ir.Value]:
        """The outputs that belong to no anchor."""
        return []

    def _weighed(self, values: ir.Value, at: ir.Value | None) -> ir.Value:
        if OBJECTNESS not in self.maps:
            return values
        return self.exact("Mul", self.exact("Sigmoid", values), self.exact("Sigmoid", self.branch(OBJECTNESS, at)))

    def merits(self, at: ir.Value | None = None) -> ir.Value:
        """[B, anchors, classes], in the order of their scores. Sigmoid keeps order, so it waits where it can."""
        return self._weighed(self.branch(self._by_class, at), at)

    def best_merits(self) -> ir.Value:
        """[B, A]."""
        weighed = OBJECTNESS in self.maps
        best = self.select("ReduceMax", self.branch(self._by_class), axes=[2], keepdims=int(weighed))
        return self.exact("Reshape", self._weighed(best, None), [self.batch, -1]) if weighed else best

    def scores(self, merits: ir.Value) -> ir.Value:
        return self.exact("Sigmoid", merits) if self._logits else merits

    def answer(self) -> list[ir.Value]:
        """Every anchor's corners, the logits of its scores, and what the task adds."""
        edit, merits = self.exact, self.merits()
        if not self._logits:
            odds = edit("Add", merits, np.array(1e-12, np.float32)), edit("Sub", np.array(1 + 1e-6, np.float32), merits)
            merits = edit("Sub", *(edit("Log", part) for part in odds))
        return [self.corners(), merits, *self.extra(), *self.shared()]
