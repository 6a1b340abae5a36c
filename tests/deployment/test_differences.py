from pathlib import Path

import numpy as np
import pytest

from edgeattn import Detections, Detector
from edgeattn.deployment.differences import Picture, most_different
from edgeattn.evaluation.labels import Box, make_sample
from edgeattn.graph.photos import BUNDLED
from edgeattn.media.sources.images import read_image
from tests.support.exports import ultralytics_export


def found(*rows):
    """Squares of 100 pixels, each given by its left edge and its score."""
    left, scores = np.array(rows, float).reshape(-1, 2).T
    xyxy = np.column_stack([left, 0 * left, left + 100, 0 * left + 100])
    return Detections(xyxy, scores, np.zeros(len(left), int), ["cell"])


def test_each_kind_of_difference_is_named_and_compared_with_the_labels():
    exact = found((0, 0.9), (200, 0.8), (400, 0.7), (600, 0.6), (800, 0.26), (1200, 0.1))
    rounded = found((1, 0.88), (220, 0.8), (400, 0.5), (1000, 0.4), (800, 0.24), (0, 0.1))
    sample = make_sample(Path("a.png"), [Box((600, 0, 700, 100), 0)])
    picture = Picture.of("a", {"fp32": exact, "fp16": exact, "int8": rounded}, sample)
    assert [(each.kind, each.xyxy[0], each.labelled) for each in picture.differences["int8"]] == [
        ("lost", 600, True),
        ("added", 1000, False),
        ("moved", 200, False),
        ("rescored", 400, False),
        ("lost", 800, False),
    ]
    assert picture.differences["fp16"] == [] and len(picture.found["int8"]) == 4


def test_one_lost_object_outranks_a_crowd_of_slight_changes():
    crowd = [found(*[(200 * at, score) for at in range(40)]) for score in (0.8, 0.76)]
    pairs = (found(), found()), crowd, (found((0, 0.5)), found())
    assert most_different([Picture.of("", {"fp32": a, "int8": b}) for a, b in pairs], 2) == [2, 1]


@pytest.mark.parametrize("name", ["segment", "pose", "obb"])
def test_a_shape_that_moves_within_the_same_box_is_a_difference(name, tmp_path):
    with Detector(ultralytics_export(name, tmp_path), device="onnxruntime", max_det=1) as detector:
        exact = detector(frame := read_image(BUNDLED / "coffee.jpg"))
    if name == "pose":
        exact.keypoints[..., 2] = 1
    other = exact.moved(int(np.ptp(exact.xyxy[0, ::2]) / 2), 0, frame.shape[:2])
    other.xyxy = exact.xyxy
    differences = Picture.of("", {"fp32": exact, "fp16": exact, "int8": other}).differences
    assert differences["fp16"] == [] and [each.kind for each in differences["int8"]] == ["moved"]
