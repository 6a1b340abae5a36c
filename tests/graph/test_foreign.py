"""Other tools' graphs, each against what it gives itself."""

import json

import cv2
import numpy as np
import onnx
import pytest

import edgeattn
from edgeattn import Detector, EdgeAttnError
from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.model_info import read_info
from edgeattn.core.letterbox import to_input
from edgeattn.graph.editing import HALF
from edgeattn.graph.foreign.adoption import adopt
from edgeattn.graph.parity import check_stored
from edgeattn.graph.reading import read_network
from edgeattn.tasks.selection import decode
from tests.support.exports import ANCHORS, SIZE, anchor_free, saved, ultralytics_export, yolov5
from tests.support.networks import canvases, op_types, write_pictures

FRAME = canvases(1, SIZE)[0]


def detections(path, frame=FRAME, conf=0.3):
    with Detector(path, conf=conf, device="cpu") as detector:
        found = detector(frame)
    return np.column_stack([found.xyxy, found.confidence, found.class_id])


def assert_same(found, expected, pixels=0.02, score=1e-4):
    assert len(expected) > 3 and len(found) == len(expected)
    assert (np.abs(expected[:, None] - found) <= [pixels] * 4 + [score, 0]).all(axis=2).any(axis=1).all()


def converted(network, folder):
    network.taking_bytes().save(folder / "ours.onnx")
    read_network(folder / "ours.onnx").save(folder / "again.onnx")
    return folder / "again.onnx"


def own_detections(proto, layout, extra=()):
    batch = np.stack([FRAME] * proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value)
    output = open_session(proto.SerializeToString()).run(None, {"images": to_input(batch, "float_nchw_rgb")})[0][0]
    rows = decode(np.delete(output, list(extra), axis=int(layout == "objectness")), layout, 0.3)
    rows[:, :4] = rows[:, :4].clip(0, SIZE[::-1] * 2)
    return rows


@pytest.mark.parametrize(
    ("name", "bins", "layout"),
    [
        ("raw", 4, "candidates"),
        ("end2end", 1, "rows"),
        ("nms", 4, "candidates"),
        pytest.param("groupnorm-unsimplified", 4, "candidates", marks=pytest.mark.slow),
        pytest.param("grey-dynamic", 4, "candidates", marks=pytest.mark.slow),
    ],
)
def test_ultralytics_exports_get_our_tail(tmp_path, name, bins, layout):
    path, frame = ultralytics_export(name, tmp_path), canvases(1, (96, 96))[0]
    frame = frame[..., 1] if "grey" in name else frame
    network = read_network(path)
    ours = converted(network, tmp_path)
    info = read_info(ours)
    assert (info.head.bins, info.head.strides, info.output_layout) == (bins, (8, 16, 32), layout)
    assert info.names == ("ant", "bee", "cat") and "AGPL" in info.license
    # Embedded NMS has a threshold built in, which these weights do not reach. The raw export has the same weights.
    theirs = ultralytics_export("raw", tmp_path) if name == "nms" else path
    assert_same(detections(ours, frame, 0.195), detections(theirs, frame, 0.195))
    check_stored(network, canvases(1, (96, 96)))


@pytest.mark.slow
def test_a_one_channel_model_sees_colour_as_grey_with_either_input(tmp_path):
    path, frame = ultralytics_export("grey-dynamic", tmp_path), np.tile(np.uint8([200, 10, 44]), (96, 96, 1))
    frame[30:70, 20:60] = 3, 251, 88
    found, expected = (detections(each, frame, 0)[:4] for each in (converted(read_network(path), tmp_path), path))
    np.testing.assert_allclose(found[:, 4], expected[:, 4], atol=1e-4)
    assert abs(detections(path, frame[..., ::-1], 0)[0, 4] - expected[0, 4]) > 2e-4


def test_a_float_file_stays_one_that_ultralytics_reads(tmp_path):
    stored = read_network(ultralytics_export("raw", tmp_path)).as_stored()
    assert (list(stored.graph.outputs[0].shape), stored.metadata_props["end2end"]) == ([1, 7, 189], "False")


@pytest.mark.parametrize(
    "options", [{}, {"names": ""}, {"names": "a"}, {"implicit": True, "batch": 2}, {"raw_maps": True}]
)
def test_yolov5_runs_as_it_is_and_with_our_tail(tmp_path, options):
    proto = yolov5(**options)
    network, expected = adopt(proto, "m"), own_detections(proto, "objectness")
    np.testing.assert_allclose(network.info.head.anchors, ANCHORS, atol=1e-3)
    for path in saved(proto, tmp_path), converted(network, tmp_path):
        assert_same(detections(path), expected)


@pytest.mark.parametrize(
    ("proto", "own", "layout", "extra"),
    [
        (yolov5("a", landmarks=10), False, "objectness", range(5, 15)),
        (yolov5("", landmarks=4), False, "objectness", range(5, 9)),
        (yolov5(landmarks=4, exponential=True), True, "objectness", range(5, 9)),
        (anchor_free(scaled=True), False, "anchors_nms", ()),
        (anchor_free("abcd"), False, "anchors_nms", ()),
        (anchor_free(extra="Sigmoid"), False, "anchors_nms", (6, 7)),
        (anchor_free("", extra="Neg"), False, "anchors_nms", (6, 7)),
        (anchor_free(sides="Exp", extra="Neg"), True, "anchors_nms", (6, 7)),
        (anchor_free(sides="Relu"), True, "anchors_nms", ()),
        (anchor_free(top=50), False, "rows", ()),
        (anchor_free(sides="Softplus", top=126), True, "rows", ()),
    ],
    ids=lambda value: "",
)
def test_any_head_gives_its_own_detections_and_extra_columns_are_not_classes(tmp_path, proto, own, layout, extra):
    network, expected = adopt(proto, "m"), own_detections(proto, layout, extra)
    assert (network.info.head.own_decoding, network.info.head.nms) == (own, layout != "rows")
    found = detections(converted(network, tmp_path))
    if layout == "rows" and not own:  # Ours lists more rows, and an anchor under each of its classes.
        found = found[(np.abs(found[:, None] - expected) < 0.02).all(axis=2).any(axis=1)]
    assert_same(found, expected)


