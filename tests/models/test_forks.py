"""Pickled module trees from forks: what loads, what is refused, and what the user is told."""

import collections
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.attention import PSA_EMA, MultiScaleAttention
from edgeattn.models.blocks import Conv
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import load_model
from tests.models import fork
from tests.models.fork import distance, layer, pickle_model, with_layer
from tests.models.tiny import NAMES, pictures, randomise, steady, tiny_model


@pytest.fixture
def pt(tmp_path):
    return tmp_path / "best.pt"


def assert_loads_as(path, original, **options):
    """It loads, fuses, saves and reloads with the original's outputs."""
    loaded = load_model(path, **options)
    saved = path.with_suffix(".safetensors")
    save_checkpoint(saved, loaded.model, loaded.names)
    for model in (loaded.model, loaded.model.fuse(), load_model(saved, **options).model):
        assert distance(model, original) < 1e-3
    return loaded


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: fork.EfficientMultiheadAttention(64, heads=2, ratio=2), "EfficientMultiheadAttention"),
        (lambda: fork.paper_cbam(64), "CBAM"),
        (lambda: fork.ultralytics_cbam(64), "UltralyticsCBAM"),
        (lambda: fork.fork_cbam(64), "ForkCBAM"),
        (lambda: MultiScaleAttention(64, 8), "MultiScaleAttention"),
        (lambda: PSA_EMA(64, heads=4), "PSA_EMA"),
    ],
)
def test_the_form_is_recognised_from_the_stored_structure(pt, make, kind):
    model = with_layer(make())
    loaded = assert_loads_as(pickle_model(pt, model, package="our_private_yolo"), model)
    assert loaded.model.attention_blocks() == {"model.7": kind, "model.11": "PSA"}
    assert any("is taken to compute" in note and "(model.7)" in note for note in loaded.notes)
    assert loaded.names == NAMES and loaded.imgsz == 64 and not loaded.untrained
    assert "our_private_yolo" not in sys.modules


def test_the_recipe_module_is_recognised_under_the_name_ema(pt):
    model = with_layer(type("EMA", (fork.EfficientMultiheadAttention,), {})(64, heads=4))
    assert "no residual, 4 heads" in assert_loads_as(pickle_model(pt, model), model).notes[0]


def test_stock_layers_need_no_note(pt):
    assert load_model(pickle_model(pt, tiny_model().model)).notes == []


def test_nested_modules_plain_layers_activations_and_eps_are_kept(pt):
    model = tiny_model().model
    stage = model.model[6]
    stage.m[0] = nn.Sequential(stage.m[0], randomise(fork.fork_cbam(32)), nn.Dropout(0.5))
    model.model[11] = nn.Sequential(nn.ConvTranspose2d(64, 64, 2, 2), nn.GroupNorm(4, 64), nn.PReLU())
    model.model[9].n, model.model[9].add = 3, True
    model.model[1].register_buffer("total_ops", torch.zeros(1))
    for conv in (one for one in model.model[:5].modules() if isinstance(one, Conv)):
        conv.act, conv.bn.eps = nn.LeakyReLU(0.3), 0.05
    loaded = assert_loads_as(pickle_model(pt, steady(model)), model)
    assert loaded.model.attention_blocks()["model.6.m.0.1"] == "ForkCBAM"


