"""The images on which conversions are checked and ranges measured."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import letterbox, to_input
from edgeattn.media.sources.resolve import read_frames

BUNDLED = Path(__file__).parents[1] / "assets" / "photos"
SAMPLES = 8


def sample_canvases(frames: Iterable[np.ndarray] | None, size_hw: tuple[int, int]) -> np.ndarray:
    """The first few BGR `frames`, or else the bundled photos, letterboxed: [N, H, W, 3]."""
    if frames is None:
        frames = (frame.bgr for frame in read_frames(BUNDLED))
    canvases = [letterbox(bgr, size_hw)[0] for bgr in islice(frames, SAMPLES)]
    if not canvases:
        raise EdgeAttnError("There are no images to check the model on. Give --images a folder of photos or a video.")
    return np.stack(canvases)


def batches(canvases: Iterable[np.ndarray], info: ModelInfo) -> Iterator[tuple[np.ndarray, int]]:
    """Model inputs, each with its count of images. The last is filled up with repeats."""
    remaining = iter(canvases)
    while some := list(islice(remaining, info.batch)):
        yield to_input(np.stack((some * info.batch)[: info.batch]), info.input_layout), len(some)


def range_inputs(canvases: np.ndarray, info: ModelInfo) -> Iterator[np.ndarray]:
    """The samples, and what a blinded, covered or failing camera gives."""
    noise = np.random.default_rng(0).integers(0, 256, canvases[0].shape, np.uint8)
    return (batch for batch, _ in batches([*canvases, noise, np.zeros_like(noise), np.full_like(noise, 255)], info))