@pytest.mark.parametrize(("names", "masks"), [("ab", 4), ("a", 32), ("", 32)])
def test_prototypes_make_a_segmentation_model_without_a_task_key(tmp_path, caplog, names, masks):
    """With one class, its rows are as wide as final ones."""
    proto = yolov5(names, masks=masks)
    done = edgeattn.export_onnx(saved(proto, tmp_path), tmp_path / "m.onnx")
    assert done.info.head.task == "segment" and "Left out" not in caplog.text
    width = 5 + len(names or "ab")
    assert_same(detections(done.path), own_detections(proto, "objectness", range(width, width + masks)))
    with Detector(done.path, conf=0.3, device="cpu") as detector:
        assert detector(FRAME).mask.any()


@pytest.mark.parametrize(
    ("proto", "lost"),
    [
        (yolov5(side_map=2), "[1, 2, 16, 24]"),
        (yolov5("a", landmarks=10), "10 more numbers"),
        (anchor_free(extra="Neg"), "2 more numbers"),
        (yolov5(raw_maps=True), ""),
        (anchor_free(top=50), ""),
    ],
    ids=lambda value: "",
)
def test_what_is_left_out_is_named(caplog, proto, lost):
    assert adopt(proto, "m").info.head.task == "detect"
    assert lost in caplog.text and bool(lost) == ("Left out" in caplog.text)


def test_extra_columns_are_not_classes_in_a_file_that_runs_as_it_is(tmp_path):
    with pytest.raises(EdgeAttnError, match="deploy --weights"):
        Detector(saved(yolov5("a", landmarks=10), tmp_path))
    with pytest.raises(EdgeAttnError, match="columns that are not classes"):
        detections(saved(yolov5("", landmarks=10), tmp_path))


@pytest.mark.parametrize(
    ("proto", "says"),
    [
        (anchor_free(sides="Sigmoid", unit=1 / 96), "not boxes in pixels"),
        (anchor_free(sides="Exp", extra="Sigmoid"), "which columns"),
    ],
    ids=["normalised", "ambiguous"],
)
def test_an_output_that_could_be_misread_is_refused(proto, says):
    with pytest.raises(EdgeAttnError, match=says):
        adopt(proto, "m")


@pytest.mark.slow
@pytest.mark.parametrize(
    "proto", [yolov5(), yolov5(exponential=True), anchor_free(sides="Exp", top=126)], ids=["v5", "own", "own rows"]
)
def test_fp16_and_int8_work_on_any_head(tmp_path, proto):
    network = adopt(proto, "m").taking_bytes()
    check_stored(half := network.with_info(precision="fp16"), canvases(2, SIZE))
    assert not any(node.op_type == "Exp" and node.outputs[0].dtype == HALF for node in half.as_stored().graph)
    network.save(tmp_path / "m.onnx")
    edgeattn.calibrate(tmp_path / "m.onnx", tmp_path / "q.onnx", images=write_pictures(tmp_path / "i", 8, SIZE))
    quantized = read_network(tmp_path / "q.onnx")
    assert "QuantizeLinear" in op_types(quantized.trunk)
    check_stored(quantized, canvases(2, SIZE))


def test_a_dynamic_input_takes_the_size_given(tmp_path):
    proto = onnx.load(ultralytics_export("grey-dynamic", tmp_path))
    del proto.metadata_props[:]
    with pytest.raises(EdgeAttnError, match="--imgsz"):
        adopt(proto, "m")
    assert adopt(proto, "m", size_hw=(64, 128)).info.size_hw == (64, 128)


def test_scoring_takes_an_anchor_under_every_class(tmp_path):
    proto = anchor_free(sides="Softplus")
    output = open_session(proto.SerializeToString()).run(None, {"images": to_input(FRAME[None], "float_nchw_rgb")})
    rows = decode(output[0][0], "anchors_nms", 0, every_class=True)[:100].astype(float)
    boxes = rows[:, :4].clip(0, SIZE[::-1] * 2)
    boxes[:, 2:] -= boxes[:, :2]
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "height": SIZE[0], "width": SIZE[1]}],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": int(row[5]), "bbox": box.tolist()}
            for index, (row, box) in enumerate(zip(rows, boxes, strict=True))
        ],
    }
    cv2.imwrite(str(tmp_path / "a.png"), FRAME)
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    ours = converted(adopt(proto, "m"), tmp_path)
    assert edgeattn.evaluate(ours, tmp_path / "labels.json", device="cpu").ap > 0.999


def test_a_file_with_extra_columns_like_scores_exports(tmp_path):
    exported = edgeattn.export_onnx(saved(anchor_free(extra="Sigmoid"), tmp_path), tmp_path / "m.onnx")
    assert exported.info.names == ("a", "b") and exported.box_error < 0.01
