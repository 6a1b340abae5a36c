"""Choosing the decoder for the task that a model's description names."""

import onnx_ir as ir

from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.decoding import Decoder
from edgeattn.graph.tasks.obb import ObbDecoder
from edgeattn.graph.tasks.pose import PoseDecoder
from edgeattn.graph.tasks.segment import SegmentDecoder

_DECODERS = {"detect": Decoder, "segment": SegmentDecoder, "pose": PoseDecoder, "obb": ObbDecoder}


def decoder_for(trunk: ir.Model, info: ModelInfo) -> Decoder:
    return _DECODERS[info.head.task](trunk, info)
