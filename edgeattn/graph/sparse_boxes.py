"""The last two layers of the box branch, computed only at the anchors that top-k chose.

They are a 3x3 convolution with SiLU and a 1x1 convolution. At 300 of 8,400 anchors they become a gather of each
anchor's nine neighbours and two matrix products. Shapes must be static, so every level's weights are applied to every
chosen anchor, and the product of the anchor's own level is kept.
"""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.graph.decoding import by_anchor, take
from edgeattn.graph.editing import (
    Editor,
    array,
    attribute,
    before,
    before_silu,
    conv_parameters,
    dims,
    made_by,
    multiply_adds,
    operand,
)
from edgeattn.graph.rewrites import is_plain_conv

SCOPE = "/boxes"
# These names are part of the file format: `restore` finds the weights by them.
PARAMETERS = [f"{SCOPE}/{name}" for name in ("hidden.weight", "hidden.bias", "output.weight", "output.bias")]
FEATURES = f"{SCOPE}/features"

Branch = tuple[ir.Node, ir.Node]


def keeps_size(conv: ir.Node) -> bool:
    """Whether it is ungrouped, and has a square kernel that is centred on each cell in turn."""
    kernel, *others = dims(operand(conv, 1))[2:]
    return (
        others == [kernel]
        and set(attribute(conv, "pads", [0])) == {(kernel - 1) / 2}
        and {attribute(conv, "group", 1), *attribute(conv, "strides", [1]), *attribute(conv, "dilations", [1])} == {1}
    )


def is_usual_conv(conv: ir.Node, kernel: int) -> bool:
    return is_plain_conv(conv) and keeps_size(conv) and dims(operand(conv, 1))[2] == kernel


def find_branches(box_logits: Sequence[ir.Value], chosen: int, pinned: Collection[str]) -> list[Branch] | None:
    """Each level's two convolutions, if they have the usual form and the rewrite at least halves their work."""
    branches = []
    for value in box_logits:
        output = made_by(value, "Conv")
        linear = output and before_silu(operand(output))
        hidden = linear and made_by(linear, "Conv")
        if not (output and hidden and is_usual_conv(output, 1) and is_usual_conv(hidden, 3)):
            return None
        if hidden.name in pinned or output.name in pinned:
            return None
        branches.append((hidden, output))
    if len({dims(operand(hidden, 1)) for hidden, _ in branches}) > 1:
        return None
    convs = [conv for branch in branches for conv in branch]
    sparse = dims(box_logits[0])[0] * chosen * sum(array(operand(conv, 1)).size for conv in convs)
    return branches if 2 * sparse <= sum(map(multiply_adds, convs)) else None


def neighbours(sizes: Sequence[tuple[int, ...]], kernel: int = 3) -> np.ndarray:
    """For each anchor, the anchors under its kernel. Padding points to one past the last anchor."""
    total, start, tables = sum(height * width for height, width in sizes), 0, []
    for height, width in sizes:
        grid = np.pad(start + np.arange(height * width).reshape(height, width), kernel // 2, constant_values=total)
        tables.append(np.lib.stride_tricks.sliding_window_view(grid, (kernel, kernel)).reshape(height * width, -1))
        start += height * width
    return np.concatenate(tables).astype(np.int32)


def box_logits_at(model: ir.Model, branches: Sequence[Branch], anchors: ir.Value, chosen: int) -> ir.Value:
    """Box logits [B * chosen, 4 * bins] at `anchors` [B, chosen]."""
    edit = Editor(model, SCOPE)
    maps = [operand(hidden) for hidden, _ in branches]
    batch, channels = dims(maps[0])[:2]
    sizes = [dims(level)[2:] for level in maps]
    table, count = neighbours(sizes), batch * chosen
    features = by_anchor(edit, maps, channels, [np.zeros((batch, 1, channels), np.float32)], FEATURES)
    index = edit("Reshape", edit("Gather", table, anchors, axis=0), [batch, -1])
    x = take(edit, features, (batch, len(table) + 1, channels), index, np.int32)
    x = edit("Reshape", x, [1, count, 9 * channels])
    for depth, convs in enumerate(zip(*branches, strict=True)):
        weights, biases = map(np.stack, zip(*map(conv_parameters, convs), strict=True))
        weights = weights.transpose(0, 3, 4, 2, 1).reshape(len(convs), -1, biases.shape[1])
        x = edit("MatMul", x, edit.const(weights, PARAMETERS[2 * depth]))
        x = edit("Add", x, edit.const(biases[:, None], PARAMETERS[2 * depth + 1]))
        x = x if depth else edit.silu(x)
    level_start = np.repeat(np.arange(len(sizes), dtype=np.int32) * count, [height * width for height, width in sizes])
    own = edit("Add", edit("Gather", level_start, anchors, axis=0), np.arange(count, dtype=np.int32).reshape(batch, -1))
    return edit("Gather", edit("Reshape", x, [len(sizes) * count, -1]), own, axis=0)


def restore(model: ir.Model) -> list[ir.Value]:
    """Undo `box_logits_at`: add the dense layers again and return each level's box logits. Empty if it was not used."""
    concat = next((node for node in model.graph if node.name == FEATURES), None)
    if concat is None:
        return []
    stored = [array(model.graph.initializers[name]) for name in PARAMETERS]
    edit, levels = Editor(model), []
    for level, (hidden, hidden_bias, output, output_bias) in enumerate(zip(*stored, strict=True)):
        x = operand(concat, level)
        x = before(x, "Reshape", "Pad")  # A resized file pads its maps.
        x = before(x, "Reshape", "Transpose")
        edit.scope = f"{SCOPE}/level{level}"
        kernel = hidden.reshape(3, 3, -1, hidden.shape[1]).transpose(3, 2, 0, 1)
        x = edit.silu(edit("Conv", x, kernel, hidden_bias[0], kernel_shape=[3, 3], pads=[1] * 4))
        levels.append(edit("Conv", x, output.T[:, :, None, None], output_bias[0], kernel_shape=[1, 1]))
    return levels
