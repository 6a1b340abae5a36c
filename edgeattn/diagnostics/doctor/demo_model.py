"""The demo model as an ONNX file, made without PyTorch and without bundling its weights a second time."""

from pathlib import Path

import numpy as np
import onnx

DEMO = Path(__file__).parents[2] / "assets" / "demo"
GRAPH, WEIGHTS = DEMO / "bccd.graph", DEMO / "bccd.safetensors"


def write_demo_model(path: Path) -> None:
    """A kernel in `GRAPH` holds only BatchNorm's gain for each channel; its doc string is its place in `WEIGHTS`."""
    model, weights = onnx.load_from_string(GRAPH.read_bytes()), WEIGHTS.read_bytes()
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            gains = np.frombuffer(tensor.raw_data, "<f4")[:, None]
            kernel = np.frombuffer(weights, "<f2", int(np.prod(tensor.dims)), int(tensor.doc_string))
            tensor.raw_data, tensor.doc_string = (kernel.reshape(len(gains), -1) * gains).tobytes(), ""
    path.write_bytes(model.SerializeToString())
