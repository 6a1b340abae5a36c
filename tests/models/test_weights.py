"""Weights without a module tree, weights put into another config, our own checkpoints, and bad files."""

import json
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import read_names
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import load_model
from tests.models import fork
from tests.models.fork import distance, pickle_model, with_layer
from tests.models.tiny import NAMES, randomise, tiny_checkpoint, tiny_config, tiny_model


@cache
def stock():
    return randomise(load_model(config="yolov10n", classes=2).model)


def edited(**edits):
    return randomise(load_model(config={"base": "yolov10", "nc": 2, **edits}).model)


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: {"epoch": 3, "state_dict": {f"module.{key}": t for key, t in s.items()}}]
)
def test_a_state_dict_of_stock_yolov10_needs_no_config(tmp_path, wrap):
    torch.save(wrap(stock().state_dict()), tmp_path / "w.pth")
    loaded = load_model(tmp_path / "w.pth")
    assert distance(loaded.model, stock()) == 0 and not loaded.untrained
    assert "stock YOLOv10n" in loaded.notes[0] and "--names" in loaded.notes[1]


def test_scales_of_one_width_are_told_apart_by_depth(tmp_path):
    scales = {"shallow": [0.33, 0.125, 512], "deep": [0.67, 0.125, 512], "wide": [0.33, 0.25, 512]}
    config = {"base": "yolov10", "scales": scales}
    for scale in ("shallow", "deep"):
        save_file(load_model(config=config, scale=scale).model.state_dict(), tmp_path / "w.safetensors")
        assert load_model(tmp_path / "w.safetensors", config).model.config["scale"] == scale


@pytest.mark.parametrize(
    "entry",
    [
        {"module": "CBAM", "reduction": 8, "kernel": 3},
        {"module": "UltralyticsCBAM"},
        {"module": "ForkCBAM", "reduction": 4},
        {"module": "MultiScaleAttention", "factor": 8},
    ],
    ids=lambda entry: entry["module"],
)
def test_a_module_before_sppf_is_proved_by_its_keys(tmp_path, entry):
    model = edited(insert={8: entry})
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    assert distance(load_model(tmp_path / "w.safetensors").model, model) == 0


def test_a_head_count_is_never_guessed(tmp_path):
    ema = {"heads": 4, "reduction_ratio": 2}
    model = edited(
        insert={8: {"module": "EfficientMultiheadAttention", **ema}}, replace={10: {"module": "PSA_EMA", **ema}}
    )
    save_file(model.state_dict(), path := tmp_path / "w.safetensors")
    with pytest.raises(EdgeAttnError, match="head count"):
        load_model(path)
    assert distance(load_model(path, heads=4).model, model) == 0


def test_wiring_that_keys_cannot_prove_needs_the_config(tmp_path):
    config = {"base": "yolov10", "insert": {6: "UltralyticsCBAM"}}
    model = edited(**config)
    save_file(model.state_dict(), path := tmp_path / "w.safetensors")
    with pytest.raises(EdgeAttnError, match="--model"):
        load_model(path)
    # The fork's YAML just says CBAM. The keys say which.
    assert distance(load_model(path, {**config, "insert": {6: "CBAM"}}).model, model) == 0


def test_a_hugging_face_repository_by_folder_and_by_name(tmp_path, monkeypatch):
    (folder := tmp_path / "snapshot").mkdir()
    save_file({f"model.{key}": t for key, t in stock().state_dict().items()}, folder / "model.safetensors")
    config = {"model": "yolov10n.yaml", "task": "detect", "names": {"1": "dog", "0": "cat"}}
    (folder / "config.json").write_text(json.dumps(config))

    def download(name, allow_patterns):
        if name != "jameslahm/yolov10n":
            raise ConnectionError
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for source in (folder, "jameslahm/yolov10n"):
        loaded = load_model(source)
        assert (loaded.names, loaded.license, distance(loaded.model, stock())) == (("cat", "dog"), "AGPL-3.0", 0)
    with pytest.raises(EdgeAttnError, match="no local file or folder nobody/nothing"):
        load_model("nobody/nothing")
    with pytest.raises(EdgeAttnError, match="no file"):
        load_model("runs/best.pt")


def test_stock_weights_are_renumbered_around_inserted_modules(tmp_path):
    model = tiny_model().model
    path = pickle_model(tmp_path / "w.pt", model, train_metrics={"metrics/mAP50-95(B)": 0.5})
    inserts = {4: "GC", 8: ["MHSA", "DANet"], 13: "PositionAttention", 22: "ChannelSelfAttention"}
    loaded = load_model(path, {**tiny_config(), "insert": inserts})
    assert distance(loaded.model, model) == 0
    assert loaded.untrained == ["model.5", "model.10", "model.11", "model.17", "model.27"]
    assert "from 5 on by +1, from 9 on by +3" in loaded.notes[0] and "Untrained" in loaded.notes[1]
    assert loaded.train_ap is None


def test_a_replaced_block_keeps_the_weights_that_fit(tmp_path):
    config = {**tiny_config("GE"), "replace": {10: "PSA_EMA"}}
    loaded = load_model(tiny_checkpoint(tmp_path / "w.safetensors"), config)
    assert (loaded.untrained, loaded.unused) == (["model.11.attn", "model.7"], ["model.10.attn"])


