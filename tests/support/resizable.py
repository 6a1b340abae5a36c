"""A small network that can be resized, written node by node, so that the same one can be made at any shape."""

import numpy as np

from edgeattn.graph.editing import set_outputs, tidy
from tests.support.graphs import conv, described, new_model

B, H, W, NONE = [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]
RULES = {
    "flat": {"1": [B, NONE, [0, 1, 1]]},
    "mean": {"1": [[0, -1, -1]]},
    "rows": {"kernel_shape": [NONE, W]},
}


def resizable_network(size_hw=(128, 128), batch=1, max_det=10, **options):
    """Its attention holds the shape in a Reshape, a folded 1 / (h * w) and a pool's kernel."""
    model, edit, x = new_model((batch, 3, *size_hw))
    outputs = []
    for stride in (8, 32):
        features = edit.silu(conv(edit, x, 3, 8, stride=stride, gain=3))
        if stride == 8:
            height, width = (side // stride for side in size_hw)
            total = edit("ReduceSum", edit("Reshape", features, [batch, 8, height * width], name="flat"), [2])
            mean = edit("Mul", total, np.array(1 / (height * width), np.float32), name="mean")
            rows = edit("AveragePool", features, kernel_shape=[1, width], name="rows")
            features = edit("Mul", features, edit("Sigmoid", edit("Add", rows, edit("Unsqueeze", mean, [3]))))
        hidden = edit.silu(conv(edit, features, 8, 8, 3))
        outputs += [conv(edit, hidden, 8, 16), conv(edit, features, 8, 3)]
    set_outputs(model, outputs)
    return described(tidy(model), size_hw, **options).taking_bytes().with_max_det(max_det).with_info(resizing=RULES)
