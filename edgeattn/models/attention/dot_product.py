"""Multi-head dot-product attention over the positions of NCHW maps, shared by the modules that use it."""

from typing import Any

import torch
from torch import Tensor, nn

from edgeattn.models.base import AttentionBlock
from edgeattn.models.blocks.conv import linear_conv

Affine = tuple[Tensor, Tensor]
"""A weight [out, in] and a bias [out]."""


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, bands: int = 1) -> Tensor:
    """softmax(QKᵀ)V for each contiguous group of channels. Any scale is already in `query`.

    With several `bands`, the positions are cut into that many equal runs, row-major, and each attends to itself alone.
    """
    batch, _, height, width = query.shape
    if bands > 1:
        q, k, v = (x.reshape(batch * heads, x.shape[1] // heads, bands, -1) for x in (query, key, value))
        weights = (q.permute(0, 2, 3, 1) @ k.permute(0, 2, 1, 3)).softmax(3)
        return (weights @ v.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).reshape(batch, -1, height, width)
    q, k, v = (x.reshape(batch, heads, x.shape[1] // heads, -1) for x in (query, key, value))
    weights = (q.transpose(2, 3) @ k).softmax(3)
    return (weights @ v.transpose(2, 3)).transpose(2, 3).reshape(batch, -1, height, width)


def affine(weight: Tensor, bias: Tensor | None) -> Affine:
    """A linear layer's or 1x1 convolution's tensors, in float64 so that folding adds no rounding."""
    return weight.flatten(1).double(), weight.new_zeros(len(weight)).double() if bias is None else bias.double()


def compose(first: Affine, then: Affine) -> Affine:
    return then[0] @ first[0], then[0] @ first[1] + then[1]


def pointwise(weight: Tensor, bias: Tensor, like: Tensor, scale: float = 1.0) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1], len(weight), 1, device=like.device, dtype=like.dtype)
    conv.load_state_dict({"weight": scale * weight[..., None, None], "bias": scale * bias})
    return conv


def is_pointwise(conv: nn.Module | None) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.groups) if type(conv) is nn.Conv2d else None
    return shape == ((1, 1), (1, 1), (0, 0), 1)


def split_projection(qkv: Affine, like: Tensor, heads: int) -> list[nn.Conv2d]:
    """Rows Q, K, V as three convolutions, with attention's scale folded into the first."""
    scales = ((len(qkv[0]) // 3 // heads) ** -0.5, 1.0, 1.0)
    return [pointwise(w, b, like, s) for w, b, s in zip(qkv[0].chunk(3), qkv[1].chunk(3), scales, strict=True)]


class FoldedAttention(nn.Module):
    """The deployed form: a convolution each for Q, K, V and the output, with nothing to split or scale."""

    def __init__(
        self, qkv: list[nn.Conv2d], out: nn.Module, heads: int, local: nn.Module | None = None, bands: int = 1
    ) -> None:
        super().__init__()
        self.query, self.key, self.value = qkv
        self.out, self.heads, self.local, self.bands = out, heads, local, bands

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)
        mixed = attend(self.query(x), self.key(x), value, self.heads, self.bands)
        return self.out(mixed if self.local is None else torch.add(mixed, self.local(value)))


class ConvAttention(AttentionBlock):
    """Attention as stock YOLOs have it: 1x1 convolutions give Q, K and V, and `pe` of V stands in for positions."""

    area = 1

    def projections(self) -> list[nn.Module]:
        return [self.qkv]

    def split(self, stacked: list[Tensor], dim: int) -> list[Tensor]:
        """Q, K and V from what the projections give. Each head's three lie side by side along `dim`."""
        by_head = stacked[0].reshape(*stacked[0].shape[:dim], self.num_heads, -1, *stacked[0].shape[dim + 1 :])
        pieces = by_head.split([self.key_dim, self.key_dim, self.head_dim], dim + 1)
        return [piece.flatten(dim, dim + 1) for piece in pieces]

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.split([project(x) for project in self.projections()], 1)
        return self.proj(attend(query * self.scale, key, value, self.num_heads, self.area) + self.pe(value))

    def folded(self) -> nn.Module:
        convs: list[Any] = [linear_conv(project) for project in self.projections()]
        if not all(map(is_pointwise, convs)):
            return self
        affines = [affine(conv.weight, conv.bias) for conv in convs]
        weights, biases = (self.split(list(tensors), 0) for tensors in zip(*affines, strict=True))
        like, scales = convs[0].weight, (self.scale, 1, 1)
        qkv = [pointwise(w, b, like, s) for w, b, s in zip(weights, biases, scales, strict=True)]
        return FoldedAttention(qkv, self.proj, self.num_heads, self.pe, self.area)