@pytest.mark.parametrize("variant", ["SE", "GE"])
def test_a_config_that_drops_a_trained_module_says_so(tmp_path, variant):
    loaded = load_model(tiny_checkpoint(tmp_path / "w.safetensors", variant), tiny_config())
    assert loaded.unused == ["model.7"] and any("no place" in note for note in loaded.notes)


def test_a_config_with_another_head_count_is_not_passed_off_as_trained(tmp_path):
    model = with_layer(fork.EfficientMultiheadAttention(64, heads=2))
    model.model[0].bn.eps = 0.1
    path = pickle_model(tmp_path / "w.pt", model)
    loaded = load_model(path, tiny_config("EfficientMultiheadAttention"))
    assert loaded.untrained == ["model.7"] and any("num_heads is 8, not 2" in note for note in loaded.notes)
    same = load_model(path, tiny_config({"module": "EfficientMultiheadAttention", "heads": 2}))
    assert not same.untrained and distance(same.model, model) < 1e-4


def test_a_config_with_other_wiring_or_upsampling_is_not_passed_off_as_trained(tmp_path):
    model = with_layer(fork.ultralytics_cbam(64))
    model.sources[13], model.model[12].mode, model.config = [-1, 6], "bilinear", {}
    loaded = load_model(pickle_model(tmp_path / "w.pt", model), tiny_config({"module": "CBAM", "kernel": 3}))
    assert loaded.untrained == ["model.13", "model.12"]


def test_the_config_a_fork_trained_from_does_not_overrule_its_layers(tmp_path):
    model = with_layer(fork.fork_cbam(64))
    assert distance(load_model(pickle_model(tmp_path / "w.pt", model), model.config).model, model) < 1e-4


def test_weights_of_another_scale_are_refused(tmp_path):
    path = tiny_checkpoint(tmp_path / "w.safetensors")
    with pytest.raises(EdgeAttnError, match="same scale"):
        load_model(path, "yolov10s")
    with pytest.raises(EdgeAttnError, match="scale t, not s"):
        load_model(path, scale="s")


def test_our_checkpoint_keeps_its_facts_and_refuses_a_later_format(tmp_path):
    model, path = tiny_model("DCA-cbam").model, tmp_path / "w.safetensors"
    save_checkpoint(path, model, ["é", "no", "7"], imgsz=96, license="MIT", train_ap=0.25, half=True)
    loaded = load_model(path)
    assert (loaded.names, loaded.imgsz, loaded.license, loaded.train_ap) == (("é", "no", "7"), 96, "MIT", 0.25)
    assert loaded.model.config == model.config and 0 < distance(loaded.model, model) < 0.1
    with safe_open(path, "pt") as file:
        record = json.loads(file.metadata()["edgeattn"])
    save_file(
        load_file(path), later := tmp_path / "later.safetensors", {"edgeattn": json.dumps({**record, "format": 2})}
    )
    with pytest.raises(EdgeAttnError, match="Upgrade"):
        load_model(later)
    with pytest.raises(EdgeAttnError, match="fused"):
        save_checkpoint(path, model.fuse(), NAMES)


def _cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _diverged(path):
    model = tiny_model().model
    model.model[3].bn.running_var[0] = torch.nan
    pickle_model(path, model)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no file"),
        (lambda path: path.mkdir(), "Name the weights file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0"), "git lfs pull"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "web page"),
        (lambda path: path.write_bytes(b"\xff\xd8\xff\xe0 a photo"), "not a PyTorch"),
        (lambda path: path.write_bytes(b"\x80\x02 noise"), "not a PyTorch"),
        (lambda path: _cut(pickle_model(path, tiny_model().model)), "cut short"),
        (lambda path: _cut(tiny_checkpoint(path)), "cut short"),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "not a YOLO model"),
        (lambda path: torch.save([1, 2], path), "not a YOLO model"),
        (lambda path: torch.save({"fc.weight": torch.ones(2)}, path), "no YOLO weights"),
        (lambda path: torch.save({"model.0.conv.weight": torch.ones(2)}, path), "not YOLOv10's"),
        (lambda path: torch.save(tiny_model().model.fuse().state_dict(), path), "after fusing"),
        (_diverged, "NaN or infinite weights, first in model.3.bn.running_var"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, write, message):
    write(path := tmp_path / "w.pt")
    with pytest.raises(EdgeAttnError, match=message):
        load_model(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("n.txt", "\ufeffno\r\ntraffic light\r\n007\r\n\r\n"),
        ("data.yaml", "\ufeffnc: 3\r\nnames: [no, traffic light, 007]\r\n"),
        ("data.yaml", "names:\n  2: 007\n  0: no\n  1: traffic light\n"),
        ("n.json", '{\n\t"0": "no",\n\t"1": "traffic light",\n\t"2": "007"\n}'),
    ],
)
def test_names_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == ["no", "traffic light", "007"]


def test_a_configs_own_names_stay_text(tmp_path):
    (tmp_path / "m.yaml").write_text("base: yolov10\nnames: [no, yes, 007]\n")
    assert load_model(config=tmp_path / "m.yaml").names == ("no", "yes", "007")


def test_numeric_names_are_reported_and_can_be_supplied(tmp_path):
    path = pickle_model(tmp_path / "w.pt", tiny_model().model, root_extras={"names": {0: "0", 1: "1", 2: "2"}})
    assert "--names" in load_model(path).notes[0]
    assert load_model(path, names=NAMES).notes == []
    with pytest.raises(EdgeAttnError, match="2 class names were given, and the model has 3"):
        load_model(path, names=["a", "b"])
