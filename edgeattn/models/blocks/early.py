"""Layers of YOLOv5 before its sixth release."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgeattn.models.base import Block
from edgeattn.models.blocks.conv import Conv
from edgeattn.models.blocks.stages import Bottleneck
from edgeattn.models.registry import register


@register("Focus", rows=True, stock=True)
class Focus(Block):
    """Each square of 2x2 pixels becomes one position with four times the channels."""

    parts = ("conv",)
    formula = "Y = conv of the four interleaved grids of X, taken down and then across"

    def __init__(self, channels: int, width: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(4 * channels, width, kernel, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


@register("SPP", rows=True, stock=True)
class SPP(Block):
    """Spatial pyramid pooling (He et al., arXiv:1406.4729), with windows that keep the map's size."""

    parts = ("cv1", "cv2", "m")
    formula = "Y = cv2 of cv1(X) and of each pooling of it"

    def __init__(self, channels: int, width: int, kernels: Sequence[int] = (5, 9, 13)) -> None:
        super().__init__()
        self.cv1 = Conv(channels, channels // 2)
        self.cv2 = Conv(channels // 2 * (len(kernels) + 1), width)
        self.m = nn.ModuleList(nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in kernels)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.cv1(x)
        return self.cv2(torch.cat([narrow, *(pool(narrow) for pool in self.m)], 1))


@register("BottleneckCSP", rows=True, stock=True)
class BottleneckCSP(Block):
    """A cross-stage partial block (Wang et al., arXiv:1911.11929) whose two paths are normalised together."""

    parts = ("cv1", "cv2", "cv3", "cv4", "bn", "act", "m")
    formula = "Y = cv4(act(bn([cv3(m(cv1(X))), cv2(X)])))"

    def __init__(self, channels: int, width: int, repeats: int = 1, shortcut: bool = True) -> None:
        super().__init__()
        half = width // 2
        self.cv1, self.cv4 = Conv(channels, half), Conv(2 * half, width)
        self.cv2, self.cv3 = (nn.Conv2d(wide, half, 1, bias=False) for wide in (channels, half))
        self.bn, self.act = nn.BatchNorm2d(2 * half), nn.SiLU()
        self.m = nn.Sequential(*(Bottleneck(half, half, shortcut, 1, (1, 3), 1) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        paths = [self.cv3(self.m(self.cv1(x))), self.cv2(x)]
        return self.cv4(self.act(self.bn(torch.cat(paths, 1))))
