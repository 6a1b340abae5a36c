from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgeattn import Detections
from edgeattn.evaluation.intervals import Resampled, rankings
from edgeattn.evaluation.labels import Box, Dataset, make_sample
from edgeattn.evaluation.scores import score


def scenes(seed, images, shakes=(3,)):
    """Crowded labels of two classes, some optional; and for each shake, detections that are that far off."""
    random, samples, found = np.random.default_rng(seed), [], [[] for _ in shakes]
    for number in range(images):
        corners = random.uniform(0, 60, (random.integers(1, 7), 2))
        xyxy, ids = np.hstack([corners, corners + 40]), random.integers(0, 2, len(corners))
        boxes = [Box(box, one, *(random.random(2) < 0.15)) for box, one in zip(xyxy, ids, strict=True)]
        samples.append(make_sample(Path(f"{number}.png"), boxes))
        rows = random.integers(0, len(xyxy), 8)
        errors, scores = random.normal(size=(8, 4)), random.random(8).round(2)
        for own, shake in zip(found, shakes, strict=True):
            own.append(Detections((xyxy[rows] + shake * errors).astype(np.float32), scores, ids[rows]))
    return Dataset(("a", "b"), tuple(samples)), *found


def change(dataset, before, after):
    first, second = (Resampled(list(rankings(dataset, found))) for found in (before, after))
    return second.change_from(first)


@pytest.mark.parametrize("seed", range(6))
def test_weighted_ap_is_cocos_on_the_images_repeated(seed):
    dataset, found = scenes(seed, 10)
    drawn = np.sort(np.random.default_rng(seed).integers(0, 10, 10))
    # With no ties, since a copy's place among equal scores is arbitrary.
    apart = [
        Detections(x.xyxy, x.confidence + (8 * at + np.arange(8)) * 1e-5, x.class_id) for at, x in enumerate(found)
    ]
    for chosen, detections in (np.arange(10), found), (drawn, apart):
        repeated = replace(dataset, samples=tuple(dataset.samples[at] for at in chosen))
        expected = [each.ap for each in score(repeated, [detections[at] for at in chosen]).per_class]
        weights = np.bincount(chosen, minlength=10)[None]
        assert [each.ap(weights)[0] for each in rankings(dataset, detections)] == pytest.approx(expected)


def test_a_real_loss_is_told_from_noise_and_more_images_narrow_the_interval():
    dataset, exact, worse = scenes(0, 64, (2, 3))
    overall, by_class = change(dataset, exact, worse)
    assert overall.low < overall.ap < overall.high < 0 and not any(each.is_noise for each in by_class)
    assert change(dataset, exact, worse)[0] == overall and change(dataset, exact, exact)[0].is_noise
    few = change(replace(dataset, samples=dataset.samples[:16]), exact[:16], worse[:16])[0]
    assert 1.4 < (few.high - few.low) / (overall.high - overall.low) < 3


def test_a_few_images_get_no_interval():
    overall = change(*scenes(0, 4, (2, 9)))[0]
    assert overall.ap < 0 and overall.low is None and overall.is_noise and "too few" in str(overall)
