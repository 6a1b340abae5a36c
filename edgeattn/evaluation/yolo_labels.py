"""YOLO text labels: pairing them with their images, and reading their lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.reading import read_bytes, read_lines
from edgeattn.core.wording import counted
from edgeattn.evaluation.conventions import are_corners
from edgeattn.evaluation.labels import SHARE_OF_BOX, Box, Dataset, Marks, make_sample
from edgeattn.evaluation.pairing import Finder, find_folder
from edgeattn.media.sources.images import list_images

MAX_CLASSES = 100_000
OVERHANG = 0.5
"""How far outside 0..1 a coordinate may lie. Tools let boxes overhang a little; pixels are far beyond this."""
MOST_STRAYS = 0.02
"""The share of label files that may lack an image. Published data sets have a few; more means that images are lost."""
_LABEL_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d[\d.]*([ \t]+[-+.\deE]+){4}")


class _Line(NamedTuple):
    file: Path
    number: int
    class_id: float
    values: list[float]
    keypoints: list[float] | None = None

    def refusal(self, cause: object) -> EdgeAttnError:
        return EdgeAttnError(
            f"{self.file}, line {self.number}: {cause}. A line is `class x y width height`, or a class and a polygon, "
            "as fractions of the image. Remove any confidence or track id; keypoints need kpt_shape in data.yaml."
        )


def read_yolo(
    images: list[Path], folders: list[Path], names: tuple[str, ...] | None, stated: dict[str, Any]
) -> Dataset:
    """`folders` are those of which every image was taken, so that a label file of theirs that is left has none.

    `stated` is the entries of data.yaml.
    """
    partners = _pair(images)
    if images and not any(partners.values()):
        raise EdgeAttnError(
            f"Found no labels for {images[0]} or the images with it. Give a COCO JSON file, a Pascal VOC folder, or "
            "YOLO .txt files beside the images or in a folder named labels beside one named images."
        )
    strays = _strays(folders, {file for files in partners.values() for file in files})
    lines = {image: list(_lines(files[0], "kpt_shape" in stated)) if files else [] for image, files in partners.items()}
    _check_convention([line for own in lines.values() for line in own])
    classes = len(names) if names else MAX_CLASSES
    samples = [make_sample(image, (_box(x, classes, stated) for x in own), (1, 1)) for image, own in lines.items()]
    count = max((int(sample.class_id.max(initial=-1)) for sample in samples), default=-1) + 1
    unlabelled = frozenset(image for image, files in partners.items() if not files)
    return Dataset(names or tuple(map(str, range(count))), tuple(samples), unlabelled=unlabelled, imageless=strays)


def _mirrors(folder: Path) -> list[Path]:
    """Where the labels of the images in `folder` may be, the likeliest first."""
    parts = folder.parts
    swapped = [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    return [*(Path(*parts[:index], "labels", *parts[index + 1 :]) for index in reversed(swapped)), folder]


def _pair(images: list[Path]) -> dict[Path, list[Path]]:
    """Each image's label files, of which the first is read."""
    finder, parents = Finder(), dict.fromkeys(image.parent for image in images)
    mirrors = {parent: list(filter(None, map(finder.find, _mirrors(parent)))) for parent in parents}
    found = {
        image: [file for folder in mirrors[image.parent] if (file := finder.find(folder / f"{image.stem}.txt"))]
        for image in images
    }
    # Where both a.jpg and A.jpg exist, a.txt is not A.jpg's as well.
    exact = {file for image, files in found.items() for file in files if file.stem == image.stem}
    return {image: [x for x in files if x.stem == image.stem or x not in exact] for image, files in found.items()}


def _strays(folders: list[Path], paired: set[Path]) -> frozenset[Path]:
    """The label files that have no image. Other text files, such as classes.txt, are told by what they hold."""
    places = filter(None, (find_folder(mirror) for folder in folders for mirror in _mirrors(folder)))
    texts = {file: read_bytes(file) for place in places for file in list_images(place, {".txt"}) if file not in paired}
    lost = [file for file, text in texts.items() if _LABEL_LINE.match(text)]
    if len(lost) > MOST_STRAYS * (len(lost) + len(paired)):
        raise EdgeAttnError(
            f"{lost[0]} has no image in {folders[0]}; that is so for {len(lost)} of "
            f"{counted(len(lost) + len(paired), 'label file')}. Restore the images, name each as its label file is "
            "named, or move those label files away."
        )
    return frozenset(lost).union(file for file, text in texts.items() if not text.strip())


def _lines(file: Path, keypoints: bool) -> Iterator[_Line]:
    """Each line, but for those that repeat an earlier one."""
    seen = set()
    for number, text in read_lines(file):
        try:
            class_id, *values = map(float, text.split())
        except ValueError as error:
            raise _Line(file, number, 0, []).refusal(error) from error
        if (class_id, *values) not in seen:
            seen.add((class_id, *values))
            yield _Line(file, number, class_id, *((values[:4], values[4:]) if keypoints else (values, None)))


def _check_convention(lines: list[_Line]) -> None:
    """Refuse what would pass line by line: a tracker's output reads as triangles, and corners as boxes."""
    longer = [line for line in lines if len(line.values) > 4]
    if longer and all(len(x.values) == 6 and (x.values[4].is_integer() or x.values[5].is_integer()) for x in longer):
        raise longer[0].refusal("the box is followed by a confidence and a track id, as in a tracker's output")
    if longer and all(map(_starts_with_its_box, longer)):
        raise longer[0].refusal("a box comes before the polygon; remove those four numbers")
    written = np.array([line.values for line in lines if len(line.values) == 4]).reshape(-1, 4)
    centre, half = np.split(np.nan_to_num(written).clip(-2, 2) / (1, 1, 2, 2), 2, axis=1)
    if are_corners(written, np.hstack([centre - half, centre + half]), np.ones(2)):
        raise lines[0].refusal("the boxes here and in the other files are corners, x1 y1 x2 y2")


def _starts_with_its_box(line: _Line) -> bool:
    across, down = line.values[4::2], line.values[5::2]
    if len(down) < 3:
        return False
    box = (max(across) + min(across)) / 2, (max(down) + min(down)) / 2, max(across) - min(across), max(down) - min(down)
    return all(abs(ours - written) < 0.002 for ours, written in zip(box, line.values, strict=False))


def _box(line: _Line, classes: int, stated: dict[str, Any]) -> Box:
    class_id, values = line.class_id, line.values
    if not (class_id.is_integer() and 0 <= class_id < classes):
        raise line.refusal(f"class {class_id:g} is not one of 0 to {classes - 1}")
    if len(values) < 4 or len(values) % 2:
        raise line.refusal(f"there are {len(values)} numbers after the class")
    if wrong := [value for value in values if not -OVERHANG <= value <= 1 + OVERHANG]:
        raise line.refusal(f"{wrong[0]:g} is not between 0 and 1")
    marks = Marks(f"{line.file}, line {line.number}", [values] if len(values) > 4 else None, line.keypoints, stated)
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        marks = marks._replace(area=SHARE_OF_BOX * abs(width * height))
    xyxy = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Box(xyxy, int(class_id), marks=marks)
