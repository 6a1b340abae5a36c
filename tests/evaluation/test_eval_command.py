import json
import shutil
import subprocess
import sys

import cv2
import pytest

from edgeattn import Detector
from edgeattn.api.steps.inputs import find_scorer
from edgeattn.graph.photos import BUNDLED
from edgeattn.graph.reading import read_network
from tests.evaluation.formats import SCENES, edit, write_coco, write_voc, write_yolo_project
from tests.support.exports import ultralytics_export
from tests.support.tiny import write_tiny

FULL_SIZE = (120, 160)


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path / "full.onnx", size_hw=FULL_SIZE, batch=2)


@pytest.mark.parametrize(
    "write", [write_yolo_project, lambda root: write_voc(root, root), lambda root: write_coco(root / "a.json", root)]
)
def test_a_perfect_model_scores_one_in_every_format(cli, tmp_path, model, write):
    outcome = cli("eval", "--engine", model, "--data", write(tmp_path / "set"), "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert outcome.code == 0 and "Read 3 images and 3 boxes; 0 files found no partner." in outcome.text
    assert report["read"] == {"images": 3, "boxes": 3, "images_without_labels": 0, "labels_without_images": 0}
    assert (report["ap"], report["images"]) == (pytest.approx(1), 3)
    assert [entry["name"] for entry in report["per_class"]] == ["blue", "green", "red"]


def test_models_print_side_by_side(cli, tmp_path, model):
    coarse = write_tiny(tmp_path / "[coarse].onnx", size_hw=(16, 16), output_layout="anchors_nms")
    data = write_yolo_project(tmp_path, val=SCENES, test={"d": {"red": (3, 3, 47, 47)}})
    out = tmp_path / "out.json"
    outcome = cli("eval", "--engine", model, "--engine", coarse, "--data", data, "--split", "val+test", "--json", out)
    first, second = (entry["ap"] for entry in json.loads(out.read_text())["models"])
    assert 0 < second < first
    for expected in "[coarse].onnx", "4 images (val+test)", f"{100 * second:.2f} ({100 * (second - first):+.2f})":
        assert expected in outcome.text


@pytest.mark.parametrize(("task", "measure"), [("segment", "mask"), ("pose", "keypoint"), ("obb", "rotated")])
def test_other_tasks_are_scored_by_their_shapes(cli, tmp_path, task, measure):
    """The labels have the model's own shapes, in boxes that are too wide."""
    model, labels, out = ultralytics_export(task, tmp_path), tmp_path / "labels.json", tmp_path / "out.json"
    with Detector(model, conf=0.001, max_det=20, device="cpu") as detector:
        detector.wanted = detector.wanted._replace(every_class=True)
        found = detector(cv2.imread(shutil.copy(BUNDLED / "coffee.jpg", tmp_path)))
    boxes = [
        {"image_id": 1, "category_id": class_id, "bbox": [x1, y1, 1.6 * (x2 - x1), y2 - y1]}
        for (x1, y1, x2, y2), _, class_id in found.plain()
    ]
    stored = {
        "images": [{"id": 1, "file_name": "coffee.jpg"}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(found.names)],
    }
    labels.write_text(json.dumps({**stored, "annotations": boxes}))
    outcome = cli("eval", "--engine", model, "--data", labels, "--json", out)
    assert outcome.code == 1 and f"task is {task}" in outcome.text and not out.exists()

    shapes = [box | shape for box, shape in zip(boxes, found.shapes.coco(), strict=True)]
    labels.write_text(json.dumps({**stored, "annotations": shapes}))
    text = cli("eval", "--engine", model, "--data", labels, "--json", out).text
    assert f"{measure} AP50-95" in text and "box AP50-95" in text, text
    report = json.loads(out.read_text())
    assert report["task"] == task and report["ap"] > 0.9 > 0.6 > report["box"]["ap"]
    assert find_scorer(labels)(read_network(model)) > 0.9


def test_names_mend_a_mismatch(cli, tmp_path, model):
    data = write_yolo_project(tmp_path)
    edit(data, "red", "rouge")
    assert "has no rouge" in cli("eval", "--engine", model, "--data", data).text
    (tmp_path / "names.txt").write_text("blue\ngreen\nrouge\n")
    assert "100.00" in cli("eval", "--engine", model, "--data", data, "--names", tmp_path / "names.txt").text


def test_a_damaged_image_gives_no_score(cli, tmp_path, model):
    data = write_yolo_project(tmp_path)
    (tmp_path / "images/val/c.png").write_bytes(b"not an image")
    outcome = cli("eval", "--engine", model, "--data", data, "--json", tmp_path / "out.json")
    assert (outcome.code, "c.png" in outcome.text, (tmp_path / "out.json").exists()) == (1, True, False)


def test_the_labels_are_never_overwritten(cli, tmp_path, model):
    labels = write_coco(tmp_path / "set/labels.json", tmp_path / "set")
    before = labels.read_bytes()
    for data in labels, labels.parent:
        assert cli("eval", "--engine", model, "--data", data, "--json", labels).code == 1
    assert labels.read_bytes() == before


def test_only_an_earlier_report_is_replaced(cli, tmp_path, model):
    command = "eval", "--engine", model, "--data", write_yolo_project(tmp_path), "--json"
    label = next(tmp_path.glob("labels/**/*.txt"))
    label.write_text(text := "0 0.5 0.5 0.25 0.25\n")
    assert "overwritten" in cli(*command, label).text and label.read_text() == text
    assert [cli(*command, tmp_path / "scores.json").code for _ in range(2)] == [0, 0]


def test_names_in_utf16_say_how_to_save_them(cli, tmp_path, model):
    (names := tmp_path / "names.txt").write_text("red\ngreen\nblue\n", "utf-16")
    assert (
        "Save it as UTF-8"
        in cli("eval", "--engine", model, "--data", write_yolo_project(tmp_path), "--names", names).text
    )


def test_evaluation_needs_no_torch(tmp_path, model):
    code = "import sys; sys.modules['torch'] = None; from edgeattn.cli.main import main; main()"
    command = [sys.executable, "-c", code, "eval", "--engine", model, "--data", write_yolo_project(tmp_path)]
    assert "100.00" in subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.slow
def test_yolov10n_scores_its_known_ap(cli, data, tmp_path):
    assert cli("export", "--weights", data / "weights/yolov10n.pt", "-o", tmp_path / "m.onnx").code == 0
    cli("eval", "--engine", tmp_path / "m.onnx", "--data", data / "coco-val", "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["ap"] == pytest.approx(0.3809, abs=0.001)
