"""Small conveniences over onnx-ir for reading and editing graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
LAYOUT_OPS = frozenset({"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def activations(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not constants."""
    return [value for value in operands(node) if value.const_value is None]


def array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def dims(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def before(value: ir.Value, *op_types: str) -> ir.Value:
    """What `value` was before the run of such nodes that made it, following their first operands."""
    while node := made_by(value, *op_types):
        value = operand(node)
    return value


def before_silu(value: ir.Value) -> ir.Value | None:
    """If `value` is x * sigmoid(x), x."""
    if product := made_by(value, "Mul"):
        for x, gate in (operands(product), operands(product)[::-1]):
            if (sigmoid := made_by(gate, "Sigmoid")) and operand(sigmoid) is x:
                return x
    return None


def conv_parameters(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weight = array(operand(conv, 1))
    return weight, array(operand(conv, 2)) if len(operands(conv)) > 2 else np.zeros(len(weight), weight.dtype)


def reachable(
    start: Iterable[ir.Node],
    step: Callable[[ir.Node], Iterable[ir.Node]],
    stop: Callable[[ir.Node], bool] = lambda _: False,
) -> set[ir.Node]:
    """All nodes met by repeating `step`. Those that satisfy `stop` are included but not passed."""
    seen: set[ir.Node] = set()
    pending = [other for node in start for other in step(node)]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if not stop(node):
                pending.extend(step(node))
    return seen


def multiply_adds(node: ir.Node) -> int:
    if node.op_type in ("Conv", "ConvTranspose"):
        return int(
            np.prod(dims(node.outputs[0] if node.op_type == "Conv" else operand(node)))
            * np.prod(dims(operand(node, 1))[1:])
        )
    if node.op_type in ("MatMul", "Gemm"):
        return int(np.prod(dims(node.outputs[0])) * dims(operand(node))[-1])
    return 0


class Editor:
    """Adds uniquely named nodes and constants under one scope. Call `tidy` afterwards."""

    def __init__(self, model: ir.Model, scope: str = "") -> None:
        self.graph, self.scope = model.graph, scope
        self._taken = {*map(name_of, self.graph), *values_by_name(model)}
        self._taken.update(self.graph.initializers)

    def _unique(self, name: str) -> str:
        candidate, count = name, 0
        while candidate in self._taken:
            count += 1
            candidate = f"{name}_{count}"
        self._taken.add(candidate)
        return candidate

    def const(self, data: np.ndarray, name: str = "") -> ir.Value:
        tensor = ir.tensor(np.asarray(data, order="C"), name=self._unique(name or f"{self.scope}/constant"))
        value = ir.val(tensor.name, tensor.dtype, data.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], name: str = "", outputs: int = 1
    ) -> ir.Node:
        """Inputs are values, None for one left out, arrays, or lists, which become int64 constants."""
        values = [
            x if isinstance(x, ir.Value | None) else self.const(np.array(x, np.int64) if isinstance(x, list) else x)
            for x in inputs
        ]
        name = self._unique(name or f"{self.scope}/{op_type}")
        node = ir.node(op_type, values, attributes, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = self._unique(f"{name}_output_{index}")
        self.graph.append(node)
        return node

    def __call__(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, name).outputs[0]

    def silu(self, x: ir.Value) -> ir.Value:
        return self("Mul", x, self("Sigmoid", x))

    def set_conv_parameters(self, conv: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
        """Give `conv` constants of its own, since the present ones may be shared."""
        conv.resize_inputs(3)
        conv.replace_input_with(1, self.const(weight.astype(np.float32), f"{conv.name}.weight"))
        conv.replace_input_with(2, self.const(bias.astype(np.float32), f"{conv.name}.bias"))


def with_inputs(shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    """A model with no nodes yet, whose float inputs are also its outputs."""
    values = [ir.val(name, FLOAT, tuple(shape)) for name, shape in shapes.items()]
    return ir.Model(ir.Graph(values, values, nodes=[], name="part", opset_imports={"": 17}), ir_version=8)


def set_outputs(model: ir.Model, values: Sequence[ir.Value]) -> None:
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)


def tidy(model: ir.Model) -> ir.Model:
    """A copy in execution order, without dead nodes, and with every shape and type inferred afresh."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)

    def inferred(proto: onnx.ModelProto) -> onnx.ModelProto:
        del proto.graph.value_info[:]
        for output in proto.graph.output:
            output.ClearField("type")
        return onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)

    return _through_proto(model, inferred)


def copy(model: ir.Model) -> ir.Model:
    return _through_proto(model, lambda proto: proto)


def _through_proto(model: ir.Model, step: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """A copy that shares the weights, which are replaced but never changed. `step` sees only their types and shapes."""
    stored = model.graph.initializers
    weights = {
        name: x.const_value for name, x in stored.items() if x.const_value is not None and len(x.const_value.shape) > 1
    }
    try:
        for name, tensor in weights.items():
            hollow = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
            stored[name].const_value = ir.serde.deserialize_tensor(hollow)
        proto = ir.to_proto(model)
    finally:
        for name, tensor in weights.items():
            stored[name].const_value = tensor
    result = ir.from_proto(step(proto))
    for name, tensor in weights.items():
        result.graph.initializers[name].const_value = tensor
    return result


def to_bytes(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def from_foreign(proto: onnx.ModelProto) -> ir.Model:
    """Another tool's graph in the form that ours have: constants are initializers, and everything has a name."""
    model = ir.from_proto(proto)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    return model


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {name_of(value): value for node in model.graph for value in node.outputs}
