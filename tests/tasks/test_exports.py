"""Ultralytics' exports of each task, run as they are and as edgeattn converts them."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from faster_coco_eval.core import mask as coco_masks

from edgeattn import Detector, export_onnx
from edgeattn.core.description.model_info import read_info
from edgeattn.engines.build import build_engine
from edgeattn.engines.target import find_target
from edgeattn.graph.foreign.adoption import adopt
from edgeattn.graph.parity import Reference, check_stored, run_model
from edgeattn.graph.photos import BUNDLED, sample_canvases
from edgeattn.graph.reading import read_network
from tests.support.builder import install_builder
from tests.support.exports import ultralytics_export
from tests.support.foreign import write_prefixed

EXPORTS = ("segment", "segment26", "pose", "pose26", "obb", "obb26")
FRAME = cv2.imread(str(BUNDLED / "coffee.jpg"))
FIELDS = {"segment": "mask", "pose": "keypoints", "obb": "corners"}


def found_by(path, device="onnxruntime"):
    with Detector(path, device=device, conf=0.3, max_det=20) as detector:
        return detector(FRAME)


def assert_same(found, expected, name, pixels=0.05):
    field = next(field for task, field in FIELDS.items() if name.startswith(task))
    assert [one for one in FIELDS.values() if getattr(found, one) is not None] == [field]
    assert len(expected) > 2 and found.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=pixels)
    if field == "mask":
        assert (found.mask != expected.mask).sum() < 0.01 * expected.mask.sum()
    else:
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), atol=pixels)


@pytest.mark.parametrize("name", [*EXPORTS, "obb-nms"])
def test_every_layout_gives_what_the_export_gives(tmp_path, name):
    expected = found_by(path := ultralytics_export(name, tmp_path))
    network = read_network(path)
    head = network.info.head
    assert not head.own_decoding and head.nms != ("26" in name) and head.direct == (name in ("pose26", "obb26"))
    for form in network, network.taking_bytes().with_max_det(20), network.taking_bytes().cut():
        form.save(tmp_path / "saved.onnx")
        read_network(tmp_path / "saved.onnx").save(tmp_path / "again.onnx")
        assert_same(found_by(tmp_path / "again.onnx"), expected, name)


@pytest.mark.parametrize("name", ["segment26", "pose", "obb26"])
def test_export_compares_the_shapes_with_the_files_own(tmp_path, name):
    path = ultralytics_export(name, tmp_path)
    assert_same(found_by(export_onnx(path, tmp_path / "m.onnx", precision="fp32").path), found_by(path), name)


@pytest.mark.parametrize("name", ["segment", "pose26", "obb", "obb26"])
def test_a_head_that_is_not_recognised_keeps_its_own_decoding(tmp_path, monkeypatch, name):
    monkeypatch.setattr("edgeattn.graph.foreign.adoption.recognise", lambda *_: None)
    network = read_network(path := ultralytics_export(name, tmp_path))
    network.taking_bytes().save(tmp_path / "m.onnx")
    assert_same(found_by(tmp_path / "m.onnx"), found_by(path), name)


def test_a_fork_that_decodes_keypoints_its_own_way_is_not_taken_for_the_stock_head(tmp_path):
    proto = onnx.load(ultralytics_export("pose", tmp_path))
    scale = np.r_[np.ones(7), np.tile([1.01, 1, 1], 4)].astype(np.float32)[:, None]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(scale, "scale"))
    proto.graph.node[-1].output[0] = "stock"
    proto.graph.node.append(onnx.helper.make_node("Mul", ["stock", "scale"], ["output0"]))
    assert adopt(proto, "m").info.head.own_decoding


@pytest.mark.parametrize("name", ["segment", "pose26", "obb26"])
def test_engines_run_whether_built_here_or_by_ultralytics(standin, tmp_path, name):
    expected = found_by(path := ultralytics_export(name, tmp_path))
    install_builder(standin, "11.2.1")
    assert build_engine(read_network(path).taking_bytes(), tmp_path / "m.engine", find_target()).check.passed
    proto, info = onnx.load(path), read_info(path)
    keys = {"task": info.head.task, "imgsz": info.size_hw, "names": info.names, "batch": 1, "end2end": "26" in name}
    theirs = write_prefixed(tmp_path / "theirs.engine", {**keys, "kpt_shape": info.head.extra}, proto)
    assert (read_info(theirs).head.task, read_info(theirs).outputs) == (info.head.task, info.outputs)
    for engine in tmp_path / "m.engine", theirs:
        assert_same(found_by(engine, "cuda"), expected, name, pixels=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTS)
def test_the_check_fails_when_only_the_extra_columns_or_the_prototypes_are_wrong(tmp_path, name):
    network = read_network(ultralytics_export(name, tmp_path)).taking_bytes().with_info(precision="fp16", batch=1)
    canvases = sample_canvases(None, network.info.size_hw)[:2]
    check_stored(network, canvases)
    reference, aspect = Reference(network, canvases), {"s": "mask", "p": "keypoint", "o": "angle"}[name[0]]
    for form in network, replace(network.cut(), short_cuts=False):
        outputs = run_model(form.complete(), form.info, canvases)
        assert reference.judge(outputs, form.info).passed
        for prototypes in form.info.outputs[1:]:
            for fault in 0, np.nan:
                damaged = {**outputs, prototypes: outputs[prototypes].copy()}
                damaged[prototypes][1, :, -1] = fault
                assert str(reference.judge(damaged, form.info)).startswith("the masks' prototypes are off")
        rows = outputs["output0"] if form is network else outputs["output0"].transpose(0, 2, 1)
        rows[..., -form.info.head.width] += 8 if aspect == "keypoint" else 0.3
        assert f"{aspect} is off" in str(reference.judge(outputs, form.info))


@pytest.mark.parametrize("name", ["segment", "pose", "obb26"])
def test_the_command_writes_shapes_in_every_format(cli, tmp_path, name):
    expected, size = found_by(path := ultralytics_export(name, tmp_path)), FRAME.shape[1::-1]
    outputs = [x for kind in ("json", "coco", "txt", "save") for x in (f"--{kind}", tmp_path / kind)]
    wanted = "--conf", 0.3, "--max-det", 20, "--device", "onnxruntime"
    assert cli("detect", "--engine", path, "--source", BUNDLED / "coffee.jpg", *wanted, *outputs).code == 0
    assert json.loads((tmp_path / "json").read_text())["detections"] == json.loads(expected.to_json())
    assert cv2.imread(str(tmp_path / "save" / "coffee.jpg")).shape == FRAME.shape
    entries = json.loads((tmp_path / "coco").read_text())
    labels = [np.array(line.split(), float) for line in (tmp_path / "txt" / "coffee.txt").read_text().splitlines()]
    if name == "segment":
        assert np.array_equal([coco_masks.decode(entry["segmentation"]) for entry in entries], expected.mask)
        for label, parts in zip(labels, filter(None, expected.polygons), strict=True):
            assert {*map(tuple, (label[1:].reshape(-1, 2) * size).round())} == {*map(tuple, np.vstack(parts))}
    elif name == "pose":
        np.testing.assert_allclose([x["keypoints"] for x in entries], expected.keypoints.reshape(-1, 12), atol=0.01)
        np.testing.assert_allclose(
            np.array(labels)[:, 5:].reshape(-1, 4, 3) * (*size, 1), expected.keypoints, atol=0.01
        )
    else:
        np.testing.assert_allclose([x["segmentation"] for x in entries], expected.corners.reshape(-1, 1, 8), atol=0.01)
        np.testing.assert_allclose(np.array(labels)[:, 1:].reshape(-1, 4, 2) * size, expected.corners, atol=0.01)
