"""What a detector's last layers give, and how that is decoded."""

import math
from dataclasses import dataclass, field
from typing import Any

BOX, OBJECTNESS, CLASS = "box", "objectness", "class"
"""Branches of logits, [B, anchors a cell * C, H, W] at each level."""
CORNERS, SCORE = "corners", "score"
"""The branches of a head that keeps its own decoding: one tensor each, [B, A, 4] in pixels and [B, A, classes]."""
EXTRA = "extra"
"""The branch that a task other than detection adds: mask coefficients, keypoints or an angle."""
TASKS = ("detect", "segment", "pose", "obb")
PROTOTYPES = "output1"


@dataclass(frozen=True)
class Head:
    """A file that did not come from edgeattn, or has format 1, has no branches or strides until its graph is read."""

    task: str = "detect"
    branches: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each branch, the name of its tensor at each level."""
    strides: tuple[int, ...] = ()
    bins: int = 0
    """How many logits describe each side of a box. With one, it is the distance itself."""
    anchors: tuple[tuple[tuple[float, ...], ...], ...] = ()
    """For each level, the width and height of its anchor boxes in input pixels. Empty if the head has none."""
    nms: bool = False
    """Whether several anchors report each object."""
    extra: tuple[int, ...] = ()
    """The shape of the extra branch at one anchor: (coefficients,), (keypoints, 2 or 3), or (1,) for an angle."""
    direct: bool = False
    """Whether that branch gives offsets in strides and angles in radians as they are, as YOLO26's does."""
    prototypes: str = ""
    """The name of the output [B, coefficients, H, W] from which masks are made."""

    @property
    def width(self) -> int:
        """How many columns the extra branch adds to the end of each row."""
        return math.prod(self.extra) if self.extra else 0

    def check(self) -> None:
        """Raises ValueError unless the extra branch suits the task."""
        count = max((*self.extra[:1], 1))
        shapes: dict[str, list[tuple[int, ...]]]
        shapes = {"detect": [()], "segment": [(count,)], "pose": [(count, 2), (count, 3)], "obb": [(1,)]}
        if self.extra not in shapes.get(self.task, [self.extra]):
            raise ValueError(f"a {self.task} head cannot have {list(self.extra)} extra values")

    @property
    def own_decoding(self) -> bool:
        return CORNERS in self.branches

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Head":
        return cls(
            str(stored["task"]),
            {branch: tuple(map(str, names)) for branch, names in dict(stored["branches"]).items()},
            tuple(map(int, stored["strides"])),
            int(stored["bins"]),
            tuple(tuple((float(width), float(height)) for width, height in level) for level in stored["anchors"]),
            bool(stored["nms"]),
            tuple(map(int, stored.get("extra", ()))),
            bool(stored.get("direct")),
            str(stored.get("prototypes", "")),
        )
