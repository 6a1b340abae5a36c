"""The public functions, as a Python caller uses them."""

import inspect
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import edgeattn
from edgeattn import EdgeAttnError
from edgeattn.media.sources.images import list_images, read_image
from tests.support.builder import install_builder
from tests.support.networks import DEMO, STORED

FUNCTIONS = {
    "export": "export_onnx",
    "build": "build_engine",
    "eval": "evaluate",
    "calibrate": "calibrate",
    "deploy": "deploy",
}
ONLY_ABOUT_PRINTING = {"all_layers"}


@pytest.fixture(scope="module")
def torch():
    """Imported before the stand-in takes the place of CUDA's bindings."""
    return pytest.importorskip("torch")


@pytest.mark.parametrize("command, name", FUNCTIONS.items())
def test_each_option_is_a_documented_keyword_with_the_same_default(command, name):
    function = getattr(edgeattn, name)
    keywords = inspect.signature(function).parameters
    options = inspect.signature(import_module(f"edgeattn.cli.{command}").command).parameters
    assert options.keys() - ONLY_ABOUT_PRINTING == keywords.keys() - {"progress"}
    optional = [key for key, keyword in keywords.items() if keyword.kind is keyword.KEYWORD_ONLY and key in options]
    assert [options[key].default for key in optional] == [keywords[key].default for key in optional]
    assert f">>> {name}(" in function.__doc__.replace("edgeattn.", ">>> ")
    documented = "".join(
        getattr(edgeattn, other).__doc__ for other in (FUNCTIONS.values() if name == "deploy" else [name])
    )
    assert not [key for key in keywords if f"{key}: " not in documented]


@pytest.mark.slow
def test_the_pipeline_takes_arrays_returns_its_figures_and_prints_nothing(torch, standin, tmp_path, capfd):
    install_builder(standin, "10.3.0")
    frames, reports = [read_image(path) for path in list_images(DEMO / "calibration")[:9]], []

    def one_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    onnx = edgeattn.export_onnx(DEMO / "bccd.safetensors", str(tmp_path / "m.onnx"), images=frames[0])
    assert onnx.images == 1 and onnx.box_error < 0.1 and onnx.info.names == ("Platelets", "RBC", "WBC")
    int8 = edgeattn.calibrate(onnx.path, tmp_path / "int8.onnx", images=one_buffer(), progress=reports.append)
    assert (int8.images, int8.from_cache) == (7, False) and int8.agreement.kept > 0.8
    assert edgeattn.Progress("Measuring ranges", 7, 7) in reports
    assert edgeattn.calibrate(onnx.path, int8.path, images=np.stack(frames)).from_cache
    engine = edgeattn.build_engine(onnx.path, tmp_path / "m.engine")
    assert engine.precision == "fp16" and edgeattn.evaluate(engine.path, DEMO / "images").ap50 > 0.7
    assert capfd.readouterr() == ("", "")


def test_an_error_tells_a_python_caller_the_keyword_and_the_command_does_not(cli, tmp_path):
    onnx, output = STORED / "format1.onnx", tmp_path / "m.onnx"
    with pytest.raises(EdgeAttnError, match=r"(?s)Give --images.*In calibrate\(\), --images is images="):
        edgeattn.calibrate(onnx, output)
    assert "images=" not in cli("calibrate", "--onnx", onnx, "-o", output).text
    with pytest.raises(EdgeAttnError, match=r"no method 'best'. Choose from: gradient"):
        edgeattn.calibrate(onnx, output, method="best")
    assert not output.exists()


def test_an_endless_iterable_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeattn.calibration.pictures.MOST_COPIED", 1 << 20)
    with pytest.raises(EdgeAttnError, match="about a hundred of them"):
        camera = iter(lambda: [np.zeros((64, 64, 3), np.uint8)], None)
        edgeattn.calibrate(STORED / "format1.onnx", tmp_path / "m.onnx", images=(frame for (frame,) in camera))


def test_a_missing_library_names_its_extra(tmp_path):
    script = "import sys, edgeattn; sys.modules['torch'] = None; edgeattn.export_onnx('best.pt', 'm.onnx')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install ".[export]"' in done.stderr.splitlines()[-1]
