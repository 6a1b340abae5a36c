"""Writing QuantizeLinear and DequantizeLinear pairs into a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeattn.calibration.placement import Placement
from edgeattn.calibration.rounding import Rounded
from edgeattn.graph.editing import Editor, copy, name_of, operand, tidy, values_by_name


def _pair(edit: Editor, value: ir.Value, scale: np.ndarray, **attributes: Any) -> ir.Value:
    edit.scope = name_of(value)
    parameters = edit.const(scale, f"{value.name}.scale"), edit.const(np.zeros_like(scale, np.int8))
    return edit("DequantizeLinear", edit("QuantizeLinear", value, *parameters, **attributes), *parameters, **attributes)


def quantize(
    trunk: ir.Model, placement: Placement, scales: Mapping[str, float], weights: Mapping[str, Rounded]
) -> ir.Model:
    """A copy with Q/DQ. Weights stay floats ahead of a pair, which is the one form that every TensorRT takes."""
    trunk = copy(trunk)
    edit, values = Editor(trunk), values_by_name(trunk)
    for conv in [node for node in trunk.graph if node.name in placement.convs]:
        weight, bias, scale = weights[name_of(conv)]
        edit.set_conv_parameters(conv, weight, bias)
        conv.replace_input_with(1, _pair(edit, operand(conv, 1), scale, axis=0))
    for name, readers in placement.readers.items():
        uses = [use for use in values[name].uses() if use.node.name in readers]
        rounded = _pair(edit, values[name], np.array(scales[name], np.float32))
        for node, index in uses:
            node.replace_input_with(index, rounded)
    return tidy(trunk)
