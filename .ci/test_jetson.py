"""The installed package's commands on the board that `.ci/jetson` emulates."""

import json
import os
import subprocess
from pathlib import Path

import cv2
import pytest

import edgeattn
from tests.support.networks import DEMO, STORED
from tests.support.tiny import picture, write_tiny

HOME = Path(__file__).parents[1] / ".venv-jetson"
UNSAFE = HOME / "unsafe"
BUILD = """
import sys, pytest, edgeattn
from tests.support.builder import install_builder
from tests.support.standin import Standin

install_builder(Standin(pytest.MonkeyPatch()), "10.3.0")
assert edgeattn.build_engine(sys.argv[1], "m.engine", quick=True).check.passed
"""


@pytest.fixture
def jetson(tmp_path):
    write_tiny(tmp_path / "m.onnx")
    cv2.imwrite(str(tmp_path / "a.png"), picture(red=(20, 20, 80, 80)))

    def run(*args, path="", python=("-m", "edgeattn")):
        env = os.environ | {"PYTHONPATH": str(path), "EDGEATTN_CACHE": str(tmp_path / "cache")}
        command = [HOME / "bin/python", *python, *args]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)

    return run


def test_an_onnx_runtime_that_aborts_here_gives_an_error_and_its_remedy(jetson):
    assert jetson(python=("-c", "import onnxruntime"), path=UNSAFE).returncode == -6
    for args in ["doctor"], ["detect", "--engine", "m.onnx", "--source", "a.png"]:
        done = jetson(*args, path=UNSAFE)
        assert done.returncode == 1 and 'pip install "onnxruntime==1.18.1"' in done.stdout + done.stderr


def test_doctor_finds_only_what_the_emulator_lacks(jetson, tmp_path):
    jetson("doctor", "--json", "report.json")
    findings = {each["topic"]: each for each in json.loads((tmp_path / "report.json").read_text())["findings"]}
    problems = {topic for topic, each in findings.items() if each["status"] == "problem"}
    assert problems == {"GStreamer", "Driver", "TensorRT"}
    assert "4 CPU cores off" in findings["Power mode"]["text"] and "right answer" in findings["CPU test"]["text"]


def test_calibrate(jetson, tmp_path):
    edgeattn.export_onnx(DEMO / "bccd.safetensors", tmp_path / "small.onnx", imgsz=96)
    (tmp_path / "crops").mkdir()
    for path in sorted(DEMO.glob("calibration/*.jpg"))[:4]:  # cropped, so that cells keep their size
        cv2.imwrite(str(tmp_path / "crops" / path.name), cv2.imread(str(path))[120:360, 200:440])
    done = jetson("calibrate", "--onnx", "small.onnx", "--images", "crops", "-o", "int8.onnx")
    assert done.returncode == 0, done.stderr
    with edgeattn.Detector(tmp_path / "int8.onnx", device="cpu") as detector:
        assert detector.info.precision == "int8" and len(detector(cv2.imread(str(tmp_path / "crops" / path.name))))


def test_an_engine_is_built_and_checked_on_the_stand_in_gpu(jetson, tmp_path):
    (tmp_path / "tests").symlink_to(HOME.with_name("tests"))
    done = jetson(STORED / "format1.onnx", python=("-c", BUILD))
    assert done.returncode == 0 and (tmp_path / "m.engine").exists(), done.stderr


def test_detect(jetson, tmp_path):
    done = jetson("detect", "--engine", "m.onnx", "--source", "a.png", "--json", "found.jsonl", "--save", "out")
    assert done.returncode == 0 and "affinity" not in done.stderr, done.stderr
    assert json.loads((tmp_path / "found.jsonl").read_text())["detections"][0]["name"] == "red"
