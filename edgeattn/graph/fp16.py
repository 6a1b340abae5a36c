"""Casting a graph to strongly typed FP16, and back."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import FLOAT, HALF, Editor, array, attribute, copy, dims, operand, operands, tidy
from edgeattn.graph.opset import HALF_QDQ_OPSET, with_opset


def _retype(value: ir.Value, dtype: ir.DataType) -> None:
    value.const_value, value.dtype = ir.tensor(array(value).astype(dtype.numpy()), name=value.name), dtype


def to_fp16(model: ir.Model, pinned: Collection[str]) -> ir.Model:
    """A copy that computes in FP16 except at the `pinned` nodes. Its inputs and outputs keep their types."""
    model = copy(model)
    if any(node.op_type == "DequantizeLinear" for node in model.graph):
        model = with_opset(model, HALF_QDQ_OPSET)
    edit = Editor(model, "/precision")
    # Resize's scales are FP32 whatever its data is.
    slots = {
        node: [i for i, x in enumerate(node.inputs) if x and x.dtype == FLOAT and not (node.op_type == "Resize" and i)]
        for node in model.graph
    }
    half = {node for node in slots if node.name not in pinned and not any(x.is_graph_output() for x in node.outputs)}
    for constant in list(model.graph.initializers.values()):
        if constant.dtype == FLOAT and all(node in half and i in slots[node] for node, i in constant.uses()):
            _retype(constant, HALF)
    converted: dict[ir.Value, ir.Value] = {}
    for node, indices in slots.items():
        wanted = HALF if node in half else FLOAT
        for index in indices:
            if (value := operand(node, index)).dtype != wanted:
                if value not in converted:
                    converted[value] = (
                        edit("Cast", value, to=wanted)
                        if value.const_value is None
                        else edit.const(array(value).astype(np.float16))
                    )
                node.replace_input_with(index, converted[value])
        if node.op_type == "Cast" and attribute(node, "to") == FLOAT:
            node.attributes.add(ir.AttrInt64("to", wanted))
        for value in node.outputs:
            if value.dtype == FLOAT:
                value.dtype = wanted
    return tidy(model)


def to_fp32(model: ir.Model) -> ir.Model:
    """Widen everything that is FP16 in `model`, which is used up."""
    for value in model.graph.initializers.values():
        if value.dtype == HALF:
            _retype(value, FLOAT)
    for value in model.graph.inputs:
        if value.dtype == HALF:
            value.dtype = FLOAT
    for node in [node for node in model.graph if node.op_type == "Cast" and attribute(node, "to") in (FLOAT, HALF)]:
        node.attributes.add(ir.AttrInt64("to", FLOAT))
        if operand(node).dtype in (FLOAT, HALF):
            node.outputs[0].replace_all_uses_with(operand(node), replace_graph_outputs=True)
    return tidy(model)


def emulate_fp16(typed: ir.Model) -> ir.Model:
    """An FP32 graph that rounds, and overflows, at every FP16 tensor of `typed`.

    ONNX Runtime's CPU provider runs FP16 graphs in FP32 and drops pairs of casts, which hides both. A Reshape between
    the casts keeps them.
    """
    rounded = {x.name for node in typed.graph for x in node.outputs if x.dtype == HALF and node.op_type != "Cast"}
    casts = (node for node in typed.graph if node.op_type == "Cast" and attribute(node, "to") == HALF)
    rounded |= {operand(node).name for node in casts if operand(node).dtype == FLOAT}
    model = to_fp32(copy(typed))
    edit = Editor(model, "/rounding")
    for value in {x for node in model.graph for x in operands(node) if x.name in rounded and x.shape is not None}:
        uses = list(value.uses())
        narrow = edit("Reshape", edit("Cast", value, to=HALF), [-1])
        wide = edit("Reshape", edit("Cast", narrow, to=FLOAT), list(dims(value)))
        for node, index in uses:
            node.replace_input_with(index, wide)
    return tidy(model)
