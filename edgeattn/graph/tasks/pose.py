"""Keypoints: offsets from the anchor, in strides, and the logit of a confidence."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.decoding import Decoder


class PoseDecoder(Decoder):
    def _decode_extra(self, raw: ir.Value, at: ir.Value | None) -> ir.Value:
        edit, (centres, strides), rest = self.exact, self.cells(), []
        if not self.head.direct:  # They are halved, and start from the cell's corner.
            centres, strides = centres - strides / 2, 2 * strides
        origin, step = (self.table(np.expand_dims(values, 1), at) for values in (centres, strides))
        points = edit("Reshape", raw, [self.batch, -1, *self.head.extra])
        if self.head.extra[1] == 3:
            points, logits = edit.node("Split", [points, [2, 1]], {"axis": 3}, outputs=2).outputs
            rest = [edit("Sigmoid", logits)]
        points = edit("Concat", edit("Add", edit("Mul", points, step), origin), *rest, axis=3)
        return edit("Reshape", points, [self.batch, -1, self.head.width])
