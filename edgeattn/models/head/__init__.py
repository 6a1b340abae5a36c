"""Detection heads. Each gives raw logits by level and branch, and says how they are decoded."""

from edgeattn.models.head.anchored import AnchorDetect
from edgeattn.models.head.base import Head, Levels
from edgeattn.models.head.distances import BINS, Detect, EndToEndDetect, V10Detect, anchor_grid, decode_levels
from edgeattn.models.head.extras import ExtraDetect

__all__ = [
    "BINS", "AnchorDetect", "Detect", "EndToEndDetect", "ExtraDetect", "Head", "Levels", "V10Detect", "anchor_grid",
    "decode_levels",
]  # fmt: skip
