"""An INT8 trunk's activations as OpenVINO takes them best. Unlike TensorRT's, they need not be centred on zero."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import (
    FLOAT,
    QDQ_OPS,
    Editor,
    activations,
    array,
    attribute,
    before_silu,
    copy,
    made_by,
    operand,
    operands,
    tidy,
)

_LEAST_OF_SILU = -0.2785


def unsigned(trunk: ir.Model, finer: bool = True) -> ir.Model:
    """With uint8 activations; with int8 ones, OpenVINO finds nothing.

    If `finer`, the 256 steps cover only the part of each calibrated range that can occur, which after SiLU is little
    more than half. Tensors that shared their steps still do. Otherwise the arithmetic is the file's own.
    """
    trunk = copy(trunk)
    edit, least, groups = Editor(trunk), _lower_bounds(trunk), defaultdict(list)
    for quantizer in _quantizers(trunk):
        if quantizer.outputs[0].dtype == ir.DataType.INT8:
            groups[_steps(quantizer)].append(quantizer)
    for (scale, zero), group in groups.items():
        top = (127 - zero) * scale
        lowest = min(least[operand(node)] for node in group) if finer else -np.inf
        bottom = min(max(lowest, (-128 - zero) * scale), 0)
        below = int(np.ceil(round(255 * -bottom / (top - bottom), 3)))
        steps = edit.const(np.array(top / (255 - below), np.float32)), edit.const(np.array(below, np.uint8))
        for node in [node for quantizer in group for node in (quantizer, *quantizer.outputs[0].consumers())]:
            node.resize_inputs(3)
            for index, value in enumerate(steps, 1):
                node.replace_input_with(index, value)
    _round_before_joining(edit, trunk)
    return tidy(trunk)


def _quantizers(model: ir.Model) -> list[ir.Node]:
    """Those of activations, with one scale for the whole tensor."""
    nodes = (node for node in model.graph if node.op_type == "QuantizeLinear" and activations(node) == [operand(node)])
    return [node for node in nodes if array(operand(node, 1)).size == 1]


def _steps(node: ir.Node) -> tuple[float, ...]:
    return tuple(x for value in operands(node)[1:] for x in array(value).ravel().tolist())


def _only_picks(node: ir.Node) -> bool:
    """Whether each value that it gives is one of those it takes."""
    nearest = node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest"
    return nearest or node.op_type in ("Concat", "MaxPool")


def _has_one_use(value: ir.Value) -> bool:
    return len(value.consumers()) == 1 and not value.is_graph_output()


def _picked_from(node: ir.Node) -> list[ir.Value]:
    return operands(node)[: None if node.op_type == "Concat" else 1]


def _lower_bounds(trunk: ir.Model) -> defaultdict[ir.Value, float]:
    least = defaultdict[ir.Value, float](lambda: -np.inf)
    least.update(
        {x: float(array(x).min(initial=np.inf)) for x in trunk.graph.initializers.values() if x.dtype == FLOAT}
    )
    for node in trunk.graph:
        result, inputs = node.outputs[0], operands(node)
        if before_silu(result):
            least[result] = _LEAST_OF_SILU
        elif node.op_type in ("Relu", "Sigmoid"):
            least[result] = 0
        elif node.op_type == "Add":
            least[result] = sum(least[x] for x in inputs)
        elif node.op_type == "Mul" and inputs[1].const_value is not None and least[inputs[1]] > 0:
            least[result] = float((least[inputs[0]] * array(inputs[1])).min())
        elif node.op_type in QDQ_OPS:
            least[result] = least[inputs[0]]
        elif _only_picks(node):
            least[result] = min(least[x] for x in _picked_from(node))
    return least


def _round_before_joining(edit: Editor, trunk: ir.Model) -> None:
    """Round a Concat's parts in place of its result. OpenVINO would round those again that have these steps already."""

    def rounded(value: ir.Value, like: ir.Node) -> ir.Value:
        if (node := made_by(value, "DequantizeLinear")) and _steps(node) == _steps(like):
            return value
        if (node := value.producer()) and _only_picks(node) and _has_one_use(value):
            for index, part in enumerate(_picked_from(node)):
                node.replace_input_with(index, rounded(part, like))
            return value
        steps = operands(like)[1:]
        return edit("DequantizeLinear", edit("QuantizeLinear", value, *steps), *steps)

    for quantizer in _quantizers(trunk):
        if made_by(joined := operand(quantizer), "Concat") and _has_one_use(joined):
            rounded(joined, quantizer)
            for dequantizer in quantizer.outputs[0].consumers():
                dequantizer.outputs[0].replace_all_uses_with(joined, replace_graph_outputs=True)
