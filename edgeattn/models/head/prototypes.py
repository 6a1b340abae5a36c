"""The masks of which each object's is a weighted sum."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from edgeattn.models.base import Block
from edgeattn.models.blocks import Conv
from edgeattn.models.registry import register


@register("Proto", stock=True)
class Proto(Block):
    """From the finest level, at twice its resolution."""

    parts: ClassVar[tuple[str, ...]] = ("cv1", "upsample", "cv2", "cv3")
    formula = "cv3(cv2(upsample(cv1(X)))), at the finest level"

    def __init__(self, widths: Sequence[int], hidden: int, masks: int) -> None:
        super().__init__()
        self.cv1, self.upsample = Conv(widths[0], hidden, 3), nn.ConvTranspose2d(hidden, hidden, 2, 2)
        self.cv2, self.cv3 = Conv(hidden, hidden, 3), Conv(hidden, masks)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.cv3(self.cv2(self.upsample(self.cv1(maps[0]))))


@register("Proto26", stock=True)
class Proto26(Proto):
    """YOLO26's, which first adds the coarser levels to the finest."""

    parts = (*Proto.parts, "feat_refine", "feat_fuse")
    training_parts = ("semseg",)
    formula = "cv3(cv2(upsample(cv1(feat_fuse(X + feat_refine(each coarser level))))))"

    def __init__(self, widths: Sequence[int], hidden: int, masks: int) -> None:
        super().__init__([hidden], hidden, masks)
        self.feat_refine = nn.ModuleList(Conv(width, widths[0]) for width in widths[1:])
        self.feat_fuse = Conv(widths[0], hidden, 3)

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = maps[0]
        for level, refine in enumerate(self.feat_refine, 1):
            x = x + F.interpolate(refine(maps[level]), scale_factor=2**level)
        return super().forward([self.feat_fuse(x)])
