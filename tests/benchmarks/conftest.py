import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.files import Files
from tests.support.media import numbered, write_image, write_video
from tests.support.tiny import write_tiny


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Options for a run in which the tiny detector is every export of ours."""
    for number in range(3):
        write_image(tmp_path / "images" / f"{number}.jpg", numbered(number))
    weights = tmp_path / "weights" / "tiny.pt"
    weights.parent.mkdir()
    weights.write_bytes(b"weights")
    monkeypatch.delenv("EDGEATTN_TEST_DATA", raising=False)
    monkeypatch.setattr(
        Files, "ours", lambda _, batch=1, config=None: write_tiny(tmp_path / f"{batch}.onnx", batch=batch)
    )
    places = {"weights": weights, "images": tmp_path / "images", "video": write_video(tmp_path / "a.mp4", 6)}
    options = [f"--{name}={path}" for name, path in {**places, "work": tmp_path / "work"}.items()]
    return SimpleNamespace(**places, options=options)


@pytest.fixture
def imitation(tmp_path, monkeypatch):
    """Peer processes import the imitation as ultralytics and torch. Gives the folder that they import from."""
    folder = tmp_path / "peer"
    folder.mkdir()
    (folder / "ultralytics.py").write_text("from tests.benchmarks.imitation import YOLO")
    (folder / "torch.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (folder, Path(__file__).parents[2]))))
    monkeypatch.setenv("IMITATED_MODEL", str(write_tiny(folder / "tiny.onnx")))
    return folder