def test_extra_levels_and_yolov8_blocks(pt):
    rows = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "DWConv", [16, 3, 2]], [-1, 2, "C3", [16]]]
    rows += [[-1, 1, "Conv", [16, 3, 2]], [-1, 2, "Bottleneck", [16]], [-1, 1, "nn.MaxPool2d", [2, 2]]]
    rows += [[-1, 1, "SCDown", [16, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]]
    model = tiny_model(config={"backbone": rows, "head": [[[2, 4, 5, 6, 7], 1, "v10Detect", ["nc"]]]}).model
    assert assert_loads_as(pickle_model(pt, model), model).model.strides == (4, 8, 16, 32, 64)


def test_an_unfinished_run_gives_its_averaged_half_weights_and_ignores_training_objects(pt):
    model = tiny_model().model
    record = {
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "train_metrics": {"metrics/mAP50-95(B)": np.float64(0.5)},
        "train_results": {"loss": np.ones(3)},
        "counts": collections.defaultdict(list, a=[1]),
        "save_dir": Path("runs"),
        "license": "AGPL-3.0 (elsewhere)",
    }
    loaded = load_model(pickle_model(pt, model, key="ema", half=True, **record))
    assert distance(loaded.model, model.float()) == 0
    assert (loaded.train_ap, loaded.license) == (0.5, "AGPL-3.0 (elsewhere)")


def test_a_file_saved_with_dill_loads(pt):
    module = ModuleType("dill._dill")
    exec("def _load_type(name): ...", vars(module))

    class SetType:
        def __reduce__(self):
            return module._load_type, ("set",)

        def __call__(self):
            raise AssertionError

    class Set:
        def __reduce__(self):
            return SetType(), ([],)

    with mock.patch.dict(sys.modules, {"dill": ModuleType("dill"), "dill._dill": module}):
        pickle_model(pt, tiny_model().model, root_extras={"_non_persistent_buffers_set": Set()})
    assert load_model(pt).names == NAMES


def test_a_model_pickled_after_fusing_loads_and_trains(pt):
    model = tiny_model().model
    with torch.no_grad():
        for conv in [one for one in model.modules() if isinstance(one, Conv)]:
            conv.folded()
    reference = model.fuse()
    for conv in [one for one in model.modules() if isinstance(one, Conv)]:
        del conv.bn
    model.head.cv2 = model.head.cv3 = None
    loaded = assert_loads_as(pickle_model(pt, model), reference)
    assert set(loaded.model.train()(pictures())) == {"one2many", "one2one"}


def test_a_loaded_model_trains_with_a_new_class_count(pt):
    model = with_layer(fork.paper_cbam(64))
    loaded = load_model(pickle_model(pt, model), classes=5, names=list("abcde"))
    assert len(loaded.untrained) == 6 and loaded.model.classes == 5 and loaded.train_ap is None
    kept = [key for key in model.state_dict() if not key.startswith(tuple(loaded.untrained))]
    assert all(torch.equal(model.state_dict()[key], loaded.model.state_dict()[key]) for key in kept)
    assert all(scores.sigmoid().mean() < 0.02 for _, scores in loaded.model(pictures()))
    outputs = loaded.model.train()(pictures())
    sum(logits.square().mean() for levels in outputs.values() for level in levels for logits in level).backward()
    assert [name for name, p in loaded.model.named_parameters() if p.grad is None] == ["model.24.dfl.conv.weight"]


def test_unknown_layers_are_listed_all_at_once(pt):
    model = with_layer(layer("Mystery", inner=layer("InnerRiddle")), runs=False)
    model.model[2].m[0].extra = nn.Conv2d(8, 8, 1)
    model.model[4].cv1.act = layer("FancyAct")
    with pytest.raises(EdgeAttnError, match="--fork DIR") as error:
        load_model(pickle_model(pt, model))
    for expected in (
        "Mystery",
        "InnerRiddle",
        "FancyAct",
        "model.4.cv1.act",
        "Bottleneck (a form with cv1, cv2, extra",
    ):
        assert expected in str(error.value)


def _other_keys():
    module = fork.fork_cbam(64)
    module.channel_attention.fc1 = module.channel_attention._modules.pop("f1")
    return module


def _without_max_pool():
    module = fork.fork_cbam(64)
    del module.channel_attention.max_pool
    return module


def _with(module, **parts):
    for name, part in parts.items():
        setattr(module, name, part)
    return module


@pytest.mark.parametrize(
    "make",
    [
        _other_keys,
        _without_max_pool,
        lambda: fork.fork_cbam(64).channel_attention,  # Alone, it may return the gate or the gated map.
        lambda: _with(fork.EfficientMultiheadAttention(64), residual=True),
        lambda: _with(fork.EfficientMultiheadAttention(64), norm=nn.LayerNorm(16)),
        lambda: _with(fork.EfficientMultiheadAttention(64), gamma=nn.Parameter(torch.ones(1))),
        lambda: _with(fork.paper_cbam(64), SpatialGate=None, no_spatial=True),
        lambda: layer("CAM_Module", gamma=nn.Parameter(torch.ones(1))),
    ],
)
def test_an_ambiguous_form_is_refused(pt, make):
    with pytest.raises(EdgeAttnError, match=r"at model\.7"):
        load_model(pickle_model(pt, with_layer(make(), runs=False)))


RESIDUAL = """
from torch import nn

class EfficientMultiheadAttention(nn.Module):
    def forward(self, x):
        small = self.downsample(x)
        tokens = small.flatten(2).transpose(1, 2)
        return x + self.upsample(self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(small.shape))
"""
SUBCLASS = """
from edgeattn.models import attention

class EfficientMultiheadAttention(attention.EfficientMultiheadAttention):
    def forward(self, x):
        return x + super().forward(x)
"""


@pytest.mark.parametrize("code", [RESIDUAL, SUBCLASS], ids=["fork's file", "subclass"])
def test_a_layer_file_overrides_a_known_name(pt, tmp_path, code):
    plain = fork.EfficientMultiheadAttention
    model = with_layer(type(plain.__name__, (plain,), {"forward": lambda s, x: x + plain.forward(s, x)})(64))
    pickle_model(pt, model)
    with pytest.raises(EdgeAttnError, match=r"statistics contradict .* model\.7"):
        load_model(pt)
    (file := tmp_path / "attention.py").write_text(code)
    loaded = assert_loads_as(pt, model, layers=[file])
    assert loaded.notes == ["EfficientMultiheadAttention runs the code in attention.py (model.7)"]
    with pytest.raises(EdgeAttnError, match=r"(?s)came from a layer file.*--layers"):
        load_model(pt.with_suffix(".safetensors"))


def test_a_layer_file_can_give_a_known_block_another_name(pt, tmp_path):
    model = tiny_model().model
    model.model[4].__class__ = type("C2f_Mine", (type(model.model[4]),), {})
    (file := tmp_path / "mine.py").write_text("from edgeattn.models.blocks import C2f as C2f_Mine")
    assert_loads_as(pickle_model(pt, model), model, layers=[file])


def test_a_layer_file_that_needs_the_fork_says_what_to_do(tmp_path):
    (file := tmp_path / "mine.py").write_text("from our_private_yolo.nn import Conv")
    with pytest.raises(EdgeAttnError, match=r"edgeattn\.models\.blocks"):
        load_model(config="yolov10n", layers=[file])


@pytest.mark.parametrize(
    ("name", "task"),
    [("SemanticSegment", "semantic"), ("Depth", "depth"), ("Classify", "classifier")],
)
def test_other_tasks_are_refused(pt, name, task):
    model = tiny_model().model
    model.head.__class__ = type(name, (nn.Module,), {})
    with pytest.raises(EdgeAttnError, match=f"is a {task}.* finds no objects"):
        load_model(pickle_model(pt, model))


@pytest.mark.parametrize("function", [os.system, eval, exec, open, Path.touch])
def test_a_malicious_pickle_runs_nothing(pt, tmp_path, function):
    mark = tmp_path / "ran"
    arguments = {os.system: (f"touch {mark}",), open: (str(mark), "w"), Path.touch: (mark,)}

    class Payload:
        def __reduce__(self):
            return function, arguments.get(function, (f"open({str(mark)!r}, 'w')",))

    pickle_model(pt, tiny_model().model, payload=Payload())
    if function in (os.system, Path.touch):
        with pytest.raises(EdgeAttnError, match=r"Nothing was run|without running its code"):
            load_model(pt)
    else:
        assert load_model(pt).names == NAMES
    assert not mark.exists()
