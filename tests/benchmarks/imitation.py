"""As much of `ultralytics` as benchmarks/peer.py calls, around the tiny detector."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from edgeattn import Detector
from edgeattn.media.sources.resolve import read_frames
from tests.support.foreign import foreign_model, ultralytics, write_prefixed


class Tensor(np.ndarray):
    is_cuda = False
    clone = cpu = np.ndarray.copy

    def numpy(self):
        return np.asarray(self)


class Backend:
    def __init__(self):
        self.detector = Detector(os.environ["IMITATED_MODEL"], device="cpu")

    def forward(self, frames):
        shift = float(os.environ.get("IMITATED_SHIFT", 0))
        rows = np.zeros((len(frames), 3, 6))
        for own, found in zip(rows, self.detector(frames), strict=True):
            own[: len(found)] = np.column_stack((found.xyxy + shift, found.confidence, found.class_id))
        return [rows.view(Tensor), {}]


class YOLO:
    def __init__(self, path, task=None):
        self.path, self.predictor = Path(path), SimpleNamespace(model=Backend())
        self.names = {0: "blue"}

    def export(self, format, nms, imgsz, batch, **options):
        keys = ultralytics(end2end=nms is False) | {"batch": batch}
        model = foreign_model(keys, "rows" if nms is False else "anchors_nms", batch=batch)
        path = self.path.with_suffix(f".{format}")
        write_prefixed(path, keys, model) if format == "engine" else onnx.save(model, path)
        return str(path)

    def predict(self, source, batch=1, **options):
        frames, results = [frame.bgr for frame in read_frames(source)], []
        for start in range(0, len(frames), batch):
            output = self.predictor.model.forward(frames[start : start + batch])
            for rows in output[0] if isinstance(output, list) else output:
                results.append(SimpleNamespace(boxes=SimpleNamespace(data=rows[rows[:, 4] > 0])))
        return results
