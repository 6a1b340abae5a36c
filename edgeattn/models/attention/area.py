"""YOLO12's area attention, and the stage built of it (Tian et al., arXiv:2502.12524)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgeattn.models.attention.dot_product import ConvAttention
from edgeattn.models.base import AttentionBlock, Block, check_divides
from edgeattn.models.blocks import C3k, Conv, depthwise
from edgeattn.models.registry import register

_HEAD_WIDTH = 32


@register("AAttn", stock=True)
class AreaAttention(ConvAttention):
    """Positions attend within `area` bands of the map. Ultralytics' form lays each head's Q, K and V side by side."""

    parts: ClassVar[tuple[str, ...]] = ("qkv", "proj", "pe")
    settings: ClassVar = {"num_heads": ..., "head_dim": ..., "area": ...}
    formula = "Y = proj(softmax(QK^T / sqrt(d)) V + pe(V)) within each band, with Q, K, V from qkv(X)"

    def __init__(self, channels: int, heads: int, area: int = 1) -> None:
        super().__init__()
        check_divides(heads, "heads", channels)
        self.num_heads, self.head_dim, self.area = heads, channels // heads, area
        self.qkv = Conv(channels, 3 * channels, activate=False)
        self.proj = Conv(channels, channels, activate=False)
        self.pe = depthwise(channels, channels, 7, activate=False)

    @property
    def key_dim(self) -> int:
        return self.head_dim

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5


@register("AAttn", stock=True)
class SplitAreaAttention(AreaAttention):
    """The authors' later form: one convolution gives all of Q and then all of K, and another gives V."""

    parts = ("qk", "v", "proj", "pe")
    formula = AreaAttention.formula.replace("Q, K, V from qkv(X)", "Q, K = qk(X) and V = v(X)")

    def projections(self) -> list[nn.Module]:
        return [self.qk, self.v]

    def split(self, stacked: list[Tensor], dim: int) -> list[Tensor]:
        return [*stacked[0].chunk(2, dim), stacked[1]]


@register("ABlock", stock=True)
class ABlock(AttentionBlock):
    parts = ("attn", "mlp")
    formula = "Z = X + attn(X); Y = Z + mlp(Z)"

    def __init__(self, channels: int, expansion: float, area: int) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.attn = AreaAttention(channels, max(channels // _HEAD_WIDTH, 1), area)
        self.mlp = nn.Sequential(Conv(channels, hidden), Conv(hidden, channels, activate=False))

    def forward(self, x: Tensor) -> Tensor:
        attended = x + self.attn(x)
        return attended + self.mlp(attended)


@register("A2C2f", rows=True, stock=True)
class A2C2f(Block):
    """The paper's R-ELAN. Large models add its result to the input, scaled by a learnt `gamma` for each channel."""

    parts = ("cv1", "cv2", "m")
    optional_parts = ("gamma",)
    formula = "Y = cv2 of cv1(X) and of each step of m on it; X + gamma Y if it has a gamma"

    def __init__(
        self,
        channels: int,
        width: int,
        repeats: int = 1,
        attention: bool = True,
        area: int = 1,
        residual: bool = False,
        expansion: float = 2.0,
        ratio: float = 0.5,
    ) -> None:
        super().__init__()
        half = int(width * ratio)
        self.cv1, self.cv2 = Conv(channels, half), Conv((1 + repeats) * half, width)
        self.m = nn.ModuleList(
            nn.Sequential(*(ABlock(half, expansion, area) for _ in range(2))) if attention else C3k(half, half, 2)
            for _ in range(repeats)
        )
        if attention and residual:
            self.gamma = nn.Parameter(torch.full((width,), 0.01))

    @staticmethod
    def at_scale(scale: str, values: list[Any]) -> list[Any]:
        return [*values, True, 1.2] if scale in ("l", "x") and len(values) == 2 else values

    def forward(self, x: Tensor) -> Tensor:
        steps = [self.cv1(x)]
        for step in self.m:
            steps.append(step(steps[-1]))
        y = self.cv2(torch.cat(steps, 1))
        return x + y * self.gamma[:, None, None] if hasattr(self, "gamma") else y
