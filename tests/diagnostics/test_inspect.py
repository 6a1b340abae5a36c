"""`edgeattn inspect` on each kind of file, and attention maps."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

from edgeattn.diagnostics.inspection.checkpoints import summarise_model
from edgeattn.diagnostics.inspection.engines import describe_layer
from edgeattn.diagnostics.inspection.graphs import summarise_onnx
from edgeattn.diagnostics.inspection.maps import attention_maps
from edgeattn.export.to_onnx import export_onnx
from edgeattn.models.attention import VARIANTS
from edgeattn.models.load import load_model
from tests.models.tiny import tiny_checkpoint, tiny_model
from tests.support.tiny import tiny_model as tiny_onnx

CANVAS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def network():
    return export_onnx(tiny_model("CBAM"), (64, 64), batch=2).network


def test_stock_yolov10n_has_its_published_size():
    summary = summarise_model(load_model(config="yolov10n"))
    assert summary.parameters == 2_299_264 and summary.flops / 1e9 == pytest.approx(6.7, abs=0.1)


def test_a_checkpoint_and_its_maps(cli, tmp_path):
    path = tiny_checkpoint(tmp_path / "w.safetensors", "CBAM")
    cv2.imwrite(str(image := tmp_path / "é.png"), CANVAS[:31])
    code, text = cli("inspect", path, "--image", image, "-o", tmp_path / "maps.png")
    assert code == 0 and "*CBAM" in text and "CBAM (model.7), PSA (model.11)" in text and "3: red, green, blue" in text
    before, first, second = np.hsplit(cv2.imread(str(tmp_path / "maps.png"))[50:], 3)
    assert not np.array_equal(before, first) and not np.array_equal(first, second)
    assert "overwritten" in cli("inspect", path, "--image", image, "-o", image).text
    assert cli("inspect", path, "--image", image, "-o", tmp_path / "maps.png").code == 0


def test_the_output_is_checked_before_the_model_is_read(cli, tmp_path):
    (photo := tmp_path / "other.jpg").write_bytes(b"a photo")
    for output, says in (photo, "overwritten"), (tmp_path / "maps.pdf", "ends in .jpg"):
        assert says in cli("inspect", tmp_path / "missing.pt", "--image", "a.jpg", "-o", output).text


def test_a_config_by_name(cli):
    assert "*DANet" in cli("inspect", "yolov10-danet", "--imgsz", "64x96").text


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_onnx_file_agrees_with_its_checkpoint(network, tmp_path, precision):
    network.with_info(precision=precision).save(path := tmp_path / "m.onnx")
    layers = {layer.name: layer for layer in summarise_onnx(path).layers}
    for layer in summarise_model(tiny_model("CBAM")).layers[2:12]:
        found = layers[layer.name]
        assert (found.flops, found.parameters, found.attention) == (layer.flops, layer.parameters, layer.attention)
    assert layers["model.1"].precision == f"1 {precision.upper()}"


def test_an_onnx_file_is_inspected_without_torch(network, tmp_path):
    network.save(path := tmp_path / "m.onnx")
    code = "import sys; sys.modules['torch'] = None; from edgeattn.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "inspect", path], capture_output=True, text=True, check=True)
    assert "CBAM (model.7)" in done.stdout and "opset 17" in done.stdout


def test_an_engine_lists_its_layers_where_it_loads_and_its_metadata_anywhere(cli, standin, tmp_path):
    path = standin.write_engine(tmp_path / "m.engine", tiny_onnx())
    code, text = cli("inspect", path)
    assert code == 0 and "Layers" in text and "only where it loads" not in text
    standin.use("8.5.3.1")
    code, text = cli("inspect", "--engine", path)
    assert code == 0 and "64x64, batch 1" in text and "only where it loads" in text


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        ("/model.10/attn/MatMul", ""),
        ({"Name": "/model.10/cv1/Conv", "Inputs": [{"Format/Datatype": "Row major linear FP16 format"}]}, "FP16"),
        ({"Name": "x", "Metadata": "[ONNX Layer: /model.10/Add]", "Inputs": [{"Format/Datatype": "Int8"}]}, "INT8"),
    ],
)
def test_engine_layers_are_traced_to_their_blocks(entry, precision):
    layer = describe_layer(entry, {"model.1": "SE", "model.10": "PSA"})
    assert (layer.name, layer.attention, layer.precision) == ("model.10", "PSA", precision)


@pytest.mark.parametrize("arguments", [(), ("missing.onnx",), ("missing.pt",), ("m.onnx", "--image", "a.jpg")])
def test_bad_arguments(cli, arguments):
    code, text = cli("inspect", *arguments)
    assert code == 1 and text.startswith("error: ")


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "-" not in name or name.endswith(("cross", "cbam"))])
def test_every_module_has_a_map(variant):
    model = tiny_model(variant).model
    maps = attention_maps(model, CANVAS)
    assert [found.path for found in maps] == list(model.attention_blocks())
    assert all(np.isfinite(found.values).all() and found.values.std() > 0 for found in maps)
    assert all(found.values.shape[1] == 1.5 * found.values.shape[0] for found in maps)


def test_the_map_is_bright_where_attention_goes():
    model = tiny_model("MHSA").model
    block = model.model[7]
    block.qkv.weight.data[:64], block.qkv.bias.data[:64] = 0, 1  # Every query wants large keys.
    block.qkv.weight.data[64:128] = 1
    spike = torch.zeros(1, 64, 4, 6)
    spike[..., 1, 4] = 1
    model.model[6].register_forward_hook(lambda *_: spike)
    found = attention_maps(model, CANVAS)[0]
    assert found.measure.startswith("attention received") and found.values[1, 4] == pytest.approx(24)
