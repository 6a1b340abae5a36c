"""Masks, keypoints and oriented boxes, from outputs written by hand."""

import json
import sys
import tracemalloc
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_masks
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import Detections, EdgeAttnError
from edgeattn.core.description.head import Head
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.letterbox import place
from edgeattn.tasks.choice import task_for
from edgeattn.tasks.detect import Wanted
from edgeattn.tasks.obb import overlap

EXTRA = {"segment": (2,), "pose": (2, 3), "obb": (1,)}


def task_of(name, layout="rows", extra=None):
    head = Head(name, extra=extra or EXTRA[name], prototypes="output1" * (name == "segment"))
    return task_for(ModelInfo(("a", "b"), (64, 64), output_layout=layout, head=head))


def waves(seed=0):
    coarse = np.random.default_rng(seed).normal(0, 3, (2, 6, 6)).astype(np.float32)
    return np.stack([cv2.resize(plane, (16, 16), interpolation=cv2.INTER_CUBIC) for plane in coarse])


def found_in(name, rows, source_hw=(64, 64), prototypes=None, layout="rows", extra=None, **wanted):
    task, prototypes = task_of(name, layout, extra), waves() if prototypes is None else prototypes
    outputs = {"output0": np.array(rows, np.float32), "output1": prototypes.copy()}
    found = task.to_source(task.decode(outputs, Wanted(**wanted)).rows, place(source_hw, (64, 64)), outputs)
    for output in outputs.values():  # As a lane's next run does.
        output[:] = np.nan
    return found


ROWS = {
    "segment": [[4, 18, 40, 44, 0.9, 0, 1, 0.5], [30, 20, 60, 46, 0.8, 1, -1, 1]],
    "pose": [[4, 18, 40, 44, 0.9, 0, 10, 20, 0.9, 70, 0, 0.2], [30, 20, 60, 46, 0.8, 1, 33, 22, 0.1, 50, 40, 0.7]],
    "obb": [[32, 32, 20, 10, 0.9, 0, np.pi / 2], [60, 32, 20, 10, 0.8, 1, 0]],
}


