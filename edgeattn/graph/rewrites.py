"""Exact graph rewrites that remove kernels."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import (
    FLOAT,
    Editor,
    activations,
    array,
    attribute,
    before_silu,
    conv_parameters,
    dims,
    made_by,
    name_of,
    operand,
    operands,
    tidy,
)

_GREY = np.array([0.114, 0.587, 0.299], np.float32).reshape(1, 3, 1, 1)
"""OpenCV's weights for blue, green and red."""


def is_plain_conv(node: ir.Node | None) -> bool:
    """An ungrouped convolution whose weights are constants."""
    return (
        node is not None
        and node.op_type == "Conv"
        and attribute(node, "group", 1) == 1
        and all(value.const_value is not None for value in operands(node)[1:])
    )


def _channel_parts(node: ir.Node) -> list[tuple[ir.Value, slice]]:
    """If `node` only takes ranges of channels, each of its outputs with its range."""
    if node.op_type == "Split" and attribute(node, "axis", 0) == 1:
        ends = np.cumsum([dims(part)[1] for part in node.outputs])
        return [(part, slice(end - dims(part)[1], end)) for part, end in zip(node.outputs, ends, strict=True)]
    if node.op_type == "Slice" and len(operands(node)) > 3 and len(activations(node)) == 1:
        starts, stops, axes, *steps = (array(value).tolist() for value in operands(node)[1:])
        if axes == [1]:
            return [(node.outputs[0], slice(*starts, *stops, *(steps[0] if steps else [1])))]
    return []


def remove_splits(model: ir.Model) -> ir.Model:
    """Turn a convolution whose channels are then split into one convolution a part.

    A split is a copy in TensorRT and two changes of layout in ONNX Runtime. Separate convolutions write straight into
    the Concat that follows.
    """
    edit = Editor(model)
    for whole in [node.outputs[0] for node in model.graph]:
        linear = before_silu(whole) or whole
        conv, readers = made_by(linear, "Conv"), [_channel_parts(node) for node in whole.consumers()]
        if conv is None or not is_plain_conv(conv) or not all(readers):
            continue
        weight, bias = conv_parameters(conv)
        for index, (part, rows) in enumerate(pair for parts in readers for pair in parts):
            edit.scope = f"{name_of(conv).rpartition('/')[0]}/part{index}"
            value = edit.node("Conv", [operand(conv), weight[rows], bias[rows]], dict(conv.attributes)).outputs[0]
            part.replace_all_uses_with(value if linear is whole else edit.silu(value))
    return tidy(model)


def take_bytes(model: ir.Model) -> ir.Model:
    """Change the input from float NCHW, RGB or grey in 0..1, to uint8 NHWC BGR, folding what it can into weights."""
    old = model.graph.inputs[0]
    batch, channels, height, width = dims(old)
    new = ir.val("images", ir.DataType.UINT8, (batch, height, width, 3))
    edit = Editor(model, "/input")
    # TensorRT allows nothing but a cast on uint8.
    pixels = edit("Transpose", edit("Cast", new, to=FLOAT), perm=[0, 3, 1, 2])
    if all(is_plain_conv(node) for node in old.consumers()):
        for conv in old.consumers():
            weight, bias = conv_parameters(conv)
            edit.set_conv_parameters(conv, (weight[:, ::-1] if channels == 3 else weight * _GREY) / 255, bias)
    elif channels == 3:
        pixels = edit("Mul", edit("Gather", pixels, [2, 1, 0], axis=1), np.array(1 / 255, np.float32))
    else:
        pixels = edit("ReduceSum", edit("Mul", pixels, _GREY / 255), [1])
    old.replace_all_uses_with(pixels)
    model.graph.inputs[0] = new
    return tidy(model)


def pick_channels(edit: Editor, value: ir.Value, channels: np.ndarray) -> ir.Value:
    """These channels of `value`. A plain convolution then computes no others."""
    conv = value.producer()
    if conv is None or not is_plain_conv(conv):
        return edit("Gather", value, channels.tolist(), axis=1)
    weight, bias = conv_parameters(conv)
    return edit.node("Conv", [operand(conv), weight[channels], bias[channels]], dict(conv.attributes)).outputs[0]


def fold_scale(edit: Editor, conv: ir.Node) -> bool:
    """Take into `conv` the constant, one a channel at most, that its only reader multiplies by or adds."""
    result, (reader, *others) = conv.outputs[0], conv.outputs[0].consumers()
    if others or not is_plain_conv(conv) or reader.op_type not in ("Mul", "Add") or len(activations(reader)) > 1:
        return False
    constant = array(next(value for value in operands(reader) if value is not result))
    if constant.ndim > 4 or constant.shape not in ((1,) * constant.ndim, (1, dims(result)[1], 1, 1)[-constant.ndim :]):
        return False
    (weight, bias), constant = conv_parameters(conv), constant.ravel()
    if reader.op_type == "Mul":
        edit.set_conv_parameters(conv, weight * constant[:, None, None, None], bias * constant)
    else:
        edit.set_conv_parameters(conv, weight, bias + constant)
    reader.outputs[0].replace_all_uses_with(result)
    edit.graph.remove(reader, safe=True)
    return True
