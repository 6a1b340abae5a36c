from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.core.letterbox import letterbox, to_input
from edgeattn.core.progress import listening
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.labels import Box, make_sample
from edgeattn.training.augment import Scene, augment
from edgeattn.training.batches import Batches, ImageCache, to_network
from edgeattn.training.splits import training_sets
from tests.evaluation.formats import edit, write_coco, write_yolo_project
from tests.support.tiny import picture
from tests.training.conftest import random_scenes


@given(seed=st.integers(0, 10_000), tiles=st.sampled_from([1, 4]))
def test_boxes_stay_on_their_objects(seed, tiles):
    box = (20, 10, 70, 50)
    red = Scene(picture(72, 96, red=box), np.array([box], np.float32), np.array([2]))
    empty = Scene(picture(96, 40), np.zeros((0, 4), np.float32), np.zeros(0, int))
    scenes = [red if index == seed % tiles else empty for index in range(tiles)]
    bgr, xyxy, class_id = augment(scenes, (96, 96), np.random.default_rng(seed), flip=True)
    redness = bgr[..., 2].astype(int) - bgr[..., 0]
    rows, columns = np.nonzero(redness > max(redness.max() / 2, 10))
    assert (bgr.shape, class_id.tolist()) == ((96, 96, 3), [2] * len(xyxy))
    if len(xyxy):
        assert xyxy[0] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
    else:
        assert len(rows) < 0.15 * 1.5**2 * 50 * 40


def test_training_sees_the_runtimes_pixels_at_an_awkward_size(tmp_path):
    frame = np.random.default_rng(0).integers(0, 256, (157, 377, 3), np.uint8)
    cv2.imwrite(str(tmp_path / "a.png"), frame)
    sample = make_sample(tmp_path / "a.png", [Box((0, 0, 377, 157), 0), Box((0, 0, 9, 9), 0, crowd=True)])
    scene = ImageCache((128, 128)).scene(sample)
    canvases = letterbox(frame, (128, 128))[0][None]
    assert np.array_equal(letterbox(scene.bgr, (128, 128))[0], canvases[0])
    assert scene.xyxy == pytest.approx(np.array([[0, 0, 128, 53]]), abs=1e-4)
    network_input = to_network(torch.from_numpy(canvases), torch.device("cpu"))
    assert np.allclose(network_input, to_input(canvases, "float_nchw_rgb"))


def test_batches_do_not_depend_on_threads_or_the_cache(shapes):
    plain = Batches(load_dataset(shapes, "train").samples, ImageCache((64, 64)), 5, seed=0, flip=True)
    small = ImageCache((64, 64), limit=3 * 48 * 64 * 3)
    pairs = list(zip(plain.epoch(3, True), replace(plain, cache=small, threads=2).epoch(3, True), strict=True))
    assert len(pairs) == 4
    assert all(torch.equal(a[0], b[0]) and torch.equal(a[1].xyxy, b[1].xyxy) for a, b in pairs)
    assert not torch.equal(pairs[0][0][0], next(plain.epoch(4, True))[0])
    assert 0 < len(small._kept) < 6


def test_processes_share_out_an_epoch(shapes):
    samples, seen = load_dataset(shapes, "train").samples, []
    for rank in 0, 1:
        pictures = ImageCache((64, 64))
        assert len(list(Batches(samples, pictures, 4, 0, True, rank, 2).epoch(0, mosaic=False))) == 2
        seen += pictures._kept
    assert sorted(sample.path for sample in seen) == [sample.path for sample in samples]


@pytest.mark.parametrize("kind", ["undivided", "val is train", "test only"])
def test_validation_images_are_held_out_where_there_is_no_val(tmp_path, kind):
    scenes = random_scenes(20, 0)
    if kind == "undivided":
        data = write_coco(tmp_path / "labels.json", tmp_path, scenes)
    else:
        data = write_yolo_project(tmp_path, train=scenes, test=random_scenes(3, 1))
    if kind == "val is train":
        edit(data, "names", "val: images/train\nnames")
    with listening((said := []).append):
        train, val = training_sets(str(data), None)
    assert (len(train.samples), len(val.samples), "held out" in said[0].text) == (18, 2, True)
    assert {sample.path.stem for sample in train.samples + val.samples} == set(scenes)
