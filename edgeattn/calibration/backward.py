"""Back-propagation written as ONNX nodes, so that finding what matters to the output needs no PyTorch.

Gradients only weigh the importance of activations. An operator without a rule passes its gradient on if it keeps its
input's shape, as activations and norms do, and otherwise passes none.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.graph.editing import (
    FLOAT,
    LAYOUT_OPS,
    Editor,
    activations,
    array,
    attribute,
    before_silu,
    dims,
    name_of,
    operand,
    operands,
)

Gradients = Sequence[ir.Value | None]
"""One for each input of a node, or for the first few."""


def _number(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def _summed_to(edit: Editor, g: ir.Value, shape: tuple[int, ...], value: ir.Value) -> ir.Value:
    """Undo the broadcasting of `value` to `shape`."""
    own = (1,) * (len(shape) - len(dims(value))) + dims(value)
    axes = [axis for axis, (side, wanted) in enumerate(zip(shape, own, strict=True)) if side != wanted]
    g = edit("ReduceSum", g, axes) if axes else g
    return g if own == dims(value) else edit("Reshape", g, list(dims(value)))


def _conv(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    if len(activations(node)) > 1:
        return []
    weight, groups = array(operand(node, 1)), attribute(node, "group", 1)
    kernel = np.array(weight.shape[2:])
    strides, dilations = (np.array(attribute(node, name, [1] * len(kernel))) for name in ("strides", "dilations"))
    pads, span = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1)), dilations * (kernel - 1)
    common = {"group": groups, "dilations": dilations.tolist()}
    if (strides == 1).all() and (pads <= span).all():  # Far quicker than ConvTranspose.
        mirrored = np.flip(weight, tuple(range(2, weight.ndim))).reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return [
            edit("Conv", g, mirrored.reshape(-1, *mirrored.shape[2:]), pads=(span - pads).ravel().tolist(), **common)
        ]
    unused = (dims(operand(node))[2:] + pads.sum(axis=0) - span - 1) % strides
    sizes = {"strides": strides.tolist(), "pads": pads.ravel().tolist(), "output_padding": unused.tolist()}
    return [edit("ConvTranspose", g, weight, **sizes, **common)]


def _conv_transpose(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    kept = {name: each for name, each in node.attributes.items() if name in ("strides", "pads", "dilations", "group")}
    return edit.node("Conv", [g, operand(node, 1)], kept).outputs


def _add(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    signed = g, edit("Neg", g) if node.op_type == "Sub" else g
    return [_summed_to(edit, each, dims(node.outputs[0]), x) for each, x in zip(signed, operands(node), strict=True)]


def _mul(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    a, b = operands(node)
    if x := before_silu(y := node.outputs[0]):  # In fewer steps than the product and the sigmoid would take.
        slope = edit("Mul", b if x is a else a, edit("Add", edit("Sub", x, y), _number(1)))
        return [edit("Mul", g, slope) if each is x else None for each in (a, b)]
    return [_summed_to(edit, edit("Mul", g, other), dims(node.outputs[0]), x) for x, other in ((a, b), (b, a))]


def _div(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    return [_summed_to(edit, edit("Div", g, operand(node, 1)), dims(node.outputs[0]), operand(node))]


def _sigmoid(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    return [edit("Mul", edit("Mul", g, node.outputs[0]), edit("Sub", _number(1), node.outputs[0]))]


def _relu(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    return [edit("Mul", g, edit("Sign", node.outputs[0]))]


def _softmax(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    y = node.outputs[0]
    return [edit("Mul", y, edit("Sub", g, edit("ReduceSum", edit("Mul", g, y), [attribute(node, "axis", -1)])))]


def _sum(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    shape = np.array(dims(operand(node)))
    kept = shape.copy()
    kept[array(operand(node, 1)) if len(operands(node)) > 1 else ...] = 1
    return [edit("Expand", edit("Reshape", g, kept), shape)]


def _top_k(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    zeros = np.zeros(dims(operand(node)), np.float32)
    return [edit("ScatterElements", zeros, node.outputs[1], g, axis=attribute(node, "axis", -1))]


def _matmul(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    def flipped(x: ir.Value) -> ir.Value:
        *leading, rows, columns = range(len(dims(x)))
        return edit("Transpose", x, perm=[*leading, columns, rows])

    (a, b), batch = operands(node), dims(node.outputs[0])[:-2]
    if min(len(dims(a)), len(dims(b))) < 2:
        return []
    products = edit("MatMul", g, flipped(b)), edit("MatMul", flipped(a), g)
    return [_summed_to(edit, each, (*batch, *dims(x)[-2:]), x) for each, x in zip(products, (a, b), strict=True)]


def _concat(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    axis = attribute(node, "axis")
    sizes = [dims(x)[axis] for x in operands(node)]
    return edit.node("Split", [g, sizes], {"axis": axis}, outputs=len(sizes)).outputs


def _layout(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    if node.op_type == "Transpose":
        return [edit("Transpose", g, perm=np.argsort(attribute(node, "perm")).tolist())]
    return [edit("Reshape", g, list(dims(operand(node))))]


def _selection(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    """Each output element is a copy of one input element, so its gradient is added there."""
    shape = dims(operand(node))
    size = int(np.prod(shape))
    if node.op_type == "MaxPool":
        origin = edit.node("MaxPool", [operand(node)], dict(node.attributes), outputs=2).outputs[1]
    else:
        numbered = edit("Reshape", edit("Range", np.int64(0), np.int64(size), np.int64(1)), list(shape))
        origin = edit.node(node.op_type, [numbered, *node.inputs[1:]], dict(node.attributes)).outputs[0]
    flat = (edit("Reshape", x, [-1]) for x in (origin, g))
    return [edit("Reshape", edit("ScatterElements", np.zeros(size, np.float32), *flat, reduction="add"), list(shape))]


def _resize(edit: Editor, node: ir.Node, g: ir.Value) -> Gradients:
    factors, rest = np.divmod(dims(node.outputs[0])[2:], dims(operand(node))[2:])
    if rest.any():
        return []
    mean = edit("AveragePool", g, kernel_shape=factors.tolist(), strides=factors.tolist())
    return [edit("Mul", mean, _number(factors.prod()))]


_RULES: dict[str, Callable[[Editor, ir.Node, ir.Value], Gradients]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Add": _add,
    "Sub": _add,
    "Mul": _mul,
    "Div": _div,
    "Sigmoid": _sigmoid,
    "Relu": _relu,
    "Softmax": _softmax,
    "ReduceSum": _sum,
    "Log": lambda edit, node, g: [edit("Div", g, operand(node))],
    "Exp": lambda edit, node, g: [edit("Mul", g, node.outputs[0])],
    "Sin": lambda edit, node, g: [edit("Mul", g, edit("Cos", operand(node)))],
    "Cos": lambda edit, node, g: [edit("Mul", edit("Neg", g), edit("Sin", operand(node)))],
    "TopK": _top_k,
    "MatMul": _matmul,
    "Concat": _concat,
    "Resize": _resize,
    **dict.fromkeys(("MaxPool", "Slice", "Gather", "GatherElements"), _selection),
    **dict.fromkeys(LAYOUT_OPS, _layout),
}


def add_backward(model: ir.Model, seeds: Sequence[ir.Value]) -> dict[tuple[str, str], ir.Value]:
    """Add nodes for the gradient of sum(seed * output) over the model's outputs.

    Returns what each node passes back to each of its inputs, by the names of the node and the input.
    """
    edit, nodes = Editor(model, "/gradient"), list(model.graph)
    total, passed = dict(zip(model.graph.outputs, seeds, strict=True)), {}
    for node in reversed(nodes):
        if not any(value in total for value in node.outputs):
            continue
        if node.op_type == "Split":
            parts = [total.get(x) or np.zeros(dims(x), np.float32) for x in node.outputs]
            gradients: Gradients = [edit("Concat", *parts, axis=attribute(node, "axis", 0))]
        elif rule := _RULES.get(node.op_type):
            gradients = rule(edit, node, total[node.outputs[0]])
        else:
            gradients = [total[node.outputs[0]]] if dims(operand(node)) == dims(node.outputs[0]) else []
        for value, gradient in zip(node.inputs, gradients, strict=False):
            if value and gradient and value.const_value is None and value.dtype == FLOAT:
                total[value] = edit("Add", total[value], gradient) if value in total else gradient
                passed[name_of(node), name_of(value)] = gradient
    return passed
