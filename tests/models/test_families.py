"""YOLOv5, v8, 11, 12 and 26, from a checkpoint to detections."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgeattn
from edgeattn.core.errors import EdgeAttnError
from edgeattn.diagnostics.inspection.checkpoints import summarise_model
from edgeattn.diagnostics.inspection.maps import attention_maps
from edgeattn.graph.photos import BUNDLED
from edgeattn.media.sources.images import read_image
from edgeattn.models.attention.area import AreaAttention, SplitAreaAttention
from edgeattn.models.blocks import Conv
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import load_model
from tests.models import fork
from tests.models.families import FAMILIES, STEP, fill, picture
from tests.models.fork import distance, pickle_model
from tests.models.tiny import pictures, randomise, tiny_config

EXPECTED = json.loads(Path(__file__).with_name("families.json").read_text())


def made(family):
    return fill(load_model(config=FAMILIES[family]).model)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_way_in_gives_what_the_familys_own_code_does(tmp_path, family):
    loaded = load_model(pickle_model(tmp_path / "best.pt", made(family)))
    assert not [note for note in loaded.notes if "taken to compute" in note]
    save_checkpoint(saved := tmp_path / "best.safetensors", loaded.model, loaded.names)
    torch.save(loaded.model.state_dict(), bare := tmp_path / "bare.pth")
    filled = load_model(bare, {**FAMILIES[family], "nc": 80})
    assert not filled.untrained and not filled.unused
    expected = np.array(EXPECTED[family])
    for model in (loaded.model, loaded.model.fuse(), load_model(saved).model, filled.model):
        xyxy, logits = model.head.decode(model(picture(model.channels)), model.strides)
        np.testing.assert_allclose(xyxy[0, ::STEP], expected[:, :4], atol=0.01)
        np.testing.assert_allclose(logits[0, ::STEP].sigmoid(), expected[:, 4:], atol=1e-4)
        assert model.head.nms == (family != "26")


@pytest.mark.parametrize(("family", "layout"), [("v5-early-grey", "candidates"), ("12", "candidates"), ("26", "rows")])
def test_a_checkpoint_is_exported_and_detects(tmp_path, family, layout):
    lines = []
    weights = pickle_model(tmp_path / "best.pt", made(family))
    exported = edgeattn.export_onnx(weights, tmp_path / "m.onnx", imgsz=(64, 96), batch=2, progress=lines.append)
    assert exported.box_error < 0.01 and exported.info.output_layout == layout
    assert any("every anchor" in line.text and "rebuild" in line.text for line in lines)
    assert "not with the code that trained it" in exported.notes[-1] and "cannot test" in exported.notes[-1]
    with edgeattn.Detector(exported.path, conf=0.05, device="cpu") as detector:
        assert len(detector(read_image(BUNDLED / "coffee.jpg")))


def test_the_authors_form_of_area_attention(tmp_path):
    model = made("12")
    stacked = model.model[3].m[0][0].attn
    split = SplitAreaAttention(64, 2, area=4)
    del split.qkv
    split.qk, split.v = Conv(64, 128, activate=False), Conv(64, 64, activate=False)
    split.proj, split.pe = stacked.proj, stacked.pe
    order = torch.arange(192).view(2, 3, 32).transpose(0, 1).flatten()  # All of Q, then all of K, then all of V.
    for conv, rows in (split.qk, order[:128]), (split.v, order[128:]):
        conv.load_state_dict({key: t[rows] if t.dim() else t for key, t in stacked.qkv.state_dict().items()})
    model.model[3].m[0][0].attn = split
    loaded = load_model(pickle_model(tmp_path / "best.pt", model.eval())).model
    assert [type(block.attn) for block in loaded.model[3].m[0]] == [SplitAreaAttention, AreaAttention]
    assert max(distance(loaded, made("12")), distance(loaded.fuse(), made("12"))) < 1e-3


def test_attention_inside_another_family_is_loaded_listed_and_drawn(tmp_path):
    model = made("11-grey")
    model.model[5].m[0] = nn.Sequential(model.model[5].m[0], randomise(fork.paper_cbam(32)))
    loaded = load_model(pickle_model(tmp_path / "best.pt", model))
    assert distance(loaded.model.fuse(), model) < 1e-3
    facts = summarise_model(loaded).facts
    assert facts["Attention"] == "CBAM (model.5.m.0.1), PSABlock (model.6.m.0)"
    assert (facts["Head"], facts["Input"]) == ("needs NMS", "one channel")
    canvas = (255 * pictures(1)[0].permute(1, 2, 0)).byte().contiguous().numpy()
    assert [found.kind for found in attention_maps(loaded.model, canvas)] == ["CBAM", "PSABlock"]


@pytest.mark.parametrize("leftover", [None, nn.ModuleList([nn.Identity()] * 2)])
def test_a_yolo26_saved_after_fusing_keeps_its_nms_free_head(tmp_path, leftover):
    model = made("26")
    model.head.cv2 = model.head.cv3 = leftover
    loaded = load_model(pickle_model(tmp_path / "best.pt", model)).model
    assert not loaded.head.nms and distance(loaded, model) == 0


@pytest.mark.parametrize(
    ("family", "facts", "message"),
    [("v5", {"nc": 1}, "2 classes and records 1"), ("v8", {"stride": torch.tensor([16.0, 32.0])}, "records strides")],
)
def test_a_head_that_is_decoded_in_another_way_is_refused(tmp_path, family, facts, message):
    vars((model := made(family)).head).update(facts)
    with pytest.raises(EdgeAttnError, match=f"{message}.*--fork DIR"):
        load_model(pickle_model(tmp_path / "best.pt", model))


def test_other_channel_counts_are_refused(tmp_path):
    (model := made("v8")).model[0] = Conv(4, 8, 3, 2)
    with pytest.raises(EdgeAttnError, match="takes 4 channels"):
        load_model(pickle_model(tmp_path / "best.pt", model))


@pytest.mark.parametrize("family", ["v5", "v8", "26"])
def test_training_is_yolov10s_alone(tmp_path, family):
    path = pickle_model(tmp_path / "best.pt", made(family))
    for weights, config in (path, None), (path, tiny_config()), (None, FAMILIES[family]):
        with pytest.raises(EdgeAttnError, match="trains YOLOv10 only"):
            load_model(weights, config, training=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolov5n-classic"])
def test_real_checkpoints_find_the_astronaut(data, tmp_path, name):
    exported = edgeattn.export_onnx(data / "weights" / f"{name}.pt", tmp_path / "m.onnx", imgsz=256)
    assert "statistics agree" in exported.notes[-1]
    with edgeattn.Detector(exported.path, conf=0.4, device="cpu") as detector:
        assert detector(read_image(BUNDLED / "astronaut.jpg")).class_id.tolist() == [0]
