"""Samples of the tensors to be quantized, each value with how much the detections depend on it.

The forward pass keeps only what the convolutions give. The backward pass computes the rest again as it needs it, and
draws its samples inside the graph, so that no gradient outlives its layer.
"""

import gc
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.calibration.agreement import leaders
from edgeattn.calibration.backward import add_backward
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.answers import Answer, answering
from edgeattn.graph.editing import (
    FLOAT,
    Editor,
    copy,
    dims,
    name_of,
    set_outputs,
    tidy,
    to_bytes,
    values_by_name,
)
from edgeattn.graph.network import Network
from edgeattn.graph.photos import batches
from edgeattn.tasks.choice import task_for
from edgeattn.tasks.detect import Detect

_ROWS, _FAINT_SCORE, _BOX_WEIGHT, _SHAPE_WEIGHT = 200, 0.05, 3.0, 3.0
_LEAST_LENGTH = 2.0
"""Pixels added to each side of a box, so that the smallest do not outweigh the rest."""
_LEAST_POSITIONS = 16
_BACKGROUND, _SMALL = 0.3, 0.5
"""Added to a position's gradient and to its values, as shares of their means, so that any position may be drawn."""


class Sample(NamedTuple):
    """Every channel of one tensor at some positions of one image."""

    values: np.ndarray
    """[channels, positions]."""
    squared_gradients: np.ndarray
    stands_for: np.ndarray
    """How many of the tensor's positions each one represents."""
    peak: float
    """The largest magnitude in the whole tensor."""


def _seeds(answer: Answer, task: Detect, random: np.random.Generator) -> list[np.ndarray]:
    """The gradient, at an answer's fields, of a random sum of its objects' scores, sides and shapes; then its score.

    Random signs make the squared gradient a sum over objects. All rows of one object share their signs, because an
    NMS-free head often moves an object to the next anchor, which harms nothing.
    """
    (anchor, class_id), rows = answer.best(_ROWS), answer.rows(_ROWS)
    score, leader = rows[:, 4], leaders(rows)
    signs = random.choice([-1.0, 1.0], (len(rows), rows.shape[1] - 1))[leader].T
    pull = signs * score / np.sqrt(np.bincount(leader, score)[leader] + _FAINT_SCORE)
    corners, logits = np.zeros_like(answer.xyxy), np.zeros_like(answer.logits)
    logits[anchor, class_id] = pull[4] * (1 - score) / 2
    lengths = np.tile(np.abs(rows[:, 2:4] - rows[:, :2]), 2) + _LEAST_LENGTH
    np.add.at(corners, anchor, _BOX_WEIGHT * pull[:4].T * [-1, -1, 1, 1] / lengths)
    shapes = task.sensitivity(rows, _SHAPE_WEIGHT * pull[5:].T, answer.prototypes)
    if shapes:
        np.add.at(extra := np.zeros_like(answer.extra), anchor, shapes[0])
        shapes[0] = extra
    return [corners, logits, *shapes, score.sum()]


