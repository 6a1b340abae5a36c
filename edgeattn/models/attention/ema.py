"""The YOLOv10 "EMA" recipe: multi-head attention at reduced width, alone or inside PSA.

It is unrelated to Efficient Multi-scale Attention (multi_scale.py), which goes by the same letters.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from edgeattn.models.attention.dot_product import (
    FoldedAttention,
    affine,
    attend,
    compose,
    is_pointwise,
    pointwise,
    split_projection,
)
from edgeattn.models.attention.psa import PSA
from edgeattn.models.base import AttentionBlock, check_divides, reduced, start_constant
from edgeattn.models.registry import register


@register("EfficientMultiheadAttention", "EMA", rows=True, mark="attention.in_proj_weight")
class EfficientMultiheadAttention(AttentionBlock):
    """It has no residual, so it cannot start as the identity. `attention` only holds weights and is never called."""

    parts = ("downsample", "attention", "upsample")
    formula = "Y = upsample(attention(downsample(X))) over all positions, with no residual"

    def __init__(self, channels: int, heads: int = 8, reduction_ratio: int = 4) -> None:
        super().__init__()
        width = reduced(channels, reduction_ratio)
        check_divides(heads, "heads", width)
        self.downsample = nn.Conv2d(channels, width, 1)
        self.attention: Any = nn.MultiheadAttention(width, heads, batch_first=True)
        self.upsample = nn.Conv2d(width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        inner, heads = self.attention, self.attention.num_heads
        qkv = F.conv2d(self.downsample(x), inner.in_proj_weight[..., None, None], inner.in_proj_bias)
        query, key, value = qkv.chunk(3, 1)
        mixed = attend(query * (inner.out_proj.in_features // heads) ** -0.5, key, value, heads)
        return self.upsample(F.conv2d(mixed, inner.out_proj.weight[..., None, None], inner.out_proj.bias))

    def restored(self) -> None:
        inner = self.attention
        ordinary = type(inner) is nn.MultiheadAttention and inner.bias_k is None and not inner.add_zero_attn
        if not ordinary or inner.in_proj_weight is None:
            raise ValueError("its `attention` is not an ordinary nn.MultiheadAttention")

    def arithmetic(self) -> str:
        return f"{self.formula}, {self.attention.num_heads} heads"

    def folded(self) -> nn.Module:
        inner, down, up = self.attention, self.downsample, self.upsample
        if not (is_pointwise(down) and is_pointwise(up)):
            return self
        qkv = compose(affine(down.weight, down.bias), affine(inner.in_proj_weight, inner.in_proj_bias))
        out = compose(affine(inner.out_proj.weight, inner.out_proj.bias), affine(up.weight, up.bias))
        heads = inner.num_heads
        return FoldedAttention(split_projection(qkv, up.weight, heads), pointwise(*out, up.weight), heads)


@register("PSA_EMA", rows=True)
class PSA_EMA(PSA):
    """The attention branch starts at zero, so stock weights around it see no noise."""

    def __init__(self, channels: int, ratio: float = 0.5, heads: int = 8, reduction_ratio: int = 4) -> None:
        attention = EfficientMultiheadAttention(int(channels * ratio), heads, reduction_ratio)
        start_constant(attention.upsample)
        super().__init__(channels, ratio, attention)
