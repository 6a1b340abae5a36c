"""Writes the demo model's graph without its weights: `python -m tests.support.demo_graph`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import edgeattn
from edgeattn.diagnostics.doctor.demo_model import GRAPH, WEIGHTS


def stored_kernels():
    """The place in the file and the values of each FP16 kernel, and of its second half, since exports split some."""
    content = WEIGHTS.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for entry in json.loads(content[8:start]).values():
        if entry.get("dtype") == "F16" and len(entry["shape"]) == 4:
            first, end = (start + offset for offset in entry["data_offsets"])
            kernel = np.frombuffer(content[first:end], "<f2").reshape(entry["shape"])
            half = len(kernel) // 2
            yield from ((first, kernel), (first, kernel[:half]), (first + kernel[:half].nbytes, kernel[half:]))


def strip(model):
    kernels = list(stored_kernels())
    for tensor in model.graph.initializer:
        wanted = numpy_helper.to_array(tensor)
        for offset, stored in ((at, each.astype(float)) for at, each in kernels if each.shape == wanted.shape):
            gains = (wanted * stored).sum((1, 2, 3), keepdims=True) / (stored * stored).sum((1, 2, 3), keepdims=True)
            if np.allclose(stored * gains, wanted, 1e-5, 1e-8):
                tensor.raw_data, tensor.doc_string = gains.astype("<f4").tobytes(), str(offset)
                break
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(strip(onnx.load(edgeattn.export_onnx(WEIGHTS, Path(folder, "m.onnx")).path)), GRAPH, "protobuf")
