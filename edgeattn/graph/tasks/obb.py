"""Oriented boxes: the distances to the sides are measured along axes that are turned about the anchor."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.decoding import Decoder, centred, halves


class ObbDecoder(Decoder):
    def _decode_extra(self, raw: ir.Value, at: ir.Value | None) -> ir.Value:
        if self.head.direct:
            return raw
        edit = self.exact
        return edit("Mul", edit("Sub", edit("Sigmoid", raw), np.array(0.25, np.float32)), np.array(np.pi, np.float32))

    def _decode_corners(self, logits: ir.Value, at: ir.Value | None) -> ir.Value:
        """Those of the box before it is turned about its own centre."""
        edit, corners, (angle,) = self.exact, super()._decode_corners(logits, at), self.extra(at)
        centre = edit("Mul", edit("Add", *halves(edit, corners)), np.array(0.5, np.float32))
        offset = edit("Sub", centre, self.table(self.cells()[0], at))
        x, y = edit.node("Split", [offset, [1, 1]], {"axis": 2}, outputs=2).outputs
        square = edit("Mul", edit("Concat", y, x, axis=2), np.array([-1, 1], np.float32))
        turned = edit("Add", edit("Mul", offset, edit("Cos", angle)), edit("Mul", square, edit("Sin", angle)))
        shift = edit("Sub", turned, offset)
        return edit("Add", corners, edit("Concat", shift, shift, axis=2))

    def listed(self, corners: ir.Value) -> ir.Value:
        return self.exact("Concat", *centred(self.exact, corners), axis=2)
