"""ONNX Runtime is imported only where it is needed, and only if that is safe."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import cv2
import onnx
import pytest

from edgeattn import EdgeAttnError
from edgeattn.backends.ort import library, session
from tests.support.boards import cores, make_machine
from tests.support.tiny import picture, write_tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "present, online, off", [("0-11", "0-7", 4), ("0-5", "0-5", 0), ("0-7", "0,2-3,6", 4), ("0", "0", 0), ("", "", 0)]
)
def test_cores_that_are_off_are_counted(tmp_path, present, online, off):
    assert make_machine(tmp_path, cores(present, online)).cores_off == off


@pytest.mark.parametrize(
    "architecture, online, release, refused",
    [
        ("aarch64", "0-7", "1.18.1", False),
        ("aarch64", "0-7", "1.19.0", True),
        ("aarch64", "0-7", "1.26.0", True),
        ("aarch64", "0-7", "1.27.0", False),
        ("aarch64", "0-11", "1.23.2", False),
        ("x86_64", "0-7", "1.23.2", False),
    ],
)
def test_a_release_that_would_crash_is_not_imported(tmp_path, monkeypatch, architecture, online, release, refused):
    machine = make_machine(tmp_path, cores("0-11", online) | {"onnxruntime.py": f'__version__ = "{release}"'})
    monkeypatch.setattr(library, "Machine", lambda: machine)
    monkeypatch.setattr(library, "import_module", lambda name: name)
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    if refused:
        with pytest.raises(EdgeAttnError, match="has 4 off") as caught:
            session.open_session(b"")
        assert str(caught.value).rpartition("pip install ")[2][:-1] + ";" in (ROOT / "pyproject.toml").read_text()
    else:
        assert library.load_onnx_runtime() == "onnxruntime"


def test_no_thread_is_made_for_a_core_that_is_off(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "Machine", lambda: make_machine(tmp_path, cores("0-5", "0-2")))
    monkeypatch.setattr(session, "usable_cores", lambda: 3)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert session.open_session(write_tiny(tmp_path / "m.onnx")).get_session_options().intra_op_num_threads == 3


WHOLE_RUN = """
import sys
import pytest
from onnx.reference import ReferenceEvaluator
from tests.support.standin import Standin, tensorrt

tensorrt.open_session = lambda model, **options: ReferenceEvaluator(model)
Standin(pytest.MonkeyPatch())
from edgeattn.cli.main import main
try:
    main(sys.argv[1:])
finally:
    assert "onnxruntime" not in sys.modules
"""


@pytest.mark.slow
def test_a_whole_run_of_an_engine_does_not_import_it(tmp_path, standin):
    engine = standin.write_engine(tmp_path / "m.engine", onnx.load(write_tiny(tmp_path / "m.onnx")))
    cv2.imwrite(str(tmp_path / "a.png"), picture(red=(20, 20, 80, 80)))
    options = ["--source", tmp_path / "a.png", "--save", tmp_path / "out", "--json", tmp_path / "found.jsonl"]
    command = [sys.executable, "-c", WHOLE_RUN, "detect", "--engine", engine, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert '"red"' in (tmp_path / "found.jsonl").read_text()
