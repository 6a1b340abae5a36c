"""Segmentation, pose and oriented-box checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgeattn
from edgeattn.core.errors import EdgeAttnError
from edgeattn.diagnostics.inspection.checkpoints import summarise_model
from edgeattn.export import to_onnx
from edgeattn.graph.photos import BUNDLED
from edgeattn.media.sources.images import read_image
from edgeattn.models.load import load_model
from tests.models.families import TASK_FAMILIES, TASK_STEP, fill, picture
from tests.models.fork import distance, layer, pickle_model

EXPECTED = json.loads(Path(__file__).with_name("task_families.json").read_text())
TASKS = {"seg": "segment", "pose": "pose", "obb": "obb"}


def made(family):
    return fill(load_model(config=TASK_FAMILIES[family]).model)


@pytest.mark.parametrize("family", TASK_FAMILIES)
@torch.no_grad()
def test_every_way_in_gives_what_the_familys_own_code_does(tmp_path, family):
    loaded = load_model(pickle_model(tmp_path / "best.pt", made(family)))
    assert not [note for note in loaded.notes if "taken to compute" in note]
    assert summarise_model(loaded).facts["Task"] == TASKS[family.split("-")[1]]
    torch.save(loaded.model.state_dict(), bare := tmp_path / "bare.pth")
    for model in (loaded.model, loaded.model.fuse(), load_model(bare, TASK_FAMILIES[family]).model):
        xyxy, logits, extra, *prototypes = model.head.decode(model(picture(model.channels)), model.strides)
        numbers = torch.cat([x.flatten() for x in (torch.cat([xyxy, logits.sigmoid(), extra], 2), *prototypes)])
        np.testing.assert_allclose(numbers[::TASK_STEP], EXPECTED[family], atol=2e-4, rtol=1e-4)
        assert model.head.nms == (not family.startswith("26"))


@pytest.mark.parametrize("family", TASK_FAMILIES)
def test_a_checkpoint_is_exported_and_gives_its_shapes(tmp_path, family):
    lines, weights = [], pickle_model(tmp_path / "best.pt", made(family))
    exported = edgeattn.export_onnx(weights, tmp_path / "m.onnx", imgsz=(64, 96), batch=2, progress=lines.append)
    assert exported.box_error < 0.01 and any("cover" in line.text for line in lines)
    with edgeattn.Detector(exported.path, conf=0.05, device="cpu") as detector:
        found = detector(read_image(BUNDLED / "coffee.jpg"))
    shapes = {"seg": found.polygons, "pose": found.keypoints, "obb": found.corners}
    assert len(shapes.pop(family.split("-")[1])) == len(found) > 0 and not any(shapes.values())


@pytest.mark.parametrize(
    ("family", "part"),
    [("v8-seg", "cv4.1.2"), ("v8-seg", "proto.cv3.conv"), ("v8-pose", "cv4.0.2"), ("v8-obb", "cv4.1.2")],
)
def test_the_export_check_compares_more_than_boxes(monkeypatch, family, part):
    def wrongly(fused, shape):
        fused.head.get_submodule(part).bias.data[-1] += 0.03
        return trace(fused, shape)

    trace, loaded = to_onnx.trace, load_model(config=TASK_FAMILIES[family])
    fill(loaded.model)
    monkeypatch.setattr(to_onnx, "trace", wrongly)
    with pytest.raises(EdgeAttnError, match="differs from PyTorch"):
        to_onnx.export_onnx(loaded, (64, 64))


def test_what_only_training_uses_is_left_out(tmp_path):
    model = made("26-pose")
    model.head.flow_model = layer("RealNVP", s=nn.Linear(2, 2))
    model.head.cv4_sigma, model.head.one2one_cv4_sigma = (nn.ModuleList([nn.Conv2d(10, 4, 1)]) for _ in range(2))
    assert distance(load_model(pickle_model(tmp_path / "best.pt", model)).model, model) == 0


@pytest.mark.parametrize(("gone", "nms"), [("cv", False), ("one2one_", True)])
def test_either_set_of_branches_may_have_been_fused_away(tmp_path, gone, nms):
    model = made("26-seg")
    for name in [name for name in model.head._modules if name.startswith(gone)]:
        delattr(model.head, name)
    loaded = load_model(pickle_model(tmp_path / "best.pt", model)).model
    assert loaded.head.nms == nms and distance(loaded.fuse(), model) < 1e-3


@pytest.mark.parametrize("change", [{"kpt_shape": (3, 3)}, {"kpt_shape": (1, 6)}, {"cv5": nn.Conv2d(1, 1, 1)}])
def test_a_head_of_another_form_is_sent_to_its_fork(tmp_path, change):
    model = made("v8-pose")
    for name, value in change.items():
        setattr(model.head, name, value)
    with pytest.raises(EdgeAttnError, match=r"(?s)Pose.*--fork DIR"):
        load_model(pickle_model(tmp_path / "best.pt", model))


@pytest.mark.parametrize(("family", "recorded"), [("v8-seg", 0.3), ("v8-obb", None)])
def test_the_recorded_ap_is_the_tasks_own(tmp_path, family, recorded):
    metrics = {"metrics/mAP50-95(B)": 0.5, **({"metrics/mAP50-95(M)": recorded} if recorded else {})}
    settings = {"task": TASKS[family.split("-")[1]]}
    path = pickle_model(tmp_path / "best.pt", made(family), train_metrics=metrics, train_args=settings)
    assert load_model(path).train_ap == recorded


def test_training_is_for_yolov10_detectors(tmp_path):
    for weights, config in (pickle_model(tmp_path / "best.pt", made("26-seg")), None), (None, TASK_FAMILIES["v8-obb"]):
        with pytest.raises(EdgeAttnError, match="trains YOLOv10 only: box detectors"):
            load_model(weights, config, training=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n-seg", "user-yolo26n-seg"])
def test_real_segmentation_checkpoints_agree_with_their_statistics(data, name):
    loaded = load_model(data / "weights" / f"{name}.pt")
    assert loaded.confirmed and loaded.model.head.description().extra == (32,)
