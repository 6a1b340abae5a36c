"""Where a graph's head lies, the names of its levels' branches, and the description that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeattn.core.description.head import BOX, CLASS, EXTRA, OBJECTNESS, Head
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.editing import FLOAT, Editor, dims, name_of, reachable, set_outputs
from edgeattn.graph.rewrites import pick_channels

Level = Mapping[str, ir.Value]


def _sums_bins(conv: ir.Node) -> bool:
    """The convolution that takes the mean of a box side's bins has one output channel, no bias, and a softmax ahead."""
    if len(conv.inputs) > 2 or dims(conv.outputs[0])[1] > 1:
        return False
    ahead = reachable([conv], ir.Node.predecessors, lambda node: node.op_type in ("Softmax", "Conv"))
    behind = reachable([conv], ir.Node.successors)
    return any(node.op_type == "Softmax" for node in ahead) and not any(node.op_type == "Conv" for node in behind)


def split_at_head(model: ir.Model) -> tuple[list[ir.Value], list[ir.Node]]:
    """The tensors that leave the last convolutions, and the nodes that decode them."""
    convs = {node for node in model.graph if node.op_type == "Conv" and not _sums_bins(node)}
    body = convs | reachable(convs, ir.Node.predecessors)
    made = (value for node in model.graph if node in body for value in node.outputs if value.dtype == FLOAT)
    ends = [value for value in made if value.is_graph_output() or not body.issuperset(value.consumers())]
    return ends, [node for node in model.graph if node not in body]


def branch_names(head: Head) -> tuple[str, ...]:
    """Of a head without anchor boxes, in their usual order."""
    return (BOX, CLASS, EXTRA) if head.extra else (BOX, CLASS)


def in_turn(maps: Sequence[ir.Value], head: Head) -> list[Level]:
    """For a model that gives each of `branch_names` for one level, and then for the next."""
    names = branch_names(head)
    return [dict(zip(names, level, strict=True)) for level in zip(*[iter(maps)] * len(names), strict=True)]


def prototypes_of(model: ir.Model, head: Head) -> list[ir.Value]:
    """They are the last output of a model that has any."""
    return [model.graph.outputs[-1]] if head.task == "segment" else []


def anchored(model: ir.Model, maps: Sequence[ir.Value], per_cell: int, classes: range) -> list[Level]:
    """Part YOLOv5's maps, where each anchor has a box, its objectness and then other columns, `classes` among them."""
    edit, levels = Editor(model), []
    for value in maps:
        batch, channels, height, width = dims(value)
        columns, level = np.arange(channels).reshape(per_cell, -1), {}
        for branch, wanted in (BOX, range(4)), (OBJECTNESS, range(4, 5)), (CLASS, classes):
            edit.scope = f"{name_of(value).rpartition('/')[0]}/{branch}"
            level[branch] = pick_channels(edit, value, columns[:, list(wanted)].ravel())
            level[branch].type = value.type
            level[branch].shape = ir.Shape((batch, per_cell * len(wanted), height, width))
        levels.append(level)
    return list(levels)


def expose(
    model: ir.Model,
    levels: Sequence[Level],
    info: ModelInfo,
    nms: bool,
    anchors: Sequence[Sequence[Sequence[float]]] = (),
) -> Head:
    """Make these branches the model's outputs, ahead of any prototypes, and add them to the description of its task."""
    set_outputs(model, [*(value for level in levels for value in level.values()), *prototypes_of(model, info.head)])
    return replace(
        info.head,
        branches={branch: tuple(name_of(level[branch]) for level in levels) for branch in levels[0]},
        strides=tuple(stride_of(level[CLASS], info.size_hw) for level in levels),
        bins=1 if len(anchors) else dims(levels[0][BOX])[1] // 4,
        anchors=tuple(tuple(tuple(map(float, size)) for size in level) for level in anchors),
        nms=nms,
    )


def stride_of(level: ir.Value, size_hw: tuple[int, int]) -> int:
    return round(size_hw[0] / dims(level)[2])
