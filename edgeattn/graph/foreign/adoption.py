"""Turning the ONNX graph of a whole detector, from any tool, into a `Network`.

A recognised head loses the decoding that it came with, and gets our tail. Any other keeps its own, in FP32. Either way
every later step has one form to deal with, and foreign files gain the same rewrites as ours.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn.backends.ort.library import load_onnx_runtime
from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.head import CORNERS, EXTRA, SCORE, Head
from edgeattn.core.description.layouts import USUAL_PROTOTYPES, Tensor, describe_input, numbered
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.description.model_info import ONNX_TYPES, literal
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.core.wording import counted
from edgeattn.graph.editing import (
    QDQ_OPS,
    Editor,
    activations,
    dims,
    from_foreign,
    made_by,
    name_of,
    operand,
    set_outputs,
    tidy,
    to_bytes,
)
from edgeattn.graph.foreign.columns import Columns
from edgeattn.graph.foreign.recognition import anchor_maps, by_level, count_cells, is_final, recognise
from edgeattn.graph.fp16 import to_fp32
from edgeattn.graph.heads import prototypes_of, split_at_head, stride_of
from edgeattn.graph.network import Network
from edgeattn.graph.opset import PORTABLE_OPSET, spell_out, with_opset
from edgeattn.graph.overflow import find_fp32_nodes
from edgeattn.graph.photos import batches, range_inputs, sample_canvases
from edgeattn.graph.rewrites import fold_scale, remove_splits
from edgeattn.graph.rules import check_rules


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    kind = value.type.tensor_type
    shape = tuple(max(axis.dim_value, 0) or None for axis in kind.shape.dim)
    return Tensor(value.name, ONNX_TYPES.get(kind.elem_type, "other"), shape)


def _has_prototypes(outputs: Sequence[Tensor], classes: int) -> bool:
    """Whether the one map among the outputs has a channel for each column that follows the classes."""
    maps, tables = ([output.shape for output in outputs if len(output.shape) == rank] for rank in (4, 3))
    if len(maps) != 1 or not tables:
        return False
    count, sides = maps[0][1] or USUAL_PROTOTYPES, tables[0][1:]
    if not classes:
        return count == USUAL_PROTOTYPES and all(side is None or side > 4 + count for side in sides)
    return not any(sides) or any(before + count in sides for before in (4 + classes, 5 + classes, 6))


def _described(proto: onnx.ModelProto, label: str, given: dict[str, object]) -> ModelInfo:
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [_tensor(value) for value in proto.graph.input if value.name not in weights]
    keys = {entry.key: literal(entry.value) for entry in proto.metadata_props}
    keys |= {key: value for key, value in given.items() if value}
    outputs = list(map(_tensor, proto.graph.output))
    info = describe_input(label, keys, inputs, outputs)
    if "task" not in keys and _has_prototypes(outputs, len(info.names)):  # YOLOv5 does not write the key.
        info = describe_input(label, {**keys, "task": "segment"}, inputs, outputs)
    # Rotated NMS is written in plain operators, top-k among them, so only the metadata tells of it.
    return replace(info, head=replace(info.head, nms=bool(dict(keys.get("args") or {}).get("nms"))))


def _is_simple(model: ir.Model) -> bool:
    """Whether nothing is left that could be worked out before running it."""
    return all(node.op_type != "Shape" and (activations(node) or node.op_type in QDQ_OPS) for node in model.graph)


def _prepared(proto: onnx.ModelProto, info: ModelInfo, label: str) -> ir.Model:
    """Static, simplified and in FP32, with the input `images` and no outputs but the decoded one and any prototypes."""
    model = from_foreign(proto)
    if foreign := [node for node in model.graph if node.domain or node.op_type.startswith("QLinear")]:
        raise EdgeAttnError(
            f"{label} uses {foreign[0].op_type}, an operator of another runtime that TensorRT cannot build. "
            "Start from the plain FP32 export, and quantize it with `edgeattn calibrate`."
        )
    image, shape = model.graph.inputs[0], ir.Shape((info.batch, info.channels, *info.size_hw))
    simple, image.name, image.shape = image.shape == shape and _is_simple(model), "images", shape
    if not simple:
        load_onnx_runtime()
        import onnxsim  # Not at the top: it imports PyTorch if it can, which takes seconds and 500 MB.

        model = from_foreign(onnxsim.simplify(ir.to_proto(model))[0])
    model = tidy(model)
    decoded = [value for value in model.graph.outputs if value.shape is not None and len(value.shape) == 3]
    if not decoded:
        raise EdgeAttnError(
            f"{label} has no output with a row or a column for each box, so it is not a whole YOLO detector. "
            "Export it with its decoding, or run `edgeattn export` on its checkpoint."
        )
    set_outputs(model, [decoded[0], *(value for value in model.graph.outputs if value.name == info.head.prototypes)])
    model = to_fp32(model)
    check_rules(model, only=QDQ_OPS)
    # Some quantizers round the scores and boxes too. Decoding is FP32 here.
    for node in split_at_head(model)[1]:
        quantizer = made_by(operand(node), "QuantizeLinear") if node.op_type == "DequantizeLinear" else None
        if quantizer and operand(quantizer).const_value is None:
            node.outputs[0].replace_all_uses_with(operand(quantizer), replace_graph_outputs=True)
    model = tidy(model)
    edit = Editor(model)
    for value in split_at_head(model)[0]:
        while (conv := made_by(value, "Conv")) and not value.is_graph_output() and fold_scale(edit, conv):
            pass
    return tidy(model)


def _keep_decoding(model: ir.Model, info: ModelInfo, nms: bool, canvases: np.ndarray, label: str) -> tuple[Head, int]:
    """Make the model give corners and scores, from whatever it decodes."""
    ends, decoding, extra = anchor_maps(model), split_at_head(model)[1], info.head.width
    if any(node.op_type == "NonMaxSuppression" for node in decoding) or (info.head.nms and is_final(decoding)):
        raise EdgeAttnError(f"{label} has NMS in its graph, after a head of its own. Export it without NMS.")
    session, levels = open_session(to_bytes(model)), by_level(ends)
    output = np.concatenate([session.run(None, {"images": batch})[0] for batch, _ in batches(canvases, info)])
    columns = Columns.of(output, len(info.names) or None, is_final(decoding), count_cells(levels), label, extra)
    columns = replace(columns, corners=columns.corners and info.head.task != "obb")
    parts = columns.add_to(Editor(model, "/columns"), model.graph.outputs[0], extra)
    model.graph.outputs[0].name = "/columns/decoded"
    set_outputs(model, [*parts, *prototypes_of(model, info.head)])
    strides = tuple(stride_of(level[0], info.size_hw) for level in levels if dims(level[0])[2] > 1)
    branches = {branch: (name_of(part),) for branch, part in zip((CORNERS, SCORE, EXTRA), parts, strict=False)}
    return replace(info.head, branches=dict(branches), strides=strides, nms=nms), len(columns.classes)


def _warn_of_losses(proto: onnx.ModelProto, shape: Sequence[int], head: Head, classes: int | None, label: str) -> None:
    """`shape` is that of the decoded output. `classes` is None if it holds final rows."""
    # YOLOv5's raw maps have five axes, and hold nothing that the decoded output lacks.
    outputs = [one for one in map(_tensor, proto.graph.output) if len(one.shape) != 5 and one.name != head.prototypes]
    lost = [f"its output {one}" for one in sorted(outputs, key=lambda one: len(one.shape) != 3)[1:]]
    spare = shape[2] - 6 if classes is None else min(shape[1:]) - 4 - classes - (shape[2] < shape[1])
    if spare > head.width:
        lost.append(f"{counted(spare - head.width, 'more number')} for each box")
    if lost:
        logging.getLogger("edgeattn").warning(
            f"Left out of {label}: {'; '.join(lost)}. If they are masks, keypoints or angles that you need, give the "
            "checkpoint as --weights, with --fork DIR."
        )


def adopt(
    proto: onnx.ModelProto,
    label: str,
    *,
    names: Sequence[str] | None = None,
    nms: bool | None = None,
    size_hw: tuple[int, int] | None = None,
    canvases: np.ndarray | None = None,
    keys: Mapping[str, object] | None = None,
) -> Network:
    """`label` names the model in errors. `names`, and `size_hw` for a dynamic input, replace the graph's metadata.

    Unless `nms` says otherwise, a graph that ends in top-k is NMS-free and any other needs NMS. `canvases` are the
    pictures on which ranges are measured; the default is the bundled photos. `keys` are Ultralytics' metadata keys,
    such as `task` and `kpt_shape`, for a graph that has none.
    """
    info = _described(proto, label, {"names": names and list(names), "imgsz": size_hw, **(keys or {})})
    try:
        model = _prepared(proto, info, label)
        operators = {node.op_type for node in split_at_head(model)[1]}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        check_memory(error, f"reading {label}")
        reason = str(error).strip().partition("\n")[0]
        raise EdgeAttnError(f"{label} is not a valid graph of fixed shapes ({reason}). Export it again.") from error
    nms = (info.head.nms or "NonMaxSuppression" in operators or "TopK" not in operators) if nms is None else nms
    canvases = sample_canvases(None, info.size_hw) if canvases is None else canvases
    if "TopK" in operators and "NonMaxSuppression" not in operators:
        info = replace(info, max_det=max(info.max_det, dims(model.graph.outputs[0])[1]))
    shape, final = model.graph.outputs[0].shape, is_final(split_at_head(model)[1])
    head, classes = recognise(model, info, nms) or _keep_decoding(model, info, nms, canvases, label)
    if shape is not None and shape.is_static():
        _warn_of_losses(proto, shape.numpy(), head, None if final else classes, label)
    trunk = remove_splits(with_opset(spell_out(model), PORTABLE_OPSET))
    check_rules(trunk)
    pinned = find_fp32_nodes(trunk, range_inputs(canvases, info))
    if head.own_decoding:
        pinned |= set(map(name_of, split_at_head(trunk)[1]))
    network = Network.of(trunk, replace(info, names=info.names or numbered(classes), head=head), pinned)
    return network.with_info(precision="int8") if network.quantized else network