def _draw(edit: Editor, x: ir.Value, gradient: ir.Value, luck: ir.Value, values: int) -> list[ir.Value]:
    """The arguments of `_sample`. Positions with large values and large gradients are likelier to be drawn."""
    batch, channels, positions = *dims(x)[:2], int(np.prod(dims(x)[2:]))
    squares, count = edit("Mul", gradient, gradient), max(values // channels, _LEAST_POSITIONS)
    if count >= positions:
        return [edit("Identity", x), squares]

    def relative(energy: ir.Value, floor: float) -> ir.Value:
        energy = edit("MatMul", np.ones((1, channels), np.float32), energy)  # Far quicker than ReduceSum.
        mean = edit("Add", edit("ReduceMean", energy, axes=[2]), np.array(1e-30, np.float32))
        return edit("Add", edit("Div", energy, mean), np.array(floor, np.float32))

    x, squares = (edit("Reshape", tensor, [batch, channels, positions]) for tensor in (x, squares))
    powers = edit("Mul", x, x)
    merit = edit("Mul", relative(squares, _BACKGROUND), relative(powers, _SMALL))
    priority = edit("Div", merit, edit("Slice", luck, [0], [positions], [0]))
    top, at = edit.node("TopK", [priority, [count]], {"axis": 2}, outputs=2).outputs
    every_channel = edit("Expand", at, [batch, channels, count])
    drawn = [edit("GatherElements", tensor, every_channel, axis=2) for tensor in (x, squares)]
    return [*drawn, edit("GatherElements", merit, at, axis=2), top, edit("ReduceMax", powers, axes=[1, 2])]


def _sample(x: np.ndarray, squares: np.ndarray, *drawing: np.ndarray) -> Sample:
    if not drawing:
        x = x.reshape(len(x), -1)
        return Sample(x, squares.reshape(x.shape), np.ones(x.shape[1], np.float32), float(np.abs(x).max()))
    # This is priority sampling (Duffield et al., 2007): the last one drawn only sets the bar that the others passed.
    merit, priority, power = (part.ravel() for part in drawing)
    return Sample(x[:, :-1], squares[:, :-1], np.fmax(priority[-1] / merit[:-1], 1), float(np.sqrt(power[0])))


def _convolved(model: ir.Model) -> list[ir.Value]:
    return [node.outputs[0] for node in model.graph if node.op_type == "Conv"]


def _forward(network: Network) -> tuple[bytes, int]:
    """From the image to the fields of an `Answer` and the convolutions' outputs; and how many the fields are."""
    model = answering(copy(network.trunk), network.info)
    fields = list(model.graph.outputs)
    set_outputs(model, [*fields, *_convolved(model)])
    return to_bytes(model), len(fields)


def _backward(network: Network, readers: Mapping[str, Iterable[str]], values: int) -> tuple[bytes, list[int]]:
    """From the image, the seeds, random numbers and the convolutions' outputs to what is drawn of each tensor.

    The list says how many outputs each tensor has.
    """
    model = answering(copy(network.trunk), network.info)
    known, tensors = _convolved(model), values_by_name(model)
    seeds = [ir.val(f"seed{index}", FLOAT, dims(output)) for index, output in enumerate(model.graph.outputs)]
    luck = ir.val("luck", FLOAT, (max(int(np.prod(dims(tensors[name])[2:])) for name in readers),))
    model.graph.inputs.extend([*seeds, luck])
    passed, edit, outputs = add_backward(model, seeds), Editor(model, "/sample"), {}
    # ONNX Runtime starts from the last node, so in this order it samples each gradient before it computes the next.
    for name in (name for name in tensors if name in readers):
        parts = [passed[reader, name] for reader in sorted(readers[name]) if (reader, name) in passed]
        gradient = reduce(lambda a, b: edit("Add", a, b), parts or [edit("Sub", tensors[name], tensors[name])])
        outputs[name] = _draw(edit, tensors[name], gradient, luck, values)
    set_outputs(model, [value for name in readers for value in outputs[name]])
    for value in known:
        model.graph.inputs.append(given := ir.val(f"{name_of(value)}/given", FLOAT, dims(value)))
        value.replace_all_uses_with(given)
    return to_bytes(tidy(model)), [len(outputs[name]) for name in readers]


def samples(
    network: Network, readers: Mapping[str, Iterable[str]], canvases: Iterable[np.ndarray], values: int
) -> Iterator[tuple[list[Sample], float]]:
    """For each image, about `values` values of each tensor with the gradient from its `readers`; and its score."""
    gc.collect()  # Graphs are cyclic, and each dead one holds a copy of the weights.
    model, fields = _forward(network)
    forward, task = open_session(model, frugal=True), task_for(network.info)
    model, widths = _backward(network, readers, values)
    gc.collect()
    backward = open_session(model, frugal=True)
    del model
    inputs, random = backward.get_inputs(), np.random.default_rng(0)
    for batch, count in batches(canvases, network.info):
        known = forward.run(None, {"images": batch})
        if not all(np.isfinite(field).all() for field in known[:fields]):
            raise EdgeAttnError("The FP32 model gives NaN or infinity on these images. Export it from other weights.")
        *seeds, scores = zip(*(_seeds(answer, task, random) for answer in map(Answer, *known[:fields])), strict=True)
        given = batch, *map(np.stack, seeds), 1 - random.random(inputs[1 + fields].shape, np.float32), *known[fields:]
        drawn = backward.run(None, {each.name: x for each, x in zip(inputs, given, strict=True)})
        del known, given  # They are the largest thing in memory.
        for image in range(count):
            own = (x[image] for x in drawn)
            yield [_sample(*islice(own, width)) for width in widths], float(scores[image])
