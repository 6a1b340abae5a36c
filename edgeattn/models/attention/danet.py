"""Dual attention (Fu et al., CVPR 2019, arXiv:1809.02983). Every module here starts as the identity.

Neither kind scales its logits, so they can pass FP16's range; conversion keeps them in FP32.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeattn.models.attention.dot_product import attend
from edgeattn.models.base import AttentionBlock, check_choice, reduced, start_constant
from edgeattn.models.registry import register

SIGNS = ("paper", "released")


@register("PAM_Module", rows=True)
class PositionAttention(AttentionBlock):
    parts = ("query_conv", "key_conv", "value_conv", "gamma")
    implied = ("Softmax",)
    formula = "Y = X + gamma softmax(QK^T) V over positions, unscaled"

    def __init__(self, channels: int, reduction: int = 8) -> None:
        super().__init__()
        narrow = reduced(channels, reduction)
        self.query_conv, self.key_conv = nn.Conv2d(channels, narrow, 1), nn.Conv2d(channels, narrow, 1)
        self.value_conv = nn.Conv2d(channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (conv(x).to(self.gamma.dtype) for conv in (self.query_conv, self.key_conv, self.value_conv))
        with torch.autocast(x.device.type, enabled=False):
            mixed = attend(query, key, value, heads=1)
        return x + self.gamma * mixed


@register(rows=True)
class ChannelSelfAttention(AttentionBlock):
    """The paper takes softmax(G) of the channels' Gram matrix G; the authors' released code takes softmax(-G).

    Nothing stored tells the two apart, so a pickled `CAM_Module` is not recognised by name.
    """

    parts = ("gamma",)
    settings: ClassVar = {"sign": ...}
    formula = "Y = X + gamma softmax(G) X over channels, with G = X X^T, negated if the sign is `released`"
    variants: ClassVar = {"": {}, "released": {"sign": "released"}}

    def __init__(self, channels: int, sign: str = "paper") -> None:
        super().__init__()
        check_choice("sign", sign, SIGNS)
        self.sign, self.gamma = sign, nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rows = x.flatten(2).to(self.gamma.dtype)
            gram = rows @ rows.transpose(1, 2)
            mixed = (gram if self.sign == "paper" else -gram).softmax(2) @ rows
        return x + self.gamma * mixed.reshape(x.shape)


@register(rows=True)
class DANet(AttentionBlock):
    """Both kinds in parallel at a quarter of the width. The residual and the 1x1 `out` are ours, for detection."""

    parts = ("conv5a", "sa", "conv51", "conv5c", "sc", "conv52", "out")
    formula = "Y = X + out(conv51(sa(conv5a(X))) + conv52(sc(conv5c(X))))"
    variants = ChannelSelfAttention.variants

    def __init__(self, channels: int, sign: str = "paper") -> None:
        super().__init__()
        width = reduced(channels, 4)
        self.conv5a, self.sa, self.conv51 = _stage(channels, width), PositionAttention(width), _stage(width, width)
        self.conv5c, self.sc = _stage(channels, width), ChannelSelfAttention(width, sign)
        self.conv52, self.out = _stage(width, width), nn.Conv2d(width, channels, 1)
        start_constant(self.out)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.conv51(self.sa(self.conv5a(x))) + self.conv52(self.sc(self.conv5c(x))))


def _stage(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
