"""Where the tiles lie."""

from functools import lru_cache
from math import ceil

import numpy as np

OVERLAP = 0.1
"""The least share of a tile that the next one also covers."""
MOST_SHRINKING = 1.08
"""A tile may be this much larger than the model's input, where that saves a row or column."""


@lru_cache(maxsize=64)
def views(frame_hw: tuple[int, int], size_hw: tuple[int, int]) -> np.ndarray:
    """[N, 4] of x1, y1, x2, y2: the whole frame, and then its tiles, of which a frame that nearly fits has none."""
    counts = [
        max(1, ceil((side / (size * MOST_SHRINKING) - OVERLAP) / (1 - OVERLAP)))
        for side, size in zip(frame_hw, size_hw, strict=True)
    ]
    axes = list(zip(frame_hw, size_hw, counts, strict=True))
    scale = max(1, *(side / (count - OVERLAP * (count - 1)) / size for side, size, count in axes))
    rows, columns = (_spans(side, min(side, ceil(size * scale)), count) for side, size, count in axes)
    tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return np.array([(0, 0, *frame_hw[::-1]), *(tiles if len(tiles) > 1 else ())])


def _spans(side: int, length: int, count: int) -> list[tuple[int, int]]:
    return [(start, start + length) for start in np.linspace(0, side - length, count).round().astype(int).tolist()]
