"""Sizes as users write them."""

import re
from collections.abc import Sequence

from edgeattn.core.errors import EdgeAttnError

Size = int | Sequence[int] | str
"""640, (384, 640) or "384x640": height, then width."""


def parse_size(size: Size, option: str = "--imgsz") -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    if not (match := re.fullmatch(r"\s*(\d{1,6})(?:\s*[x,]\s*(\d{1,6}))?\s*", text.lower())):
        raise EdgeAttnError(f"{option} {size} is not a size. Write 640, or height and width as 384x640.")
    return int(match[1]), int(match[2] or match[1])


def has_both_sides(size: Size | None) -> bool:
    return size is not None and not str(size).strip().isdecimal()


def parse_frame_size(size: Size) -> tuple[int, int]:
    if not min(size_hw := parse_size(size, "--frame-size")):
        raise EdgeAttnError(f"--frame-size {size} is out of range. Give sides of 1 or more, such as 1080x1920.")
    return size_hw
