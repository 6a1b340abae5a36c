"""A detector as the later steps see it, and the ONNX files made from it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from edgeattn import __version__
from edgeattn.core.description.head import PROTOTYPES
from edgeattn.core.description.metadata import KEY, OUTPUT, ModelInfo, OutputLayout, rows_for
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import write_atomic
from edgeattn.graph.decoding import DECODE
from edgeattn.graph.editing import FLOAT, copy, dims, name_of, tidy, to_bytes
from edgeattn.graph.fp16 import emulate_fp16, to_fp16
from edgeattn.graph.heads import anchored, expose, in_turn, prototypes_of
from edgeattn.graph.rewrites import take_bytes
from edgeattn.graph.rules import MAX_TOP_K, check_rules
from edgeattn.graph.tail import add_tail

FP32_NODES_KEY = f"{KEY}_fp32_nodes"


def fp32_nodes(model: ir.Model) -> frozenset[str]:
    """The nodes of a complete model that must not run in FP16."""
    return frozenset(json.loads(model.metadata_props[FP32_NODES_KEY]))


@dataclass(frozen=True)
class Network:
    trunk: ir.Model
    """FP32 at opset 17, static, perhaps with Q/DQ. It takes `images` and gives the branches of `info.head`."""
    info: ModelInfo
    pinned: frozenset[str] = field(default_factory=frozenset)
    """The nodes of the trunk that must stay FP32."""
    short_cuts: bool = True
    """Whether the tail may compute boxes sparsely and split its top-k."""

    @classmethod
    def from_levels(
        cls, trunk: ir.Model, info: ModelInfo, nms: bool = False, anchors: Sequence[Sequence[Sequence[float]]] = ()
    ) -> "Network":
        """Describe a trunk, which is used up, whose outputs are the box and then the class logits of each level.

        Where `info.head` names another task, each level's extra branch follows those, and any prototypes come last.
        With `anchors`, the widths and heights in pixels for each level, they are YOLOv5's one map a level.
        """
        maps = [value for value in trunk.graph.outputs if value not in prototypes_of(trunk, info.head)]
        classes = range(5, 5 + len(info.names))
        levels = anchored(trunk, maps, len(anchors[0]), classes) if len(anchors) else in_turn(maps, info.head)
        head = expose(trunk, levels, info, nms or bool(len(anchors)), anchors)
        return cls.of(tidy(trunk), replace(info, head=head))

    @classmethod
    def of(cls, trunk: ir.Model, info: ModelInfo, pinned: frozenset[str] = frozenset()) -> "Network":
        """With the layouts that suit the trunk's input and the head."""
        image = trunk.graph.inputs[0]
        for value in prototypes_of(trunk, info.head):
            value.name, info = PROTOTYPES, replace(info, head=replace(info.head, prototypes=PROTOTYPES))
        floats = "float_nchw_grey" if dims(image)[1] == 1 else "float_nchw_rgb"
        layouts = {"input_layout": floats if image.dtype == FLOAT else "uint8_nhwc_bgr", "output": OUTPUT}
        return cls(trunk, info, pinned).with_info(**layouts).with_max_det(info.max_det)

    @property
    def quantized(self) -> bool:
        return any(node.op_type == "DequantizeLinear" for node in self.trunk.graph)

    def with_info(self, **changes: object) -> "Network":
        return replace(self, info=replace(self.info, **changes))  # type: ignore[arg-type]

    def with_max_det(self, max_det: int) -> "Network":
        """With the smallest output that gives so many detections.

        That is every anchor if TensorRT's top-k is too short, and for Ultralytics, which cannot read candidates.
        """
        if max_det < 1:
            raise EdgeAttnError(f"max_det is {max_det}, which would keep nothing. Give 1 or more.")
        layout: OutputLayout = "candidates" if self.info.head.nms else "rows"
        network = self.with_info(max_det=max_det, output_layout=layout)
        for_ultralytics = layout == "candidates" and self.info.input_layout != "uint8_nhwc_bgr"
        return network.cut() if for_ultralytics or (rows_for(layout, max_det) or 0) > MAX_TOP_K else network

    def taking_bytes(self) -> "Network":
        """With the uint8 input. A first layer that had to stay FP32 keeps its name, and so still does."""
        if self.info.input_layout == "uint8_nhwc_bgr":
            return self
        return self.of(take_bytes(copy(self.trunk)), self.info, self.pinned)

    def plain(self) -> "Network":
        """The same output, computed in the most ordinary way."""
        return replace(self, short_cuts=False)

    def cut(self) -> "Network":
        """Without top-k: the output holds every anchor."""
        return self.with_info(output_layout="anchors_nms" if self.info.head.nms else "anchors")

    def complete(self) -> ir.Model:
        """The portable model: the trunk, the tail that `info` names, and metadata."""
        model = add_tail(copy(self.trunk), self.info, self.pinned, plain=not self.short_cuts)
        decoding = [node for node in model.graph if name_of(node).startswith(DECODE) and node.outputs[0].dtype == FLOAT]
        pinned = {name_of(node) for node in model.graph if node.name in self.pinned} | set(map(name_of, decoding))
        model.producer_name, model.producer_version = "edgeattn", __version__
        model.metadata_props.clear()
        model.metadata_props.update({KEY: self.info.to_json(), FP32_NODES_KEY: json.dumps(sorted(pinned))})
        if self.info.input_layout != "uint8_nhwc_bgr":
            model.metadata_props.update(self._ultralytics_metadata())
        return model

    def as_stored(self) -> ir.Model:
        """What goes in the ONNX file: the portable model, cast if its precision is FP16."""
        model = self.complete()
        if self.info.precision == "fp16":
            model = to_fp16(model, fp32_nodes(model))
        check_rules(model)
        return model

    def as_computed(self) -> "Network":
        """For FP16, an FP32 network that rounds as a GPU would, since a CPU does not. Otherwise this one."""
        if self.info.precision != "fp16":
            return self
        return replace(self, trunk=emulate_fp16(to_fp16(self.trunk, self.pinned))).with_info(precision="fp32")

    def save(self, path: Path) -> None:
        write_atomic(path, to_bytes(self.as_stored()))

    def _ultralytics_metadata(self) -> dict[str, str]:
        """Ultralytics parses these as Python literals, not JSON."""
        info = self.info
        entries = {
            "task": info.head.task,
            "stride": max(info.head.strides, default=32),
            "batch": info.batch,
            "imgsz": list(info.size_hw),
            "names": dict(enumerate(info.names)),
            "channels": info.channels,
            "end2end": info.output_layout == "rows",
            "args": {"batch": info.batch, "dynamic": False, "nms": False},
            "license": info.license,
            **({"kpt_shape": list(info.head.extra)} if info.head.task == "pose" else {}),
        }
        return {key: str(value) for key, value in entries.items()}
