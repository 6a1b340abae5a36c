"""Seconds per training epoch, edgeattn beside Ultralytics, on the same images, network, size and batch.

    python benchmarks/training.py --data BCCD/ --peer-python /path/to/python-with-ultralytics

Both train stock YOLOv10n from random weights, since unpatched Ultralytics cannot build PSA_EMA. An epoch runs from
one epoch's end to the next's, so it holds validation and saving; the first, which warms caches, is left out.
Ultralytics gets the images in memory and draws no plots, which are its quickest settings.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

PEER = """
import json, sys, time
import torch
from ultralytics import YOLO

options, ends = json.loads(sys.argv[1]), []
model = YOLO("yolov10n.yaml")
model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(int(sys.argv[3])))
model.add_callback("on_fit_epoch_end", lambda trainer: ends.append(time.perf_counter()))
model.train(**options, cache="ram", plots=False, close_mosaic=options["epochs"] // 3, pretrained=False)
open(sys.argv[2], "w").write(json.dumps(ends[: options["epochs"]]))
"""


def write_yolo_copy(data: str, folder: Path) -> Path:
    from edgeattn.evaluation.datasets import load_dataset
    from edgeattn.evaluation.labels import share_names
    from edgeattn.media.sources.images import image_size

    datasets = share_names([load_dataset(data, split) for split in ("train", "val")])
    for split, dataset in zip(("train", "val"), datasets, strict=True):
        (folder / split).mkdir()
        for index, sample in enumerate(dataset.samples):
            shutil.copy(sample.path, folder / split / f"{index}{sample.path.suffix}")
            boxes = sample.xyxy / (image_size(sample.path)[::-1] * 2)
            lines = [
                f"{class_id} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
                for class_id, (x1, y1, x2, y2) in zip(sample.class_id, boxes, strict=True)
            ]
            (folder / split / f"{index}.txt").write_text("".join(lines))
    file = folder / "data.yaml"
    file.write_text(json.dumps({"path": str(folder), "train": "train", "val": "val", "names": datasets[0].names}))
    return file


def time_peer(python: str, data: Path, threads: int, **options: object) -> list[float]:
    result = data.with_name("peer.json")
    options |= {"data": str(data), "project": str(data.with_name("peer"))}
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    command = [python, "-c", PEER, json.dumps(options), str(result), str(threads)]
    subprocess.run(command, check=True, env=environment, cwd=data.parent, stdout=sys.stderr)
    return json.loads(result.read_text())


def time_ours(data: Path, device: str, **options: object) -> list[float]:
    from edgeattn.core.progress import Progress, listening
    from edgeattn.training.trainer import train

    ends: list[float] = []
    options |= {"data": str(data), "model": "yolov10"}

    def note(said: Progress) -> None:
        if said.done is None and said.text.startswith("epoch"):
            ends.append(time.perf_counter())

    with listening(note):
        train(options, data.with_name("ours"), device=device)
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="labels with train and val splits")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has ultralytics")
    parser.add_argument("--device", default="cpu")
    for name, default in ("epochs", 3), ("imgsz", 320), ("batch", 8):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    if options["epochs"] < 2:
        parser.error("--epochs must be 2 or more, since the first is not timed")

    import torch

    with tempfile.TemporaryDirectory() as folder:
        data = write_yolo_copy(options.pop("data"), Path(folder))
        peer = time_peer(options.pop("peer_python"), data, torch.get_num_threads(), **options)
        ours = time_ours(data, **options)
    theirs, own = (statistics.median(b - a for a, b in pairwise(ends)) for ends in (peer, ours))
    print(f"Ultralytics {theirs:.1f} s an epoch, edgeattn {own:.1f} s: {theirs / own:.2f}x as fast")


if __name__ == "__main__":
    main()
