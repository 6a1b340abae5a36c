"""What masks cost, beside Ultralytics: from a model's outputs to polygons, and a crowded 4K frame's way to JSON.

    python -m benchmarks.masks --peer-python PYTHON

Times are CPU time on one thread. The exit status is 1 if the masks differ or a target is missed.
"""

import json
import sys
from pathlib import Path
from statistics import median
from time import process_time

import cv2
import numpy as np

import edgeattn
from benchmarks.common import EDGEATTN, given, machine, make_parser, measure, once, run_script, save, table
from benchmarks.files import Files
from edgeattn.media.sources.images import read_image

FRAMES, OBJECTS, CONF, LAPS = 8, 20, 0.05, 5
LEAST_IOU, LEAST_SPEED_UP, MOST_MEBIBYTES = 0.97, 5, 500


def crowded_frames(detector: edgeattn.Detector, images: Path, folder: Path) -> list[Path]:
    """The first photos, stretched to 1080p, in which the model finds enough objects."""
    paths: list[Path] = []
    for photo in sorted(images.glob("*.jpg")):
        if len(detector(frame := cv2.resize(read_image(photo), (1920, 1080)))) == OBJECTS:
            cv2.imwrite(str(path := folder / f"frame{len(paths)}.png"), frame)
            paths.append(path)
        if len(paths) == FRAMES:
            break
    return paths


def milliseconds(detector: edgeattn.Detector, frame: np.ndarray) -> float:
    task, times = detector.task, []
    with detector.runner.lane() as lane:
        placement = lane.put(0, frame)
        outputs = {name: output[0] for name, output in lane.run().items()}
        for _ in range(LAPS):
            start = process_time()
            assert task.to_source(task.decode(outputs, detector.wanted).rows, placement, outputs).polygons
            times.append(1000 * (process_time() - start))
    return median(times)


def mask_ious(found: edgeattn.Detections, theirs: Path) -> list[float]:
    """Ultralytics leaves out a detection whose mask is empty."""
    assert found.mask is not None
    masks = found.mask[found.mask.any(axis=(1, 2))]
    return [(a & b).sum() / (a | b).sum() for a, b in zip(masks, np.load(theirs)["masks"], strict=True)]


def main() -> int:
    parser = make_parser(__doc__, "masks", "segment_weights", "images")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with ultralytics")
    args = parser.parse_args()
    files = Files(weights := given(args, "segment_weights"), args.work, 640, args.peer_python)
    options = {"weights": weights, "head": "raw", "imgsz": 640}
    theirs = once(args.work / f"{weights.stem}.onnx", lambda path: files.peer("export", output=path, **options))
    ours = edgeattn.export_onnx(theirs, args.work / "ours.onnx").path
    cv2.setNumThreads(1)
    with edgeattn.Detector(ours, CONF, "onnxruntime", max_det=OBJECTS) as detector:
        paths = crowded_frames(detector, given(args, "images"), args.work)
        peer = json.loads(files.peer("masks", model=theirs, frames=paths, laps=LAPS, conf=CONF, max_det=OBJECTS).output)
        own = np.mean([milliseconds(detector, read_image(path)) for path in paths])
        iou = np.mean([x for path in paths for x in mask_ious(detector(read_image(path)), path.with_suffix(".npz"))])
    cv2.imwrite(str(large := args.work / "4k.png"), cv2.resize(read_image(paths[0]), (3840, 2160)))
    command = "detect", "--engine", ours, "--source", large, "--conf", 0.0001, "--device", "onnxruntime"
    memory = measure(*EDGEATTN, *command, "--json", log := args.work / "4k.jsonl").mebibytes
    rows = [[f"edgeattn, {len(paths)} frames of 1080p with {OBJECTS} objects", f"{own:.1f} ms"]]
    rows += [[f"Ultralytics, {mode}", f"{ms:.1f} ms, {ms / own:.1f} times ours"] for mode, ms in peer.items()]
    rows += [["Mean IoU with its full-resolution masks", f"{iou:.4f}"]]
    rows += [[f"Peak memory, {len(json.loads(log.read_text())['detections'])} masks at 4K", f"{memory:.0f} MiB"]]
    print(save(f"{table(['Measure', 'Result'], rows)}\n\n{machine(files.peer_versions)}", args.output))
    return int(iou < LEAST_IOU or min(peer.values()) / own < LEAST_SPEED_UP or memory > MOST_MEBIBYTES)


if __name__ == "__main__":
    run_script(main)
