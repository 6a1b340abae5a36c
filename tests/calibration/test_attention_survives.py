"""FP16 and INT8 keep what attention contributes.

The blood-cell models score the same without their attention blocks, so they cannot show that. Here an object's class
is the colour of a mark that lies beyond the reach of every convolution, and only attention can fetch it.
"""

import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest

import edgeattn
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.scores import CONFIDENCE, score
from edgeattn.graph.reading import read_network
from tests.support.networks import in_half
from tests.support.tiny import NAMES

torch = pytest.importorskip("torch")
from edgeattn.models.checkpoint import save_checkpoint  # noqa: E402
from edgeattn.models.load import load_model  # noqa: E402
from edgeattn.training.assign import Targets  # noqa: E402
from edgeattn.training.learner import Learner  # noqa: E402
from edgeattn.training.workers import Worker  # noqa: E402

SIZE, STEPS = 96, 350
CONFIG = """
scales: {n: [1, 1, 64]}
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, PSA_EMA, [{heads: 2, reduction_ratio: 1}]]
head:
  - [[3], 1, v10Detect, [nc]]
"""


def scenes(count, random):
    """A white square on the left, and on the right edge a mark in the colour of its class."""
    bgr = random.integers(70, 110, (count, SIZE, SIZE, 3), np.uint8)
    corners, class_id = random.integers((2, 2), (18, 70), (count, 2)), np.arange(count) % len(NAMES)
    xyxy = np.hstack([corners, corners + random.integers(16, 24, (count, 1))])
    for picture, (x1, y1, x2, y2), colour, top in zip(bgr, xyxy, class_id, random.integers(0, 56, count), strict=True):
        picture[y1:y2, x1:x2], picture[top : top + 40, -16:] = 255, 255 * np.eye(3)[colour]
    return bgr, xyxy.astype(np.float32), class_id


def trained(config, random):
    torch.manual_seed(0)
    learner = Learner(load_model(config=config, names=NAMES).model, Worker(torch.device("cpu")), 0.01, amp=False)
    for step in range(STEPS):
        bgr, xyxy, class_id = map(torch.from_numpy, scenes(6, random))
        learner.step(bgr, Targets(torch.arange(6), class_id, xyxy), step, STEPS)
    return learner.average


def write_labelled(folder, bgr, xyxy, class_id):
    folder.mkdir()
    (folder / "classes.txt").write_text("\n".join(NAMES))
    for index, (x1, y1, x2, y2) in enumerate(xyxy / SIZE):
        cv2.imwrite(str(folder / f"{index:02}.png"), bgr[index])
        line = class_id[index], (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        (folder / f"{index:02}.txt").write_text(" ".join(map(str, line)))
    return folder


@pytest.mark.slow
def test_a_model_that_needs_attention_keeps_its_ap(tmp_path):
    (config := tmp_path / "model.yaml").write_text(CONFIG)
    random = np.random.default_rng(0)
    model, test_scenes = trained(config, random), scenes(24, random)
    labelled = write_labelled(tmp_path / "labelled", *test_scenes)

    def export(name, network):
        save_checkpoint(weights := tmp_path / f"{name}.safetensors", network, NAMES, imgsz=SIZE)
        return edgeattn.export_onnx(weights, tmp_path / f"{name}.onnx", images=labelled).path

    def ap50(path):
        return edgeattn.evaluate(path, labelled, device="cpu").ap50

    without = copy.deepcopy(model)
    for parameter in without.model[3].attn.upsample.parameters():  # Its result is added to its input.
        parameter.zero_()
    assert ap50(export("bypassed", without)) < 0.6
    fp32 = export("whole", model)
    assert ap50(fp32) > 0.9

    int8 = edgeattn.calibrate(fp32, tmp_path / "int8.onnx", images=scenes(32, random)[0])
    assert int8.int8_share > 0.5 and ap50(int8.path) > 0.9

    # ONNX Runtime would compute FP16 in FP32, so this is ONNX's reference implementation.
    half = read_network(fp32).with_info(precision="fp16").as_stored()
    outputs = [in_half(half, bgr[None])[0] for bgr in test_scenes[0][:9]]
    rows = [output[output[:, 4] > CONFIDENCE] for output in outputs]
    found = [edgeattn.Detections(each[:, :4], each[:, 4], each[:, 5].astype(int)) for each in rows]
    dataset = load_dataset(labelled)
    assert score(replace(dataset, samples=dataset.samples[:9]), found).ap50 > 0.9
