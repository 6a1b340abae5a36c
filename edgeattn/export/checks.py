"""What every export must pass, whichever code the model was run by."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from edgeattn.core.description.head import Head
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.answers import Answer, sigmoid
from edgeattn.graph.network import Network
from edgeattn.graph.photos import sample_canvases

MAX_SIDE, MAX_PIXELS_A_BATCH = 4096, 128 * 640 * 640
MAX_BOX_ERROR, MAX_SCORE_ERROR = 0.5, 0.002
ALSO_COMPARED = {
    "segment": "The second figure covers the masks' coefficients and prototypes too, as a share of the largest.",
    "pose": "Those figures cover each keypoint and its confidence too.",
    "obb": "The second figure covers each angle too, in radians.",
}


@dataclass(frozen=True)
class Exported:
    network: Network
    canvases: np.ndarray
    """The images that it was checked on."""
    box_error: float
    """The largest difference from PyTorch at any anchor, in pixels."""
    score_error: float
    fixed_because: str = ""
    """Why it could not be made resizable, if that was tried."""


def check_size(size_hw: tuple[int, int], batch: int, stride: int) -> None:
    if min(*size_hw, batch) < 1 or max(size_hw) > MAX_SIDE or batch * size_hw[0] * size_hw[1] > MAX_PIXELS_A_BATCH:
        raise EdgeAttnError(
            f"Cannot export a batch of {batch} at {size_hw[0]}x{size_hw[1]}. Sides go from {stride} to {MAX_SIDE} "
            f"pixels, and a batch holds from one image to {MAX_PIXELS_A_BATCH:,} pixels (128 images at 640)."
        )
    if any(side % stride for side in size_hw):
        height, width = (-(-side // stride) * stride for side in size_hw)
        raise EdgeAttnError(f"The model's input sides must be multiples of {stride}. Use --imgsz {height}x{width}.")


def canvases_for(frames: Iterable[np.ndarray] | None, size_hw: tuple[int, int], channels: int) -> np.ndarray:
    """The images to compare on. For one channel they are grey, as the graph and OpenCV round a colour's level apart."""
    canvases = sample_canvases(frames, size_hw)
    if channels == 1:
        return np.stack([cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY) for canvas in canvases])[..., None].repeat(3, 3)
    return canvases


def differences(expected: Iterable[Answer], found: Iterable[Answer], head: Head) -> np.ndarray:
    """[images, 2]: the largest difference at any anchor, in pixels and in score. See `ALSO_COMPARED`."""
    return np.array([_difference(theirs, ours, head) for theirs, ours in zip(expected, found, strict=True)])


def _difference(theirs: Answer, ours: Answer, head: Head) -> list[float]:
    pixels, scores, extra = [ours.xyxy - theirs.xyxy], [sigmoid(ours.logits) - sigmoid(theirs.logits)], ours.extra
    if head.task == "pose":
        points = (extra - theirs.extra).reshape(-1, head.extra[1])
        pixels, scores = [*pixels, points[:, :2]], [*scores, points[:, 2:]]
    elif theirs.prototypes is not None:
        pairs = (extra, theirs.extra), (ours.prototypes, theirs.prototypes)
        scores += [(new - old) / np.abs(old).max(initial=1e-6) for new, old in pairs]
    else:
        scores.append(extra - theirs.extra)
    return [np.max([np.abs(part).max(initial=0) for part in parts]) for parts in (pixels, scores)]


def within_limits(errors: np.ndarray) -> np.ndarray:
    return np.asarray((errors <= (MAX_BOX_ERROR, MAX_SCORE_ERROR)).all(axis=-1))
