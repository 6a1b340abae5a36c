"""The peers' side of the benchmarks. It runs in the peer's own Python, so it imports nothing of edgeattn.

`peer.py NAME OPTIONS` calls one of the functions below. `serve` then answers each line of input with a line of JSON.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import deque
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, TextIO

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO and NNCF then report nothing.
NMS = {"raw": None, "NMS-free": False}


def versions() -> dict:
    found = {}
    for name in (
        "ultralytics",
        "torch",
        "onnxruntime",
        "onnxruntime-gpu",
        "openvino",
        "nncf",
        "nvidia-modelopt",
        "sahi",
        "trackers",
    ):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    with suppress(ImportError, AttributeError):
        import tensorrt

        found["tensorrt"] = tensorrt.__version__
    return found


def export(weights: str, output: str, head: str, images: str | None = None, **options: object) -> None:
    from ultralytics import YOLO

    with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:  # It writes beside its weights.
        model = YOLO(shutil.copyfile(weights, Path(folder, Path(weights).name)))
        if images:  # It calibrates on a data set's validation images, and needs no labels.
            shutil.copytree(images, Path(folder, "images"), copy_function=shutil.copyfile)
            described = {"path": folder, "train": "images", "val": "images", "names": list(model.names.values())}
            options["data"] = str(Path(folder, "data.yaml"))
            Path(folder, "data.yaml").write_text(json.dumps(described))
        kind = "openvino" if output.endswith("_openvino_model") else Path(output).suffix[1:]
        Path(model.export(format=kind, nms=NMS[head], **options)).replace(output)


def detections(model: str, images: list[str], imgsz: int) -> list:
    """Rows for each image, at the threshold that AP is scored at."""
    from ultralytics import YOLO

    loaded = YOLO(model, task="detect")
    return [loaded.predict(path, conf=0.001, imgsz=imgsz, verbose=False)[0].boxes.data.tolist() for path in images]


def masks(model: str, frames: list[str], laps: int, **options: object) -> dict[str, float]:
    """CPU milliseconds from the model's outputs to polygons. The full-resolution masks are saved beside the frames."""
    import cv2
    import numpy as np
    import torch
    from ultralytics import YOLO

    (yolo := YOLO(model)).predict(frames[0], device="cpu", verbose=False, **options)
    predictor, modes = yolo.predictor, {"default masks": False, "retina_masks=True": True}
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    times = np.zeros((len(frames), len(modes), laps))
    with torch.inference_mode():
        for path, own in zip(frames, times, strict=True):
            outputs = predictor.inference(images := predictor.preprocess(frame := [cv2.imread(path)]))
            for predictor.args.retina_masks, each in zip(modes.values(), own, strict=True):
                for lap in range(laps):
                    fresh, start = [output.clone() for output in outputs], process_time()
                    found = predictor.postprocess(fresh, images, frame)[0].masks
                    assert found.xy
                    each[lap] = 1000 * (process_time() - start)
            np.savez_compressed(Path(path).with_suffix(".npz"), masks=found.data.numpy().astype(bool))
    return dict(zip(modes, np.median(times, axis=2).mean(axis=0).tolist(), strict=True))


def modelopt(model: str, output: str, images: list[str], imgsz: int, batch: int) -> None:
    """The step of Ultralytics' engine export that hands the graph to ModelOpt. It needs no GPU."""
    import cv2
    import numpy as np
    import onnx
    import torch
    from ultralytics.data.augment import LetterBox
    from ultralytics.utils.export.engine import modelopt_quantize_onnx

    fit = LetterBox((imgsz, imgsz))
    canvases = np.stack([fit(image=cv2.imread(path))[..., ::-1].transpose(2, 0, 1) for path in images])
    batches = [{"img": each} for each in torch.from_numpy(canvases).split(batch) if len(each) == batch]
    with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
        source = shutil.copyfile(model, Path(folder, "model.onnx"))
        quantized = onnx.load(path := modelopt_quantize_onnx(str(source), 8, batches, (batch, 3, imgsz, imgsz)))
        # ModelOpt drops the metadata, which Ultralytics keeps beside the engine.
        onnx.helper.set_model_props(quantized, {entry.key: entry.value for entry in onnx.load(model).metadata_props})
        onnx.save(quantized, path)
        Path(path).replace(output)


