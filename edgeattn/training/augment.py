"""Mosaic, zoom and shift, colour and flip, on images that the runtime's letterbox has sized."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edgeattn.core.letterbox import FILL, place

ZOOM, SHIFT = 0.5, 0.1
HUE, SATURATION, BRIGHTNESS = 0.015, 0.7, 0.4
MIN_SIDE, MIN_VISIBLE = 2.0, 0.1
"""A box that is left thinner than this many pixels, or with less than this share in view, is dropped."""


class Scene(NamedTuple):
    bgr: np.ndarray
    xyxy: np.ndarray
    class_id: np.ndarray


def augment(scenes: Sequence[Scene], size_hw: tuple[int, int], rng: np.random.Generator, flip: bool) -> Scene:
    """One training image from one scene, or a mosaic of four. Each scene must fit within `size_hw`."""
    height, width = size_hw
    if len(scenes) == 1:
        placement = place(scenes[0].bgr.shape[:2], size_hw)
        plane = _paste(scenes, [(placement.left, placement.top)], size_hw)
    else:
        x, y = (int(side * rng.uniform(0.5, 1.5)) for side in (width, height))
        corners = [
            (x - scene.bgr.shape[1] * left, y - scene.bgr.shape[0] * above)
            for scene, (left, above) in zip(scenes, ((1, 1), (0, 1), (1, 0), (0, 0)), strict=True)
        ]
        plane = _paste(scenes, corners, (2 * height, 2 * width))
    view = _view(plane, size_hw, rng, mirror=flip and rng.random() < 0.5)
    return view._replace(bgr=_recolour(view.bgr, rng))


def _paste(scenes: Sequence[Scene], corners: Sequence[tuple[int, int]], size_hw: tuple[int, int]) -> Scene:
    plane = np.full((*size_hw, 3), FILL, np.uint8)
    for scene, (left, top) in zip(scenes, corners, strict=True):
        part = scene.bgr[max(-top, 0) : size_hw[0] - top, max(-left, 0) : size_hw[1] - left]
        plane[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]] = part
    xyxy = [scene.xyxy + corner * 2 for scene, corner in zip(scenes, corners, strict=True)]
    return Scene(plane, np.concatenate(xyxy), np.concatenate([scene.class_id for scene in scenes]))


def _view(plane: Scene, size_hw: tuple[int, int], rng: np.random.Generator, mirror: bool) -> Scene:
    """A randomly zoomed window near the middle of the plane."""
    size, plane_size = np.array(size_hw[::-1]), np.array(plane.bgr.shape[1::-1])
    scale = rng.uniform(1 - ZOOM, 1 + ZOOM) * np.array([-1 if mirror else 1, 1])
    shift = size * rng.uniform(0.5 - SHIFT, 0.5 + SHIFT, 2) - scale * plane_size / 2
    # Boxes count from pixel edges and OpenCV from pixel centres, hence the half pixels.
    matrix = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
    bgr = cv2.warpAffine(plane.bgr, matrix, size_hw[::-1], borderValue=(FILL,) * 3)

    corners = plane.xyxy.reshape(-1, 2, 2)
    seen = np.sort((corners.clip(0, plane_size) * scale + shift).clip(0, size), axis=1)
    sides, whole = seen[:, 1] - seen[:, 0], np.abs((corners[:, 1] - corners[:, 0]) * scale)
    keep = (sides.min(axis=1) >= MIN_SIDE) & (sides.prod(axis=1) > MIN_VISIBLE * whole.prod(axis=1))
    return Scene(bgr, seen[keep].reshape(-1, 4).astype(np.float32), plane.class_id[keep])


def _recolour(bgr: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    hue, saturation, brightness = rng.uniform(-1, 1, 3) * (HUE, SATURATION, BRIGHTNESS)
    levels = np.arange(256)
    table = np.stack([(levels + round(180 * hue)) % 180, levels * (1 + saturation), levels * (1 + brightness)], -1)
    hsv = cv2.LUT(cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV), table.clip(0, 255).astype(np.uint8)[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
