"""Summarising an ONNX file, with its nodes grouped by the layer they came from."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import onnx
import onnx_ir as ir

from edgeattn.core.description.model_info import read_info
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.core.wording import counted
from edgeattn.diagnostics.inspection.summary import Layer, Summary, attention_in, info_facts, layer_of, tally
from edgeattn.graph.editing import FLOAT, HALF, QDQ_OPS, before, from_foreign, made_by, multiply_adds, name_of, operands
from edgeattn.graph.network import FP32_NODES_KEY

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_CONVERSIONS = (*QDQ_OPS, "Cast")
_OUTSIDE = "other"


def _read(path: Path, batch: int, size_hw: tuple[int, int]) -> ir.Model:
    try:
        proto = onnx.load(path)
        for axis, side in zip(proto.graph.input[0].type.tensor_type.shape.dim, (batch, 3, *size_hw), strict=False):
            axis.dim_value = axis.dim_value or side  # Only NCHW inputs are ever dynamic.
        return from_foreign(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    except Exception as error:  # protobuf, onnx and onnx-ir each have their own
        check_memory(error, f"reading {path}")
        raise EdgeAttnError(f"{path} is not a whole ONNX model ({error}). Copy or export it again.") from error


def _weights(node: ir.Node) -> set[ir.Value]:
    """The floating or quantized constants that `node` computes with, seen through Q/DQ and casts."""
    found = set()
    for value in operands(node):
        value = before(value, *_CONVERSIONS)
        if value.const_value is not None and value.dtype in (FLOAT, HALF, ir.DataType.INT8):
            found.add(value)
    return found


def _precision(node: ir.Node) -> str:
    if all(made_by(value, "DequantizeLinear") for value in operands(node)[:2]):
        return "INT8"
    return "FP16" if node.outputs[0].dtype == HALF else "FP32"


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def summarise_onnx(path: Path) -> Summary:
    info = read_info(path)
    model = _read(path, info.batch, info.size_hw)
    pinned = set(json.loads(model.metadata_props.get(FP32_NODES_KEY, "[]")))
    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if node.op_type not in _CONVERSIONS:
            groups[layer_of(name_of(node)) or _OUTSIDE].append(node)
    layers, notes = [], []
    products = [node for node in model.graph if node.op_type in _PRODUCTS]
    sized = all(_is_static(value) for node in products for value in (*node.outputs, *operands(node)[:2]))
    for name in sorted(groups, key=lambda name: (name == _OUTSIDE, len(name), name)):
        nodes = groups[name]
        # Outside the layers, constants other than these are anchor tables.
        weights = {
            w
            for node in nodes
            if node.op_type in _PRODUCTS or name != _OUTSIDE
            for w in _weights(node)
            if node.op_type != "Resize"
        }
        precisions = Counter(_precision(node) for node in nodes if node.op_type in _PRODUCTS)
        kept = sum(node.name in pinned for node in nodes)
        layers.append(
            Layer(
                name,
                counted(len(nodes), "node"),
                attention_in(name, info.attention),
                parameters=sum(weight.const_value.size for weight in weights if weight.const_value is not None),
                flops=2 * sum(map(multiply_adds, nodes)) // info.batch if sized else None,
                precision="; ".join(filter(None, (tally(precisions), f"{kept} pinned" if kept else ""))),
            )
        )
    if not sized:
        notes.append("Some shapes are known only at run time, so FLOPs are not counted.")
    notes.append("Precisions count convolutions and matrix products. Pinned nodes stay FP32 in every engine.")
    summary = Summary(info_facts(info), layers, notes)
    summary.facts |= {
        "Graph": f"opset {model.opset_imports.get('')}, {len(model.graph)} nodes, from {model.producer_name}",
        "Parameters": f"{summary.parameters:,}",
        "GFLOPs": f"{summary.flops / 1e9:.2f} an image" if sized else "",
        "Products": tally(Counter(map(_precision, products))),
    }
    return summary
