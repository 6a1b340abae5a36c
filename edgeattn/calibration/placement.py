"""Which convolutions can run in INT8, and where Q/DQ go so that TensorRT fuses them. Node names play no part."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from edgeattn.graph.editing import (
    LAYOUT_OPS,
    activations,
    attribute,
    before_silu,
    dims,
    made_by,
    name_of,
    operand,
    operands,
    reachable,
)
from edgeattn.graph.heads import split_at_head
from edgeattn.graph.network import Network
from edgeattn.graph.tail import sparse_branches

KEEPS_SCALE = ("Concat", "MaxPool", "Resize")
"""TensorRT runs these on INT8 as they are, if their inputs and output share one scale."""
_FEWEST_CHANNELS = 8


def _is_glue(node: ir.Node) -> bool:
    scaling = node.op_type in ("Mul", "Div", "Add") and len(activations(node)) == 1
    return node.op_type in (*LAYOUT_OPS, "Split", "Slice") or scaling


def _is_gate(node: ir.Node) -> bool:
    sigmoid = node.op_type in ("Sigmoid", "HardSigmoid")
    return sigmoid and not any(before_silu(user.outputs[0]) for user in node.successors())


def _attention_convs(trunk: ir.Model) -> set[ir.Node]:
    """Those that make a gate or the operands of a matrix product, and those that take up the product."""
    products = [node for node in trunk.graph if node.op_type in ("MatMul", "Softmax")]
    gates = [node for node in trunk.graph if _is_gate(node)]
    before = reachable(products + gates, ir.Node.predecessors, lambda node: not _is_glue(node))
    after = reachable(products, ir.Node.successors, lambda node: not _is_glue(node) and node.op_type != "Add")
    beside = {other for node in after if node.op_type == "Add" for other in node.predecessors()}
    return {node for node in before | after | beside if node.op_type == "Conv"}


def always_floating(network: Network) -> dict[str, str]:
    """The convolutions that their place in the graph rules out, each with the reason."""
    trunk = network.trunk
    attention = _attention_convs(trunk)
    sparse = {hidden for hidden, _ in sparse_branches(trunk, network.info, network.pinned) or ()}
    last = {value.producer() for value in split_at_head(trunk)[0]}
    reasons = {}
    for conv in (node for node in trunk.graph if node.op_type == "Conv"):
        source, result = dims(operand(conv)), dims(conv.outputs[0])
        causes = {
            "head output": conv in last or conv in sparse,
            "attention": conv in attention or min(source[2:]) == 1 or len(source) != 4,
            "range needs FP32": conv.name in network.pinned,
            "too few channels": min(source[1], result[1]) < _FEWEST_CHANNELS,
            "computed weights": len(activations(conv)) > 1,
        }
        if reason := next((reason for reason, holds in causes.items() if holds), None):
            reasons[name_of(conv)] = reason
    return reasons


@dataclass(frozen=True)
class Placement:
    convs: frozenset[str]
    readers: dict[str, frozenset[str]]
    """For each quantized tensor, the nodes that read it through Q/DQ. The others read it as it was."""
    groups: tuple[tuple[str, ...], ...]
    """Quantized tensors that share a scale."""
    inputs: dict[str, frozenset[str]]
    """The part of `readers` that computes: convolutions and residual adds. Their inputs decide a group's scale."""


def place(trunk: ir.Model, convs: Collection[str]) -> Placement:
    """Q/DQ for running the named convolutions in INT8."""
    readers: dict[str, set[str]] = {}
    group_of: dict[str, list[str]] = {}

    def quantize(value: ir.Value, reader: ir.Node) -> None:
        readers.setdefault(name_of(value), set()).add(name_of(reader))
        group_of.setdefault(name_of(value), [name_of(value)])

    for node in reversed(trunk.graph):
        output = name_of(node.outputs[0])
        if node.name in convs:
            quantize(operand(node), node)
        elif node.op_type in KEEPS_SCALE and output in readers and len(activations(node)) == _data_inputs(node):
            for value in activations(node):
                quantize(value, node)
                if (other := group_of[name_of(value)]) is not (group := group_of[output]):
                    group += other
                    group_of.update(dict.fromkeys(other, group))
    # With its other input in INT8 too, a residual Add and the Q after it join the convolution's kernel.
    for add in (node for node in trunk.graph if node.op_type == "Add" and len(activations(node)) == 2):
        for branch, skip in (operands(add), operands(add)[::-1]):
            conv = made_by(before_silu(branch) or branch, "Conv")
            if (
                conv is not None
                and conv.name in convs
                and readers.get(name_of(skip), set()) & set(convs)
                and branch.name not in readers
            ):
                quantize(skip, add)
    computing = {name_of(node) for node in trunk.graph if node.op_type not in KEEPS_SCALE}
    return Placement(
        frozenset(convs),
        {name: frozenset(nodes) for name, nodes in readers.items()},
        tuple(sorted({tuple(sorted(group)) for group in group_of.values()})),
        {name: frozenset(nodes & computing) for name, nodes in readers.items() if nodes & set(convs)},
    )


def _data_inputs(node: ir.Node) -> int:
    return len(node.inputs) if node.op_type == "Concat" else 1


def stranded(trunk: ir.Model, convs: Collection[str]) -> set[str]:
    """The depthwise ones whose result would not stay INT8. They gain nothing, and TensorRT 8 may lack the kernel."""
    placement = place(trunk, convs)
    fused = {node for readers in placement.readers.values() for node in readers}
    kept = set()
    for value in (value for node in trunk.graph for value in node.outputs if value.name in placement.readers):
        add = made_by(value, "Add")
        for result in operands(add) if add is not None and add.name in fused else [value]:
            kept.add((before_silu(result) or result).producer())
    depthwise = (node for node in trunk.graph if node.name in convs and attribute(node, "group", 1) > 1)
    return {name_of(node) for node in depthwise if node not in kept}
