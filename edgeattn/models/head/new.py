"""A new head, from a config and its last row."""

from collections.abc import Callable
from typing import Any

import torch

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.config import Config, rows_of
from edgeattn.models.head.anchored import AnchorDetect
from edgeattn.models.head.base import Head
from edgeattn.models.head.distances import BINS, Detect, EndToEndDetect, V10Detect
from edgeattn.models.head.extras import ExtraDetect


def is_head(kind: Any) -> bool:
    return kind in (Detect, V10Detect) or (isinstance(kind, type) and issubclass(kind, ExtraDetect))


def new_head(
    kind: Any, config: Config, widths: list[int], class_width: int | None, scaled: Callable[[int], int]
) -> Head:
    """Every family but YOLOv10 names a detector's head `Detect`, and the rest of the config tells which that is."""
    rows, classes, anchors = rows_of(config), config["nc"], config.get("anchors")
    if kind is V10Detect:
        return V10Detect(widths, classes, class_width)
    if anchors and kind is not Detect:
        raise EdgeAttnError("it has anchors. Give the folder of the code that trained it as --fork DIR.")
    if anchors:
        # A count in place of sizes leaves them for training to find.
        sizes = torch.ones(len(widths), anchors, 2) if isinstance(anchors, int) else torch.tensor(anchors).float()
        return AnchorDetect(widths, classes, sizes.view(len(widths), -1, 2))
    separable = any(row[2] in ("C3k2", "A2C2f", "C2fCIB") for row in rows)
    form = {"classes": classes, "class_width": class_width, "bins": config.get("reg_max", BINS), "separable": separable}
    if kind is Detect:
        return (EndToEndDetect if config.get("end2end") else Detect)(widths, **form)
    values = [config[value] if value == "kpt_shape" else value for value in rows[-1][3][1:]]
    values[1:] = map(scaled, values[1:])  # The width of the prototypes' layers.
    return kind(widths, *values, end2end=config.get("end2end"), **form)
