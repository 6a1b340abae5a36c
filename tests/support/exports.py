"""Whole detectors as other tools export them."""

import lzma
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import set_outputs, tidy, to_bytes
from tests.support.graphs import conv, new_model

SIZE, STRIDES = (64, 96), (8, 16, 32)
ANCHORS = (((10, 13), (16, 30), (33, 23)), ((30, 61), (62, 45), (59, 19)), ((16, 90), (56, 98), (73, 26)))


def ultralytics_export(name, folder):
    path = folder / f"{name}.onnx"
    path.write_bytes(lzma.decompress((Path(__file__).with_name("ultralytics") / f"{name}.onnx.xz").read_bytes()))
    return path


def f32(values):
    return np.array(values, np.float32)


def _levels(edit, x):
    """Each level's stride, features and cells [H * W, 2]."""
    x = edit.silu(conv(edit, x, 3, 8, 3, 4, gain=4))
    for stride in STRIDES:
        x = edit.silu(conv(edit, x, 8, 8, 3, 2, gain=2))
        cells = np.meshgrid(np.arange(SIZE[1] // stride), np.arange(SIZE[0] // stride))
        yield stride, x, f32(np.stack(cells, -1).reshape(-1, 2))


def _finished(model, outputs, names):
    set_outputs(model, outputs)
    outputs[0].name = "output"
    model = tidy(model)
    if names:
        model.metadata_props["names"] = str(dict(enumerate(names)))
    return ir.to_proto(model)


def yolov5(names="ab", landmarks=0, batch=1, implicit=False, exponential=False, raw_maps=False, masks=0, side_map=0):
    """[B, A, 5 + landmarks + classes]. `implicit` is YOLOv7's learnt factor; `exponential` sizes are YOLOv3's.

    `masks` coefficients follow the classes. A second output has that many channels, or else `side_map`.
    """
    model, edit, x = new_model((batch, 3, *SIZE))
    width, parts, maps = 5 + landmarks + len(names or "ab") + masks, [], []
    for (stride, features, cells), anchors in zip(_levels(edit, x), ANCHORS, strict=True):
        raw = conv(edit, features, 8, 3 * width, gain=2)
        raw = edit("Mul", raw, f32(np.linspace(0.5, 1.5, 3 * width)).reshape(1, -1, 1, 1)) if implicit else raw
        raw = edit("Transpose", edit("Reshape", raw, [batch, 3, width, -1]), perm=[0, 1, 3, 2])
        maps.append(edit("Unsqueeze", raw, [2]))

        def part(start, stop, kind="Sigmoid", raw=raw):
            return edit(kind, edit("Slice", raw, [start], [stop], [3]))

        centre = edit("Mul", edit("Add", edit("Mul", part(0, 2), f32(2)), cells - 0.5), f32(stride))
        growth = part(2, 4, "Exp") if exponential else edit("Pow", edit("Mul", part(2, 4), f32(2)), f32(2))
        columns = [centre, edit("Mul", growth, f32(anchors)[:, None]), part(4, 5)]
        columns += [edit("Mul", part(5, 5 + landmarks, "Neg"), f32(stride))] if landmarks else []
        columns += [part(5 + landmarks, width - masks), *([part(width - masks, width, "Identity")] if masks else [])]
        parts.append(edit("Reshape", edit("Concat", *columns, axis=3), [batch, -1, width]))
    second = [edit.silu(conv(edit, x, 3, masks or side_map, 3, 4))] if masks or side_map else []
    return _finished(model, [edit("Concat", *parts, axis=1), *second, *(maps if raw_maps else [])], names)


def anchor_free(names="ab", sides="Identity", scaled=False, extra=None, unit=1.0, top=0):
    """[1, 4 + classes, A] from plain distances, which pass through the operator `sides`.

    `extra` is the operator of two more columns, `unit` multiplies the boxes, and `top` gives that many final rows.
    """
    model, edit, x = new_model((1, 3, *SIZE))
    parts, classes = [], len(names or "ab")
    for level, (stride, features, cells) in enumerate(_levels(edit, x)):

        def branch(channels, factor=None, features=features):
            raw = conv(edit, features, 8, channels)
            return edit("Reshape", raw if factor is None else edit("Mul", raw, f32(factor)), [1, channels, -1])

        scores, distances = edit("Sigmoid", branch(classes)), edit(sides, branch(4, 1.5 + level if scaled else None))
        near, far = edit.node("Split", [distances, [2, 2]], {"axis": 1}, outputs=2).outputs
        centre = edit("Add", edit("Mul", edit("Sub", far, near), f32(0.5)), cells.T + 0.5)
        box = edit("Mul", edit("Concat", centre, edit("Add", near, far), axis=1), f32(stride * unit))
        parts.append(edit("Concat", box, scores, *([edit(extra, branch(2, 9))] if extra else []), axis=1))
    output = edit("Concat", *parts, axis=2)
    if top:
        table = edit("Transpose", output, perm=[0, 2, 1])
        to_corners = f32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
        xyxy, scores = (
            edit("MatMul", edit("Slice", table, [0], [4], [2]), to_corners),
            edit("Slice", table, [4], [99], [2]),
        )
        best, class_id = edit.node("TopK", [scores, [1]], {"axis": 2}, outputs=2).outputs
        rows = edit("Concat", xyxy, best, edit("Cast", class_id, to=1), axis=2)
        order = edit.node("TopK", [best, [top]], {"axis": 1}, outputs=2).outputs[1]
        output = edit("GatherElements", rows, edit("Tile", order, [1, 1, 6]), axis=1)
    return _finished(model, [output], names)


def saved(proto, folder):
    (folder / "foreign.onnx").write_bytes(to_bytes(ir.from_proto(proto)))
    return folder / "foreign.onnx"
