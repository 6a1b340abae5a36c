"""The one definition of how a frame is fitted to a model's input, and of how boxes come back."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from edgeattn.core.description.metadata import InputLayout

FILL = 114


@dataclass(frozen=True)
class Placement:
    """Where a source image lies on the canvas: the size it was really resized to, and its corner."""

    source_hw: tuple[int, int]
    resized_hw: tuple[int, int]
    top: int
    left: int

    @property
    def window(self) -> tuple[slice, slice]:
        """The canvas's rows and columns that hold the image."""
        return slice(self.top, self.top + self.resized_hw[0]), slice(self.left, self.left + self.resized_hw[1])

    @cached_property
    def _per_corner(self) -> tuple[np.ndarray, ...]:
        (height, width), (new_height, new_width) = self.source_hw, self.resized_hw
        pairs = (self.left, self.top), (width / new_width, height / new_height), (width, height)
        return tuple(np.array(pair * 2, np.float32) for pair in pairs)

    @cached_property
    def interpolation(self) -> int:
        """Bilinear. At an odd factor, as from 1920 to 640, that only picks pixels, for which nearest is quicker."""
        factor = self.source_hw[1] // self.resized_hw[1]
        picks = factor in (3, 5, 7) and self.source_hw == (factor * self.resized_hw[0], factor * self.resized_hw[1])
        return cv2.INTER_NEAREST_EXACT if picks else cv2.INTER_LINEAR

    def to_source(self, xyxy: np.ndarray) -> np.ndarray:
        """A new array of these canvas boxes in source pixels, clipped to the image."""
        offset, scale, limit = self._per_corner
        boxes = (xyxy - offset) * scale
        return np.minimum(np.maximum(boxes, 0, out=boxes), limit, out=boxes)

    def to_canvas(self, xyxy: np.ndarray) -> np.ndarray:
        offset, scale, _ = self._per_corner
        return xyxy / scale + offset


@lru_cache(maxsize=256)
def place(source_hw: tuple[int, int], size_hw: tuple[int, int]) -> Placement:
    """Scale to fit, up or down, and centre; an odd pixel of padding goes right or below."""
    ratio = min(size_hw[0] / source_hw[0], size_hw[1] / source_hw[1])
    height, width = (max(1, round(side * ratio)) for side in source_hw)
    return Placement(source_hw, (height, width), (size_hw[0] - height) // 2, (size_hw[1] - width) // 2)


def letterbox(
    bgr: np.ndarray, size_hw: tuple[int, int], dst: np.ndarray | None = None, previous: Placement | None = None
) -> tuple[np.ndarray, Placement]:
    """Fit a uint8 image on a grey canvas. `previous` is what `dst` last held: its padding is kept if it still fits."""
    placement = place(bgr.shape[:2], (size_hw[0], size_hw[1]))
    canvas = np.empty((*size_hw, 3), np.uint8) if dst is None else dst
    top, left, (height, width) = placement.top, placement.left, placement.resized_hw
    if placement is not previous:
        canvas[:top] = canvas[top + height :] = canvas[:, :left] = canvas[:, left + width :] = FILL
    # OpenCV copies when the size already matches, and writes straight into a window of the canvas.
    cv2.resize(bgr, (width, height), canvas[placement.window], interpolation=placement.interpolation)
    return canvas, placement


def to_input(canvases: np.ndarray, input_layout: InputLayout, out: np.ndarray | None = None) -> np.ndarray:
    """uint8 NHWC BGR canvases as a model takes them. A float layout is written to `out`, FP32 or FP16, if given."""
    if input_layout == "uint8_nhwc_bgr":
        return canvases
    count, height, width, _ = canvases.shape
    grey = input_layout == "float_nchw_grey"
    planes = np.empty((count, 1 if grey else 3, height, width), np.float32) if out is None else out
    # A table is exact and, for FP16, far quicker than numpy's conversion. OpenCV sees it as plain integers.
    bits = f"i{planes.itemsize}"
    table = (np.arange(256, dtype=np.float32) / 255).astype(planes.dtype).view(bits)
    for canvas, rgb in zip(canvases, planes.view(bits), strict=False):
        channels = [cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY)] if grey else cv2.split(canvas)
        for channel, plane in zip(channels, rgb[::-1], strict=True):
            cv2.LUT(channel, table, plane)
    return planes
