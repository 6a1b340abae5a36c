import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import EdgeAttnError
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.tasks.detect import Detect, Wanted
from edgeattn.tasks.selection import decode

ROWS = np.array(
    [[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 9, 0.8, 1], [20, 20, 30, 30, 0.5, 0], [40, 40, 50, 50, 0.25, 1]], np.float32
)


def predictions(seed):
    random = np.random.default_rng(seed)
    boxes = np.concatenate([random.uniform(20, 40, (2, 200)), random.uniform(20, 30, (2, 200))])
    return np.concatenate([boxes, random.random((3, 200))]).astype(np.float32)


def row(output, anchor, class_id):
    x, y, width, height = output[:4, anchor]
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, output[4 + class_id, anchor], class_id]


def overlap(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"conf": 0.95, "iou": 0.5}, []),
        ({"conf": 0.25}, [0, 1, 2]),
        ({"conf": 0.2, "classes": np.array([1]), "max_det": 1}, [1]),
        ({"conf": 0.2, "classes": np.array([])}, []),
        ({"conf": 0.25, "iou": 0.7}, [0, 2]),
        ({"conf": 0.25, "iou": 0.95}, [0, 1, 2]),
    ],
)
def test_rows_are_filtered_into_a_new_array(options, kept):
    rows = decode(ROWS, "rows", **options)
    np.testing.assert_array_equal(rows, ROWS[kept])
    assert not np.shares_memory(rows, ROWS)


@given(st.integers(0, 99), st.sampled_from([0, 0.75, 1]))
def test_an_nms_free_head_gives_the_best_300_pairs(seed, conf):
    output = predictions(seed)
    pairs = [row(output, anchor, class_id) for anchor in range(200) for class_id in range(3)]
    expected = sorted((pair for pair in pairs if pair[4] > conf), key=lambda pair: -pair[4])[:300]
    np.testing.assert_allclose(decode(output, "anchors", conf), np.reshape(expected, (-1, 6)), atol=1e-4)


@given(st.integers(0, 99), st.sampled_from([0.5, 0.875, 1]))
def test_a_raw_head_gets_nms_within_each_class(seed, conf):
    output, expected = predictions(seed), []
    for box in sorted((row(output, a, output[4:, a].argmax()) for a in range(200)), key=lambda box: -box[4]):
        if box[4] > conf and all(kept[5] != box[5] or overlap(kept, box) <= 0.7 for kept in expected):
            expected.append(box)
    np.testing.assert_allclose(decode(output, "anchors_nms", conf), np.reshape(expected, (-1, 6)), atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("layout", ["rows", "anchors", "anchors_nms"])
@pytest.mark.parametrize("field", [0, 4])
def test_a_non_finite_output_is_an_error_even_below_the_threshold(bad, layout, field):
    output = np.zeros((7, 6), np.float16)
    output[(3, field) if layout == "rows" else (field, 3)] = bad
    with pytest.raises(EdgeAttnError, match="NaN or infinity"):
        decode(output, layout, 0.25)


def candidates(output, count):
    """What the graph lists of a dense output."""
    anchors = np.argsort(-output[4:].max(axis=0))[:count]
    ranked = [(anchor, np.argsort(-output[4:, anchor])) for anchor in anchors]
    listed = [row(output, a, 0)[:4] + [x for c in ids for x in (output[4 + c, a], c)] for a, ids in ranked]
    return np.array(listed, np.float32)


@given(st.integers(0, 99), st.sampled_from([0.3, 0.7]), st.booleans(), st.sampled_from([2, 300]))
def test_every_layout_that_needs_nms_gives_the_same(seed, iou, every_class, max_det):
    output, expected = predictions(seed), []
    pairs = [(a, c) for a in range(200) for c in (range(3) if every_class else [output[4:, a].argmax()])]
    for box in sorted((row(output, *pair) for pair in pairs), key=lambda box: -box[4]):
        if box[4] > 0.8 and all(kept[5] != box[5] or overlap(kept, box) <= iou for kept in expected):
            expected.append(box)
    objectness = np.insert(output, 4, 1, axis=0).T
    for layout, given_output in (
        ("anchors_nms", output),
        ("candidates", candidates(output, 200)),
        ("objectness", objectness),
    ):
        found = decode(given_output, layout, 0.8, None, iou, max_det, every_class)
        np.testing.assert_allclose(found, expected[:max_det], atol=1e-4)


def test_nms_looks_past_a_long_run_of_duplicates_and_keeps_empty_boxes_apart():
    rows = np.array([[0, 0, 9, 9, 0.9, 0]] * 50 + [[20, 20, 20, 20, 0.8, 0], [40, 40, 40, 40, 0.7, 0]], np.float32)
    assert decode(rows, "candidates", 0.25, max_det=3)[:, 0].tolist() == [0, 20, 40]


@pytest.mark.parametrize("layout", ["rows", "anchors_nms", "objectness"])
def test_a_score_above_one_is_never_a_result(layout):
    with pytest.raises(EdgeAttnError, match=r"1\.557 where a score"):
        decode(np.full((7, 6), 1.557, np.float32), layout, 0.25)


@pytest.mark.parametrize(("conf", "max_det", "capped"), [(0.2, 1, True), (0.2, 2, True), (0.25, 2, False)])
def test_running_out_of_candidates_counts_as_reaching_the_cap(conf, max_det, capped):
    task = Detect(ModelInfo(("a",), (64, 64), output_layout="candidates", max_det=2))
    output = np.array([[0, 0, 9, 9, 0.9, 0]] * 7 + [[0, 0, 9, 9, 0.25, 0]], np.float32)
    decoded = task.decode({"output0": output}, Wanted(conf, max_det=max_det))
    assert (len(decoded.rows), decoded.capped) == (1, capped)
