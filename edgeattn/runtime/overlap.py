"""How much boxes overlap."""

import numpy as np


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union. x1, y1, x2 and y2 lie along the first axis, and the other axes are broadcast."""
    sides = np.maximum(np.minimum(boxes[2:], others[2:]) - np.maximum(boxes[:2], others[:2]), 0)
    shared = sides[0] * sides[1]
    return shared / np.maximum(_area(boxes) + _area(others) - shared, 1e-9)


def _area(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[2:] - boxes[:2]
    return sides[0] * sides[1]
