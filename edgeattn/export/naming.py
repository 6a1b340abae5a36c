"""Naming a fork's traced nodes after its layers, and telling which of those are attention."""

import re
from collections import Counter

import onnx
import onnx_ir as ir

from edgeattn.export.standalone.stacks import frames_of, layers_in, place
from edgeattn.graph.editing import before_silu, made_by, name_of, operand, reachable


def _scope(path: str) -> str:
    """As PyTorch's exporter writes it: model.4.m.0.cv1 is /model.4/m.0/cv1."""
    return re.sub(r"(^|\.)(?=\D)", "/", path if path[:1].isalpha() else f"_{path}") if path else ""


def name_nodes(graph: onnx.GraphProto) -> dict[str, str]:
    """Name the nodes from the stacks in their doc strings, which are erased. Gives their places in the source."""
    places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    stacks, frames = [], frames_of("")
    for node in reversed(graph.node):  # An old exporter gives the stack only to the last node of an operator.
        stacks.append(frames := frames_of(node.doc_string) or frames)
    for node, frames in zip(graph.node, reversed(stacks), strict=True):
        layers = layers_in(frames)
        name = f"{_scope(layers[-1][0] if layers else '')}/{node.op_type}"
        node.name, node.doc_string = f"{name}_{counts[name]}" if counts[name] else name, ""
        counts[name] += 1
        places[node.name] = place(frames)
    return places


def _weighs(node: ir.Node) -> bool:
    """Whether `node` makes weights for features: a gate or a softmax, and not a part of an activation or a decoding."""
    if node.op_type not in ("Sigmoid", "HardSigmoid", "Softmax") or not operand(node).producer():
        return False
    if any(operand(node) in user.inputs or before_silu(user.outputs[0]) for user in node.successors()):
        return False
    convs = reachable([node], ir.Node.successors, stop=lambda other: other.op_type == "Conv")
    return any(made_by(one.outputs[0], "Conv") and operand(one, 1).shape[0] != 1 for one in convs)  # type: ignore[index]


def attention_blocks(model: ir.Model, kinds: dict[str, str], written: set[str]) -> dict[str, str]:
    """Path and class of the layers that weigh their features. `written` are those that are not PyTorch's own.

    A layer that is made of nothing else, as CBAM is of its two halves, stands for its parts.
    """
    paths = {_scope(path): path for path in kinds}
    found = set()
    for node in filter(_weighs, model.graph):
        scopes = [name_of(node)[: match.start()] for match in re.finditer("/", name_of(node))]
        found.update([paths[scope] for scope in scopes if paths.get(scope) in written][-1:])
    for parent in sorted(written, key=len, reverse=True):
        parts = [path for path in kinds if path.rpartition(".")[0] == parent]
        if found.issuperset(written.intersection(parts)) and len(found.intersection(parts)) >= min(2, len(parts)) > 0:
            found.add(parent)
    ordered = [path for path in kinds if path in found]
    return {path: kinds[path] for path in ordered if not any(path.startswith(f"{outer}.") for outer in ordered)}
