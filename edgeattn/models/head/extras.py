"""Heads with a third branch beside boxes and classes: mask coefficients, keypoints or an angle."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgeattn.core.description import head as described
from edgeattn.core.description.head import BOX, CLASS, EXTRA
from edgeattn.models.blocks import Conv
from edgeattn.models.head.base import Levels
from edgeattn.models.head.distances import Detect, anchor_grid, decode_levels
from edgeattn.models.head.prototypes import Proto, Proto26
from edgeattn.models.registry import register

_ONE_TO_ONE = "one2one_"


def _both(*children: str) -> tuple[str, ...]:
    return (*children, *(_ONE_TO_ONE + child for child in children))


class ExtraDetect(Detect):
    """Any of these may have one-to-one branches, which are then the ones deployed."""

    parts: ClassVar[tuple[str, ...]] = ("dfl",)
    optional_parts = _both("cv2", "cv3", "cv4")
    formula = "boxes = cv2(X), classes = cv3(X), and the task's own numbers = cv4(X), at each level"
    direct: ClassVar = False
    """As in the head description."""
    last: ClassVar = "cv4"
    """The child that ends the third branch."""

    def __init__(self, widths: Sequence[int], *arguments: Any, end2end: bool, **detect: Any) -> None:
        """`arguments` follow the class count in a config's row."""
        super().__init__(widths, **detect)
        self.add_branch(widths, *arguments)
        for name, child in list(self.named_children()):
            if end2end and _ONE_TO_ONE + name in self.optional_parts:
                self.add_module(_ONE_TO_ONE + name, copy.deepcopy(child))

    def add_branch(self, widths: Sequence[int], channels: int = 1) -> None:
        hidden = max(widths[0] // 4, channels)
        self.cv4: Any = nn.ModuleList(
            nn.Sequential(Conv(width, hidden, 3), Conv(hidden, hidden, 3), nn.Conv2d(hidden, channels, 1))
            for width in widths
        )

    @property
    def nms(self) -> bool:  # type: ignore[override]
        return f"{_ONE_TO_ONE}cv2" not in self._modules

    @property
    def branches(self) -> dict[str, str]:  # type: ignore[override]
        prefix = "" if self.nms else _ONE_TO_ONE
        return {BOX: f"{prefix}cv2", CLASS: f"{prefix}cv3", EXTRA: prefix + self.last}

    @property
    def extra(self) -> tuple[int, ...]:
        return (self.outputs(EXTRA)[0].out_channels,)

    def description(self) -> described.Head:
        return described.Head(self.task, extra=self.extra, direct=self.direct)

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        return *decode_levels(levels, strides), torch.cat([level[2].flatten(2) for level in levels], 2).mT

    def restored(self) -> None:
        super().restored()
        if any(last.out_channels != math.prod(self.extra) for last in self.outputs(EXTRA)):
            raise ValueError(f"its third branch does not give {math.prod(self.extra)} numbers for each anchor")

    def folded(self) -> nn.Module:
        for name in [name.removeprefix(_ONE_TO_ONE) for name in self._modules if name.startswith(_ONE_TO_ONE)]:
            setattr(self, name, None)
        return self


@register("Segment", rows=True, stock=True)
class Segment(ExtraDetect):
    """The last level is followed by the prototypes, which the coefficients weigh."""

    parts = ("dfl", "proto")
    task = "segment"
    prototypes: ClassVar[Any] = Proto

    def add_branch(self, widths: Sequence[int], channels: int = 32, hidden: int = 256) -> None:
        super().add_branch(widths, channels)
        self.proto = self.prototypes(widths, hidden, channels)

    def forward(self, maps: list[Tensor]) -> Levels:
        *levels, last = super().forward(maps)
        return [*levels, (*last, self.proto(maps))]

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        return *super().decode(levels, strides), levels[-1][-1]


@register("Segment26", rows=True, stock=True)
class Segment26(Segment):
    prototypes = Proto26


@register("Pose", rows=True, stock=True)
class Pose(ExtraDetect):
    settings: ClassVar = {"kpt_shape": ...}
    task = "pose"

    def add_branch(self, widths: Sequence[int], kpt_shape: Any = (17, 3)) -> None:
        self.kpt_shape = kpt_shape
        super().add_branch(widths, math.prod(self.extra))

    @property
    def extra(self) -> tuple[int, ...]:
        points, columns = self.kpt_shape
        if columns not in (2, 3):
            raise ValueError(f"its keypoints have {columns} numbers each, where x, y and a confidence are usual")
        return int(points), int(columns)

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        xyxy, logits, raw = super().decode(levels, strides)
        points, (centres, stride) = raw.unflatten(2, self.extra), anchor_grid(levels, strides)[:, None].split(2, 2)
        steps = points[..., :2] if self.direct else 2 * points[..., :2] - 0.5
        return xyxy, logits, torch.cat([centres + stride * steps, points[..., 2:].sigmoid()], 3).flatten(2)


@register("Pose26", rows=True, stock=True)
class Pose26(Pose):
    """Its last convolutions are apart, since training has others beside them for each keypoint's uncertainty."""

    optional_parts = _both("cv2", "cv3", "cv4", "cv4_kpts")
    training_parts = ("flow_model", *_both("cv4_sigma"))
    direct = True
    last = "cv4_kpts"

    def add_branch(self, widths: Sequence[int], kpt_shape: Any = (17, 3)) -> None:
        self.kpt_shape = points, columns = kpt_shape
        ExtraDetect.add_branch(self, widths, points * (columns + 2))
        self.cv4_kpts = nn.ModuleList(nn.Conv2d(x.pop(-1).in_channels, math.prod(self.extra), 1) for x in self.cv4)

    def predict(self, maps: list[Tensor], branches: Mapping[str, str]) -> Levels:
        levels = super().predict(maps, {**branches, EXTRA: branches[EXTRA].removesuffix("_kpts")})
        return [(*rest, last(x)) for (*rest, x), last in zip(levels, self.outputs(EXTRA), strict=True)]


@register("OBB", rows=True, stock=True)
class OBB(ExtraDetect):
    task = "obb"

    @property
    def extra(self) -> tuple[int, ...]:
        return (1,)

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        """The sides are measured along the turned axes, so the box's centre swings round its anchor."""
        xyxy, logits, raw = super().decode(levels, strides)
        angle = raw if self.direct else math.pi * (raw.sigmoid() - 0.25)
        arm = (xyxy[..., :2] + xyxy[..., 2:]) / 2 - anchor_grid(levels, strides)[:, :2]
        across = torch.cat([-arm[..., 1:], arm[..., :1]], 2)
        return xyxy + (arm * (angle.cos() - 1) + across * angle.sin()).repeat(1, 1, 2), logits, angle


@register("OBB26", rows=True, stock=True)
class OBB26(OBB):
    direct = True
