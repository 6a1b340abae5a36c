"""A branch of the head, computed only at the cells that the chosen anchors need.

A branch is a few convolutions that keep the map's size. Walking back from its output, each becomes a matrix product
over the cells under its kernel, until the walk meets a map that the class branch needs whole anyway. Neighbouring
anchors share their cells, so a crowd never takes more products than the convolutions did. The number of cells differs
from frame to frame, which a CPU library allows and a CUDA graph does not; `sparse_boxes` is the static relative.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import (
    FLOAT,
    QDQ_OPS,
    Editor,
    activations,
    array,
    attribute,
    dims,
    made_by,
    operand,
    operands,
    reachable,
)
from edgeattn.graph.sparse_boxes import keeps_size, neighbours

_CELL_BY_CELL = {"Sigmoid", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Mul", "Add", *QDQ_OPS}
_STEP = 16
"""Counts of cells are rounded up to a multiple of this, since a library prepares a kernel for each count it meets."""


def rounded_up(edit: Editor, count: ir.Value, step: int) -> ir.Value:
    """The next multiple of `step` above `count`."""
    return edit("Sub", edit("Add", count, [step]), edit("Mod", count, [step]))


class OnDemand:
    def __init__(self, trunk: ir.Model, whole: Iterable[ir.Value]) -> None:
        """`whole` are the maps that are computed at every cell."""
        self._edit, last = Editor(trunk, "/cells"), [node for value in whole if (node := value.producer())]
        self._whole = {*last, *reachable(last, ir.Node.predecessors)}
        self._rows, self._table = cache(self._rows_at), cache(self._by_cell)

    def branch(self, maps: Sequence[ir.Value], anchors: ir.Value) -> ir.Value:
        """[B, K, C] at `anchors` [B, K], which count through the cells of all the `maps` in turn."""
        edit, (batch, channels), start, result = self._edit, dims(maps[0])[:2], 0, None
        for level in maps:
            size = int(np.prod(dims(level)[2:]))
            # Another level's anchors ask for a corner of this one, and are then passed over.
            cell = edit("Min", edit("Max", edit("Sub", anchors, [start]), [0]), [size - 1])
            cell = edit("Add", cell, size * np.arange(batch)[:, None]) if batch > 1 else cell
            rows = edit("Reshape", self._shared(level, cell), [batch, -1, channels])
            is_own = edit("Unsqueeze", edit("GreaterOrEqual", anchors, [start]), [2])
            result, start = edit("Where", is_own, rows, result) if result else rows, start + size
        assert result
        return result

    def _shared(self, value: ir.Value, cells: ir.Value) -> ir.Value:
        """[cells, C], where a cell that is asked for several times is computed once."""
        edit, cells = self._edit, self._edit("Reshape", cells, [-1])
        if not self._is_sparse(value):
            return self._rows(value, cells)
        distinct, _, places = edit.node("Unique", [cells], {}, outputs=3).outputs
        count = edit("Shape", distinct)
        spare = edit("Sub", rounded_up(edit, count, _STEP), count)
        distinct = edit("Pad", distinct, edit("Concat", [0], spare, axis=0))
        return edit("Gather", self._rows(value, distinct), places, axis=0)

    def _is_sparse(self, value: ir.Value) -> bool:
        if (node := value.producer()) is None or node in self._whole:
            return False
        if node.op_type == "Conv":
            _, weight, *bias = operands(node)
            return keeps_size(node) and _constant(weight) is not None and all(x.const_value is not None for x in bias)
        # Constants may differ from channel to channel, but not from cell to cell.
        return node.op_type in _CELL_BY_CELL and all(
            dims(x) == dims(value) if x.const_value is None else set(dims(x)[-2:]) <= {1} for x in operands(node)
        )

    def _by_cell(self, value: ir.Value) -> ir.Value:
        return self._edit("Reshape", self._edit("Transpose", value, perm=[0, 2, 3, 1]), [-1, dims(value)[1]])

    def _rows_at(self, value: ir.Value, cells: ir.Value) -> ir.Value:
        edit, node = self._edit, value.producer()
        if not (node and self._is_sparse(value)):
            return edit("Gather", self._table(value), cells, axis=0)
        if node.op_type == "Conv":
            return self._convolved(node, cells)
        inputs = [self._rows(x, cells) if x.const_value is None else array(x).squeeze() for x in operands(node)]
        return edit.node(node.op_type, inputs, dict(node.attributes)).outputs[0]

    def _convolved(self, conv: ir.Node, cells: ir.Value) -> ir.Value:
        edit, source, weight = self._edit, operand(conv), _constant(operand(conv, 1))
        assert weight is not None
        if (kernel := weight.shape[2]) == 1:
            x = self._rows(source, cells)
        else:
            batch, _, height, width = dims(source)
            table = neighbours([(height, width)] * batch, kernel).astype(np.int64)
            near = edit("Gather", table, cells, axis=0)
            inside = edit("Cast", edit("Less", edit("Reshape", near, [-1, 1]), [len(table)]), to=FLOAT)
            x = edit("Mul", self._shared(source, edit("Min", near, [len(table) - 1])), inside)
            x = edit("Reshape", x, [-1, weight[0].size])
        x = edit("MatMul", x, weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)))
        return edit("Add", x, array(operand(conv, 2))) if len(operands(conv)) > 2 else x


def _constant(value: ir.Value) -> np.ndarray | None:
    """Weights as a convolution sees them, after any Q/DQ."""
    if value.const_value is not None:
        return array(value)
    node = made_by(value, *QDQ_OPS)
    if not node or activations(node)[1:] or (x := _constant(operand(node))) is None or attribute(node, "axis", 1):
        return None
    scale, *zero = (array(each).reshape(-1, 1, 1, 1) for each in operands(node)[1:])
    if any(map(np.any, zero)):
        return None
    return np.rint(x / scale).clip(-128, 127) if node.op_type == "QuantizeLinear" else (x * scale).astype(np.float32)
