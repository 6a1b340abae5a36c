"""YOLOv5's head, which places and scales a few anchor boxes in each cell."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeattn.models.head.base import Head, Levels
from edgeattn.models.registry import register

ANCHORED = "anchored"
_BEFORE_CLASSES = 5
"""Each anchor's logits are x, y, width, height and objectness, and then the classes."""


@register("Detect", stock=True)
class AnchorDetect(Head):
    """`anchors` is [levels, anchors a cell, 2]: widths and heights in strides."""

    parts = ("m",)
    tables = ("anchors",)
    branches: ClassVar = {ANCHORED: "m"}
    formula = "each anchor's box, objectness and classes = m(X), at each level"

    def __init__(self, widths: Sequence[int], classes: int, anchors: Tensor) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors)
        self.m = nn.ModuleList(nn.Conv2d(width, anchors.shape[1] * (_BEFORE_CLASSES + classes), 1) for width in widths)

    @property
    def classes(self) -> int:
        return int(self.outputs(ANCHORED)[0].out_channels // self.anchors.shape[1] - _BEFORE_CLASSES)

    def restored(self) -> None:
        super().restored()
        if self.anchors.dim() != 3 or self.anchors.shape[::2] != (len(self.m), 2):
            raise ValueError("its anchors are not widths and heights for each level")

    def anchor_boxes(self, strides: Sequence[int]) -> tuple[tuple[tuple[float, ...], ...], ...]:
        pixels = self.anchors * torch.tensor(strides)[:, None, None]
        return tuple(tuple(map(tuple, level)) for level in pixels.tolist())

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The order is level, row, column, anchor."""
        boxes, scores = [], []
        for (logits,), sizes, stride in zip(levels, self.anchors, strides, strict=True):
            values = logits.permute(0, 2, 3, 1).unflatten(3, (len(sizes), -1)).sigmoid()
            cells = torch.stack(torch.meshgrid(*map(torch.arange, logits.shape[:1:-1]), indexing="xy"), 2)[:, :, None]
            # A centre can lie half a cell outside its own, and a side can grow to four times its anchor's.
            centre, half = cells + 2 * values[..., :2] - 0.5, 2 * values[..., 2:4] ** 2 * sizes
            boxes.append(stride * torch.cat([centre - half, centre + half], 4).flatten(1, 3))
            scores.append((values[..., 4:_BEFORE_CLASSES] * values[..., _BEFORE_CLASSES:]).flatten(1, 3))
        return torch.cat(boxes, 1), torch.cat(scores, 1).logit(1e-7)
