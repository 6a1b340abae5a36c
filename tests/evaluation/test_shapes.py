"""Mask, keypoint and rotated AP, and the labels that they need."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_masks
from PIL import ExifTags, Image

from edgeattn.core.description.head import Head
from edgeattn.core.detections import Detections
from edgeattn.core.errors import EdgeAttnError
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.scores import score
from edgeattn.evaluation.shapes.truth import Truth
from edgeattn.tasks.obb import Corners, corners_of
from edgeattn.tasks.pose import Keypoints
from edgeattn.tasks.segment import Masks
from tests.evaluation.formats import HEIGHT, WIDTH, write_images

SEGMENT, OBB, POSE = Head("segment", extra=(32,)), Head("obb", extra=(1,)), Head("pose", extra=(2, 3))
BOX, TRIANGLE = [16, 12, 64, 48], [16, 12, 80, 12, 16, 60]
LINE = "0 0.1 0.1 0.5 0.1 0.1 0.5"


def coco(root, annotations, size_wh=(WIDTH, HEIGHT)):
    write_images(root, {"a": {}})
    usual = {"image_id": 1, "category_id": 1, "bbox": BOX, "iscrowd": 0}
    stored = {
        "images": [{"id": 1, "file_name": "a.png", "width": size_wh[0], "height": size_wh[1]}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{**usual, "id": number, **entry} for number, entry in enumerate(annotations, 1)],
    }
    (root / "labels.json").write_text(json.dumps(stored))
    return root / "labels.json"


def yolo(root, lines, stated=""):
    write_images(root / "val", {"a": {}})
    (root / "val/a.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(f"val: val\nnames: [cell]\n{stated}")
    return root / "data.yaml"


def found(boxes, shapes):
    xyxy = np.array(boxes, np.float32)
    return Detections(xyxy, np.linspace(0.9, 0.1, len(xyxy)), np.zeros(len(xyxy), int), shapes=shapes)


def masked(masks):
    boxes = [(x, y, x + w, y + h) for x, y, w, h in map(cv2.boundingRect, masks)]
    pieces = (
        [SimpleNamespace(left=x1, top=y1, pixels=lambda part=mask[y1:y2, x1:x2]: part > 0)]
        for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True)
    )
    return found(boxes, Masks(np.fromiter(pieces, object), (HEIGHT, WIDTH)))


def filled(polygon):
    return np.ascontiguousarray(coco_masks.decode(coco_masks.frPyObjects([polygon], HEIGHT, WIDTH)[0]))


def packed(mask):
    return {"size": mask.shape, "counts": coco_masks.encode(np.asfortranarray(mask))["counts"].decode()}


def listed(mask):
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    return {"size": mask.shape, "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


def likeness(labels, head, detections):
    dataset = load_dataset(labels)
    return Truth(dataset, head).compare(dataset.samples[0], detections)[0]


def both_scores(labels, head, detections, kind):
    """Ours, and that of COCO's own procedure on whole masks or keypoints."""
    truth = Truth(dataset := load_dataset(labels), head)
    ours = score(truth.dataset, [detections], [truth.compare(dataset.samples[0], detections)])
    rows = zip(detections.plain(), detections.shapes.coco(), strict=True)
    results = [
        {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": confidence, **shape}
        for ((x1, y1, x2, y2), confidence, _), shape in rows
    ]
    judge = COCOeval_faster(known := COCO(str(labels)), known.loadRes(results), kind)
    judge.run()
    return ours.ap, judge.stats[0]


@pytest.mark.parametrize("seed", range(5))
def test_mask_ap_is_cocos(tmp_path, seed):
    rng, annotations, guesses = np.random.default_rng(seed), [], []
    for index in range(9):
        spokes = rng.uniform(8, 30, 7) * np.exp(2j * np.pi * np.arange(7) / 7)
        points = np.column_stack([spokes.real, spokes.imag]) + rng.uniform(0, (WIDTH, HEIGHT))
        mask = filled(polygon := points.ravel().tolist())
        outline = [[polygon], packed(mask), listed(mask)][index % 3]
        area, box = int(mask.sum()), cv2.boundingRect(mask)
        annotations.append({"segmentation": outline, "area": area, "bbox": box, "iscrowd": int(index == 2)})
        guesses += [filled((points + rng.normal(0, noise, (7, 2))).ravel().tolist()) for noise in (1, 3)]
    ours, theirs = both_scores(coco(tmp_path, annotations), SEGMENT, masked(guesses), "segm")
    assert 0.2 < ours < 0.9 and ours == pytest.approx(theirs)


@pytest.mark.parametrize("seed", range(5))
def test_keypoint_ap_is_cocos(tmp_path, seed):
    rng, annotations, guesses = np.random.default_rng(seed), [], []
    for index in range(8):
        corner = rng.uniform(0, 90, 2)
        points = np.column_stack([corner + rng.uniform(0, 30, (17, 2)), rng.integers(0, 3, 17) * (index > 0)])
        entry = {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
        annotations.append({**entry, "bbox": [*corner, 30, 30], "area": 500})
        guesses += [points + rng.normal(0, noise, (17, 3)) for noise in (0.7, 2)]
    boxes = [(*points[:, :2].min(axis=0), *points[:, :2].max(axis=0)) for points in guesses]
    detections = found(boxes, Keypoints(np.array(guesses)))
    ours, theirs = both_scores(coco(tmp_path, annotations), Head("pose", extra=(17, 3)), detections, "keypoints")
    assert 0.2 < ours < 0.9 and ours == pytest.approx(theirs)


def test_rotated_iou_is_the_share_of_pixels(tmp_path):
    boxes = np.random.default_rng(0).uniform((50, 45, 15, 15, -3), (110, 75, 60, 60, 3), (12, 5))
    boxes[6], boxes[7] = boxes[0], boxes[1] * (1, 1, 0.5, 1, 1)  # The same box, and one that shares two sides.
    corners = corners_of(boxes)
    lines = [" ".join(map(str, [0, *(box[::-1] / (WIDTH, HEIGHT)).ravel()])) for box in corners[:6]]
    alike = likeness(yolo(tmp_path, lines), OBB, found(np.zeros((6, 4)), Corners(corners[6:])))
    drawn = coco_masks.frPyObjects((10 * corners).reshape(12, 8).tolist(), 10 * HEIGHT, 10 * WIDTH)
    np.testing.assert_allclose(alike, coco_masks.iou(drawn[6:], drawn[:6], [0] * 6), atol=0.005)
    assert (alike[0, 0], alike[1, 1]) == pytest.approx((1, 0.5), abs=1e-4)


def test_every_way_to_write_a_mask_gives_the_same(tmp_path):
    mask = filled(TRIANGLE)
    forms = [[TRIANGLE], TRIANGLE, [TRIANGLE, [1, 1, 2, 2]], [np.reshape(TRIANGLE, (3, 2)).tolist()], listed(mask)]
    assert likeness(coco(tmp_path, [{"segmentation": x} for x in forms]), SEGMENT, masked([mask])).min() == 1
    assert likeness(yolo(tmp_path, [LINE, LINE]), SEGMENT, masked([mask])).tolist() == [[1]]


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_masks_follow_their_image_when_it_is_scaled_or_turned(tmp_path, orientation):
    mask = filled(TRIANGLE)
    outlines = [{"segmentation": outline} for outline in ([TRIANGLE], packed(mask))]
    labels, stored = coco(tmp_path, outlines), Image.fromarray(mask.repeat(2, 0).repeat(2, 1) * 255)
    (exif := stored.getexif())[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", "JPEG", exif=exif, quality=100)
    shown = (load_dataset(labels).samples[0].read()[..., 0] > 127).astype(np.uint8)
    polygon, runs = likeness(labels, SEGMENT, masked([shown]))[0]
    assert polygon > 0.95 and runs == 1


@pytest.mark.parametrize(
    ("points", "stated", "sigma"),
    [
        ("0.2 0.2 2 0 0 0", "kpt_shape: [2, 3]", 0.5),
        ("0.2 0.2 -1 -1", "kpt_shape: [2, 2]", 0.5),
        ("0.2 0.2 1 0.9 0.9 0", "kpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1, 0.3]", 0.1),
    ],
)
def test_yolo_keypoints_are_measured_against_their_box(tmp_path, points, stated, sigma):
    labels = yolo(tmp_path, [f"0 0.3 0.3 0.4 0.4 {points}"], stated)
    alike = likeness(labels, POSE, found([BOX], Keypoints(np.array([[[32 + 3, 24 + 4, 1], [99, 99, 1]]]))))
    assert alike.item() == pytest.approx(np.exp(-25 / (2 * 0.53 * 64 * 48 * (2 * sigma) ** 2)))


def test_a_few_objects_with_only_a_box_count_neither_way(tmp_path):
    box = {"bbox": [100, 60, 40, 40], "segmentation": []}
    truth = Truth(dataset := load_dataset(coco(tmp_path, [{"segmentation": [TRIANGLE]}] * 49 + [box])), SEGMENT)
    detections = masked([filled([100, 60, 140, 60, 140, 100, 100, 100]), *[filled(TRIANGLE)] * 49])
    assert truth.lacking == 1
    assert score(truth.dataset, [detections], [truth.compare(dataset.samples[0], detections)]).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("head", "entry", "message"),
    [
        (SEGMENT, {}, "task is segment, but no object .* mask"),
        (OBB, {"segmentation": listed(filled(TRIANGLE))}, "task is obb, but no object"),
        (POSE, {"segmentation": [TRIANGLE]}, "task is pose.*person_keypoints"),
        (SEGMENT, {"segmentation": [TRIANGLE[:-1]]}, "not pairs"),
        (SEGMENT, {"segmentation": "16,12"}, "neither"),
        (SEGMENT, {"segmentation": [[*TRIANGLE, 1e9, 5]]}, "far outside"),
        (OBB, {"segmentation": [[*TRIANGLE, None, 5]]}, "far outside"),
        (SEGMENT, {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.1, 0.5]], "bbox": [90, 70, 20, 20]}, "same units"),
        (SEGMENT, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "do not add up"),
        (SEGMENT, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "55"}}, "do not add up"),
        (SEGMENT, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "b'55'"}}, "not COCO's compressed"),
        (SEGMENT, {"segmentation": {"size": [WIDTH, HEIGHT], "counts": [0, 19200]}}, "120x160, and its image"),
        (SEGMENT, {"segmentation": {"counts": [0, 19200]}}, "'size' is missing"),
        (POSE, {"keypoints": [20, 20, 2] * 3}, "3 keypoints, and the model gives 2"),
        (POSE, {"keypoints": [20, 20] * 2}, "not three each"),
        (POSE, {"keypoints": [20, 20, 30] * 2}, "visibility is 30"),
        (POSE, {"keypoints": [0.6, 0.7, 2] * 2, "bbox": [90, 70, 20, 20]}, "same units"),
    ],
)
def test_bad_coco_shapes_are_named_and_do_not_trouble_a_detector(tmp_path, head, entry, message):
    dataset = load_dataset(coco(tmp_path, [entry] * 2))
    with pytest.raises(EdgeAttnError, match=message) as caught:
        Truth(dataset, head)
    assert "labels.json, at annotations[0]" in str(caught.value)


