"""The stages that YOLO's backbones and necks are made of."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeattn.models.base import Block
from edgeattn.models.blocks.conv import Conv, GhostConv, RepVGGDW, depthwise
from edgeattn.models.registry import register


@register("Bottleneck", "CrossConv", rows=True, stock=True)
class Bottleneck(Block):
    parts = ("cv1", "cv2")
    settings: ClassVar = {"add": ...}
    formula = "Y = cv2(cv1(X)), plus X if `add`"

    def __init__(
        self,
        channels: int,
        width: int,
        shortcut: bool = True,
        groups: int = 1,
        kernels: tuple[int, int] = (3, 3),
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.cv1 = Conv(channels, hidden, kernels[0])
        self.cv2 = Conv(hidden, width, kernels[1], groups=groups)
        self.add = shortcut and channels == width

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


@register("CIB", stock=True)
class CIB(Block):
    """The compact inverted block: depthwise convolutions mix positions, pointwise ones mix channels."""

    parts = ("cv1",)
    settings: ClassVar = {"add": ...}
    formula = "Y = cv1(X), plus X if `add`"

    def __init__(self, channels: int, shortcut: bool, large_kernel: bool) -> None:
        super().__init__()
        wide = 2 * channels
        self.cv1 = nn.Sequential(
            depthwise(channels, channels, 3),
            Conv(channels, wide),
            RepVGGDW(wide) if large_kernel else depthwise(wide, wide, 3),
            Conv(wide, channels),
            depthwise(channels, channels, 3),
        )
        self.add = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return x + self.cv1(x) if self.add else self.cv1(x)


@register("C2f", rows=True, stock=True)
class C2f(Block):
    parts = ("cv1", "cv2", "m")
    formula = "Y = cv2 of both halves of cv1(X) and of each step of m on the second half"

    def __init__(
        self, channels: int, width: int, repeats: int = 1, shortcut: bool = False, groups: int = 1, ratio: float = 0.5
    ) -> None:
        super().__init__()
        half = int(width * ratio)
        self.cv1 = Conv(channels, 2 * half)
        self.cv2 = Conv((2 + repeats) * half, width)
        self.m = nn.ModuleList(Bottleneck(half, half, shortcut, groups, expansion=1) for _ in range(repeats))

    def forward(self, x: Tensor) -> Tensor:
        maps = [*self.cv1(x).chunk(2, 1)]
        for step in self.m:
            maps.append(step(maps[-1]))
        return self.cv2(torch.cat(maps, 1))


@register("C2fCIB", rows=True, stock=True)
class C2fCIB(C2f):
    def __init__(
        self, channels: int, width: int, repeats: int = 1, shortcut: bool = False, large_kernel: bool = False
    ) -> None:
        super().__init__(channels, width, repeats)
        self.m = nn.ModuleList(CIB(width // 2, shortcut, large_kernel) for _ in range(repeats))


@register("C3", "C3x", rows=True, stock=True)
class C3(Block):
    parts = ("cv1", "cv2", "cv3", "m")
    formula = "Y = cv3([m(cv1(X)), cv2(X)])"

    def __init__(
        self, channels: int, width: int, repeats: int = 1, shortcut: bool = True, groups: int = 1, ratio: float = 0.5
    ) -> None:
        super().__init__()
        half = int(width * ratio)
        self.cv1, self.cv2, self.cv3 = Conv(channels, half), Conv(channels, half), Conv(2 * half, width)
        self.m = nn.Sequential(*(Bottleneck(half, half, shortcut, groups, (1, 3), 1) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


@register("C3k", rows=True, stock=True)
class C3k(C3):
    """C3 with two 3x3 convolutions in each bottleneck."""

    def __init__(self, channels: int, width: int, repeats: int = 1, shortcut: bool = True) -> None:
        super().__init__(channels, width, 0)
        self.m = nn.Sequential(*(Bottleneck(width // 2, width // 2, shortcut, expansion=1) for _ in range(repeats)))


@register("GhostBottleneck", stock=True)
class GhostBottleneck(Block):
    parts = ("conv", "shortcut")
    formula = "Y = conv(X) + shortcut(X)"

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The gap is where the strided form has its depthwise convolution.
        narrow, widen = GhostConv(channels, channels // 2), GhostConv(channels // 2, channels, activate=False)
        self.conv, self.shortcut = nn.Sequential(narrow, nn.Identity(), widen), nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


@register("C3Ghost", rows=True, stock=True)
class C3Ghost(C3):
    def __init__(self, channels: int, width: int, repeats: int = 1, shortcut: bool = True) -> None:
        super().__init__(channels, width, 0)
        self.m = nn.Sequential(*(GhostBottleneck(width // 2) for _ in range(repeats)))


@register("C2", rows=True, stock=True)
class C2(Block):
    parts = ("cv1", "cv2", "m")
    worked_half = 0
    formula = "(a, b) = halves of cv1(X); Y = cv2([m(a), b])"

    def __init__(
        self, channels: int, width: int, repeats: int = 1, shortcut: bool = True, groups: int = 1, ratio: float = 0.5
    ) -> None:
        super().__init__()
        half = int(width * ratio)
        self.cv1, self.cv2 = Conv(channels, 2 * half), Conv(2 * half, width)
        self.m = nn.Sequential(*(Bottleneck(half, half, shortcut, groups, expansion=1) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        halves = [*self.cv1(x).chunk(2, 1)]
        halves[self.worked_half] = self.m(halves[self.worked_half])
        return self.cv2(torch.cat(halves, 1))


@register("SPPF", rows=True, stock=True)
class SPPF(Block):
    parts = ("cv1", "cv2", "m")
    settings: ClassVar = {"n": 3, "add": False}
    formula = "Y = cv2 of cv1(X) and of its n successive poolings, plus X if `add`"

    def __init__(
        self, channels: int, width: int, kernel: int = 5, pools: int | None = None, shortcut: bool = False
    ) -> None:
        """Only YOLO26's rows give `pools`, and its first convolution has no activation."""
        super().__init__()
        self.n, self.add = pools or 3, shortcut and channels == width
        self.cv1 = Conv(channels, channels // 2, activate=pools is None)
        self.cv2 = Conv(channels // 2 * (self.n + 1), width)
        self.m = nn.MaxPool2d(kernel, 1, kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.cv1(x)]
        for _ in range(self.n):
            maps.append(self.m(maps[-1]))
        y = self.cv2(torch.cat(maps, 1))
        return x + y if self.add else y