def sliced(model: str, images: list[str], imgsz: int, confs: list[float]) -> list[dict]:
    """SAHI's rows and seconds at each threshold, with its defaults and slices of the model's size."""
    import cv2
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    frames, passes = [cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB) for path in images], []
    for conf in confs:
        loaded = AutoDetectionModel.from_pretrained(
            "ultralytics", model_path=model, confidence_threshold=conf, device="cpu", image_size=imgsz, task="detect"
        )
        get_sliced_prediction(frames[0][:imgsz, :imgsz], loaded, imgsz, imgsz, verbose=0)
        start, cpu = perf_counter(), process_time()
        found = [get_sliced_prediction(each, loaded, imgsz, imgsz, verbose=0).object_prediction_list for each in frames]
        seconds = {"seconds": perf_counter() - start, "cpu": process_time() - cpu}
        rows = [[[*map(float, o.bbox.to_xyxy()), float(o.score.value), o.category.id] for o in each] for each in found]
        passes.append({**seconds, "rows": rows})
    return passes


def sequences() -> str:
    """The folder of the labelled sequences that motmetrics ships."""
    return str(metadata.distribution("motmetrics").locate_file("motmetrics/data"))


def hota(cases: list[str], conf: float, fps: float) -> list[list[float]]:
    """For each folder, the HOTA of our tracks, and of trackers' ByteTrack by default and starting tracks as we do."""
    import numpy as np
    import supervision as sv
    from trackers import ByteTrackTracker
    from trackers.eval import evaluate_mot_sequence

    eager = {"track_activation_threshold": conf, "high_conf_det_threshold": conf, "minimum_consecutive_frames": 1}
    scores = []
    for folder in map(Path, cases):
        for name, options in ("default", {}), ("eager", eager):
            tracker, rows = ByteTrackTracker(frame_rate=fps, **options), []
            for number, (seconds, boxes) in enumerate(json.loads((folder / "boxes.json").read_bytes()), 1):
                boxes = np.reshape(boxes, (-1, 5))
                found = tracker.update(sv.Detections(boxes[:, :4], confidence=boxes[:, 4]), timestamp=seconds)
                for (x1, y1, x2, y2), _, score, _, track, _ in found:
                    rows += [[number, track + 1, x1, y1, x2 - x1, y2 - y1, 1, -1, -1, -1]] * int(
                        track >= 0 and score > conf
                    )
            np.savetxt(folder / f"{name}.txt", rows, "%g", ",")
        results = [folder / f"{name}.txt" for name in ("ours", "default", "eager")]
        scores.append([100 * evaluate_mot_sequence(folder / "gt.txt", each, ["HOTA"]).HOTA.HOTA for each in results])
    return scores


class Predictor:
    """Timed passes of `predict` over an .npy file of frames, a folder or a video, with detections ending in numpy.

    With `instant`, the network runs in the first pass only, and later passes get its outputs back at no cost.
    """

    def __init__(self, model: str, source: str, count: int, head: str, instant: bool, **options: Any) -> None:
        import numpy as np
        from ultralytics import YOLO

        self.model, self.source, self.calls = YOLO(model, task="detect"), source, list[Any]()
        # An engine always gets the whole square, and so must the checkpoint that stands in for one.
        self.options = {**options, "verbose": False, **({"rect": False, "nms": NMS[head]} if instant else {})}
        self.outputs, self.queue = list[Any](), deque[Any]()
        if source.endswith(".npy"):
            frames, step = np.load(source), options["batch"]
            frames = [frames[index % len(frames)] for index in range(count)]
            self.calls = [frames[first : first + step] for first in range(0, count, step)]
        if instant:
            self._record()

    def _record(self) -> None:
        self()
        backend = self.model.predictor.model
        forward = backend.forward

        def recording(*args: object, **options: object) -> object:
            output = forward(*args, **options)[0]
            self.outputs.append(output.clone())
            return output

        backend.forward = recording
        self()
        backend.forward = lambda *_, **__: self.queue.popleft()

    def __call__(self) -> dict:
        import torch

        self.queue.extend(output.clone() for output in self.outputs)  # NMS writes to its input.
        if self.outputs and self.outputs[0].is_cuda:
            torch.cuda.synchronize()
        seconds, rows = [], []
        for source in self.calls or [self.source]:
            start = perf_counter()
            results = self.model.predict(source, stream=not self.calls, **self.options)
            rows += [result.boxes.data.cpu().numpy() for result in results]
            seconds.append(perf_counter() - start)
        if self.queue:
            raise RuntimeError("Ultralytics did not use the instant engine, so its time would count twice.")
        return {"seconds": seconds, "rows": [each.tolist() for each in rows]}


def serve(replies: TextIO) -> None:
    predictors = {}
    for line in sys.stdin:
        if line not in predictors:
            predictors[line] = Predictor(**json.loads(line))
        print(json.dumps(predictors[line]()), file=replies, flush=True)


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print stays out of the replies.
    if sys.argv[1] == "serve":
        serve(replies)
    else:
        function: Any = globals()[sys.argv[1]]
        print(json.dumps(function(**json.loads(sys.argv[2]))), file=replies, flush=True)
