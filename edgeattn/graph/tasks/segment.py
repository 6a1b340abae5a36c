"""Masks: the coefficients leave the graph as they are, and the host weighs the prototypes for the rows it keeps."""

import onnx_ir as ir

from edgeattn.graph.decoding import Decoder


class SegmentDecoder(Decoder):
    def shared(self) -> list[ir.Value]:
        return [value for name, value in self.outputs.items() if name == self.head.prototypes]
