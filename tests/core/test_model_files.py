import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import Detector, EdgeAttnError
from edgeattn.core.description.layouts import Tensor, describe_foreign
from edgeattn.core.description.metadata import KEY, ModelInfo
from edgeattn.core.description.model_info import read_info
from edgeattn.graph.editing import Editor, from_foreign, set_outputs, to_bytes
from tests.support.foreign import THU_MIG, foreign_model, ultralytics
from tests.support.standin import make_plan
from tests.support.tiny import NAMES, picture, tiny_model

IMAGE = Tensor("images", "float32", (1, 3, 640, 640))
COCO = {"task": "detect", "names": [f"c{index}" for index in range(80)]}


def output(*shape, name="output0"):
    return Tensor(name, "float32", shape)


@pytest.mark.parametrize(
    "keys, layout, options",
    [
        (THU_MIG, "rows", {}),
        (ultralytics(end2end=True, quantize=16), "rows", {"half": True}),
        (ultralytics(nms=True), "rows", {"dynamic": True}),
        (ultralytics(), "anchors_nms", {"batch": 2}),
        (ultralytics(dynamic=True), "anchors_nms", {"dynamic": True}),
    ],
)
def test_ultralytics_onnx_files_run(tmp_path, keys, layout, options):
    onnx.save(foreign_model(keys, layout, **options), tmp_path / "u.onnx")
    with Detector(tmp_path / "u.onnx") as detector:
        found, info = detector(picture(red=(10, 20, 60, 80))), detector.info
    np.testing.assert_allclose(found.xyxy, [(10, 20, 60, 80)], atol=0.1)
    assert (found.class_id.tolist(), info.names, info.license) == ([2], NAMES, "AGPL-3.0")
    assert info.precision == ("fp16" if "half" in options else "fp32")


@pytest.mark.parametrize(
    "keys, shape, layout, classes",
    [
        ({}, (1, 300, 6), "rows", 1000),
        ({}, (1, 84, 8400), "anchors_nms", 80),
        ({}, (1, 25200, 85), "objectness", 80),
        ({"names": {"1": "b", "0": "a"}}, (1, 6, 8400), "anchors_nms", 2),
        ({**COCO, "end2end": True}, (1, 1000, 6), "rows", 80),
    ],
)
def test_layouts_are_told_apart(keys, shape, layout, classes):
    info = describe_foreign("m", keys, [IMAGE], [output(*shape)])
    assert (info.output_layout, len(info.names)) == (layout, classes)


@pytest.mark.parametrize(
    "keys, image, outputs, says",
    [
        ({**COCO, "task": "segment"}, IMAGE, [output(1, 116, 8400)], "gives no prototypes"),
        ({**COCO, "task": "pose"}, IMAGE, [output(1, 135, 8400)], "pose head cannot have"),
        ({**COCO, "task": "classify"}, IMAGE, [output(1, 80)], "is a classifier"),
        ({**COCO, "head": "RTDETRDecoder"}, IMAGE, [output(1, 300, 6)], "RT-DETR"),
        ({}, IMAGE, [output(1, 8400, 6)], "neither final rows"),
        ({}, IMAGE, [output(1, None, 6)], "neither final rows"),
        ({}, IMAGE, [output(1, 8400, 85)], "neither final rows"),
        ({}, IMAGE, [output(1, 25200, 6)], "neither final rows"),
        ({}, IMAGE, [output(1, 1000)], "neither final rows"),
        (COCO, IMAGE, [output(1, 85, 8400)], r"4 \+ 80"),
        ({}, IMAGE, [output(1, 100, 4, name="boxes"), output(1, 100, name="scores")], "2 outputs"),
        ({}, Tensor("images", "uint8", (1, 640, 640, 3)), [output(1, 300, 6)], "no edgeattn metadata"),
        ({}, Tensor("images", "float32", (1, 3, None, None)), [output(1, 300, 6)], "dynamic input size"),
        ({"names": {0: "a", 2: "c"}}, IMAGE, [output(1, 300, 6)], "skip number 1"),
        ({"names": "{0: 'cut"}, IMAGE, [output(1, 300, 6)], "damaged metadata"),
    ],
)
def test_what_could_be_misread_is_refused(keys, image, outputs, says):
    with pytest.raises(EdgeAttnError, match=says):
        describe_foreign("m", keys, [image], outputs)


def test_a_dynamic_output_that_breaks_its_promise_is_refused(tmp_path):
    onnx.save(foreign_model(ultralytics(), "rows", dynamic=True), tmp_path / "u.onnx")
    with Detector(tmp_path / "u.onnx") as detector, pytest.raises(EdgeAttnError, match="its metadata says"):
        detector(picture())


