import json

import numpy as np
import pytest

from edgeattn import Detector, EdgeAttnError
from edgeattn.graph.editing import Editor, set_outputs, tidy, to_bytes, values_by_name
from edgeattn.graph.opset import with_opset
from edgeattn.graph.reading import read_network
from tests.support.graphs import conv, described, head_only, new_model
from tests.support.networks import STORED, canvases, run


def add_tail(trunk, size_hw, rows):
    model = described(trunk, size_hw, nms=not rows).complete()
    model.metadata_props.clear()
    return model


def save_foreign(model, path, classes=2, end2end=False):
    names = {index: f"class {index}" for index in range(classes)}
    entries = {"task": "detect", "names": names, "imgsz": [64, 64], "end2end": end2end, "license": "AGPL-3.0"}
    model.metadata_props.update({key: str(value) for key, value in entries.items()})
    path.write_bytes(to_bytes(model))
    return path


@pytest.mark.parametrize(("classes", "rows", "opset"), [(2, False, 17), (64, False, 19), (2, True, 19)])
def test_a_foreign_head_is_found_by_structure(tmp_path, classes, rows, opset):
    trunk, image = head_only(1, (64, 64), classes, 16)
    expected = run(trunk, image)
    foreign = with_opset(add_tail(trunk, (64, 64), rows), opset)
    for index, node in enumerate(foreign.graph):
        node.name = f"node{index}"
    network = read_network(save_foreign(foreign, tmp_path / "m.onnx", classes, rows))
    assert (network.info.output_layout, network.info.license) == ("rows" if rows else "anchors_nms", "AGPL-3.0")
    assert network.as_stored().opset_imports[""] == 17
    for ours, theirs in zip(run(network.trunk, image), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_longer_list_of_final_rows_stays_as_long(tmp_path):
    model = described(head_only(1, (64, 64), 9, 16)[0], (64, 64)).with_max_det(500).complete()
    model.metadata_props.clear()
    assert read_network(save_foreign(model, tmp_path / "m.onnx", 9, True)).info.max_det == 500


def test_a_file_without_metadata_whose_scores_are_quantized_is_taken(tmp_path):
    model = add_tail(head_only(1, (64, 64), 5, 16)[0], (64, 64), rows=True)
    edit, scores = Editor(model), values_by_name(model)["/decode/Sigmoid_output_0"]
    (use,), pair = scores.uses(), (np.array(0.25, np.float32), np.array(0, np.int8))
    use.node.replace_input_with(use.idx, edit("DequantizeLinear", edit("QuantizeLinear", scores, *pair), *pair))
    (tmp_path / "m.onnx").write_bytes(to_bytes(tidy(model)))
    assert read_network(tmp_path / "m.onnx").info.names == ("0", "1", "2", "3", "4")


def test_a_graph_without_a_yolo_head_is_refused(tmp_path):
    model, edit, x = new_model((1, 3, 64, 64))
    set_outputs(model, [edit("Reshape", conv(edit, x, 3, 6, stride=8), [1, 6, -1])])
    with pytest.raises(EdgeAttnError, match="cannot be read as a YOLO"):
        read_network(save_foreign(tidy(model), tmp_path / "m.onnx"))


@pytest.mark.parametrize("content", [b"", b"not a model", (STORED / "format1.onnx").read_bytes()[:5000]])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(EdgeAttnError, match=r"m\.onnx"):
        read_network(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["format1", "format1.sparse", "format2.anchors", "format2.own"])
def test_stored_files_open_whole(tmp_path, name):
    """Never make these files again: they stand for what users have stored."""
    expected = json.loads((STORED / ("expected2.json" if "2" in name else "expected.json")).read_text())[name]
    network = read_network(STORED / f"{name}.onnx")
    network.save(tmp_path / "again.onnx")
    for path in (STORED / f"{name}.onnx", tmp_path / "again.onnx"):
        with Detector(path, conf=0) as detector:
            found = detector(canvases(1)[0])
            assert list(detector.names) == expected["names"]
        assert [*found.xyxy[0], found.confidence[0], found.class_id[0]] == pytest.approx(expected["best"], abs=0.02)
