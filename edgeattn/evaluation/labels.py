"""Labelled images, whatever format they came in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.levels import Levels
from edgeattn.core.wording import counted
from edgeattn.evaluation.drawn import MAX_COORDINATE, Drawn
from edgeattn.media.sources.images import read_image

UNSPLIT = "all"
"""The name of the only split of a data set that is not divided."""
SHARE_OF_BOX = 0.53
"""How much of its box an object is taken to fill where labels state no area, as in Ultralytics' keypoint AP."""


class Marks(NamedTuple):
    """What labels give of an object besides its box, as it is written. Only a task that needs it checks it."""

    where: str = ""
    outline: Any = None
    """As COCO's segmentation: polygons or run lengths."""
    keypoints: Any = None
    stated: Mapping[str, Any] = {}
    """The entries of data.yaml."""
    area: float = 0
    """The area that keypoints are measured against, in the frame's units."""


class Box(NamedTuple):
    """One object as a label file gives it."""

    xyxy: Sequence[float]
    class_id: int
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    marks: Marks = Marks()


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and parallel arrays of its objects, in the pixels of the image as a viewer shows it."""

    path: Path
    xyxy: np.ndarray
    class_id: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray
    levels: Levels | None = None
    """The scale that the deep images of its data set share."""
    marks: Sequence[Marks] = ()
    drawn: Drawn = Drawn((1, 1), (1, 1))  # noqa: RUF009 (it is a tuple)

    def read(self) -> np.ndarray:
        return read_image(self.path, self.levels)

    def relabel(self, new_ids: np.ndarray) -> "Sample":
        """Give class `i` the id `new_ids[i]`, dropping the objects for which that is negative."""
        ids = new_ids[self.class_id]
        keep = ids >= 0
        arrays = self.xyxy[keep], ids[keep], self.crowd[keep], self.difficult[keep], self.area[keep]
        return Sample(self.path, *arrays, self.levels, tuple(compress(self.marks, keep)), self.drawn)


@dataclass(frozen=True)
class Tally:
    """How much of a data set was read, and how many of its files found no partner."""

    images: int = 0
    boxes: int = 0
    images_without_labels: int = 0
    labels_without_images: int = 0

    def __str__(self) -> str:
        images, labels = self.images_without_labels, self.labels_without_images
        kinds = [f"{counted(images, 'image')} without labels"] * (images > 0)
        kinds += [f"{counted(labels, 'label file')} without an image"] * (labels > 0)
        return (
            f"{counted(self.images, 'image')} and {self.boxes:,} box{'es' * (self.boxes != 1)}; "
            f"{counted(images + labels, 'file')} found no partner{': ' * bool(kinds)}{', '.join(kinds)}"
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    names: tuple[str, ...]
    samples: tuple[Sample, ...]
    ordered: bool = True
    """Whether the files fix the order of `names`. Pascal VOC does not, and its names are sorted."""
    split: str = UNSPLIT
    unlabelled: frozenset[Path] = frozenset()
    """Images that no label file speaks of. In YOLO's format they are samples with no objects; others leave them out."""
    imageless: frozenset[Path] = frozenset()
    """Label files that have no image."""

    @property
    def tally(self) -> Tally:
        boxes = sum(len(sample.xyxy) for sample in self.samples)
        return Tally(len(self.samples), boxes, len(self.unlabelled), len(self.imageless))

    def box_counts(self) -> np.ndarray:
        """How many objects of each class a detector is expected to find."""
        ids = [sample.class_id[~(sample.crowd | sample.difficult)] for sample in self.samples]
        return np.bincount(np.concatenate([np.zeros(0, int), *ids]), minlength=len(self.names))

    def relabel(self, names: Sequence[str], new_ids: Sequence[int]) -> "Dataset":
        table = np.array(new_ids, int)
        return replace(self, names=tuple(names), samples=tuple(sample.relabel(table) for sample in self.samples))


class Split(NamedTuple):
    """A part of a data set that has not been read yet."""

    load: Callable[[], Dataset]
    images: Callable[[], list[Path]] | None = None
    """Lists the images without their labels, where the format allows it."""


def share_names(datasets: Sequence[Dataset]) -> list[Dataset]:
    """The same data sets over one list of classes."""
    if len({dataset.names for dataset in datasets}) == 1:
        return list(datasets)
    names = list(dict.fromkeys(name for dataset in datasets for name in dataset.names))
    if not all(dataset.ordered for dataset in datasets):
        names.sort()
    return [dataset.relabel(names, [names.index(name) for name in dataset.names]) for dataset in datasets]


def join(parts: Sequence[Dataset], source: object) -> Dataset:
    """One data set that has each image once. Entries that disagree about an image's objects are an error."""
    parts, samples = share_names(parts), dict[Path, Sample]()
    for sample in (sample for part in parts for sample in part.samples):
        known = samples.setdefault(sample.path, sample)
        if not len(known.xyxy):
            samples[sample.path] = sample
        elif known is not sample and len(sample.xyxy) and _objects(known) != _objects(sample):
            raise EdgeAttnError(
                f"{source} labels {sample.path} twice, with different boxes. Put all of its boxes in one entry and "
                "remove the other, or correct the entry that names the wrong image."
            )
    labelled = {sample.path for part in parts for sample in part.samples if sample.path not in part.unlabelled}
    return replace(
        parts[0],
        samples=tuple(samples.values()),
        unlabelled=frozenset(path for part in parts for path in part.unlabelled) - labelled,
        imageless=frozenset(path for part in parts for path in part.imageless),
    )


def _objects(sample: Sample) -> list[list[float]]:
    return sorted(np.column_stack([sample.class_id, sample.xyxy.round(1)]).tolist())


def make_sample(image: Path, boxes: Iterable[Box], frame_wh: tuple[float, float] | None = None) -> Sample:
    """`frame_wh` is the size that the label file states for the image, and so the frame its boxes are drawn in."""
    found = list(boxes)
    xyxy = np.array([box.xyxy for box in found], np.float64).reshape(-1, 4)
    if not (np.abs(xyxy) < MAX_COORDINATE).all():
        raise ValueError("a box has a coordinate that is not a finite number, or is far too large")
    stated = np.array([np.nan if box.area is None else box.area for box in found], np.float64)
    drawn = Drawn.on(image, frame_wh) if found and frame_wh else Sample.drawn
    xyxy, stated = drawn.to_image(xyxy.reshape(-1, 2)), stated * drawn.area_scale
    corners = np.sort(xyxy.reshape(-1, 2, 2), axis=1)
    area = np.diff(corners, axis=1)[:, 0].prod(axis=1)
    keep = area > 0
    return Sample(
        image,
        corners.reshape(-1, 4)[keep].astype(np.float32),
        np.array([box.class_id for box in found], int)[keep],
        np.array([box.crowd for box in found], bool)[keep],
        np.array([box.difficult for box in found], bool)[keep],
        np.where(stated > 0, stated, area)[keep],
        marks=tuple(box.marks for box in compress(found, keep)),
        drawn=drawn,
    )
