"""A user's home folder, with small stand-ins for the files that the manual's commands name."""

import lzma
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

import edgeattn
from edgeattn.core.letterbox import to_input
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.graph.photos import sample_canvases
from edgeattn.media.writers.recorder import Recorder
from tests.support.networks import DEMO

ROOT = Path(__file__).parents[2]


def fill_workspace(home):
    for scripts in ("export", "calibration", "runtime", "models"):
        shutil.copytree(ROOT / scripts, home / scripts)
    shutil.copy(DEMO / "bccd.safetensors", home / "best.pt")  # Weights are read by their content, not their suffix.
    edgeattn.export_onnx(home / "best.pt", home / "model.onnx", imgsz=(256, 256))
    (home / "best.onnx").write_bytes(lzma.decompress((ROOT / "tests/support/ultralytics/raw.onnx.xz").read_bytes()))
    _write_stock_weights(home / "yolov10n.pt")
    _write_pictures(home)
    _write_fork(home / "my-fork")
    (home / "envs").mkdir()
    (home / "envs" / "yolo").symlink_to(sys.prefix)
    return home


def _write_stock_weights(path):
    import torch

    from edgeattn.models.load import load_model

    torch.manual_seed(0)
    torch.save(load_model(None, "yolov10n").model.state_dict(), path)


def _write_pictures(home):
    """The demo's four labelled images as photos/, as video.mp4, which also stands for a camera, and as data.yaml."""
    dataset = load_dataset(str(DEMO / "images"))
    for folder in ("photos", "images/train", "images/val", "labels/train", "labels/val"):
        (home / folder).mkdir(parents=True)
    video = Recorder(home / "video.mp4", (480, 640), 10)
    for number, sample in enumerate(dataset.samples):
        shutil.copy(sample.path, home / "photos" / f"{number}.jpg")
        video.add(cv2.imread(str(sample.path)), number / 10)
        low, high = np.split(sample.xyxy / (640, 480, 640, 480), 2, axis=1)
        rows = np.column_stack([sample.class_id, (low + high) / 2, high - low])
        for split in ("train", "val"):
            shutil.copy(sample.path, home / "images" / split / f"{number}.jpg")
            np.savetxt(home / "labels" / split / f"{number}.txt", rows, "%g")
    video.close()
    (home / "cameras.streams").write_text("video.mp4\n")
    (home / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(dataset.names)}\n")


def _write_fork(fork):
    shutil.copytree(ROOT / "tests/export/tiny_fork", fork)
    (weights := fork / "runs/detect/train/weights").mkdir(parents=True)
    np.save(fork / "runs/image.npy", to_input(sample_canvases(None, (64, 64))[:1], "float_nchw_rgb"))
    subprocess.run([sys.executable, "-B", "train.py"], cwd=fork, check=True, timeout=120)
    shutil.move(fork / "runs/best.pt", weights)
