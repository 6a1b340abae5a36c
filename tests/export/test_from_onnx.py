"""`export` and `deploy` on another tool's ONNX file."""

import numpy as np
import onnx
import pytest

import edgeattn
from edgeattn import Detector, EdgeAttnError
from edgeattn.graph import rewrites
from tests.support.exports import yolov5
from tests.support.networks import STORED, canvases


@pytest.fixture
def theirs(tmp_path):
    onnx.save(yolov5(), path := tmp_path / "theirs.onnx")
    return path


@pytest.mark.parametrize("exponential", [False, True], ids=["recognised", "own decoding"])
def test_it_gains_the_byte_input_and_finds_the_same(tmp_path, exponential):
    onnx.save(yolov5(exponential=exponential), theirs := tmp_path / "theirs.onnx")
    ours = edgeattn.export_onnx(theirs, tmp_path / "m.onnx", names=["x", "y"])
    assert (ours.info.input_layout, ours.info.names) == ("uint8_nhwc_bgr", ("x", "y"))
    frame = canvases(1, ours.info.size_hw)[0]
    with Detector(theirs, max_det=5, device="cpu") as before, Detector(ours.path, max_det=5, device="cpu") as after:
        assert len(before(frame)) == 5
        np.testing.assert_allclose(after(frame).xyxy, before(frame).xyxy, atol=0.1)


def test_a_wrong_rewrite_is_refused(theirs, tmp_path, monkeypatch):
    parameters = rewrites.conv_parameters
    monkeypatch.setattr(rewrites, "conv_parameters", lambda conv: (parameters(conv)[0] * 1.2, parameters(conv)[1]))
    with pytest.raises(EdgeAttnError, match="differs from the file's own output"):
        edgeattn.export_onnx(theirs, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    "options, remedy", [({"scale": "s"}, "Leave out --scale"), ({"input": "float"}, "export its checkpoint again")]
)
def test_options_for_a_checkpoint_are_refused(tmp_path, options, remedy):
    with pytest.raises(EdgeAttnError, match=remedy):
        edgeattn.export_onnx(STORED / "format1.onnx", tmp_path / "m.onnx", **options)


def test_deploy_takes_it_and_never_replaces_it(theirs, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeattn.deployment.measure._SECONDS", 0)
    deployed = edgeattn.deploy(theirs, tmp_path / "out", device="cpu")
    assert [variant.precision for variant in deployed.variants] == ["fp32", "fp16"]
    assert "own output" in (deployed.path / "report.html").read_text()
    with pytest.raises(EdgeAttnError, match="also an input"):
        edgeattn.deploy(deployed.onnx, deployed.path, device="cpu")
