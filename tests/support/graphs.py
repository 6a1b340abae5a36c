"""Graphs written node by node."""

import numpy as np
import onnx_ir as ir

from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.editing import FLOAT, Editor, dims, set_outputs, tidy
from edgeattn.graph.network import Network


def new_model(shape, opset=17):
    images = ir.val("images", FLOAT, shape)
    model = ir.Model(ir.Graph([images], [], nodes=[], name="test", opset_imports={"": opset}), ir_version=8)
    return model, Editor(model, "/test"), images


def conv(edit, x, inputs, outputs, kernel=1, stride=1, group=1, gain=1.0):
    random = np.random.default_rng(len(edit.graph))
    weight = random.normal(0, gain * (inputs // group * kernel**2) ** -0.5, (outputs, inputs // group, kernel, kernel))
    parameters = weight.astype(np.float32), random.normal(0, 0.1, outputs).astype(np.float32)
    return edit("Conv", x, *parameters, pads=[kernel // 2] * 4, strides=[stride] * 2, group=group)


def head_only(batch, size_hw, classes, bins):
    """A trunk that is little more than a YOLO head, and an input for it."""
    model, edit, x = new_model((batch, 3, *size_hw))
    outputs = []
    for stride in (8, 16, 32):
        features = edit.silu(conv(edit, x, 3, 8, stride=stride, gain=3))
        hidden = edit.silu(conv(edit, features, 8, 8, 3))
        outputs += [conv(edit, hidden, 8, 4 * bins), conv(edit, features, 8, classes)]
    set_outputs(model, outputs)
    return tidy(model), np.random.default_rng(0).random((batch, 3, *size_hw), np.float32)


def described(trunk, size_hw, **options):
    batch, classes = dims(trunk.graph.outputs[1])[:2]
    info = ModelInfo(tuple(map(str, range(classes))), size_hw, batch, "float_nchw_rgb")
    return Network.from_levels(trunk, info, **options)
