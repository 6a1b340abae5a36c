"""COCO JSON, as COCO itself, Roboflow, CVAT, Label Studio and FiftyOne lay it out."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import tidy
from edgeattn.core.reading import read_bytes
from edgeattn.evaluation.conventions import are_corners, check_pixels
from edgeattn.evaluation.drawn import stated_size
from edgeattn.evaluation.labels import SHARE_OF_BOX, UNSPLIT, Box, Dataset, Marks, Split, make_sample
from edgeattn.evaluation.pairing import Finder, files_in, find_folder
from edgeattn.media.sources.images import IMAGE_SUFFIXES

SHAPE = 'COCO JSON has "images", "annotations" and "categories", and each annotation has "bbox": [x, y, width, height].'


def folder_splits(folder: Path) -> dict[str, Split]:
    """The splits of a folder that holds COCO files, itself or under `annotations`."""
    files = [*files_in(folder, ".json"), *files_in(folder / "annotations", ".json")]
    files = [file for file in files if file.stem.lower().startswith("instances")] or [
        file for file in files if file.stem in ("annotations", "_annotations.coco", "labels") or _is_coco(file)
    ]
    if len(files) == 1:
        return file_splits(files[0])
    splits = {}
    for file in files:
        word = re.search(r"trainval|train|val|test", file.stem.lower())
        name = word[0] if word else file.stem
        if name in splits:
            raise EdgeAttnError(f"{folder} has several {name} label files, such as {file.name}. Name the one to use.")
        splits[name] = Split(partial(read_coco, file))
    return splits


def file_splits(file: Path) -> dict[str, Split]:
    return {UNSPLIT: Split(partial(read_coco, file))}


def _is_coco(file: Path) -> bool:
    return b'"annotations"' in read_bytes(file)


def read_coco(file: Path) -> Dataset:
    where = "the top level"
    try:
        stored = json.loads(read_bytes(file))
    except (ValueError, RecursionError) as error:
        raise EdgeAttnError(f"{file} is not valid JSON: {error}. Mend it or export the labels again.") from error
    try:
        images, annotations = stored["images"], stored["annotations"]
        where = "categories"
        class_of, names = _classes(stored["categories"], {_key(entry.get("category_id")) for entry in annotations})
        where = "images"
        boxes: dict[str, list[Box]] = {_key(image["id"]): [] for image in images}
        if len(boxes) < len(images):
            raise EdgeAttnError(f"{file} gives two images the same id. Export the labels again.")
        for index, entry in enumerate(annotations):
            where = f"annotations[{index}]"
            for field, known in (("image_id", boxes), ("category_id", class_of)):
                if _key(entry[field]) not in known:
                    raise ValueError(f"{field} {entry[field]} is not listed in the file")
            boxes[_key(entry["image_id"])].append(
                _box(entry, class_of[_key(entry["category_id"])], f"{file}, at {where}")
            )
        folders, finder, samples, drawn = _image_folders(file), Finder(), [], []
        for index, image in enumerate(images):
            where = f"images[{index}]"
            path, own = _find_image(image["file_name"], folders, finder, file), boxes[_key(image["id"])]
            frame = stated_size(path, float(image.get("width") or 0), float(image.get("height") or 0))
            samples.append(make_sample(path, own, frame))
            drawn += [(*box.xyxy, box.area or 0, *frame) for box in own]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise EdgeAttnError(f"{file}, at {where}: {cause}. {SHAPE}") from error
    _check_convention(file, drawn)
    listed = {sample.path for sample in samples}
    beside = {path for folder in {path.parent for path in listed} for path in files_in(folder, *IMAGE_SUFFIXES)}
    return Dataset(names, tuple(samples), unlabelled=frozenset(beside - listed))


def _check_convention(file: Path, drawn: list[tuple[float, ...]]) -> None:
    """`drawn` has each box's corners, its stated area and its image's size."""
    xyxy, area, size_wh = np.split(np.array(drawn).reshape(-1, 7), [4, 5], axis=1)
    written = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
    as_size, as_corners = (
        np.isclose(sides.prod(axis=1), area[:, 0], rtol=0.001).all()
        for sides in (written[:, 2:], written[:, 2:] - written[:, :2])
    )
    if are_corners(written, xyxy, size_wh) or (as_corners and area.all() and not as_size):
        raise EdgeAttnError(
            f"{file} gives its boxes as corners, [x1, y1, x2, y2], where COCO has [x, y, width, height]. Subtract x1 "
            "from x2 and y1 from y2, or export the labels again."
        )
    check_pixels(file, xyxy, size_wh)


def _key(identifier: Any) -> str:
    """Ids come as 7, 7.0 and "7", sometimes within one file."""
    return str(identifier).removesuffix(".0")


def _classes(categories: list[dict[str, Any]], used: set[str]) -> tuple[dict[str, int], tuple[str, ...]]:
    # Roboflow lists the project as a category above the real ones, and labelme lists the background.
    parents = {entry.get("supercategory") for entry in categories}
    real = [
        entry
        for entry in categories
        if _key(entry["id"]) in used
        or not (
            entry["name"] in ("_background_", "__background__")
            or (entry.get("supercategory") == "none" and entry["name"] in parents)
        )
    ]
    real.sort(key=lambda entry: float(entry["id"]))
    class_of = {_key(entry["id"]): index for index, entry in enumerate(real)}
    if len(class_of) < len(real):
        raise ValueError("two categories have the same id")
    if any(entry["name"] in (None, "") for entry in real):
        raise ValueError("a category has no name")
    return class_of, tuple(tidy(entry["name"]) for entry in real)


def _box(entry: dict[str, Any], class_id: int, where: str) -> Box:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"the bbox is {entry['bbox']}")
    x, y, width, height = map(float, entry["bbox"])
    crowd, ignore = (bool(int(entry.get(flag) or 0)) for flag in ("iscrowd", "ignore"))
    area = float(entry.get("area") or 0)
    filled = area if area > 0 else SHARE_OF_BOX * abs(width * height)
    marks = Marks(where, entry.get("segmentation"), entry.get("keypoints"), area=filled)
    return Box((x, y, x + width, y + height), class_id, crowd, ignore, area, marks)


def _image_folders(file: Path) -> list[Path]:
    """Where tools put a label file's images, the most particular place first."""
    tag, here = re.sub("^(instances|person_keypoints)_", "", file.stem.lower()), file.absolute().parent
    places = [f"images/{tag}", tag, "images", "data", "JPEGImages", "."]
    return [found for root in (here, here.parent) for place in places if (found := find_folder(root / place))]


def _find_image(file_name: str, folders: list[Path], finder: Finder, file: Path) -> Path:
    written = Path(file_name.replace("\\", "/"))
    for name in (written, written.name):
        for folder in folders:
            if (found := finder.find(folder / name)) and found.is_file():
                return found
    raise EdgeAttnError(
        f"{file} lists {file_name}, which is not there. Put the images beside it, or in a folder named images."
    )
