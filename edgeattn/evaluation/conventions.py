"""Noticing boxes that are written in another convention than their format's, and so would be scored as misses.

One box proves little, so each check looks at all of a data set's boxes. Sizes are [N, 2]: each box's image.
"""

import numpy as np

from edgeattn.core.errors import EdgeAttnError

OVERHANG = 0.05
"""The share of the image by which labelling tools may let a box stick out."""
MOST_OUTSIDE = 0.1


def check_pixels(source: object, xyxy: np.ndarray, size_wh: np.ndarray) -> None:
    if len(xyxy) and np.abs(xyxy).max() <= 2 < size_wh.min():
        raise EdgeAttnError(
            f"{source} gives its boxes as fractions of the image, where its format has pixels. Multiply them by each "
            "image's width and height."
        )
    corners = np.sort(xyxy.reshape(-1, 2, 2), axis=1)
    outside = int(((corners[:, 0] >= size_wh) | (corners[:, 1] < 0)).any(axis=1).sum())
    if outside > max(MOST_OUTSIDE * len(xyxy), 1):
        raise EdgeAttnError(
            f"{source}: {outside} of its {len(xyxy)} boxes lie outside their images. Use the images that were "
            "labelled, or state the size that they were labelled at."
        )


def are_corners(written: np.ndarray, xyxy: np.ndarray, size_wh: np.ndarray) -> bool:
    """Whether the numbers `written` all make sense as x1, y1, x2, y2, while read as `xyxy` many leave the image."""

    def sticking_out(boxes: np.ndarray) -> int:
        return int((~(np.abs(boxes / np.tile(size_wh, 2) - 0.5) <= 0.5 + OVERHANG)).any(axis=1).sum())

    ordered = bool((written[:, 2:] >= written[:, :2]).all())
    return ordered and not sticking_out(written) and sticking_out(xyxy) > MOST_OUTSIDE * len(xyxy)
