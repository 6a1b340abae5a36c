"""One self-contained HTML page about a deployment."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from edgeattn import __version__
from edgeattn.calibration.agreement import CONFIDENT
from edgeattn.calibration.layers import Layer
from edgeattn.deployment.differences import Difference, Picture
from edgeattn.deployment.figures import Figures
from edgeattn.deployment.measure import Variant

_PICTURE_SIDE, _BARS, _MARKED, _MARK_SIZE = 640, 48, 8, 32


def _drawn(picture: Picture, bgr: np.ndarray) -> dict[str, Any]:
    """Detections are drawn as `detect` draws them. The page lays the labels and the differences over them."""
    ratio = _PICTURE_SIDE / max(bgr.shape[:2])
    size = [max(1, round(side * ratio)) for side in bgr.shape[1::-1]]
    small = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA if ratio < 1 else cv2.INTER_LINEAR)
    jpegs = {
        precision: cv2.imencode(".jpg", found.draw(small, ratio), [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()
        for precision, found in picture.found.items()
    }
    panels = {precision: base64.b64encode(jpeg).decode() for precision, jpeg in jpegs.items()}
    spots = {precision: _spots(some[:_MARKED], ratio, size) for precision, some in picture.differences.items()}
    return {"ratio": ratio, "size": size, "panels": panels, "spots": spots}


def _spots(differences: Sequence[Difference], ratio: float, size: Sequence[int]) -> list[list[int]]:
    """Where each one's number goes: at its box's lower right corner, or beside the numbers that are there already."""
    spots: list[list[int]] = []
    for each in differences:
        spot = (ratio * np.array(each.xyxy[2:])).clip(_MARK_SIZE / 2, np.subtract(size, _MARK_SIZE / 2))
        step = _MARK_SIZE if spot[0] < size[0] / 2 else -_MARK_SIZE
        while any(np.abs(spot - other).max() < _MARK_SIZE - 1 for other in spots):
            spot[0] += step
        spots.append(spot.astype(int).tolist())
    return spots


def _histogram(variant: Variant, variants: Sequence[Variant]) -> tuple[list[float], float]:
    # A CPU and a GPU differ too much to share an axis.
    limit = 1.2 * max(other.percentile(99) for other in variants if other.on_engine == variant.on_engine)
    counts, _ = np.histogram(variant.milliseconds.clip(max=limit), _BARS, (0, limit))
    return (counts / counts.max()).tolist(), limit


def render(figures: Figures, frames: Iterable[np.ndarray], layers: Sequence[Layer], notes: Sequence[str]) -> str:
    """`frames` are those of `figures.pictures`."""
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    last = figures.variants[-1]
    losses = [each.ap for each in last.class_changes or (last.scores.per_class if last.scores else ())]
    return template.render(
        **vars(figures),
        version=__version__,
        marked=_MARKED,
        threshold=CONFIDENT,
        histograms=[_histogram(variant, figures.variants) for variant in figures.variants],
        drawn=[_drawn(picture, bgr) for picture, bgr in zip(figures.pictures, frames, strict=True)],
        classes=np.argsort(losses, kind="stable").tolist(),
        layers=layers,
        notes=notes,
    )
