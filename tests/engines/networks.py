"""One small network in each precision, made once."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import edgeattn
from edgeattn.graph.reading import read_network
from tests.support.networks import STORED, canvases, stored_network

ONNX = STORED / "format1.onnx"


@cache
def network_in(precision):
    if precision != "int8":
        return stored_network().with_info(precision=precision)
    with TemporaryDirectory() as folder:
        return read_network(edgeattn.calibrate(ONNX, Path(folder, "int8.onnx"), images=canvases(8)).path)
