"""Which layers a supplied class stands for, when others share its name."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models import blocks
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import load_model
from tests.models.fork import distance, layer, pickle_model, with_layer
from tests.models.test_forks import assert_loads_as
from tests.models.tiny import NAMES, SCALES, tiny_model

GATE = "class Gate(nn.Module):\n    def forward(self, x): return self.act(x)\n"
BOTTLENECK = "class Bottleneck(nn.Module):\n    def forward(self, x): return -self.cv2(self.cv1(x))\n"
ALIAS = "from edgeattn.models.blocks import C2f as C2f_Mine\n"
CONV = "class Conv(nn.Conv2d):\n    def __init__(self, c1, c2, k=1, s=1): super().__init__(c1, c2, k, s, k // 2)\n"


def gated(act):
    return with_layer(layer("Gate", lambda self, x: self.act(x), act=act))


@pytest.fixture
def fork(tmp_path):
    """Its Gate is pickled in a module called `attention`, and its Bottleneck in the stock `block`."""
    model = gated(nn.Tanh())
    return pickle_model(tmp_path / "best.pt", model), model


@pytest.fixture
def file(tmp_path):
    def write(code, name="mine"):
        (path := tmp_path / f"{name}.py").write_text(f"from torch import nn\n{code}")
        return path

    return write


def test_a_stock_layer_is_never_replaced_by_its_namesake(fork, file):
    with pytest.raises(EdgeAttnError, match=r"class Bottleneck, which is also a stock layer.*rename it.*--fork DIR"):
        load_model(fork[0], layers=[file(GATE + BOTTLENECK)])
    assert_loads_as(*fork, layers=[file(GATE + BOTTLENECK.replace("Bottleneck", "Helper"))])
    with pytest.raises(EdgeAttnError, match="both have a class Gate"):
        load_model(fork[0], layers=[file(GATE), file(GATE, "other")])


def test_a_helper_does_not_take_a_configs_stock_rows(file):
    def stem(code, **edits):
        config = {"base": "yolov10", "scales": SCALES, "insert": {4: "Bare"}, **edits}
        return type(load_model(config=config, layers=[file(code)]).model.model[0])

    code = "class Bare(nn.Identity):\n    def __init__(self): super().__init__()\n" + CONV
    with pytest.raises(EdgeAttnError, match="class Conv, which is also a stock layer"):
        stem(code)
    renamed = code.replace("class Conv(", "class Mine(")
    assert stem(renamed) is blocks.Conv
    assert issubclass(stem(renamed, replace={0: {"module": "Mine", "c2": 64, "k": 3, "s": 2}}), nn.Conv2d)


def test_a_saved_model_whose_own_class_has_a_stock_name_still_opens(tmp_path, file):
    model = with_layer(layer("Bottleneck", lambda s, x: -s.cv2(s.cv1(x)), cv1=nn.Tanh(), cv2=nn.Conv2d(64, 64, 1)))
    save_checkpoint(path := tmp_path / "best.safetensors", model, NAMES)
    assert distance(load_model(path, layers=[file(BOTTLENECK + "    replaces = True\n")]).model, model) == 0


def test_options_without_effect_are_refused(fork, file):
    with pytest.raises(EdgeAttnError, match=r"no class of .*typo.py, which has Botleneck"):
        load_model(fork[0], layers=[file(GATE), file(BOTTLENECK.replace("tt", "t") + ALIAS, "typo")])
    with pytest.raises(EdgeAttnError, match=r"--heads 4 .* records 8 heads"):
        load_model(config="yolov10-ema", heads=4)


@pytest.mark.parametrize("function", [F.gelu, F.silu])
def test_an_activation_function_is_restored(tmp_path, file, function):
    model = gated(function)
    assert_loads_as(pickle_model(tmp_path / "best.pt", model), model, layers=[file(GATE)])


def test_another_function_is_named_with_its_remedy(tmp_path, file):
    with pytest.raises(EdgeAttnError, match=r"no attribute 'act'.*call the function in `forward`"):
        load_model(pickle_model(tmp_path / "best.pt", gated(torch.sin)), layers=[file(GATE)])


def test_a_checkpoint_fused_without_its_one_to_one_head_needs_nms(tmp_path):
    model = tiny_model().model
    model.head.one2one_cv2 = model.head.one2one_cv3 = None
    assert load_model(pickle_model(tmp_path / "best.pt", model)).model.head.nms


def test_ghost_convolutions_need_no_file(tmp_path):
    model = with_layer(blocks.GhostConv(64, 64, 3))
    assert not assert_loads_as(pickle_model(tmp_path / "best.pt", model), model).notes
