"""Pascal VOC XML, in the challenge's folders or beside the images as LabelImg and Roboflow save it."""

import os
import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import tidy
from edgeattn.core.reading import read_bytes, read_lines
from edgeattn.evaluation.conventions import check_pixels
from edgeattn.evaluation.drawn import stated_size
from edgeattn.evaluation.labels import UNSPLIT, Box, Dataset, Split, make_sample
from edgeattn.evaluation.pairing import Finder, files_in, find_folder, folded, only, split_folders
from edgeattn.media.sources.images import IMAGE_SUFFIXES, list_images

LABEL_FOLDERS = ("Annotations", "labels")
IMAGE_FOLDERS = (".", "../JPEGImages", "../images")


def folder_splits(folder: Path) -> dict[str, Split]:
    # The challenge also has a list for each class (cat_train.txt), which is not a split.
    lists = [x for x in files_in(folder / "ImageSets/Main", ".txt") if not re.search(r"_(train|val|test)", x.stem)]
    if lists:
        return {file.stem: Split(partial(read_list, file)) for file in lists}
    for place in filter(None, (find_folder(folder / name) for name in LABEL_FOLDERS)):
        if files := list_images(place, {".xml"}):
            parts = {} if files_in(place, ".xml") else split_folders(place)
            return {
                key: Split(partial(read_voc, [file for file in files if file.is_relative_to(part)], place, part))
                for key, part in (parts or {UNSPLIT: place}).items()
            }
    return _whole(folder) if files_in(folder, ".xml") else {}


def nested_splits(folder: Path) -> dict[str, Split]:
    """A folder whose XML files are all in subfolders. Where YOLO labels outnumber them, they are not its labels."""
    suffixes = [file.suffix.lower() for file in list_images(folder, {".xml", ".txt"})]
    return _whole(folder) if suffixes.count(".xml") > suffixes.count(".txt") else {}


def _whole(folder: Path) -> dict[str, Split]:
    place = _absolute(folder)
    return {UNSPLIT: Split(lambda: read_voc(list_images(place, {".xml"}), place, place))}


def read_list(file: Path) -> Dataset:
    """The images that one of ImageSets/Main's files names."""
    finder, folder = Finder(), file.absolute().parents[2] / "Annotations"
    folder, files = finder.find(folder) or folder, []
    for number, line in read_lines(file):
        stem = line.replace("\\", "/")
        stem = stem.rpartition(".")[0] if Path(stem).suffix.lower() in IMAGE_SUFFIXES else stem
        if not (found := finder.find(folder / f"{stem}.xml")):
            raise EdgeAttnError(f"{file}, line {number}: there is no {folder / stem}.xml. Add it or remove the line.")
        files.append(found)
    return read_voc(list(dict.fromkeys(files)), folder)


def read_voc(files: list[Path], folder: Path | None = None, whole: Path | None = None) -> Dataset:
    """`files` lie in `folder` or below. If they are all that the folder `whole` has, its other images are counted."""
    folder = _absolute(folder or files[0].parent)
    images = _Images(folder)
    seen: dict[str, int] = {}
    samples, drawn = [], []
    for file in files:
        try:
            root = ElementTree.fromstring(read_bytes(file).lstrip())
            if root.tag != "annotation":
                raise ValueError(f"it starts with <{root.tag}>, where Pascal VOC has <annotation>")
            boxes = [_box(entry, seen) for entry in root.findall("object")]
            image = images.of(_absolute(file), Path((root.findtext("filename") or "").strip().replace("\\", "/")))
            frame = stated_size(image, _number(root, "size/width", "0"), _number(root, "size/height", "0"))
            samples.append(make_sample(image, boxes, frame))
            drawn += [(*box.xyxy, *frame) for box in boxes]
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise EdgeAttnError(f"{file}: {error}. Mend the file or export the labels again.") from error
    check_pixels(folder, *np.split(np.array(drawn).reshape(-1, 6), [4], axis=1))
    others = images.under(_absolute(whole)) - {sample.path for sample in samples} if whole else frozenset()
    names = sorted(seen)
    dataset = Dataset(tuple(seen), tuple(samples), ordered=False, unlabelled=others)
    return dataset.relabel(names, [names.index(name) for name in seen])


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


class _Images:
    """The images in the usual places around a folder of XML files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places = [found for name in IMAGE_FOLDERS if (found := find_folder(_absolute(folder / name)))]
        self.all = list(dict.fromkeys(image for place in self.places for image in list_images(place)))
        self.by_stem: dict[str, list[Path]] = {}
        for image in self.all:
            self.by_stem.setdefault(folded(image.stem), []).append(image)

    def under(self, labels: Path) -> frozenset[Path]:
        places = self._mirrors(labels)
        return frozenset(image for image in self.all if any(folded(image).startswith(f"{x}{os.sep}") for x in places))

    def of(self, file: Path, stated: Path) -> Path:
        places = [*self._mirrors(file.parent), *(folded(_absolute(file.parent / name)) for name in IMAGE_FOLDERS)]
        # Renaming a pair of files leaves <filename> stale, so the label file's own name comes first.
        for stem in (file.stem, stated.stem, stated.name):
            named = self.by_stem.get(folded(stem), [])
            near = next(filter(None, ([x for x in named if folded(x.parent) == place] for place in places)), [])
            exact = [image for image in near if image.name == stated.name and image.stem == stem]
            exact += [image for image in near if image.stem == stem]
            if image := exact[0] if exact else only(near or named):
                return image
        raise EdgeAttnError(f"{file} has no image. Put it beside the file, or in JPEGImages beside its folder.")

    def _mirrors(self, labels: Path) -> list[str]:
        return [folded(_absolute(place / os.path.relpath(labels, self.folder))) for place in self.places]


def _box(entry: ElementTree.Element, seen: dict[str, int]) -> Box:
    name = tidy(entry.findtext("name") or "")
    if not name:
        raise ValueError("an <object> has no <name>")
    xyxy = [_number(entry, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Box(xyxy, seen.setdefault(name, len(seen)), difficult=difficult)


def _number(parent: ElementTree.Element, tag: str, default: str = "") -> float:
    text = (parent.findtext(tag) or "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"<{tag}> must be a number, and is {repr(text) if text else 'missing'}") from None