@given(st.integers(0, 99), st.sampled_from([(64, 64), (128, 256), (300, 150), (32, 32)]))
def test_a_mask_is_the_weighted_prototypes_at_the_frames_size_cut_to_its_box(seed, source_hw):
    found, (height, width) = found_in("segment", ROWS["segment"], source_hw, waves(seed)), source_hw
    window = [slice(side.start // 4, side.stop // 4) for side in place(source_hw, (64, 64)).window]
    for row, mask, (x1, y1, x2, y2) in zip(ROWS["segment"], found.mask, found.xyxy, strict=True):
        logits = cv2.resize(np.tensordot(row[6:], waves(seed), 1)[tuple(window)], (width, height))
        y, x = np.mgrid[:height, :width]
        expected = (logits > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
        assert (mask == expected)[np.abs(logits) > 0.2].all()


@given(st.integers(0, 99), st.lists(st.integers(-40, 100), min_size=4, max_size=4), st.sampled_from([1, 9]))
def test_polygons_labels_and_run_lengths_describe_the_mask_wherever_its_box_is(seed, box, size):
    found = found_in("segment", [[*box, 0.9, 0, 1, 1]], (64 * size, 64 * size), waves(seed))
    (mask,), (entry,), (label,) = found.mask, found.shapes.coco(), found.shapes.labels(None, found.mask.shape[1:])
    assert np.array_equal(coco_masks.decode(entry["segmentation"]), mask)
    parts = [np.array(part) for part in json.loads(found.to_json())[0]["polygons"]]
    assert all(mask[part[:, 1], part[:, 0]].all() for part in parts)
    whole = (label.reshape(-1, 2) * 64 * size).round().astype(int)
    for polygons in parts, [whole][: len(parts)]:
        assert (mask > cv2.fillPoly(np.zeros(mask.shape, np.uint8), polygons, 1)).sum() <= 64 * size
    assert not parts or cv2.contourArea(whole) == sum(map(cv2.contourArea, parts))
    assert found.draw(np.zeros((32, 32, 3), np.uint8), 0.5 / size).shape == (32, 32, 3)


def test_masks_go_to_json_without_full_size_arrays():
    rows = [[x, 20, x + 4, 24, 0.9, 0, 1, 1] for x in np.linspace(0, 60, 300)]
    tracemalloc.start()
    text = found_in("segment", rows, (2160, 3840)).to_json()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(bool(each["polygons"]) for each in json.loads(text)) > 50 and peak < 2160 * 3840


def test_keypoints_and_corners_come_back_to_the_frame():
    posed, turned = (found_in(name, ROWS[name], (64, 128)) for name in ("pose", "obb"))
    np.testing.assert_allclose(posed.keypoints[0], [[20, 8, 0.9], [128, 0, 0.2]])
    np.testing.assert_allclose(turned.corners[0], [[54, 52], [74, 52], [74, 12], [54, 12]], atol=1e-4)
    np.testing.assert_allclose(turned.xyxy, [[54, 12, 74, 52], [100, 22, 128, 42]], atol=1e-4)
    assert json.loads(posed.to_json())[1]["keypoints"] == [[66, 12, 0.1], [100, 48, 0.7]]
    assert json.loads(turned.to_json())[1]["corners"] == [[140, 42], [140, 22], [100, 22], [100, 42]]
    plain = found_in("pose", [[4, 18, 40, 44, 0.9, 0, 16, 32]], extra=(1, 2))
    assert plain.keypoints.tolist() == [[[16, 32, 1]]]
    assert plain.shapes.labels(np.zeros((1, 4)), (64, 64))[0][4:].tolist() == [0.25, 0.5]


@pytest.mark.parametrize("layout", ["rows", "anchors_nms"])
@pytest.mark.parametrize("name", EXTRA)
def test_a_shape_that_is_not_finite_is_an_error(name, layout):
    rows = np.array(ROWS[name])
    rows[0, -1] = np.nan
    with pytest.raises(EdgeAttnError, match="NaN or infinity"):
        found_in(name, rows if layout == "rows" else rows.T, layout=layout)
    with pytest.raises(EdgeAttnError, match="NaN or infinity"):
        found_in("segment", ROWS["segment"], prototypes=np.full((2, 16, 16), np.inf, np.float32))


@given(st.integers(0, 99), st.sampled_from([5, 300]), st.booleans())
def test_rotated_nms_drops_each_box_that_a_better_one_of_its_class_overlaps(seed, max_det, every_class):
    table = np.random.default_rng(seed).uniform([0, 0, 2, 2, 0, 0, -1], [64, 64, 30, 9, 1, 1, 3], (400, 7))
    table = table.astype(np.float32)
    pairs = [(a, c) for a in range(400) for c in (range(2) if every_class else [table[a, 4:6].argmax()])]
    anchor, class_id = np.array(sorted(pairs, key=lambda pair: -table[pair[0], 4 + pair[1]])).T
    boxes, scores = table[anchor][:, [0, 1, 2, 3, 6]], table[anchor, 4 + class_id]
    beaten = np.tril((overlap(boxes[:, None], boxes) > 0.5) & (class_id[:, None] == class_id), -1).any(axis=1)
    found = found_in("obb", table.T, layout="anchors_nms", iou=0.5, max_det=max_det, every_class=every_class)
    assert beaten.any() and found.confidence.tolist() == scores[~beaten & (scores > 0.25)][:max_det].tolist()


def test_overlap_follows_the_turned_box():
    box, others = np.array([0, 0, 40, 4, 0.3]), np.array([[0, 0, 4, 40, 0.3 + np.pi / 2], [0, 0, 40, 4, 1.9]])
    np.testing.assert_allclose(overlap(box, others), [1, 0.104], atol=1e-3)


@pytest.mark.parametrize("name", EXTRA)
def test_shapes_follow_selection_moving_and_joining(name):
    field = {"segment": "mask", "pose": "keypoints", "obb": "corners"}[name]
    found = found_in(name, ROWS[name])
    before = getattr(found, field).copy()
    parts = [found[1].moved(5, 7, (80, 90)), found[[]].moved(0, 0, (80, 90)), found[0].moved(5, 7, (80, 90))]
    whole = Detections.concatenate(parts)
    joined, each = whole.joined([[1, 0], [0]]).joined([[0], [1]]), getattr(whole, field)
    assert np.array_equal(getattr(joined, field)[1], each[0]) and np.array_equal(getattr(found, field), before)
    if name == "segment":
        assert np.array_equal(each, np.pad(before[::-1], [(0, 0), (7, 9), (5, 21)]))
        assert np.array_equal(joined.mask[0], each.any(axis=0))
    else:
        np.testing.assert_allclose(each[..., :2], before[::-1, :, :2] + (5, 7), atol=1e-4)
    if name == "pose":
        assert np.array_equal(joined.keypoints[0], [each[1, 0], each[0, 1]])
    if name == "obb":
        assert all(cv2.pointPolygonTest(joined.corners[0], x.tolist(), True) > -0.01 for x in each.reshape(-1, 2))
    nothing = found_in(name, ROWS[name], conf=0.99).moved(1, 1, (80, 90)).joined([])
    assert nothing.to_json() == "[]" and getattr(nothing, field).shape == (0, *each.shape[1:])


@pytest.mark.parametrize(("name", "key"), [("segment", "mask"), ("pose", "keypoints"), ("obb", "xyxyxyxy")])
def test_shapes_are_drawn_and_handed_to_supervision(monkeypatch, name, key):
    found, frame = found_in(name, ROWS[name], (640, 640)), np.zeros((640, 640, 3), np.uint8)
    boxes = Detections(found.xyxy, found.confidence, found.class_id, found.names)
    assert (found.draw(frame) != boxes.draw(frame)).any() and not frame.any()
    monkeypatch.setitem(sys.modules, "supervision", SimpleNamespace(Detections=dict))
    handed = found.to_supervision()
    assert len({**handed, **handed["data"]}[key]) == 2


@pytest.mark.parametrize("name", EXTRA)
def test_likeness_falls_when_only_the_shape_changes(name):
    task, rows = task_of(name), np.array(ROWS[name], np.float32)
    rows = task.with_corners(rows, "rows")
    other = rows.copy()
    other[:, 6:] += {"segment": -2 * rows[:, 6:], "pose": [9, 9, 0] * 2, "obb": 1.5}[name]
    assert task.likeness(rows, rows, waves(), waves()) == pytest.approx(1, abs=1e-3)
    assert (task.likeness(rows, other, waves(), waves()) < 0.6).all()
