"""Configs that once crashed or hung the parser, and faults that were blamed on the wrong thing."""

import json
import logging

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import edgeattn
from edgeattn.core.errors import EdgeAttnError
from edgeattn.export.to_onnx import export_onnx
from edgeattn.models.load import load_model
from tests.models.families import FAMILIES, fill
from tests.models.fork import pickle_model
from tests.models.test_configs import with_row
from tests.models.tiny import tiny_checkpoint, tiny_config

BOMB = "a: &a [1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


def rows(row, extra=""):
    return f"{extra}\nbackbone: [[-1, 1, Conv, [8, 3, 8]], {row}]\nhead: [[[1], 1, Detect, [nc]]]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB + "backbone: [*k]", "holds over"),
        ("base: yolov10\nnames: &a [*a]", "nests them"),
        ("base: yolov10\ninsert: {4: {module: SE, from: &a [*a]}}", "nests them"),
        ("[" * 1000, "not a YAML config"),
        ("base: yolov10\nnc: !!int x", "not a YAML config"),
        ("base: yolov10\nnc: 2020-13-45", "not a YAML config"),
        ("base: yolov10\nnc: 1000000000", "class count"),
        ("base: yolov10\nreplace: [1]", "malformed"),
        ("base: yolov10\nscale: [n]", "no scale"),
        ("base: yolov10\nformat: one", "no version"),
        (rows("[-1, 1, Conv, [8, 1000]]"), "kernel_size"),
        (rows("[-1, 1, Conv, [8000, 100]]"), "500,000,000 weights"),
        (rows("[-1, 1, Conv, [100000]]"), "channels wide"),
        (rows("[-1, 100000, C2f, [8]]"), "repeated"),
        (rows("[-1, 1, nn.Upsample, [None, 1000]]"), "scale_factor"),
        (rows("[-1, 2, nn.Upsample, [None, 8]]"), "four times"),
        (rows("[-1, 1, Conv, [8]]", "anchors: 1000000000"), "500,000,000 weights"),
        (rows(", ".join(["[-1, 1, GE, []]"] * 501)), "can have 500"),
    ],
    ids=range(18),
)
def test_a_wild_config_is_refused(tmp_path, text, message):
    (path := tmp_path / "m.yaml").write_text(text)
    with pytest.raises(EdgeAttnError, match=message):
        load_model(config=path)


def test_names_may_come_through_a_merge_key(tmp_path):
    (path := tmp_path / "m.yaml").write_text(rows("[-1, 1, GE, []]", "<<: {names: [cat]}"))
    assert load_model(config=path).names == ("cat",)


@pytest.mark.parametrize(("arguments", "width"), [([512, 2, 2, 0], 128), ([256, 2, 2], 64), ([256, 100, 2, 2], 100)])
def test_a_transposed_convolutions_row_is_read_as_yolo_or_as_pytorch_writes_it(arguments, width):
    layer = with_row("nn.ConvTranspose2d", arguments)
    assert (layer.weight.shape, layer.stride) == ((256, width, 2, 2), (2, 2))


def test_a_format_written_as_text_is_read(tmp_path):
    assert load_model(config={**tiny_config(), "format": "1"}).model.classes == 3
    with safe_open(path := tiny_checkpoint(tmp_path / "w.safetensors"), "pt") as file:
        record = {**json.loads(file.metadata()["edgeattn"]), "format": "1"}
    save_file(load_file(path), text := tmp_path / "text.safetensors", {"edgeattn": json.dumps(record)})
    assert load_model(text).imgsz == 64


@pytest.mark.parametrize(
    "place", ["torch.load", "edgeattn.models.checkpoint.safe_open", "edgeattn.models.rebuild._torch_layer"]
)
@pytest.mark.parametrize("take", [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytes(1 << 60)])
def test_a_lack_of_memory_is_not_a_damaged_file(tmp_path, monkeypatch, place, take):
    model, path = load_model(config=FAMILIES["v8"]), tmp_path / "w.pt"
    if "safe_open" in place:
        save_file(model.model.state_dict(), path)
    else:
        pickle_model(path, model.model)
    monkeypatch.setattr(place, lambda *_, **__: take())
    with pytest.raises(EdgeAttnError, match="Ran out of memory"):
        load_model(path)


def test_an_untrained_layer_does_not_excuse_dropping_a_trained_one(tmp_path):
    weights = tiny_checkpoint(tmp_path / "w.safetensors", "SE")
    (config := tmp_path / "m.yaml").write_text("base: yolov10\nscales: {t: [0.1, 0.125, 512]}\ninsert: {2: GC}")
    with pytest.raises(EdgeAttnError, match=r"no place for trained layers \(model\.7\)"):
        edgeattn.export_onnx(weights, tmp_path / "m.onnx", model=config)


def test_whoever_opens_an_untrained_model_is_warned(tmp_path, caplog):
    (config := tmp_path / "m.yaml").write_text(rows("[-1, 1, GE, []]"))
    exported = edgeattn.export_onnx(None, tmp_path / "m.onnx", model=config, imgsz=64)
    with caplog.at_level(logging.WARNING, "edgeattn"):
        edgeattn.Detector(exported.path, device="cpu").close()
    assert "untrained weights (model)" in caplog.text


class Fragile(nn.Module):
    def forward(self, x):
        return (x * 1e6).sin()


class Branching(nn.Module):
    """Tracing sees a black picture."""

    def forward(self, x):
        return x if x.std((2, 3)).max() > 0.3 else -x


@pytest.mark.parametrize(("layer", "message"), [(Fragile, "own rounding explains"), (Branching, "branches")])
def test_a_failed_export_check_names_its_cause(layer, message):
    loaded = load_model(config=FAMILIES["v8"])
    fill(loaded.model).model[0].act = layer()
    with pytest.raises(EdgeAttnError, match=message):
        export_onnx(loaded, (64, 64))
