"""BatchNorm's statistics against a `forward` that a fork changed."""

import copy
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import edgeattn
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import to_input
from edgeattn.graph.photos import sample_canvases
from edgeattn.media.sources.images import read_image
from edgeattn.models.load import load_model
from edgeattn.models.statistics import check_statistics
from tests.models import fork
from tests.models.fork import pickle_model
from tests.models.tiny import randomise

DEMO = Path(edgeattn.__file__).parent / "assets" / "demo"


@cache
def demo():
    return load_model(DEMO / "bccd.safetensors")


def trained_with(model, path, edit, folder=DEMO / "calibration"):
    """A copy whose statistics were recorded while the block at `path` gave `edit(input, output)`."""
    model = copy.deepcopy(model)
    canvases = sample_canvases(map(read_image, sorted(folder.rglob("*.jpg"))[:4]), (256, 256))
    with model.get_submodule(path).register_forward_hook(lambda _, inputs, y: edit(inputs[0], y)):
        for norm in model.modules():
            norm.training = isinstance(norm, nn.BatchNorm2d)
            norm.momentum = 1.0
        with torch.no_grad():
            model(torch.from_numpy(to_input(canvases, "float_nchw_rgb")))
    return model.eval()


def test_the_demo_model_is_confirmed():
    assert check_statistics(demo().model, demo().imgsz)


@pytest.mark.parametrize(
    ("path", "edit", "message"),
    [
        ("model.10", lambda x, y: x + y, r"model\.10 \(SPPF\).* input added"),
        ("model.4.m.0", lambda x, y: y - x, r"model\.4\.m\.0 \(Bottleneck\).* without its residual"),
        ("model.17", lambda x, y: -y, r"model\.18 \(Conv\).* recorded something other"),
    ],
    ids=["residual added", "residual removed", "other arithmetic"],
)
def test_a_changed_forward_is_refused(tmp_path, path, edit, message):
    weights = pickle_model(tmp_path / "best.pt", trained_with(demo().model, path, edit), train_args={"imgsz": 256})
    with pytest.raises(EdgeAttnError, match=f"{message}.*--fork DIR"):
        edgeattn.export_onnx(weights, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_weights_alone_are_tested_too_and_training_is_not_stopped(tmp_path):
    model = trained_with(demo().model, "model.10", lambda x, y: x + y)
    torch.save(model.state_dict(), path := tmp_path / "bare.pth")
    with pytest.raises(EdgeAttnError, match="statistics contradict"):
        load_model(path, model.config)
    assert not load_model(path, model.config, training=True).confirmed


def test_a_block_put_in_after_training_is_no_changed_forward():
    model = copy.deepcopy(demo().model)
    model.model[6] = nn.Sequential(model.model[6], randomise(fork.ultralytics_cbam(model.model[6].cv2.bn.num_features)))
    assert check_statistics(model.eval(), 256)


def test_statistics_that_no_images_gave_say_nothing():
    assert not check_statistics(randomise(copy.deepcopy(demo().model)), 256)
    assert not check_statistics(demo().model.fuse(), 256)


def test_the_test_leaves_the_model_as_it_was():
    model, x = demo().model, torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    before = model(x)[0][0]
    check_statistics(model, 64)
    assert torch.equal(model(x)[0][0], before)


def test_a_briefly_trained_model_is_not_refused(data):
    assert load_model(data / "weights" / "bccd-yolov10n-ema.pt").confirmed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sppf"),
    [
        *((name, 9) for name in ("yolov5n-classic", "yolov8n", "yolov10n", "user-yolo11n", "bccd-yolov10n-psa_ema")),
        ("bccd-yolov10n-cbam", 10),
        ("user-yolo26n", 9),
    ],
)
def test_real_checkpoints_pass_until_a_residual_is_added_to_sppf(data, name, sppf):
    loaded = load_model(data / "weights" / f"{name}.pt")
    assert loaded.confirmed
    changed = trained_with(loaded.model, f"model.{sppf}", lambda x, y: x + y, data / "coco-calib")
    with pytest.raises(EdgeAttnError, match=rf"model\.{sppf} \(SPPF\)"):
        check_statistics(changed, loaded.imgsz)
