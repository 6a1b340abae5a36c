"""Detections in the formats of labelling and scoring tools: YOLO text files and COCO results."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import partial_path, writing
from edgeattn.core.own_files import OwnFile, OwnFolder
from edgeattn.media.records import Result
from edgeattn.media.sources.images import IMAGE_SUFFIXES
from edgeattn.media.writers.background import Background
from edgeattn.media.writers.output_names import Key, dated, page_name, unique_names

_COCO_CATEGORIES = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def plan_labels(names: dict[Key, str]) -> dict[Key, str]:
    """A text file for each image, and a folder for each video or camera."""
    return unique_names(names, lambda old: ".txt" if old in IMAGE_SUFFIXES else "-frames")


def label_files(folder: Path, name: str) -> list[str]:
    """The files that a run may replace under a planned name."""
    if name.endswith(".txt"):
        return [name]
    return [f"{name}/{path.name}" for path in sorted((folder / name).glob("[0-9]" * 6 + "*.txt"))]


class YoloLabels:
    """A line for each detection: its class, then its box or shape in fractions of the image. No lines, no file."""

    def __init__(self, folder: OwnFolder, files: dict[Key, str]) -> None:
        self._folder, self._files, self._thread = folder, files, Background(2)
        self._clips: dict[Key, str] = {}

    def write(self, result: Result) -> None:
        key, found = (result.part, result.source), result.detections
        height, width = result.bgr.shape[:2]
        fractions = (found.xyxy / [width, height, width, height]).tolist()
        labels = [[(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1] for x1, y1, x2, y2 in fractions]
        if found.shapes:
            labels = [label.tolist() for label in found.shapes.labels(np.array(labels), (height, width))]
        rows = zip(found.class_id.tolist(), labels, strict=True)
        text = "".join(f"%d{' %.6f' * len(label)}\n" % (class_id, *label) for class_id, label in rows if label)
        if result.seconds is None:
            self._thread.submit(self._save, page_name(self._files[key], result.index), text)
            return
        if key not in self._clips:
            self._clips[key] = self._start_clip(self._files[key], live=result.age is not None)
        if text:
            self._thread.submit(
                self._folder.write, f"{self._clips[key]}/{result.index:06}.txt", text, result.age is not None
            )

    def _save(self, name: str, text: str) -> None:
        if text:
            self._folder.write(name, text)
        else:
            self._folder.prepare((self._folder.folder / name).parent)
            self._folder.remove(name)

    def _start_clip(self, name: str, live: bool) -> str:
        """The frames of two runs are never mixed: a camera gets a new folder, and a video's is emptied."""
        root = self._folder.folder
        if live:
            return self._folder.prepare(dated(root / name, "")).relative_to(root).as_posix()
        self._folder.check(earlier := label_files(root, name))
        for old in earlier:
            self._folder.remove(old)
        self._folder.prepare(root / name)
        return name

    def close(self) -> None:
        self._thread.close()


class CocoResults:
    """The list that `COCO.loadRes` takes, with the ids of `annotations` if given. It appears when it is closed."""

    def __init__(
        self, output: OwnFile, sources: dict[Key, str], names: Sequence[str], annotations: Path | None
    ) -> None:
        self._output, self._live, self._separator, self._started = output, False, "\n", False
        self._image_ids: dict[Key, Any] = dict(sources)
        if annotations:
            self._image_ids, self._category_ids = _read_ids(annotations, sources, names)
        else:
            is_coco = len(names) == len(_COCO_CATEGORIES) and (names[0], names[-1]) in (
                ("person", "toothbrush"),
                ("0", "79"),
            )
            self._category_ids = _COCO_CATEGORIES if is_coco else list(range(len(names)))
            numbers = {key: int(stem) for key, name in sources.items() if (stem := Path(name).stem).isdecimal()}
            if len(set(numbers.values())) == len(sources):
                self._image_ids = numbers
        self._stack = ExitStack()

    def write(self, result: Result) -> None:
        image_id, found = self._image_ids[result.part, result.source], result.detections
        image_id = image_id if result.seconds is None and not result.index else f"{image_id}#{result.index}"
        self._live |= result.age is not None
        if not self._started:
            self._start()
        try:
            shapes = found.shapes.coco() if found.shapes else repeat(dict[str, Any]())
            for ((x1, y1, x2, y2), score, class_id), shape in zip(found.plain(), shapes, strict=False):
                bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
                entry = {"image_id": image_id, "category_id": self._category_ids[class_id], "bbox": bbox}
                self._file.write(self._separator + json.dumps({**entry, "score": round(score, 5), **shape}))
                self._separator = ",\n"
        except OSError:
            self._started = False
            with self._stack:  # It sees the error, so it removes the partial file and names the cause.
                raise

    def _start(self) -> None:
        output = self._output
        with ExitStack() as stack:
            stack.enter_context(writing(output.path))
            self._partial = stack.enter_context(partial_path(output.path.parent, ".json"))
            self._file = stack.enter_context(self._partial.open("w", encoding="utf-8"))
            self._stack = stack.pop_all()
        self._file.write("[")
        self._started = True

    def close(self) -> None:
        with self._stack:
            if self._started:
                self._file.write("\n]\n")
                self._file.close()
                self._output.owner.take(self._output.name, self._partial, keep=self._live)


def _read_ids(path: Path, sources: dict[Key, str], names: Sequence[str]) -> tuple[dict[Key, Any], list[int]]:
    try:
        stored = json.loads(path.read_bytes())
        files = {image["file_name"].replace("\\", "/"): image["id"] for image in stored["images"]}
        categories = {category["name"]: category["id"] for category in stored["categories"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise EdgeAttnError(f"Cannot read {path} ({error!r}). Give a COCO annotation file.") from error
    by_base_name = {name.rpartition("/")[2]: image_id for name, image_id in files.items()}
    known = files | by_base_name if len(by_base_name) == len(files) else files
    image_ids = {}
    for key in sources:
        steps = Path(key[1]).absolute().parts
        endings = ("/".join(steps[start:]).replace("//", "/") for start in range(len(steps)))
        image_ids[key] = next((known[ending] for ending in endings if ending in known), None)
        if image_ids[key] is None:
            raise EdgeAttnError(f"{path} does not list {key[1]}. Give the annotation file of these images.")
    if all(name.isdecimal() for name in names) and len(names) == len(categories):
        return image_ids, sorted(categories.values())
    if missing := [name for name in names if name not in categories]:
        raise EdgeAttnError(f"{path} has no category {missing[0]!r}. Give annotations with this model's classes.")
    return image_ids, [categories[name] for name in names]
