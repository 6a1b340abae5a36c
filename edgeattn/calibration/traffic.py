"""What a placement of Q/DQ costs in memory traffic, which limits a Jetson more than arithmetic does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import onnx_ir as ir

from edgeattn.calibration.placement import KEEPS_SCALE, Placement
from edgeattn.graph.editing import before_silu, dims, name_of, operand

_FLOAT_BYTES = 2
"""An engine runs floating layers in FP16."""
_KERNEL_BYTES = 200_000
"""Starting a kernel is taken to cost as much as moving this: 3 microseconds at an Orin Nano's 68 GB/s."""


@dataclass(frozen=True)
class Traffic:
    """Counted from the graph, for one image, over the convolutions that the deployed model runs."""

    int8_outputs: float
    """The share of their output values that come from those whose input and weights are INT8."""
    int8_convs: int
    feeding_float: int
    """The INT8 ones whose result, after its SiLU and residual Add, a floating node reads."""
    conversions: int
    """Tensors that are written as floats and then quantized, which takes a pass of its own."""
    bytes_moved: int
    """What the convolutions and conversions read and write, weights included."""
    fp16_bytes_moved: int

    def __str__(self) -> str:
        return (
            f"{self.int8_outputs:.1%} of the convolutions' output values are INT8. They move an estimated "
            f"{self.bytes_moved / 1e6:.1f} MB an image, against {self.fp16_bytes_moved / 1e6:.1f} MB in FP16. "
            f"Conversions to INT8: {self.conversions}. INT8 convolutions that feed a floating node: "
            f"{self.feeding_float} of {self.int8_convs}."
        )

    @property
    def cost(self) -> int:
        return self.bytes_moved + _KERNEL_BYTES * self.conversions


def size(value: ir.Value) -> int:
    return prod(dims(value))


def cost_of_converting(tensor: ir.Value, batch: int) -> int:
    """What `Traffic.cost` gains when an INT8 convolution writes `tensor` as floats, to be quantized afterwards."""
    return 2 * _FLOAT_BYTES * size(tensor) // batch + _KERNEL_BYTES


def written_by(conv: ir.Node, placement: Placement) -> ir.Value:
    """What the convolution's kernel writes."""
    value = conv.outputs[0]
    value = next((node.outputs[0] for node in value.consumers() if before_silu(node.outputs[0]) is value), value)
    if len(readers := value.consumers()) == 1 and readers[0].op_type in ("Relu", "LeakyRelu", "Clip"):
        readers = (value := readers[0].outputs[0]).consumers()
    if len(readers) == 1 and (add := readers[0]).op_type == "Add":
        skips = (name_of(x) for x in add.inputs if x is not None and x is not value)
        return add.outputs[0] if any(add.name in placement.readers.get(skip, ()) for skip in skips) else value
    return value


def count_traffic(
    convs: Sequence[ir.Node], placement: Placement, equalised: Collection[str], batch: int
) -> tuple[Traffic, set[str]]:
    """For a trunk's deployed `convs`; and the tensors that are converted."""
    moved = fp16 = int8_outputs = feeding_float = 0
    direct, tensors = set[str](), dict[str, ir.Value]()
    for conv in convs:
        int8, result = conv.name in placement.convs, written_by(conv, placement)
        name, read = name_of(result), size(operand(conv)) // batch + size(operand(conv, 1))
        readers = placement.readers.get(name, frozenset())
        stays = int8 and name not in equalised and bool(readers) and readers >= {*map(name_of, result.consumers())}
        direct.update([name] * stays)
        moved += read * (1 if int8 else _FLOAT_BYTES) + size(result) // batch * (1 if stays else _FLOAT_BYTES)
        fp16 += (read + size(result) // batch) * _FLOAT_BYTES
        int8_outputs, feeding_float = int8_outputs + int8 * size(result), feeding_float + (int8 and not stays)
    for node in convs[0].graph or ():
        for value in (value for value in node.outputs if value.name in placement.readers):
            kept = node.op_type in KEEPS_SCALE and node.name in placement.readers.get(name_of(operand(node)), ())
            if value.name not in direct and not kept:
                tensors[name_of(value)] = value
    moved += sum(size(value) // batch * (_FLOAT_BYTES + 1) for value in tensors.values())
    share = int8_outputs / sum(size(conv.outputs[0]) for conv in convs)
    return Traffic(share, len(placement.convs), feeding_float, len(tensors), moved, fp16), set(tensors)
