"""Moving a graph between ONNX opsets."""

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn.graph.editing import Editor, array, attribute, dims, from_foreign, name_of, operand, operands, tidy

PORTABLE_OPSET = 17
"""The newest that TensorRT 8.5 parses."""
HALF_QDQ_OPSET = 19
"""The first in which Q/DQ take FP16."""
_IR_VERSION = {PORTABLE_OPSET: 8, HALF_QDQ_OPSET: 9}
_DEFAULTS_OF_NEWER_ATTRIBUTES = {
    "antialias": 0,
    "keep_aspect_ratio_policy": "stretch",
    "saturate": 1,
    "block_size": 0,
    "output_dtype": 0,
}


def _lower(model: ir.Model) -> None:
    """ONNX's converter cannot lower Resize. Whatever else is too new is left for the rules to name."""
    edit = Editor(model, "/opset")
    for node in model.graph:
        for name, default in _DEFAULTS_OF_NEWER_ATTRIBUTES.items():
            if attribute(node, name) == default:
                del node.attributes[name]
        if node.op_type == "Split" and node.attributes.pop("num_outputs", None) is not None:
            sizes = [dims(part)[attribute(node, "axis", 0)] for part in node.outputs]
            node.resize_inputs(2)
            node.replace_input_with(1, edit.const(np.array(sizes, np.int64)))
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            node.attributes.pop("noop_with_empty_axes", None)
            if len(operands(node)) > 1:
                node.attributes.add(ir.AttrInt64s("axes", array(operand(node, 1)).tolist()))
            node.resize_inputs(1)


def _layer_norm(edit: Editor, node: ir.Node, opset: int) -> ir.Value:
    x, scale, *bias = operands(node)
    rank = len(dims(x))
    axes = list(range(attribute(node, "axis", -1) % rank, rank))

    def mean(value: ir.Value) -> ir.Value:
        return edit("ReduceMean", value, axes=axes) if opset < 18 else edit("ReduceMean", value, axes)

    x = edit("Sub", x, mean(x))
    variance = edit("Add", mean(edit("Mul", x, x)), _number(attribute(node, "epsilon", 1e-5)))
    x = edit("Mul", edit("Div", x, edit("Sqrt", variance)), scale)
    return edit("Add", x, *bias) if bias else x


def _gelu(edit: Editor, node: ir.Node, _: int) -> ir.Value:
    x = operand(node)
    if attribute(node, "approximate") == "tanh":
        cubic = edit("Add", x, edit("Mul", edit("Pow", x, _number(3)), _number(0.044715)))
        step = edit("Tanh", edit("Mul", cubic, _number((2 / np.pi) ** 0.5)))
    else:
        step = edit("Erf", edit("Mul", x, _number(0.5**0.5)))
    return edit("Mul", edit("Mul", x, _number(0.5)), edit("Add", step, _number(1)))


def _mish(edit: Editor, node: ir.Node, _: int) -> ir.Value:
    return edit("Mul", operand(node), edit("Tanh", edit("Softplus", operand(node))))


def _number(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def spell_out(model: ir.Model) -> ir.Model:
    """Write with plainer operators those that exporters use and TensorRT 8.5 lacks."""
    edit, spellings = Editor(model), {"LayerNormalization": _layer_norm, "Gelu": _gelu, "Mish": _mish}
    for node in [node for node in model.graph if node.op_type in spellings]:
        edit.scope = name_of(node)
        node.outputs[0].replace_all_uses_with(spellings[node.op_type](edit, node, model.opset_imports[""]))
    return tidy(model)


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    if model.opset_imports[""] < opset:
        model = from_foreign(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    elif model.opset_imports[""] > opset:
        _lower(model)
    model.opset_imports[""], model.ir_version = opset, _IR_VERSION[opset]
    return tidy(model)
