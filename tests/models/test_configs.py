"""Configs, and the sizes of the models they give."""

from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.attention import PSA, PSA_EMA, EfficientMultiheadAttention
from edgeattn.models.config import config_names, expand, read_config, rows_of
from edgeattn.models.head import decode_levels
from edgeattn.models.load import load_model
from tests.models.tiny import SCALES, pictures

EXAMPLES = Path(__file__).parents[2] / "models"


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def with_row(module, arguments, repeats=1, layers=()):
    """The layer that a fork's row gives on a map of 1024 nominal channels, which are 256 at scale n."""
    rows = [[-1, 1, "Conv", [1024, 3, 32]], [-1, repeats, module, arguments]]
    config = {"scales": {"n": [0.33, 0.25, 1024]}, "backbone": rows, "head": [[[1], 1, "v10Detect", ["nc"]]], "nc": 1}
    return load_model(config=config, layers=layers).model.model[1]


@pytest.mark.parametrize(
    ("scale", "deployed", "training"),
    [
        ("n", 2_299_264, 2_775_520),
        ("s", 7_248_960, 8_128_272),
        ("m", 15_359_488, 16_576_768),
        ("b", 19_065_792, 20_574_384),
        ("l", 24_371_008, 25_888_688),
        ("x", 29_473_568, 31_808_960),
    ],
)
def test_stock_parameter_counts(scale, deployed, training):
    model = load_model(config=f"yolov10{scale}").model
    assert (count(model.fuse()), count(model), model.strides) == (deployed, training, (8, 16, 32))


@pytest.mark.parametrize(
    ("width", "counts"),
    [
        (256, (49_728, 210_976, 249_728)),
        (512, (197_760, 839_744, 990_976)),
        (576, (250_128, 1_062_216, 1_253_088)),
        (640, (308_640, 1_310_800, 1_545_920)),
    ],
)
def test_the_recipes_parameter_counts(width, counts):
    assert tuple(count(kind(width)) for kind in (EfficientMultiheadAttention, PSA_EMA, PSA)) == counts


def test_the_recipes_placements():
    rows = rows_of(expand(read_config("yolov10s-ema")))
    assert [row[2] for row in rows[8:12]] == ["C2fCIB", "EfficientMultiheadAttention", "SPPF", "PSA"]
    joins = {index: row[0] for index, row in enumerate(rows) if row[0] != -1}
    assert joins == {13: [-1, 6], 16: [-1, 4], 19: [-1, 14], 22: [-1, 11], 24: [17, 20, 23]}
    assert rows_of(expand(read_config("yolov10-psa_ema.yaml")))[10][2] == "PSA_EMA"


@pytest.mark.parametrize("name", config_names())
def test_every_example_is_a_named_config_of_scale_n_and_80_classes(name):
    assert read_config(EXAMPLES / f"{name}.yaml") == read_config(name)
    loaded = load_model(config=name)
    assert (loaded.model.config["scale"], len(loaded.names), loaded.untrained) == ("n", 80, ["model"])


@given(st.dictionaries(st.integers(0, 22), st.integers(1, 3), max_size=6))
def test_after_any_insertions_each_layer_reads_the_end_of_the_same_stage(inserts):
    stock = rows_of(expand({"base": "yolov10"}))
    rows = rows_of(expand({"base": "yolov10", "insert": {index: ["GE"] * n for index, n in inserts.items()}}))
    starts = [index for index, row in enumerate(rows) if row[2] != "GE"]
    for old, start in zip(stock, starts, strict=True):
        assert rows[start][1:] == old[1:]
        if old[0] != -1:
            assert rows[start][0] == [one if one < 0 else starts[one + 1] - 1 for one in old[0]]


@pytest.mark.parametrize(
    "arguments", [[4, 2], [1024, 4, 2], [256, 4, 2], [256, 256, 4, 2], [4, {"reduction_ratio": 2}]]
)
def test_a_row_may_leave_the_width_out_scale_it_or_spell_it_out(arguments):
    attention = with_row("EfficientMultiheadAttention", arguments).attention
    assert (attention.num_heads, attention.embed_dim) == (4, 128)


@pytest.mark.parametrize(
    ("arguments", "hidden", "kernel"),
    [([], 16, 7), ([1024], 16, 7), ([3], 16, 3), ([1024, 8, 3], 32, 3), ([16], 16, 7)],
)
def test_cbam_rows_of_every_convention(arguments, hidden, kernel):
    cbam = with_row("CBAM", arguments)
    assert (cbam.ChannelGate.mlp[1].out_features, cbam.SpatialGate.spatial.conv.kernel_size[0]) == (hidden, kernel)


