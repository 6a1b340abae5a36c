"""The splits, images and class names of a YOLO data set, from its data.yaml or from a bare folder."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import listed_names, read_names, tidy
from edgeattn.core.reading import read_bytes, read_lines, read_yaml
from edgeattn.evaluation.labels import UNSPLIT, Dataset, Split
from edgeattn.evaluation.pairing import SPLIT_KEYS, Finder, files_in, find_folder, split_folders
from edgeattn.evaluation.yolo_labels import MAX_CLASSES, read_yolo
from edgeattn.media.sources.images import list_images

SPLIT_ENTRY = re.compile(rb"^(train|val|test) *:", re.MULTILINE)
NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names", "_darknet.labels", "../classes.txt", "../obj.names")
MAX_DEPTH = 32


def find_yaml(folder: Path) -> Path | None:
    files = files_in(folder, ".yaml", ".yml")
    files = [file for file in files if file.stem.lower() in ("data", "dataset") or SPLIT_ENTRY.search(read_bytes(file))]
    if len(files) > 1:
        raise EdgeAttnError(f"{folder} holds {', '.join(file.name for file in files)}. Name the one to use.")
    return files[0] if files else None


def yaml_splits(file: Path) -> dict[str, Split]:
    stored = read_yaml(file)
    entries = {key: stored[key] for key in SPLIT_KEYS if _given(stored.get(key))} if isinstance(stored, dict) else {}
    if not entries:
        raise EdgeAttnError(f"{file} has no train, val or test entry. Add one that gives a folder of images.")

    def places(key: str) -> list[Path]:
        root, entry = stored["path"] if _given(stored.get("path")) else "", entries[key]
        written = entry if isinstance(entry, list) else [entry]
        if not all(isinstance(each, str) for each in [root, *written]):
            raise EdgeAttnError(f"{file}: path must be one path, and {key} a path or a list of them. Mend those lines.")
        return [_locate(_path(each), _path(root), file, Finder()) for each in written]

    def load(key: str) -> Dataset:
        return _read(places(key), _names(file, stored), stored)

    def images(key: str) -> list[Path]:
        return _images(places(key))

    return {key: Split(partial(load, key), partial(images, key)) for key in entries}


def bare_splits(place: Path) -> dict[str, Split]:
    """A folder of images or a list of them, with no data.yaml. Names come from a classes.txt, if there is one."""
    place = place.absolute()
    file = Finder().first((place if place.is_dir() else place.parent) / name for name in NAME_FILES)
    names = tuple(map(tidy, read_names(file))) if file else None
    images = find_folder((place.parent if place.name.lower() == "labels" else place) / "images")
    places = (split_folders(images) if images else {}) or {UNSPLIT: images or place}
    return {key: Split(partial(_read, [where], names), partial(_images, [where])) for key, where in places.items()}


def _read(places: list[Path], names: tuple[str, ...] | None, stated: dict[str, Any] | None = None) -> Dataset:
    return read_yolo(_images(places), [place for place in places if place.is_dir()], names, stated or {})


def _given(entry: Any) -> bool:
    return bool(entry) and entry not in ("null", "~", "None")


def _names(file: Path, stored: dict[str, Any]) -> tuple[str, ...] | None:
    written = re.fullmatch(r"\d{1,9}", stored["nc"].strip()) if isinstance(stored.get("nc"), str) else None
    count = int(written[0]) if written else None
    if not _given(stored.get("names")):
        return tuple(map(str, range(count))) if count and count <= MAX_CLASSES else None
    names = listed_names(stored["names"], file)
    if count not in (None, len(names)):
        raise EdgeAttnError(f"{file} says nc: {count} and lists {len(names)} names. Make them agree.")
    return tuple(map(tidy, names))


def _path(written: str) -> Path:
    text = written.strip().replace("\\", "/").replace("\0", "\\0")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on ~nobody)


def _locate(entry: Path, root: Path, file: Path, finder: Finder) -> Path:
    """Find what `file` refers to. Roboflow writes ../train/images for a folder beside the file, and data sets move."""
    here = file.absolute().parent
    first = here / root / entry
    parts = [part for part in entry.parts if part not in ("..", entry.anchor)][-MAX_DEPTH:]
    beside = [here.joinpath(*parts)] if not root.parts else []
    # Keeping two parts stops a missing val/images from being taken for some other folder named images.
    moved = [here.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
    if len(parts) > 1 and parts[-1].lower() != "images":
        moved.append(here / parts[-1])
    if found := finder.first((first, *beside, *moved, root / entry)):
        return Path(os.path.normpath(found.absolute()))
    raise EdgeAttnError(f"{file} refers to {entry}, and there is no {first}. Mend the path or restore the files.")


def _images(places: list[Path]) -> list[Path]:
    """Each place is a folder, or a file that lists images."""
    finder, images = Finder(), []
    for place in places:
        if place.is_dir():
            images += list_images(place)
        else:
            images += [_locate(_path(line), Path(), place, finder) for _, line in read_lines(place)]
    return images
