"""A batched network cut down to one image, since the backward pass needs some hundred megabytes for each."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn.graph.answers import Answerer
from edgeattn.graph.editing import Editor, array, copy, dims, operand, tidy
from edgeattn.graph.network import Network
from edgeattn.graph.photos import sample_canvases


def unbatched(network: Network) -> Network:
    """The same names and weights at batch 1; or `network` itself, if a layer moves the batch off the first axis."""
    if (batch := network.info.batch) == 1:
        return network
    trunk = copy(network.trunk)
    edit, images = Editor(trunk, "/unbatched"), trunk.graph.inputs[0]
    images.shape = ir.Shape((1, *dims(images)[1:]))
    for node in trunk.graph:
        if node.op_type in ("Reshape", "Expand") and operand(node, 1).const_value is not None:
            first, *rest = array(operand(node, 1))
            node.replace_input_with(1, edit.const(np.array([first if first % batch else first // batch, *rest])))
    with suppress(onnx.shape_inference.InferenceError):
        single = replace(network, trunk=tidy(trunk)).with_info(batch=1)
        sizes = {value.name: np.prod(dims(value)) for node in network.trunk.graph for value in node.outputs}
        if all(batch * np.prod(dims(x)) == sizes[x.name] for node in single.trunk.graph for x in node.outputs):
            photos = sample_canvases(None, network.info.size_hw)
            pairs = zip(Answerer(network)(photos), Answerer(single)(photos), strict=True)
            if all(np.allclose(one.logits, other.logits, atol=0.01) for one, other in pairs):
                return single
    return network
