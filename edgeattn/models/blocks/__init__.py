"""The convolutional layers of the stock YOLO families."""

from edgeattn.models.blocks.conv import Concat, Conv, GhostConv, RepVGGDW, SCDown, depthwise
from edgeattn.models.blocks.early import SPP, BottleneckCSP, Focus
from edgeattn.models.blocks.stages import C2, C3, CIB, SPPF, Bottleneck, C2f, C2fCIB, C3Ghost, C3k, GhostBottleneck

__all__ = [
    "C2", "C3", "CIB", "SPP", "SPPF", "Bottleneck", "BottleneckCSP", "C2f", "C2fCIB", "C3Ghost", "C3k", "Concat",
    "Conv", "Focus", "GhostBottleneck", "GhostConv", "RepVGGDW", "SCDown", "depthwise",
]  # fmt: skip
