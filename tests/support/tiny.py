"""A hand-built detector that boxes what is purely blue, green or red in a picture, in every layout we read."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeattn.core.description.metadata import KEY, ModelInfo

NAMES = ("blue", "green", "red")
ANCHORS = 21


def picture(height=120, width=160, **boxes):
    """A grey BGR frame with a rectangle for each colour given: `picture(red=(x1, y1, x2, y2))`."""
    frame = np.full((height, width, 3), 90, np.uint8)
    for name, (x1, y1, x2, y2) in boxes.items():
        frame[y1:y2, x1:x2] = 255 * np.eye(3)[NAMES.index(name)]
    return frame


def tiny_model(size_hw=(64, 64), batch=1, input_layout="uint8_nhwc_bgr", output_layout="rows", half=False):
    """One box a colour, around the pixels where it beats the other two; the score is by how much, at most 0.9."""
    nodes, constants = [], []

    def op(kind, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        results = [f"t{len(nodes)}_{index}" for index in range(outputs)]
        block = "model.1" if kind == "ReduceMax" else "model.0"
        nodes.append(helper.make_node(kind, names, results, f"/{block}/{kind}_{len(nodes)}", **attributes))
        return results[0] if outputs == 1 else results

    f32 = np.float32
    height, width = size_hw
    as_bytes = input_layout == "uint8_nhwc_bgr"
    pixels = op("Cast", "images", to=onnx.TensorProto.FLOAT)
    mix = 2 * np.eye(3, dtype=f32) - 1
    if as_bytes:
        purity = op("Conv", op("Transpose", pixels, perm=[0, 3, 1, 2]), (mix / 255).reshape(3, 3, 1, 1))
    else:
        purity = op("Conv", pixels, mix[:, ::-1].reshape(3, 3, 1, 1))
    edges = []
    for axis, side in (2, width), (3, height):
        profile = op("ReduceMax", purity, axes=[axis], keepdims=0)
        inside = op("Cast", op("Greater", profile, f32(0.2)), to=onnx.TensorProto.FLOAT)
        steps = np.arange(side, dtype=f32)
        from_end, high = (op("ReduceMax", op("Mul", inside, ramp), axes=[2]) for ramp in (side - steps, steps + 1))
        edges.append((op("Min", op("Sub", f32(side), from_end), high), high))
    score = op("Mul", op("Relu", op("ReduceMax", profile, axes=[2])), f32(0.9))
    xyxy = op("Concat", edges[0][0], edges[1][0], edges[0][1], edges[1][1], axis=2)
    if output_layout == "rows":
        class_id = op("Add", op("Mul", score, f32(0)), np.arange(3, dtype=f32)[:, None])
        _, order = op("TopK", score, [3], axis=1, outputs=2)
        rows = op("Concat", xyxy, score, class_id, axis=2)
        result, shape = op("GatherElements", rows, op("Tile", order, [1, 1, 6]), axis=1), [3, 6]
    else:
        to_centre = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]], f32)
        rows = op("Concat", op("MatMul", xyxy, to_centre), op("Mul", score, np.eye(3, dtype=f32)), axis=2)
        # A head that needs NMS reports each object twice.
        spread = np.eye(3, ANCHORS, dtype=f32) + (output_layout == "anchors_nms") * np.eye(3, ANCHORS, 3, dtype=f32)
        result, shape = op("MatMul", op("Transpose", rows, perm=[0, 2, 1]), spread), [7, ANCHORS]
    floats = onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT
    nodes.append(helper.make_node("Cast", [result], ["output0"], "/model.2/Cast", to=floats))
    image = (onnx.TensorProto.UINT8, [batch, height, width, 3]) if as_bytes else (floats, [batch, 3, height, width])
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("images", *image)],
        [helper.make_tensor_value_info("output0", floats, [batch, *shape])],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    info = ModelInfo(NAMES, size_hw, batch, input_layout, output_layout, attention={"model.1": "CBAM"})
    helper.set_model_props(model, {KEY: info.to_json()})
    return model


def write_tiny(path, **options):
    onnx.save(tiny_model(**options), path)
    return path
