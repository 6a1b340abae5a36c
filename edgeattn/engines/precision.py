"""The two ways to tell TensorRT a precision: builder flags (8.5 to 10), or types in the graph (10, 11 and RTX)."""

from collections.abc import Sequence
from typing import Any

from edgeattn.backends.tensorrt.library import is_rtx, version
from edgeattn.core.description.metadata import Precision

Spans = Sequence[tuple[Sequence[str], Sequence[str]]]
"""For each node that must stay FP32, the names of the tensors that it reads and of those that it makes."""


def ways_to_build(trt: Any) -> tuple[bool, ...]:
    """Whether to build strongly typed, the better-trodden way first."""
    if is_rtx(trt) or version(trt) >= (11,):
        return (True,)
    return (False, True) if version(trt) >= (10,) else (False,)


def pinned_layers(network: Any, pinned: Spans) -> list[Any]:
    """The layers that the parser made of the model's FP32 nodes.

    A node can become several layers, most of them unnamed. They are those between its input and output tensors, which
    keep their names.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    maker = {layer.get_output(i).name: index for index, layer in enumerate(layers) for i in range(layer.num_outputs)}
    found = set()
    for inputs, outputs in pinned:
        pending = list(outputs)
        while pending:
            if (name := pending.pop()) in maker and name not in inputs and maker[name] not in found:
                found.add(index := maker[name])
                tensors = map(layers[index].get_input, range(layers[index].num_inputs))
                pending += [tensor.name for tensor in tensors if tensor is not None]
    return [layers[index] for index in sorted(found)]


def apply_flags(trt: Any, config: Any, network: Any, pinned: Spans, precision: Precision) -> None:
    if precision == "fp32":
        return
    config.set_flag(trt.BuilderFlag.FP16)
    if precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    # OBEY would also bind the types that the parser gives Q/DQ layers, on which 8.5 asserts if a float layer follows.
    # PREFER departs from a constraint only where OBEY would have failed.
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    for layer in pinned_layers(network, pinned):
        floats = [index for index in range(layer.num_outputs) if layer.get_output(index).dtype == trt.float32]
        # A layer that reads integers or booleans may not be given a float precision.
        if floats and (not layer.num_inputs or layer.get_input(0).dtype == trt.float32):
            layer.precision = trt.float32
        for index in floats:
            layer.set_output_type(index, trt.float32)
