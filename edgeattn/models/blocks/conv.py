"""Convolutions, and the layers that are little more."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from edgeattn.models.base import Block
from edgeattn.models.registry import register

BATCH_NORM = {"eps": 1e-3, "momentum": 0.03}
"""What YOLO training gives every BatchNorm. State dicts do not record it."""


@register("Conv", "DWConv", rows=True, stock=True)
class Conv(Block):
    parts = ("conv", "act")
    optional_parts = ("bn",)
    formula = "Y = act(bn(conv(X)))"

    def __init__(
        self,
        channels: int,
        width: int,
        kernel: int = 1,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel - 1) // 2 if padding is None else padding
        self.conv = nn.Conv2d(channels, width, kernel, stride, padding, dilation, groups, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(width, BATCH_NORM["eps"], BATCH_NORM["momentum"])
        self.act: nn.Module = nn.SiLU(inplace=True) if activate else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def restored(self) -> None:
        self.bn = getattr(self, "bn", nn.Identity())

    def folded(self) -> nn.Module:
        if foldable(self.conv, self.bn):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()  # type: ignore[arg-type]
        return self


def foldable(conv: nn.Module, norm: nn.Module) -> bool:
    return type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats


def linear_conv(layer: nn.Module) -> nn.Conv2d | None:
    """The convolution that a folded layer amounts to, if it is nothing more."""
    if type(layer) is Conv and type(layer.bn) is type(layer.act) is nn.Identity:
        layer = layer.conv
    return layer if type(layer) is nn.Conv2d else None


@register(rows=("DWConv",), stock=True)
def depthwise(
    channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1, activate: bool = True
) -> Conv:
    return Conv(channels, width, kernel, stride, None, math.gcd(channels, width), dilation, activate)


@register("GhostConv", rows=True, stock=True)
class GhostConv(Block):
    """Half of the maps come from a convolution, and the rest cheaply from those (Han et al., arXiv:1911.11907)."""

    parts = ("cv1", "cv2")
    formula = "Y = [cv1(X), cv2(cv1(X))]"

    def __init__(
        self, channels: int, width: int, kernel: int = 1, stride: int = 1, groups: int = 1, activate: bool = True
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, width // 2, kernel, stride, groups=groups, activate=activate)
        self.cv2 = depthwise(width // 2, width // 2, 5, activate=activate)

    def forward(self, x: Tensor) -> Tensor:
        intrinsic = self.cv1(x)
        return torch.cat([intrinsic, self.cv2(intrinsic)], 1)


@register("RepVGGDW", stock=True)
class RepVGGDW(Block):
    """Parallel 7x7 and 3x3 depthwise branches, which fold into one."""

    parts = ("conv", "act")
    optional_parts = ("conv1",)
    formula = "Y = act(conv(X) + conv1(X))"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = depthwise(channels, channels, 7, activate=False)
        self.conv1 = depthwise(channels, channels, 3, activate=False)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.conv(x) + self.conv1(x) if hasattr(self, "conv1") else self.conv(x))

    def folded(self) -> nn.Module:
        large, small = linear_conv(self.conv), linear_conv(getattr(self, "conv1", self.act))
        if not large or not small or large.bias is None or small.bias is None:
            return self
        margins = [wide - narrow for wide, narrow in zip(large.kernel_size, small.kernel_size, strict=True)]
        if large.dilation == small.dilation == (1, 1) and large.groups == small.groups and min(margins) >= 0:
            large.weight.add_(F.pad(small.weight, [margins[1] // 2] * 2 + [margins[0] // 2] * 2))
            large.bias.add_(small.bias)
            del self.conv1
        return self


@register("SCDown", rows=True, stock=True)
class SCDown(Block):
    """Downsampling in two steps: channels first, then space."""

    parts = ("cv1", "cv2")
    formula = "Y = cv2(cv1(X))"

    def __init__(self, channels: int, width: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.cv1 = Conv(channels, width)
        self.cv2 = depthwise(width, width, kernel, stride, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(self.cv1(x))


@register("Concat", rows=True, stock=True)
class Concat(Block):
    settings: ClassVar = {"d": 1}
    formula = "Y = the inputs joined along dimension d"

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.d = dimension

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, self.d)
