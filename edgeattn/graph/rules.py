"""What a graph must obey for the oldest TensorRT that is to build it.

Newer parsers accept more, so a successful build on one release proves nothing about another.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn.backends.tensorrt.library import OLDEST
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.editing import FLOAT, HALF, QDQ_OPS, array, attribute, made_by, operand, operands

# From onnx-tensorrt's table for 8.5, less the operators that need a plugin or give data-dependent shapes.
_OPERATORS_8_5 = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip
    Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout
    Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Identity InstanceNormalization
    IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax LRN LpNormalization LpPool MatMul Max MaxPool Mean Min Mod Mul Neg
    Not Or Pad Pow PRelu QuantizeLinear Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round ScatterElements ScatterND Selu
    Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Unsqueeze Where Xor
"""
_OPERATORS = frozenset(_OPERATORS_8_5.split())
MAX_TOP_K = 3840


def _quantizer_faults(node: ir.Node) -> Iterator[str]:
    data, scale, *zero_point = operands(node)
    if any(value.const_value is None for value in (scale, *zero_point)):
        yield "its scale and zero point must be constants"
        return
    quantized = node.outputs[0] if node.op_type == "QuantizeLinear" else data
    if quantized.dtype == ir.DataType.INT32:
        yield "a bias must stay floating, not INT32"
    elif quantized.dtype != ir.DataType.INT8 or any(array(value).any() for value in zero_point):
        yield "quantization must be symmetric INT8 with zero point 0"
    if not (np.isfinite(array(scale)) & (array(scale) > 0)).all():
        yield "scales must be positive"
    if node.op_type == "QuantizeLinear" and scale.dtype != data.dtype:
        yield "the scale must have the type of the data"
    quantizer, users = made_by(data, "QuantizeLinear"), {user.op_type for user in node.successors()}
    if array(scale).size > 1 and (operand(quantizer) if quantizer else data).const_value is None:
        yield "activations must have one scale a tensor"
    elif array(scale).size > 1 and attribute(node, "axis", 1) != 0 and "Conv" in users:
        yield "convolution weights must be scaled along axis 0"


def _faults(node: ir.Node, oldest: tuple[int, ...]) -> Iterator[str]:
    newer = node.op_type == "LayerNormalization" and oldest >= (8, 6)
    if node.domain or not (node.op_type in _OPERATORS or newer):
        yield "this operator is not supported; write the layer with plainer ones"
    elif node.op_type in QDQ_OPS:
        yield from _quantizer_faults(node)
    elif any(value.dtype == ir.DataType.UINT8 for value in operands(node)):
        if node.op_type != "Cast" or attribute(node, "to") not in (FLOAT, HALF):
            yield "uint8 must be cast to float before anything else"
    elif node.op_type == "TopK":
        k = operand(node, 1)
        if k.const_value is None or array(k).item() > MAX_TOP_K or not attribute(node, "sorted", 1):
            yield f"K must be a constant of at most {MAX_TOP_K}, and the result sorted"
    elif node.op_type == "Resize" and (attribute(node, "mode") == "cubic" or attribute(node, "antialias")):
        yield "only nearest and linear resizing without antialiasing are supported"


def check_rules(model: ir.Model, oldest: tuple[int, ...] = OLDEST, only: Collection[str] = ()) -> None:
    """Refuse `model`, with every reason at once. With `only`, look at those operators and nothing else."""
    faults: dict[str, list[str]] = {}
    if (opset := model.opset_imports[""]) > (limit := 17 if oldest < (10, 0) else 20) and not only:
        faults[f"the opset must be at most {limit}"] = [f"opset {opset}"]
    for node in (node for node in model.graph if not only or node.op_type in only):
        for fault in _faults(node, oldest):
            faults.setdefault(f"{node.op_type}: {fault}", []).append(str(node.name))
    if not faults and not only:
        try:
            onnx.checker.check_model(ir.to_proto(model))
        except onnx.checker.ValidationError as error:
            faults[f"it must be valid ONNX at opset {opset}"] = [str(error).partition("\n")[0]]
    if faults:
        lines = [f"  {fault} ({at[0]}{f' and {len(at) - 1} more' * (len(at) > 1)})" for fault, at in faults.items()]
        if any("Linear" in fault for fault in faults):
            lines.append("Quantize the FP32 model with `edgeattn calibrate` instead.")
        raise EdgeAttnError(f"TensorRT {oldest[0]}.{oldest[1]} cannot build this graph:\n" + "\n".join(lines))
