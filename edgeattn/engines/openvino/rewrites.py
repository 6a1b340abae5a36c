"""Exact rewrites that pay in OpenVINO."""

import onnx_ir as ir

from edgeattn.graph.editing import (
    FLOAT,
    Editor,
    attribute,
    conv_parameters,
    dims,
    made_by,
    operand,
    operands,
)
from edgeattn.graph.sparse_boxes import is_usual_conv


def keep_channels_last(model: ir.Model) -> None:
    """Spare two transpositions of the input.

    OpenVINO convolves with channels last, as the canvas has them. It sees that only if the cast stays ahead of the
    graph's Transpose, which a Relu between two Reshapes ensures.
    """
    edit, image = Editor(model, "/input"), model.graph.inputs[0]
    batch, height, width, channels = shape = dims(image)
    for cast in [node for node in image.consumers() if node.op_type == "Cast"]:
        flat = edit("Cast", edit("Reshape", image, [batch, height, width * channels]), to=FLOAT)
        cast.outputs[0].replace_all_uses_with(edit("Reshape", edit("Relu", flat), list(shape)))


def convolve_before_upsampling(model: ir.Model) -> None:
    """A neck upsamples a map, joins another to it and applies 1x1 weights. The first's share can come ahead."""
    edit = Editor(model)
    for join in [node for node in model.graph if node.op_type == "Concat" and len(node.inputs) == 2]:
        resize, convs = made_by(operand(join), "Resize"), join.outputs[0].consumers()
        if not (resize and attribute(join, "axis") == 1 and _repeats_cells(resize) and all(map(_is_pointwise, convs))):
            continue
        channels = dims(operand(resize))[1]
        for conv in convs:
            (weight, bias), edit.scope = conv_parameters(conv), f"{conv.name}/coarse"
            coarse = edit("Conv", operand(resize), weight[:, :channels])
            share = edit.node("Resize", [coarse, *resize.inputs[1:]], dict(resize.attributes)).outputs[0]
            total = edit("Add", edit("Conv", operand(join, 1), weight[:, channels:], bias), share)
            conv.outputs[0].replace_all_uses_with(total)


def _repeats_cells(resize: ir.Node) -> bool:
    """By factors, which hold for any number of channels, and not to a size."""
    by_factors = operands(resize)[-1].dtype == FLOAT and dims(resize.outputs[0])[:2] == dims(operand(resize))[:2]
    return by_factors and attribute(resize, "mode", "nearest") == "nearest"


def _is_pointwise(node: ir.Node) -> bool:
    return not node.outputs[0].is_graph_output() and is_usual_conv(node, 1)
