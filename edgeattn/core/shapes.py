"""What a task finds beyond boxes. Each task has its own kind, and `Detections` and the writers know only this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Colour = tuple[int, ...]


class Shapes(ABC):
    """`each` has an entry for each detection, in source pixels."""

    def __init__(self, each: np.ndarray) -> None:
        self.each = each

    def like(self, each: np.ndarray) -> "Shapes":
        """Other shapes from the same model and frame."""
        other = copy.copy(self)
        other.each = each
        return other

    def joined(self, groups: Sequence[Sequence[int]]) -> "Shapes":
        whole = self.each[np.array([group[0] for group in groups], int)]
        for index, group in enumerate(groups):
            if len(group) > 1:
                whole[index] = self._whole(self.each[list(group)])
        return self.like(whole)

    @abstractmethod
    def _whole(self, pieces: np.ndarray) -> Any:
        """One entry for the pieces of one object."""

    @abstractmethod
    def moved(self, left: int, top: int, size_hw: tuple[int, int]) -> "Shapes":
        """See `Detections.moved`."""

    @abstractmethod
    def json(self) -> Iterator[str]:
        """For each, its key and value in a JSON detection."""

    @abstractmethod
    def coco(self) -> Iterator[dict[str, Any]]:
        """For each, what it adds to an entry of a COCO results file."""

    @abstractmethod
    def labels(self, boxes: np.ndarray, size_hw: tuple[int, int]) -> Sequence[np.ndarray]:
        """For each, the numbers after the class in a YOLO label. `boxes` are those of a detector's labels."""

    @abstractmethod
    def supervision(self) -> dict[str, np.ndarray]:
        """The arrays, under the names that supervision has for them."""

    @abstractmethod
    def draw(self, picture: np.ndarray, index: int, colour: Colour, thickness: int, scale: float) -> np.ndarray | None:
        """Draw one on a picture that is `scale` times the frame. It may give an outline to take its box's place."""
