"""Text in any script, as a mask to draw with."""

import unicodedata
from functools import lru_cache

import cv2
import numpy as np


@lru_cache(maxsize=1024)
def lettering(text: str, size: int) -> np.ndarray | None:
    """How much ink each pixel has, in a strip `size * 5 // 4` high. None if no font here has these characters."""
    text = unicodedata.normalize("NFC", text)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        return None
    if text.isascii():
        return plain_lettering(text, size)
    if (ink := _by_system_font(text, size)) is not None:
        return ink
    # OpenCV 5 has some scripts. For a character that it lacks it draws a question mark, and OpenCV 4 one a byte.
    marks = [plain_lettering("?" * count, size) for count in range(1, 5)]
    drawn = [plain_lettering(character, size) for character in set(text) if not character.isascii()]
    return None if any(np.array_equal(each, mark) for each in drawn for mark in marks) else plain_lettering(text, size)


@lru_cache(maxsize=1024)
def plain_lettering(text: str, size: int) -> np.ndarray:
    """In OpenCV's font, which always has ASCII."""
    style, weight = (cv2.FONT_HERSHEY_SIMPLEX, size / 30), max(1, size // 14)
    ink = np.zeros((size * 5 // 4, max(1, cv2.getTextSize(text, *style, weight)[0][0])), np.uint8)
    cv2.putText(ink, text, (0, size * 15 // 16), *style, (255,), weight, cv2.LINE_AA)
    return ink


def _by_system_font(text: str, size: int) -> np.ndarray | None:
    from PIL import Image, ImageDraw, ImageFont, features

    is_joined = any(unicodedata.bidirectional(character) in ("R", "AL", "NSM") for character in text)
    if (is_joined and not features.check("raqm")) or not (found := _font_with(text)):
        return None
    try:
        font = ImageFont.truetype(found[0], size, found[1])
    except OSError:
        return None
    image = Image.new("L", (int(font.getlength(text)) + 1, size * 5 // 4))
    ImageDraw.Draw(image).text((0, size * 15 // 16), text, 255, font, "ls")
    return np.asarray(image)


@lru_cache(maxsize=1024)
def _font_with(text: str) -> tuple[str, int] | None:
    """The file and face of the plainest font that has every character, from fontconfig."""
    import subprocess

    pattern = ":outline=true:charset=" + " ".join(f"{ord(character):x}" for character in set(text))
    command = ["fc-list", "--format", "%{index}\t%{style[0]}\t%{file}\n", pattern]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    fonts = [line.split("\t", 2) for line in listed.splitlines()]
    fonts.sort(key=lambda font: (font[1] not in ("Regular", "Book"), "Sans" not in font[2], len(font[2]), font))
    return (fonts[0][2], int(fonts[0][0])) if fonts else None
