"""What keeps a wrong INT8 model from being written."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest

import edgeattn
from edgeattn import EdgeAttnError
from edgeattn.api.steps.inputs import calibration_inputs
from edgeattn.calibration import agreement
from edgeattn.calibration import calibrate as calibration
from edgeattn.calibration.agreement import compare
from edgeattn.calibration.calibrate import Budget, calibrate, hold_out
from edgeattn.calibration.pictures import Pictures
from edgeattn.graph.answers import Answer, Answerer, logit, sigmoid
from edgeattn.graph.reading import read_network
from tests.evaluation.formats import write_yolo_project
from tests.support.exports import SIZE, anchor_free, saved, yolov5
from tests.support.networks import STORED, canvases, stored_network, write_pictures


def scaled(factor):
    return lambda answer: replace(answer, logits=logit(sigmoid(answer.logits) * factor))


def with_ghosts(answer, count=8):
    """Everything that FP32 finds, and confident boxes where it finds nothing."""
    ghosts = 100.0 + 10 * np.arange(count)[:, None] + (0, 0, 5, 5)
    logits = np.tile(np.where(np.arange(answer.classes), -9.0, 2.0), (count, 1))
    return Answer(np.vstack([answer.xyxy, ghosts]), np.vstack([answer.logits, logits]))


def doubled(answer):
    return Answer(np.vstack([answer.xyxy, answer.xyxy]), np.vstack([answer.logits, answer.logits]))


def scene():
    """Forty objects of the first class and three of the second, far apart."""
    logits = np.full((43, 3), -9.0)
    logits[:40, 0], logits[40:, 1] = 1, 1
    return Answer(20.0 * np.arange(43)[:, None] + (0, 0, 9, 9), logits)


@pytest.fixture
def spoil(monkeypatch):
    """Change what every INT8 network answers, and optionally what all answer. Gives the precisions that were run."""

    def install(change, instead=None):
        ran = []

        def answerer(network):
            ran.append(network.info.precision)
            answer = Answerer(network) if instead is None else lambda given: map(instead, given)
            return lambda given: map(change, answer(given)) if network.info.precision == "int8" else answer(given)

        monkeypatch.setattr(agreement, "Answerer", answerer)
        return ran

    return install


@pytest.fixture(scope="module")
def network():
    return stored_network()


@pytest.mark.parametrize(
    ("change", "nms", "fault"),
    [
        (scaled(0.95), False, None),
        (scaled(0.5), False, "keeps 0%"),
        (scaled(0.5), True, "keeps 0%"),
        (scaled(0.75), False, "scores that are 75%"),
        (scaled(1.3), False, "scores that are 130%"),
        (scaled(np.nan), False, "keeps 0%"),
        (scaled([1, 0.5, 1]), False, "loses most detections of green"),
        (with_ghosts, False, "adds 8 false"),
        (with_ghosts, True, "adds 8 false"),
        (doubled, False, "adds 43 false"),
        (doubled, True, None),
    ],
)
def test_faults(network, spoil, change, nms, fault):
    spoil(change, lambda _: scene())
    network = network.with_info(head=replace(network.info.head, nms=nms), names=("red", "green", "blue"))
    found = compare(network, network.with_info(precision="int8"), canvases(1))
    assert found.detections == 43
    assert found.fault is None if fault is None else fault in found.fault


def test_agreeing_about_nothing_is_not_passing(network, spoil):
    spoil(scaled(1), lambda _: scaled(0.1)(scene()))
    found = compare(network, network.with_info(precision="int8"), canvases(1))
    assert found.faint and "cannot be checked" in found.fault


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(calibration, "by_return", lambda layers: [layer for layer in layers if layer.int8][:2])


@pytest.mark.slow
@pytest.mark.parametrize(("change", "cause"), [(scaled(0.5), "collapsed"), (with_ghosts, "false detections")])
def test_a_faulty_model_is_not_written(cli, tmp_path, spoil, short_search, change, cause):
    spoil(change)
    images = write_pictures(tmp_path / "images", 8)
    outcome = cli("calibrate", "--onnx", STORED / "format1.onnx", "--images", images, "-o", tmp_path / "q.onnx")
    assert (outcome.code, cause in outcome.text, list(tmp_path.iterdir())) == (1, True, [images])


@pytest.mark.slow
def test_the_search_runs_fp32_no_more_for_more_candidates(network, spoil, short_search):
    ran = spoil(scaled(1))
    with pytest.raises(EdgeAttnError, match="larger --max-drop"):
        calibrate(network, Pictures.of(canvases(8)), budget=Budget(lambda each: float(not each.quantized), 0))
    assert ran[ran.index("int8") :] == ["int8", "int8"]


def test_images_in_which_nothing_is_detected_are_refused_and_any_with_objects_mend_that(network, spoil, tmp_path):
    spoil(None, lambda canvas: scene() if canvas.min() == 255 else scaled(0.1)(scene()))
    folder = write_pictures(tmp_path / "images", 16)
    with pytest.raises(EdgeAttnError, match=r"detects nothing .* 16 calibration images"):
        edgeattn.calibrate(STORED / "format1.onnx", tmp_path / "q.onnx", images=folder)
    assert not (tmp_path / "q.onnx").exists()
    for name in "003.png", "005.png":
        cv2.imwrite(str(folder / name), np.full((64, 64, 3), 255, np.uint8))
    used, held = ({path.stem for path, _ in x.items} for x in hold_out(network, Pictures.of(sorted(folder.iterdir()))))
    assert held == {"000", "003", "008"} and "005" in used and not used & held


@pytest.mark.parametrize("images", [None, "images/val", "labels/../images"])
def test_no_image_is_both_calibrated_on_and_scored(tmp_path, images):
    data = write_yolo_project(tmp_path, val={str(index): {"red": (0, 0, 50, 50)} for index in range(9)})
    pictures, scorer = calibration_inputs(images and tmp_path / images, data, int8=True)
    fitted, scored = {path.name for path, _ in pictures.items}, {sample.path.name for sample in scorer.dataset.samples}
    assert (len(fitted), len(scored), fitted & scored) == (4, 5, set())
    assert len(calibration_inputs(None, data, int8=False)[1].dataset.samples) == 9


def test_too_few_images_to_divide_need_others(tmp_path):
    data = write_yolo_project(tmp_path)
    with pytest.raises(EdgeAttnError, match="Give other images with --images"):
        calibration_inputs(None, data, int8=True)
    assert len(calibration_inputs(write_pictures(tmp_path / "other"), data, int8=True)[1].dataset.samples) == 3


@pytest.mark.parametrize("first", range(3))
def test_one_detection_is_too_few_to_check_and_six_are_enough(network, spoil, first):
    one = Answer(scene().xyxy[:1], scene().logits[:1])
    spoil(None, lambda canvas: one if canvas.min() == 255 else scaled(0.1)(one))
    frames = canvases(16)
    frames[first] = 255
    with pytest.raises(EdgeAttnError, match="detects too little"):
        hold_out(network, Pictures.of(frames))
    frames[first : first + 6] = 255
    assert sum(bgr.min() == 255 for bgr in hold_out(network, Pictures.of(frames))[1]) == 3


@pytest.mark.parametrize("head", [yolov5, partial(anchor_free, sides="Softplus"), partial(anchor_free, top=30)])
def test_the_gate_holds_for_other_heads(tmp_path, spoil, head):
    network = read_network(saved(head(), tmp_path))

    def fault(change):
        spoil(change)
        return compare(network, network.with_info(precision="int8"), canvases(1, SIZE)).fault

    assert fault(scaled(0.97)) is None and "keeps" in fault(scaled(0.5))
    assert "false detections" in fault(partial(with_ghosts, count=60))
