"""What every head declares."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from edgeattn.core.description import head as described
from edgeattn.core.description.layouts import check_task
from edgeattn.models.base import Block

Levels = list[tuple[Tensor, ...]]
"""For each level, a [B, C, H, W] map of logits from each of the head's `branches`."""


_OTHER_TASKS = {"Classif": "classify", "^Depth$": "depth", "Semantic": "semantic segmentation"}


def check_head(head: str, holder: object) -> None:
    """Refuse a model whose head, by its class name, finds no objects."""
    check_task(next((task for name, task in _OTHER_TASKS.items() if re.search(name, head)), "detect"), holder)


class Head(Block):
    task: ClassVar[str] = "detect"
    branches: ClassVar[dict[str, str]]
    """For each branch that is deployed, by its name in the head description, the child with its module a level."""
    nms: ClassVar[bool] = True
    """Whether several anchors report each object."""

    @property
    def classes(self) -> int:
        raise NotImplementedError

    def decode(self, levels: Levels, strides: Sequence[int]) -> tuple[Tensor, ...]:
        """Boxes [B, A, 4] as xyxy in input pixels, the logits of their class scores [B, A, classes], and any more.

        They are the fields of an `Answer`, for a batch.
        """
        raise NotImplementedError

    def description(self) -> described.Head:
        """What the traced graph cannot show."""
        return described.Head()

    def anchor_boxes(self, strides: Sequence[int]) -> tuple[tuple[tuple[float, ...], ...], ...]:
        """For each level, the width and height of its anchor boxes in input pixels, if it has any."""
        return ()

    def forward(self, maps: list[Tensor]) -> Any:
        return self.predict(maps, self.branches)

    def predict(self, maps: list[Tensor], branches: Mapping[str, str]) -> Levels:
        levels = zip(maps, *(getattr(self, child) for child in branches.values()), strict=True)
        return [tuple(module(x) for module in modules) for x, *modules in levels]

    def outputs(self, branch: str) -> list[Any]:
        """The convolution that gives a branch's logits at each level."""
        modules = getattr(self, self.branches[branch])
        return [module[-1] if isinstance(module, nn.Sequential) else module for module in modules]

    def restored(self) -> None:
        if not all(isinstance(last, nn.Conv2d) for branch in self.branches for last in self.outputs(branch)):
            raise ValueError("its branches do not end in plain convolutions")
