"""Checkpoints as a training fork pickles them, from a package that is gone by the time they are read.

The layers here are written in the forks' style, with PyTorch's own attention and pooling, and serve as oracles.
"""

import copy
import sys
from types import ModuleType
from unittest import mock

import torch
from torch import nn

from edgeattn.models.base import Block
from tests.models.tiny import NAMES, pictures, randomise, steady, tiny_model


class EfficientMultiheadAttention(nn.Module):
    def __init__(self, channels, heads=8, ratio=4):
        super().__init__()
        self.downsample = nn.Conv2d(channels, channels // ratio, 1)
        self.attention = nn.MultiheadAttention(channels // ratio, heads, batch_first=True)
        self.upsample = nn.Conv2d(channels // ratio, channels, 1)

    def forward(self, x):
        small = self.downsample(x)
        tokens = small.flatten(2).mT
        return self.upsample(self.attention(tokens, tokens, tokens)[0].mT.reshape(small.shape))


def layer(name, forward=None, **parts):
    """An instance of a new class of this name."""
    module = type(name, (nn.Module,), {"forward": forward})()
    for key, part in parts.items():
        setattr(module, key, part)
    return module


def planes(x):
    return [x.mean(1, keepdim=True), x.max(1, keepdim=True).values]


def paper_cbam(c):
    def channels(self, x):
        return x * (self.mlp(x.mean((2, 3))) + self.mlp(x.amax((2, 3)))).sigmoid()[..., None, None]

    flatten = layer("Flatten", lambda self, x: x.flatten(1))
    mlp = nn.Sequential(flatten, nn.Linear(c, c // 8), nn.ReLU(), nn.Linear(c // 8, c))
    conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)
    spatial = layer("BasicConv", lambda self, x: self.bn(self.conv(x)), conv=conv, bn=nn.BatchNorm2d(1), relu=None)
    pool = layer("ChannelPool", lambda self, x: torch.cat(planes(x)[::-1], 1))
    return layer(
        "CBAM",
        lambda self, x: self.SpatialGate(self.ChannelGate(x)),
        ChannelGate=layer("ChannelGate", channels, mlp=mlp, pool_types=["avg", "max"]),
        SpatialGate=layer(
            "SpatialGate", lambda self, x: x * self.spatial(self.compress(x)).sigmoid(), compress=pool, spatial=spatial
        ),
        no_spatial=False,
    )


def ultralytics_cbam(c):
    channels = {"pool": nn.AdaptiveAvgPool2d(1), "fc": nn.Conv2d(c, c, 1), "act": nn.Sigmoid()}
    space = {"cv1": nn.Conv2d(2, 1, 3, padding=1, bias=False), "act": nn.Sigmoid()}
    return layer(
        "CBAM",
        lambda self, x: self.spatial_attention(self.channel_attention(x)),
        channel_attention=layer("ChannelAttention", lambda s, x: x * s.act(s.fc(s.pool(x))), **channels),
        spatial_attention=layer("SpatialAttention", lambda s, x: x * s.act(s.cv1(torch.cat(planes(x), 1))), **space),
    )


def fork_cbam(c):
    def channels(self, x):
        return self.sigmoid(sum(self.f2(self.relu(self.f1(pool(x)))) for pool in (self.avg_pool, self.max_pool)))

    def both(self, x):
        x = self.channel_attention(x) * x
        return self.spatial_attention(x) * x

    parts = {"avg_pool": nn.AdaptiveAvgPool2d(1), "max_pool": nn.AdaptiveMaxPool2d(1), "sigmoid": nn.Sigmoid()}
    parts |= {"f1": nn.Conv2d(c, 4, 1, bias=False), "relu": nn.LeakyReLU(0.2), "f2": nn.Conv2d(4, c, 1, bias=False)}
    conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)
    return layer(
        "CBAM",
        both,
        channel_attention=layer("ChannelAttention", channels, **parts),
        spatial_attention=layer("SpatialAttention", lambda s, x: s.conv(torch.cat(planes(x), 1)).sigmoid(), conv=conv),
    )


def with_layer(module, at=7, runs=True):
    """A tiny model with `module`, given random weights, after its stride-16 stage of 64 channels."""
    model = tiny_model("GE").model
    model.model[at] = randomise(module)
    return steady(model) if runs else model.eval()


_STORED_NAMES = {"V10Detect": "v10Detect", "PSAAttention": "Attention", "MultiScaleAttention": "EMA"}
_STORED_NAMES |= {
    "AnchorDetect": "Detect",
    "EndToEndDetect": "Detect",
    "AreaAttention": "AAttn",
    "SplitAreaAttention": "AAttn",
    "StoredFlatten": "Flatten",
    "NormedConv": "BasicConv",
}


def pickle_model(path, model, package="ultralytics", key="model", half=False, root_extras=(), **record):
    """Write `model` with every class that is not PyTorch's moved into `package`."""
    modules = {}

    def foreign(name, place):
        module = modules.setdefault(f"{package}.{place}", ModuleType(f"{package}.{place}"))
        return vars(module).setdefault(name, type(name, (nn.Module,), {"__module__": module.__name__}))

    model = copy.deepcopy(model.half() if half else model)
    for index, (one, source) in enumerate(zip(model.model, model.sources, strict=True)):
        one.i, one.f = index, source
    for one in model.model.modules():
        kind = type(one)
        if kind.__module__.startswith("torch.nn."):
            continue
        place = "nn.modules.block" if isinstance(one, Block) else "nn.extra.attention"
        one.__class__ = foreign(_STORED_NAMES.get(kind.__name__, kind.__name__), place)
    root = foreign("DetectionModel", "nn.tasks")()
    root.model, root.names, root.yaml = model.model, dict(enumerate(NAMES)), model.config
    root.criterion = foreign("SecretLoss", "utils.loss")()
    vars(root).update(root_extras)
    with mock.patch.dict(sys.modules, {package: ModuleType(package), **modules}):
        torch.save({"model": None, "train_args": {"imgsz": 64}, key: root, **record}, path)
    return path


@torch.no_grad()
def distance(first, second):
    """The largest difference between two models' logits."""
    x = pictures(2, (64, 128))[:, : first.channels]
    levels = zip(first.eval()(x), second.eval()(x), strict=True)
    return max((a - b).abs().max().item() for one, other in levels for a, b in zip(one, other, strict=True))