def test_our_engines_describe_themselves_without_a_gpu(tmp_path):
    info = ModelInfo(("猫", '"}'), (32, 64), built={"gpu": "Orin"})
    (tmp_path / "m.engine").write_bytes(make_plan(tiny_model().SerializeToString(), info.to_json()))
    assert read_info(tmp_path / "m.engine") == info


def test_a_later_metadata_format_asks_for_an_upgrade(tmp_path):
    model = tiny_model()
    onnx.helper.set_model_props(model, {KEY: '{"edgeattn_format":99}'})
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(EdgeAttnError, match="Upgrade edgeattn"):
        Detector(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "name, content, says",
    [
        ("missing.onnx", None, "No such file"),
        ("best.pt", b"PK", "edgeattn deploy"),
        ("empty.onnx", b"", "is empty"),
        ("page.onnx", b"<!DOCTYPE html>", "not an ONNX model"),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
    ],
)
def test_what_is_not_a_model_is_explained(tmp_path, name, content, says):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(EdgeAttnError, match=says):
        Detector(tmp_path / name)


@given(st.floats(0, 0.999), st.binary(max_size=8))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, fraction, tail):
    whole, path = tiny_model().SerializeToString(), tmp_path_factory.getbasetemp() / "cut.onnx"
    path.write_bytes(whole[: int(fraction * (len(whole) - 8))] + tail)
    with pytest.raises(EdgeAttnError):
        Detector(path)


DESCRIPTION = json.loads(ModelInfo(NAMES, (64, 64)).to_json())


@pytest.mark.parametrize(
    "change",
    [
        {"precision": {}},
        {"output_layout": {}},
        {"names": [0, 0]},
        {"names": "abc"},
        {"size_hw": {}},
        {"size_hw": [10**5, 10**5]},
        {"batch": True},
        {"built": 1},
        {"edgeattn_format": "x"},
        {"head": {**DESCRIPTION["head"], "bins": float("inf")}},
    ],
    ids=str,
)
def test_a_damaged_description_is_called_so(change):
    with pytest.raises(EdgeAttnError, match="damaged"):
        ModelInfo.from_json(json.dumps({**DESCRIPTION, **change}))


def test_a_format_number_in_quotes_is_the_number():
    assert ModelInfo.from_json(json.dumps({**DESCRIPTION, "edgeattn_format": "1"})).names == NAMES


@pytest.mark.parametrize(
    "change",
    [{"imgsz": "{[1]:2}"}, {"imgsz": [10**5, 10**5]}, {"names": r"['\ud800']"}, {"names": "[" + "-" * 100_000 + "1]"}],
    ids=["unhashable", "huge", "surrogate", "deep"],
)
def test_damaged_keys_of_another_tool_are_called_so(tmp_path, change):
    onnx.save(foreign_model({**ultralytics(), **change}, "anchors_nms", dynamic=True), tmp_path / "u.onnx")
    with pytest.raises(EdgeAttnError, match="damaged"):
        read_info(tmp_path / "u.onnx")


@pytest.mark.parametrize(
    "header",
    ['{"a":' + "[" * 100_000, '{"edgeattn_format":' + "[" * 100_000, json.dumps({**ultralytics(), "args": [-1, 5]})],
    ids=["deep", "deep description", "args"],
)
def test_a_damaged_engine_header_is_refused(tmp_path, header):
    (tmp_path / "m.engine").write_bytes(len(header).to_bytes(4, "little") + header.encode() + b"plan")
    with pytest.raises(EdgeAttnError, match=r"damaged|no metadata"):
        read_info(tmp_path / "m.engine")


@pytest.mark.parametrize("at_output", [False, True])
def test_a_foreign_int8_file_says_so_unless_its_output_shares_one_scale(tmp_path, at_output):
    model = from_foreign(foreign_model(ultralytics(), "anchors_nms"))
    edit, pair = Editor(model), (np.array(0.5, np.float32), np.array(0, np.int8))
    rounded = edit("DequantizeLinear", edit("QuantizeLinear", model.graph.outputs[0], *pair), *pair)
    rounded.type, rounded.shape = model.graph.outputs[0].type, model.graph.outputs[0].shape
    set_outputs(model, [rounded] if at_output else list(model.graph.outputs))
    (tmp_path / "q.onnx").write_bytes(to_bytes(model))
    if at_output:
        with pytest.raises(EdgeAttnError, match="share one scale"):
            Detector(tmp_path / "q.onnx")
    else:
        assert read_info(tmp_path / "q.onnx").precision == "int8"
