"""Partial self-attention (Wang et al., arXiv:2405.14458): YOLOv10's block, and its heirs in YOLO11 and 26."""

from typing import Any, ClassVar

from torch import Tensor, cat, nn

from edgeattn.models.attention.dot_product import ConvAttention
from edgeattn.models.base import AttentionBlock, check_divides
from edgeattn.models.blocks import C2, Bottleneck, C2f, C3k, Conv, depthwise
from edgeattn.models.registry import register


@register("Attention", stock=True)
class PSAAttention(ConvAttention):
    """Keys are half as wide as values, and a depthwise convolution of the values stands in for positions."""

    parts = ("qkv", "proj", "pe")
    settings: ClassVar = {"num_heads": ..., "key_dim": ..., "head_dim": ..., "scale": ...}
    formula = "Y = proj(softmax(scale QK^T) V + pe(V)), with Q, K, V from qkv(X)"

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        check_divides(heads, "heads", channels)
        self.num_heads, self.head_dim = heads, channels // heads
        self.key_dim = self.head_dim // 2
        self.scale = self.key_dim**-0.5
        self.qkv = Conv(channels, channels + 2 * heads * self.key_dim, activate=False)
        self.proj = Conv(channels, channels, activate=False)
        self.pe = depthwise(channels, channels, 3, activate=False)


def _attention(channels: int) -> nn.Module:
    return PSAAttention(channels, max(channels // 64, 1))


def _feed_forward(channels: int) -> nn.Module:
    return nn.Sequential(Conv(channels, 2 * channels), Conv(2 * channels, channels, activate=False))


@register("PSA", rows=True, stock=True)
class PSA(AttentionBlock):
    """Attention and a feed-forward step on half of the channels."""

    parts = ("cv1", "cv2", "attn", "ffn")
    formula = "(a, b) = halves of cv1(X); b += attn(b); b += ffn(b); Y = cv2([a, b])"

    def __init__(self, channels: int, ratio: float = 0.5, attention: nn.Module | None = None) -> None:
        super().__init__()
        half = int(channels * ratio)
        self.cv1, self.cv2 = Conv(channels, 2 * half), Conv(2 * half, channels)
        self.attn = attention or _attention(half)
        self.ffn = _feed_forward(half)

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.cv1(x).chunk(2, 1)
        attended = attended + self.attn(attended)
        return self.cv2(cat([kept, attended + self.ffn(attended)], 1))


@register("PSABlock", stock=True)
class PSABlock(AttentionBlock):
    """PSA's two steps on the whole of a map."""

    parts = ("attn", "ffn")
    settings: ClassVar = {"add": ...}
    formula = "Y = ffn(attn(X)), each step added to its input if `add`"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attn, self.ffn, self.add = _attention(channels), _feed_forward(channels), True

    def forward(self, x: Tensor) -> Tensor:
        for step in (self.attn, self.ffn):
            x = x + step(x) if self.add else step(x)
        return x


@register("C2PSA", rows=True, stock=True)
class C2PSA(C2):
    """PSA with its steps repeated."""

    worked_half = 1
    formula = "(a, b) = halves of cv1(X); Y = cv2([a, m(b)])"

    def __init__(self, channels: int, width: int, repeats: int = 1, ratio: float = 0.5) -> None:
        super().__init__(channels, width, 0, ratio=ratio)
        self.m = nn.Sequential(*(PSABlock(int(width * ratio)) for _ in range(repeats)))


@register("C3k2", rows=True, stock=True)
class C3k2(C2f):
    """C2f whose steps are narrow bottlenecks, `nested` C3k stages, or bottlenecks followed by `attention`."""

    def __init__(
        self,
        channels: int,
        width: int,
        repeats: int = 1,
        nested: bool = False,
        ratio: float = 0.5,
        attention: bool = False,
    ) -> None:
        super().__init__(channels, width, repeats, ratio=ratio)
        half = int(width * ratio)
        for index in range(repeats):
            step = C3k(half, half, 2) if nested and not attention else Bottleneck(half, half)
            self.m[index] = nn.Sequential(step, PSABlock(half)) if attention else step

    @staticmethod
    def at_scale(scale: str, values: list[Any]) -> list[Any]:
        return [True, *values[1:]] if scale in ("m", "l", "x") else values
