"""Small networks and pictures for the tests of export, calibration and deployment."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import edgeattn
from edgeattn.backends.ort.session import open_session
from edgeattn.graph.editing import to_bytes
from edgeattn.graph.reading import read_network

DEMO = Path(edgeattn.__file__).parent / "assets" / "demo"
STORED = Path(__file__).with_name("stored")
CHECKPOINTS = ("yolov10n", "bccd-yolov10n-psa_ema", "bccd-yolov10n-ema", "bccd-yolov10n-cbam")


@cache
def tiny_network(attention=None, size_hw=(64, 64), **options):
    from edgeattn.export.to_onnx import export_onnx
    from tests.models.tiny import tiny_model

    return export_onnx(tiny_model(attention), size_hw, **options).network


def stored_network():
    """A network that needs no PyTorch."""
    return read_network(STORED / "format1.onnx")


def canvases(count=2, size_hw=(64, 64), seed=0):
    """Smooth random pictures."""
    random = np.random.default_rng(seed)
    smooth = np.stack([cv2.resize(random.uniform(0, 255, (6, 6, 3)), size_hw[::-1]) for _ in range(count)])
    return (smooth + random.normal(0, 25, smooth.shape)).clip(0, 255).astype(np.uint8)


def write_pictures(folder, count=8, size_hw=(64, 64), seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index, canvas in enumerate(canvases(count, size_hw, seed)):
        cv2.imwrite(str(folder / f"{index:03}.png"), canvas)
    return folder


def run(model, images):
    return open_session(to_bytes(model), threads=1).run(None, {"images": images})


def in_half(model, images):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(ir.to_proto(model)).run(None, {"images": images})[0]


def op_types(model):
    return [node.op_type for node in model.graph]
