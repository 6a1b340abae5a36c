"""The frame that labels were drawn in, and where that lies on the image as a viewer shows it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from edgeattn.core.errors import EdgeAttnError
from edgeattn.media.sources.images import image_size

MAX_COORDINATE = 1e9


class Drawn(NamedTuple):
    frame_wh: tuple[float, float]
    image_wh: tuple[int, int]
    orientation: int = 1
    """The EXIF rotation that the labelling tool ignored, if it showed the pixels as they are stored."""

    @classmethod
    def on(cls, image: Path, frame_wh: tuple[float, float]) -> "Drawn":
        height, width = image_size(image)
        if frame_wh == (1, 1) or _same_shape(frame_wh, (width, height)):
            return cls(frame_wh, (width, height))
        with Image.open(image) as opened:
            orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation not in (5, 6, 7, 8) or not _same_shape(frame_wh, (height, width)):
            raise EdgeAttnError(
                f"{image} is {width}x{height}, but its labels were drawn on a {frame_wh[0]:g}x{frame_wh[1]:g} image. "
                "Use the image that was labelled, or correct the size in the label file."
            )
        return cls(frame_wh, (width, height), orientation)

    @property
    def is_image(self) -> bool:
        return self.frame_wh == self.image_wh

    @property
    def area_scale(self) -> float:
        return self.image_wh[0] * self.image_wh[1] / (self.frame_wh[0] * self.frame_wh[1])

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """[N, 2] points in the upright image's pixels."""
        if self.is_image:
            return points
        unit = points / self.frame_wh
        if self.orientation != 1:
            unit = np.where([self.orientation in (6, 7), self.orientation in (7, 8)], 1 - unit[:, ::-1], unit[:, ::-1])
        return unit * self.image_wh


def stated_size(image: Path, width: float, height: float) -> tuple[float, float]:
    """The size that a label file states, or the image's own where it states none."""
    if width <= 0 or height <= 0:
        return image_size(image)[::-1]
    if not (1 <= width < MAX_COORDINATE and 1 <= height < MAX_COORDINATE):
        raise ValueError(f"{width:g}x{height:g} is not the size of an image")
    return width, height


def _same_shape(first_wh: tuple[float, float], second_wh: tuple[float, float]) -> bool:
    return abs(first_wh[0] * second_wh[1] / (first_wh[1] * second_wh[0]) - 1) < 0.01
