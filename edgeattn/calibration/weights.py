"""A pass over the images that gathers what rounding each convolution's weights needs."""

import gc
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.calibration.pictures import Pictures
from edgeattn.calibration.rounding import POSITIONS_A_PRODUCT, Moments, Rounded, patches
from edgeattn.core.progress import progress
from edgeattn.graph.editing import (
    attribute,
    conv_parameters,
    copy,
    dims,
    name_of,
    operand,
    set_outputs,
    tidy,
    to_bytes,
    values_by_name,
)
from edgeattn.graph.network import Network
from edgeattn.graph.photos import batches

POSITIONS = 12_000
"""How many output positions, over all images, each convolution is rounded for."""
_MEMORY = 1 << 30
"""For the covariances of one pass. A wide model needs several passes."""


def _shape(conv: ir.Node) -> tuple[int, int]:
    return attribute(conv, "group", 1), int(np.prod(dims(operand(conv, 1))[1:]))


def _passes(convs: Iterable[ir.Node]) -> Iterator[list[list[ir.Node]]]:
    """For each pass, sets of convolutions that see the same patches."""
    alike: dict[str, list[ir.Node]] = {}
    for conv in convs:
        geometry = [attribute(conv, name) for name in ("strides", "pads", "dilations")]
        alike.setdefault(repr((operand(conv).name, dims(operand(conv, 1))[1:], geometry)), []).append(conv)
    some, size = list[list[ir.Node]](), 0
    for siblings in alike.values():
        groups, taps = _shape(siblings[0])
        size += (need := 4 * groups * taps * (taps + POSITIONS_A_PRODUCT))
        if some and size > _MEMORY:
            yield some
            some, size = [], need
        some.append(siblings)
    yield some


def _moments(network: Network, convs: Sequence[ir.Node], pictures: Pictures) -> list[Moments]:
    tensors, tapped = list(dict.fromkeys(name_of(operand(conv)) for conv in convs)), copy(network.trunk)
    set_outputs(tapped, list(map(values_by_name(tapped).__getitem__, tensors)))
    session = open_session(to_bytes(tidy(tapped)), frugal=True)
    del tapped
    gc.collect()  # Graphs are cyclic, and each dead one holds a copy of the weights.
    moments, random = [Moments(*_shape(conv)) for conv in convs], np.random.default_rng(0)
    canvases = progress(pictures.canvases(network.info.size_hw), "Rounding weights", len(pictures))
    for batch, count in batches(canvases, network.info):
        inputs = dict(zip(tensors, session.run(None, {"images": batch}), strict=True))
        for conv, moment in zip(convs, moments, strict=True):
            shape = (count, *dims(conv.outputs[0])[2:])
            total = int(np.prod(shape))
            chosen = random.choice(total, min(total, count * -(-POSITIONS // len(pictures))), replace=False)
            moment.add(patches(conv, inputs[name_of(operand(conv))], np.unravel_index(np.sort(chosen), shape)))
        del inputs
    return moments


def round_weights(network: Network, names: Collection[str], pictures: Pictures) -> dict[str, Rounded]:
    rounded = {}
    for sets in _passes(node for node in network.trunk.graph if node.name in names):
        moments = _moments(network, [siblings[0] for siblings in sets], pictures)
        for siblings in sets:
            moment = moments.pop(0)
            rounded.update({name_of(conv): moment.quantize(*conv_parameters(conv)) for conv in siblings})
    return rounded
