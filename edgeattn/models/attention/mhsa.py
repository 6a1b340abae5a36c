"""Multi-head attention (Vaswani et al., 2017) over the positions of a map, with a residual."""

from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from edgeattn.models.attention.dot_product import affine, attend, pointwise, split_projection
from edgeattn.models.base import AttentionBlock, check_divides, start_constant
from edgeattn.models.registry import register


@lru_cache(maxsize=8)
def _sinusoids(channels: int, height: int, width: int) -> np.ndarray:
    """Made with numpy, so that an exported graph holds the table and not the operators that made it."""
    index = np.arange(channels)[:, None]
    angles = np.arange(height * width) / 10000 ** ((index - index % 2) / channels)
    return np.where(index % 2, np.cos(angles), np.sin(angles)).reshape(1, channels, height, width)


def with_positions(x: Tensor) -> Tensor:
    """Add the sinusoidal encoding of each position's row-major number."""
    return x + torch.tensor(_sinusoids(*(int(size) for size in x.shape[1:])), dtype=x.dtype, device=x.device)


@register(rows=True)
class MHSA(AttentionBlock):
    """It starts as the identity. Given a second map, `context` channels wide, it takes keys and values from that."""

    parts = ("out",)
    optional_parts = ("qkv", "q", "kv")
    settings: ClassVar = {"heads": ..., "positions": ...}
    formula = "Y = X + out(softmax(QK^T / sqrt(d)) V)"
    variants: ClassVar = {"": {}, "positions": {"positions": True}, "cross": {"from": [-1, 4]}}

    def __init__(self, channels: int, heads: int = 4, positions: bool = False, context: int | None = None) -> None:
        super().__init__()
        check_divides(heads, "heads", channels)
        self.heads, self.positions = heads, positions
        if context is None:
            self.qkv = nn.Conv2d(channels, 3 * channels, 1)
        else:
            self.q, self.kv = nn.Conv2d(channels, channels, 1), nn.Conv2d(context, 2 * channels, 1)
        self.out = nn.Conv2d(channels, channels, 1)
        start_constant(self.out)

    def forward(self, maps: Tensor | list[Tensor]) -> Tensor:
        x, context = maps if isinstance(maps, list) else (maps, maps)
        tokens = with_positions(x) if self.positions else x
        others = tokens if context is x else with_positions(context) if self.positions else context
        return x + self.out(attend(*self._project(tokens, others), heads=self.heads))

    def _project(self, tokens: Tensor, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if hasattr(self, "split"):
            return self.split[0](tokens), self.split[1](others), self.split[2](others)
        q, k, v = (
            self.qkv(tokens).chunk(3, 1) if hasattr(self, "qkv") else (self.q(tokens), *self.kv(others).chunk(2, 1))
        )
        return q * (self.out.in_channels // self.heads) ** -0.5, k, v

    def folded(self) -> nn.Module:
        like = self.out.weight
        if hasattr(self, "qkv"):
            convs = split_projection(affine(self.qkv.weight, self.qkv.bias), like, self.heads)
            del self.qkv
        else:
            weight, bias = affine(self.kv.weight, self.kv.bias)
            convs = [pointwise(*affine(self.q.weight, self.q.bias), like, (len(like) // self.heads) ** -0.5)]
            convs += [pointwise(w, b, like) for w, b in zip(weight.chunk(2), bias.chunk(2), strict=True)]
            del self.q, self.kv
        self.split = nn.ModuleList(convs)
        return self
