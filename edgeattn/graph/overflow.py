"""Finding the nodes that FP16 puts at risk, from their structure and their measured range."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.graph.editing import (
    FLOAT,
    LAYOUT_OPS,
    Editor,
    activations,
    array,
    before,
    before_silu,
    copy,
    dims,
    made_by,
    name_of,
    operand,
    operands,
    set_outputs,
    tidy,
    to_bytes,
)

HEADROOM = 8
"""How many times larger than on the sample images activations may grow before anything overflows."""
_LARGEST, _SMALLEST_NORMAL = 65504.0, 2.0**-14
_BOUNDED = ("Sigmoid", "HardSigmoid", "Softmax", "Tanh")
_ENDS_GROWTH = (*_BOUNDED, "Div", "Sqrt", "Log", "Conv")
_DELICATE = ("Div", "Sqrt", "Log", "Reciprocal", "InstanceNormalization", "LayerNormalization", "ReduceL2")
_AVERAGES = ("ReduceMean", "GlobalAveragePool")


def _bounds(node: ir.Node) -> list[ir.Value] | None:
    """The tensors whose peak this node's output cannot pass, where that spares measuring it."""
    if linear := before_silu(node.outputs[0]):
        return [linear]
    copies = node.op_type in (*LAYOUT_OPS, "Concat", "MaxPool", "Split", "Slice", "Relu")
    sources = [value for value in activations(node) if value.dtype == FLOAT]
    return sources if copies and all(value.producer() for value in sources) else None


def _measure(model: ir.Model, inputs: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest magnitude of each float tensor. The graph reduces them itself, to keep memory small."""
    model = copy(model)
    edit, nodes = Editor(model, "/peak"), [node for node in model.graph if node.outputs[0].dtype == FLOAT]
    bounds = {node: _bounds(node) or () for node in nodes}  # Now, since tidying drops a last node that is not measured.
    values = [node.outputs[0] for node in nodes if node.op_type not in _BOUNDED and not bounds[node]]
    set_outputs(model, [edit("ReduceMax", edit("Abs", value), keepdims=0) for value in values])
    session = open_session(to_bytes(tidy(model)), frugal=True)
    found = np.max([session.run(None, {"images": batch}) for batch in inputs], axis=0)
    peaks = dict(zip(map(name_of, values), np.nan_to_num(found, nan=np.inf).tolist(), strict=True))
    for node in nodes:
        peak = peaks.get(name_of(node.outputs[0]), max((peaks[name_of(x)] for x in bounds[node]), default=1))
        peaks.update(dict.fromkeys(map(name_of, node.outputs), peak))
    return peaks


def _factors(node: ir.Node) -> list[ir.Value]:
    """The operands of a product that have no upper bound."""
    origins = [before(x, *LAYOUT_OPS) for x in activations(node)] if node.op_type in ("Mul", "MatMul") else ()
    return [value for value in origins if not made_by(value, *_BOUNDED)]


def _awkward(constant: ir.Value) -> bool:
    if constant.const_value is None or constant.dtype != FLOAT:
        return False
    peak = float(np.abs(array(constant)).max(initial=0))
    return peak > _LARGEST or 0 < peak < _SMALLEST_NORMAL


def find_fp32_nodes(model: ir.Model, inputs: Iterable[np.ndarray]) -> frozenset[str]:
    """Names of the nodes that make or read a tensor that FP16 may not hold."""
    peaks = _measure(model, inputs)
    unbounded: set[ir.Value] = set()  # Squares and exponentials, and what is made of them until it is normalised.
    large: set[ir.Value] = set()
    pinned = set()
    for node in model.graph:
        outputs = [value for value in node.outputs if value.dtype == FLOAT]
        factors = _factors(node)
        square = len(factors) == 2 and factors[0] is factors[1]
        inherits = node.op_type not in _ENDS_GROWTH and not unbounded.isdisjoint(operands(node))
        if square or inherits or node.op_type in ("Pow", "Exp", "ReduceSumSquare"):
            unbounded.update(outputs)
        growth = HEADROOM ** max(len(factors), 1)
        large.update(value for value in outputs if peaks[name_of(value)] * growth > _LARGEST)
        risky = any(x in unbounded or x in large or _awkward(x) for x in (*operands(node), *outputs))
        if outputs and node.op_type in _AVERAGES:
            terms = np.prod(dims(operand(node))) / np.prod(dims(outputs[0]))
            risky |= bool(peaks[name_of(outputs[0])] * terms * HEADROOM > _LARGEST)
        by_constant = node.op_type == "Div" and operand(node, 1).const_value is not None
        if risky or (outputs and node.op_type in _DELICATE and not by_constant):
            pinned.add(name_of(node))
    return frozenset(pinned)