@pytest.mark.parametrize(
    ("head", "lines", "stated", "message"),
    [
        (SEGMENT, [LINE, "0 0.5 0.5 0.2 0.2"], "", "line 2: the object has a box and no mask"),
        (SEGMENT, ["0 0.3 0.3 0.4 0.4" + LINE[1:]], "", "box comes before the polygon"),
        (POSE, ["0 0.3 0.3 0.4 0.4 0.2 0.2 0.3 0.3"], "", "need kpt_shape"),
        (POSE, ["0 0.3 0.3 0.4 0.4 0.2 0.2 2"], "kpt_shape: [2, 3]", "line 1: 3 numbers follow the box"),
        (POSE, ["0 0.3 0.3 0.4 0.4 32 24 2 40 30 2"], "kpt_shape: [2, 3]", "far outside"),
        (POSE, ["0 0.3 0.3 0.4 0.4 0.2 0.2"], "kpt_shape: 2", "kpt_shape in data.yaml is not"),
        (POSE, ["0 0.3 0.3 0.4 0.4 0.2 0.2 0.3 0.3"], "kpt_shape: [2, 2]\nkpt_oks_sigmas: [1]", "not 2 positive"),
    ],
)
def test_bad_yolo_shapes_are_named(tmp_path, head, lines, stated, message):
    with pytest.raises(EdgeAttnError, match=message):
        Truth(load_dataset(yolo(tmp_path, lines, stated)), head)


def test_damaged_run_lengths_are_refused_or_fit_their_image(tmp_path):
    rng, mask = np.random.default_rng(0), filled(TRIANGLE)
    dataset, refused = load_dataset(coco(tmp_path, [{"segmentation": packed(mask)}])), 0
    outline = dataset.samples[0].marks[0].outline
    whole = outline["counts"]
    for start, length, count in rng.integers(0, (len(whole), 3, 20), (300, 3)):
        outline["counts"] = whole[:start] + "".join(map(chr, rng.integers(46, 114, count))) + whole[start + length :]
        try:
            assert 0 <= Truth(dataset, SEGMENT).compare(dataset.samples[0], masked([mask]))[0].item() <= 1
        except EdgeAttnError:
            refused += 1
    assert refused > 250