def test_users_classes_in_rows(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "class Gate(nn.Conv2d):\n"
        "    def __init__(self, channels, k=1): super().__init__(channels, channels, k, padding=k // 2)\n"
        "class Widen(nn.Conv2d):\n"
        "    def __init__(self, c1, c2, n=1): super().__init__(c1, c2, 1); self.n = n\n"
        "class Bare(nn.Module):\n"
        "    def forward(self, x): return -x\n"
    )
    assert with_row("Gate", [1024, 3], layers=[file]).weight.shape == (256, 256, 3, 3)
    widen = with_row("Widen", [512], repeats=6, layers=[file])
    assert (widen.out_channels, widen.n) == (128, 2)
    assert with_row("Bare", [], layers=[file])(1) == -1


def test_a_users_row_file_with_windows_line_ends_an_activation_and_a_scale_in_its_name(tmp_path):
    config = {**expand({"base": "yolov10"}), "scales": {"n": [1, 1, 8], "s": SCALES["t"]}, "scale": None}
    text = yaml.safe_dump({**config, "activation": "nn.LeakyReLU(0.1)"}).replace("null", "None")
    (path := tmp_path / "yolov10s-mine.yaml").write_bytes(
        text.replace("scale: None\n", "").replace("\n", "\r\n").encode("utf-8-sig")
    )
    model = load_model(config=path).model
    assert (model.config["scale"], model.model[0].act.negative_slope, model.model[0].bn.eps) == ("s", 0.1, 1e-3)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"insert": {8: "EMA"}}, "Two different modules"),
        ({"insert": {4: "Foo", 8: "Bar"}}, "unknown layers: Bar, Foo"),
        ({"insert": {8: {"module": "MHSA", "heads": 5}}}, "Layer 9 .*5 heads do not divide"),
        ({"insert": {8: {"module": "CBAM", "order": "sideways"}}}, "channel_first"),
        ({"insert": {8: {"module": "SE", "colour": 1}}}, "colour"),
        ({"insert": {8: {"heads": 4}}}, "malformed"),
        ({"insert": {23: "SE"}}, "from 0 to 22"),
        ({"insert": {4: {"module": "MHSA", "from": [-1, 9]}}}, "earlier stock layer"),
        ({"insert": {11: {"module": "nn.MaxPool2d", "kernel_size": 2}}}, r"Layer 13 \(Concat\) fails"),
        ({"inserts": {}}, "unknown key"),
        ({"format": 2}, "Upgrade"),
        ({"scale": "q"}, "no scale 'q'"),
        ({"nc": 0}, "class count"),
        ({"activation": "__import__('os').getcwd()"}, "activation"),
        ({"backbone": [[-1, 1, "Conv", [8]]], "head": [[[0], 1, "Classify", ["nc"]]]}, "is a classifier"),
        ({"backbone": [[-1, 1, "Conv", [8]]], "head": []}, "last layer"),
        ({"backbone": [[3, 1, "Conv", [8]]]}, "reads from 3"),
        ({"backbone": [[-1, "Conv"]]}, "from, repeats"),
    ],
)
def test_a_bad_config_names_the_fault(edits, message):
    with pytest.raises(EdgeAttnError, match=message):
        load_model(config={"base": "yolov10", "scales": SCALES, **edits})


def test_a_width_written_for_another_scale_is_refused():
    with pytest.raises(EdgeAttnError, match="looks like a width"):
        with_row("CBAM", [512])


def test_a_missing_config_lists_the_named_ones():
    with pytest.raises(EdgeAttnError, match="yolov10-psa_ema"):
        load_model(config="yolov10-nothing")


def test_only_the_one_to_many_branch_trains_the_backbone():
    model = load_model(config={"base": "yolov10", "scales": SCALES}).model.train()
    sum(logits.sum() for level in model(pictures())["one2one"] for logits in level).backward()
    assert model.model[0].conv.weight.grad is None and model.head.one2one_cv2[0][0].conv.weight.grad is not None


def test_decoding():
    boxes = torch.full((1, 4, 16, 2, 3), -50.0)
    for side, distance in enumerate((1, 2, 3, 4)):
        boxes[0, side, distance] = 50
    xyxy, scores = decode_levels([(boxes.view(1, 64, 2, 3), torch.arange(6.0).view(1, 1, 2, 3))], [8])
    assert xyxy[0, 5].tolist() == [12, -4, 44, 44] and scores[0, 5] == 5
