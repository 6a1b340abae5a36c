"""Real checkpoints against the detections that Ultralytics gives for them."""

import json

import numpy as np
import pytest
import torch

from edgeattn.core.letterbox import letterbox, to_input
from edgeattn.media.sources.images import read_image
from edgeattn.models.head import decode_levels
from edgeattn.models.load import load_model


@pytest.mark.parametrize("name", ["yolov10n", "bccd-yolov10n-ema", "bccd-yolov10n-psa_ema", "bccd-yolov10n-cbam"])
def test_reference_detections(data, name):
    reference = json.loads((data / "reference" / f"{name}.json").read_text())
    model = load_model(data / "weights" / f"{name}.pt").model.fuse()
    for image, rows in reference["detections"].items():
        canvas, placement = letterbox(read_image(data / image), (reference["imgsz"],) * 2)
        xyxy, logits = decode_levels(model(torch.from_numpy(to_input(canvas[None], "float_nchw_rgb"))), model.strides)
        boxes, scores = placement.to_source(xyxy[0].numpy()), logits[0].sigmoid().numpy()
        assert (scores > reference["conf"]).sum() == len(rows)
        for *box, score, class_id in rows:
            assert ((np.abs(boxes - box).max(1) < 1) & (np.abs(scores[:, int(class_id)] - score) < 0.005)).any()


@pytest.mark.parametrize("variant", ["ema", "psa_ema", "cbam"])
def test_the_named_configs_are_the_models_that_forks_train(data, variant):
    loaded = load_model(data / "weights" / f"bccd-yolov10n-{variant}.pt", f"yolov10-{variant}")
    assert not loaded.untrained and not loaded.unused and 0.6 < loaded.train_ap < 0.65


def test_the_first_release_is_reported_to_lack_names(data):
    assert "--names" in load_model(data / "weights" / "yolov10n.pt").notes[0]
