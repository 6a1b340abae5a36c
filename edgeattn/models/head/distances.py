"""Heads that give, for each cell, its distances to the sides of a box: those of YOLOv5u, v8, v10, 11, 12 and 26."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgeattn.core.description.head import BOX, CLASS
from edgeattn.models.base import Block
from edgeattn.models.blocks import Conv, depthwise
from edgeattn.models.head.base import Head, Levels
from edgeattn.models.registry import register

BINS = 16
"""Each side of a box is usually the expectation of a softmax over this many distances, in strides."""


@register("DFL", stock=True)
class DFL(Block):
    """The bins' values, from 0 up. Checkpoints store them, and published parameter counts include them."""

    parts = ("conv",)

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(bins, 1, 1, bias=False).requires_grad_(False)
        self.conv.weight.copy_(torch.arange(bins).view(1, bins, 1, 1))

    def restored(self) -> None:
        if self.conv.requires_grad_(False).weight.flatten().tolist() != list(range(self.conv.in_channels)):
            raise ValueError("its box bins are not 0, 1, 2 and so on")


@register("Detect", "v10Detect", rows=True, stock=True)
class Detect(Head):
    """A one-to-many head. It is also what remains of the others where fusing removed their one-to-one branches."""

    parts: ClassVar[tuple[str, ...]] = ("dfl", "cv2", "cv3")
    branches: ClassVar = {BOX: "cv2", CLASS: "cv3"}
    formula = "boxes = cv2(X), classes = cv3(X), at each level"

    def __init__(
        self,
        widths: Sequence[int],
        classes: int,
        class_width: int | None = None,
        bins: int = BINS,
        separable: bool = True,
    ) -> None:
        super().__init__()
        box, hidden = max(widths[0] // 4, 4 * bins, 16), class_width or max(widths[0], min(classes, 100))

        def step(channels: int) -> nn.Module:
            if separable:
                return nn.Sequential(depthwise(channels, channels, 3), Conv(channels, hidden))
            return Conv(channels, hidden, 3)

        self.cv2: Any = nn.ModuleList(
            nn.Sequential(Conv(width, box, 3), Conv(box, box, 3), nn.Conv2d(box, 4 * bins, 1)) for width in widths
        )
        self.cv3: Any = nn.ModuleList(
            nn.Sequential(step(width), step(hidden), nn.Conv2d(hidden, classes, 1)) for width in widths
        )
        for branch in self.cv2:
            nn.init.ones_(branch[-1].bias)  # type: ignore
        self.dfl = DFL(bins) if bins > 1 else nn.Identity()
        if not self.nms:
            self.one2one_cv2, self.one2one_cv3 = copy.deepcopy((self.cv2, self.cv3))

    @property
    def classes(self) -> int:
        return self.outputs(CLASS)[0].out_channels

    @property
    def bins(self) -> int:
        return self.dfl.conv.in_channels if isinstance(self.dfl, DFL) else 1

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        return decode_levels(levels, strides)

    def reset_classes(self, classes: int, strides: Sequence[int]) -> None:
        """New class outputs, whose scores start at about five objects in a 640-pixel picture."""
        for child in dict.fromkeys(("cv3", self.branches[CLASS])):
            for branch, stride in zip(getattr(self, child), strides, strict=True):
                branch[-1] = nn.Conv2d(branch[-1].in_channels, classes, 1)
                nn.init.constant_(branch[-1].bias, math.log(5 / classes * (stride / 640) ** 2))

    def restored(self) -> None:
        super().restored()
        if any(last.out_channels != 4 * self.bins for last in self.outputs(BOX)):
            raise ValueError(f"its boxes are not four sides of {self.bins} bins")


@register("Detect", stock=True)
class EndToEndDetect(Detect):
    """YOLO26's head: one-to-many branches that only help training, and the one-to-one branches that are deployed."""

    parts = ("dfl", "one2one_cv2", "one2one_cv3")
    optional_parts = ("cv2", "cv3")
    branches: ClassVar = {BOX: "one2one_cv2", CLASS: "one2one_cv3"}
    nms = False
    formula = "boxes = one2one_cv2(X), classes = one2one_cv3(X), at each level"

    def restored(self) -> None:
        super().restored()
        if not any(key.startswith("cv3.") for key in self.state_dict()):  # Saved after fusing.
            self.cv2, self.cv3 = copy.deepcopy((self.one2one_cv2, self.one2one_cv3))

    def folded(self) -> nn.Module:
        self.cv2 = self.cv3 = None
        return self


@register("v10Detect", rows=("v10Detect",), stock=True)
class V10Detect(EndToEndDetect):
    """YOLOv10's head, the one that edgeattn trains."""

    def forward(self, maps: list[Tensor]) -> Levels | dict[str, Levels]:
        if not self.training:
            return super().forward(maps)
        # Only the one-to-many branch trains the layers below.
        one2one = super().forward([x.detach() for x in maps])
        return {"one2many": self.predict(maps, Detect.branches), "one2one": one2one}


def anchor_grid(levels: Levels, strides: Sequence[int]) -> Tensor:
    """[A, 3]: each anchor's x, y and stride in input pixels; levels in order, row-major."""
    parts = []
    for (box, *_), stride in zip(levels, strides, strict=True):
        rows, columns = (torch.arange(side, device=box.device) + 0.5 for side in box.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        parts.append(torch.stack([x, y, torch.ones_like(x)], -1).flatten(0, 1) * stride)
    return torch.cat(parts)


def decode_levels(levels: Levels, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Boxes [B, A, 4] as xyxy in input pixels, and class logits [B, A, classes], in the order of `anchor_grid`."""
    centres, stride = anchor_grid(levels, strides).split([2, 1], 1)
    bins = levels[0][0].shape[1] // 4
    steps = torch.arange(bins, device=centres.device, dtype=torch.float32)[:, None]
    by_side = [box.float().view(len(box), 4, bins, -1) for box, *_ in levels]
    sides = torch.cat([(x.softmax(2) * steps).sum(2) if bins > 1 else x[:, :, 0] for x in by_side], 2).mT * stride
    xyxy = torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], 2)
    return xyxy, torch.cat([scores.flatten(2) for _, scores, *_ in levels], 2).mT
