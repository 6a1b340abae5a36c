"""Stretching each channel of a tensor to fill INT8's range, and undoing that in the weights that read it.

TensorRT gives a tensor one symmetric scale. So narrow channels get few steps, and what a SiLU gives, being hardly ever
negative, uses half of those. A gain cannot pass back through a SiLU into the weights before it, so it is a node.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgeattn.calibration.histograms import Channels, Histogram
from edgeattn.calibration.ranges import STEPS, clipping_harm
from edgeattn.graph.editing import Editor, attribute, conv_parameters, copy, tidy, values_by_name

_HEADROOM, _MOST_GAIN = 1.25, 4.0
"""For larger values than were seen, above all in a channel that waits for a class which no image showed."""


class Gains(NamedTuple):
    """A channel's values become value * gain + shift."""

    gain: np.ndarray
    shift: np.ndarray


def choose_gains(tensor: ir.Value, histogram: Histogram, channels: Channels, scale: float) -> tuple[Gains, float]:
    """Gains under which the tensor keeps its `scale`, and the `expected_harm` with them."""
    # Padding is zero after the shift, where it should be zero before it.
    padded = any(any(attribute(x, "pads", [])) or "SAME" in attribute(x, "auto_pad", "") for x in tensor.consumers())

    def within(limit: float) -> tuple[Gains, float]:
        low = (_HEADROOM * channels.low).clip(-limit, 0)
        high = (_HEADROOM * channels.high).clip(scale * STEPS / _MOST_GAIN, limit)
        if padded:
            low = -(high := np.maximum(high, -low))
        gain = 2 * scale * STEPS / (high - low)
        gains = Gains(*(part.astype(np.float16).astype(np.float32) for part in (gain, -gain * (high + low) / 2)))
        return gains, clipping_harm(histogram, limit) + float(channels.importance @ (scale / gain) ** 2) / 12

    return min(map(within, scale * STEPS * np.geomspace(1, 4, 13)), key=lambda pair: pair[1])


def equalise(trunk: ir.Model, gains: Mapping[str, Gains]) -> ir.Model:
    """A copy that computes the same. Only convolutions may read the named tensors, whose names pass to the results."""
    trunk = copy(trunk)
    edit, values = Editor(trunk), values_by_name(trunk)
    for name, (gain, shift) in gains.items():
        convs, edit.scope = values[name].consumers(), f"{name}/equalise"
        result = edit("Mul", values[name], gain.reshape(1, -1, 1, 1))
        result = edit("Add", result, shift.reshape(1, -1, 1, 1)) if shift.any() else result
        values[name].name, result.name = f"{name}/unequal", name
        for conv in convs:
            (weight, bias), groups = conv_parameters(conv), attribute(conv, "group", 1)
            by_group = weight.reshape(groups, -1, *weight.shape[1:]) / gain.reshape(groups, 1, -1, 1, 1)
            offset = (by_group * shift.reshape(groups, 1, -1, 1, 1)).sum(axis=(2, 3, 4))
            edit.set_conv_parameters(conv, by_group.reshape(weight.shape), bias - offset.ravel())
            conv.replace_input_with(0, result)
    return tidy(trunk)
