"""The images and labels that a caller names."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgeattn.api.calls import Images, PathLike, Range
from edgeattn.calibration.calibrate import FEWEST_IMAGES
from edgeattn.calibration.pictures import Pictures
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.progress import report
from edgeattn.core.redact import redact
from edgeattn.core.wording import counted
from edgeattn.evaluation.datasets import Dataset, dataset_images, load_dataset, parse_selection, split_names
from edgeattn.graph.network import Network
from edgeattn.media.sources.images import spread
from edgeattn.media.sources.resolve import Files, resolve

if TYPE_CHECKING:
    from edgeattn.evaluation.evaluate import Scored

ENOUGH_IMAGES = 128
"""Calibration gains too little from more to take them from those that are scored."""


class Scorer:
    """AP of networks on the CPU, each scored once."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._scored = dataset, list[tuple[Network, "Scored"]]()

    def __call__(self, network: Network) -> float:
        return self.of_network(network).scores.ap

    def of_network(self, network: Network) -> "Scored":
        for other, scored in self._scored:
            if other.trunk is network.trunk and other.info.precision == network.info.precision:
                return scored
        with as_computed(network) as path:
            self._scored.append((network, scored := self.of_file(path, "cpu")))
        return scored

    def of_file(self, path: Path, device: str) -> "Scored":
        from edgeattn.evaluation.evaluate import run

        return run(path, self.dataset, device)


@contextmanager
def as_computed(network: Network) -> Iterator[Path]:
    """A file with which a CPU gives what a GPU would."""
    with tempfile.TemporaryDirectory() as folder:
        network.as_computed().save(path := Path(folder, "model.onnx"))
        yield path


def find_scorer(data: PathLike | None, range: Range = None) -> Scorer | None:
    return None if data is None else Scorer(load_dataset(os.fspath(data), range=range))


def find_pictures(images: Images | None, range: Range = None) -> Pictures | None:
    """A data set gives its training images; any other name is a source as `detect` takes it."""
    if not isinstance(images, str | os.PathLike):
        return None if images is None else Pictures.of([images] if getattr(images, "ndim", 4) < 4 else images, range)
    source = os.fspath(images)
    path, split = parse_selection(source)
    described = path.suffix.lower() in (".yaml", ".yml", ".json") and path.is_file()
    if split or described or (path / "ImageSets").is_dir() or (path / "data.yaml").is_file():
        return Pictures.of(dataset_images(source, "train"), range)
    if not path.exists() and not set("*?[") & set(source):
        raise EdgeAttnError(f"--images {redact(source)} does not exist. Give a folder, glob, video or data set.")
    files, *others = resolve(source)
    if others or not isinstance(files, Files):
        raise EdgeAttnError("--images takes files, not a live source. Record some of it, and give that video.")
    return Pictures.of(files, range)


def calibration_inputs(
    images: Images | None, data: PathLike | None, int8: bool, range: Range = None
) -> tuple[Pictures | None, Scorer | None]:
    """`images`, or else the training images of `data`; and the scorer. For INT8, the two share no image."""
    scorer = find_scorer(data, range)
    if images is not None or not data:
        pictures = find_pictures(images, range)
    else:
        path = parse_selection(data := os.fspath(data))[0]
        pictures = Pictures.of(
            dataset_images(path, "train") if "train" in split_names(path) else dataset_images(data), range
        )
    return _set_apart(pictures, scorer) if int8 and pictures and scorer else (pictures, scorer)


def _set_apart(pictures: Pictures, scorer: Scorer) -> tuple[Pictures, Scorer]:
    """AP on the images that INT8 was fitted to would flatter it. At most half of the scored ones are given up."""
    scored = {sample.path.resolve(): sample for sample in scorer.dataset.samples}
    shared = {
        item: file for item in pictures.items if isinstance(item[0], Path) and (file := item[0].resolve()) in scored
    }
    if not shared:
        return pictures, scorer
    wanted = min(ENOUGH_IMAGES - (len(pictures) - len(shared)), len(scored) // 2)
    taken = {shared[item] for item in spread(list(shared), max(wanted, 0))}
    pictures = replace(pictures, items=tuple(x for x in pictures.items if x not in shared or shared[x] in taken))
    rest = replace(scorer.dataset, samples=tuple(sample for file, sample in scored.items() if file not in taken))
    if len(pictures) < FEWEST_IMAGES or not rest.box_counts().any():
        raise EdgeAttnError(
            f"--data has {counted(len(scored), 'image')} to score, too few to spare some for calibration. Give other "
            "images with --images; they need no labels."
        )
    report(
        f"The images to calibrate on and to score overlap, so they are divided: {len(pictures)} are for calibration, "
        f"and AP is measured on {len(rest.samples)} others. Give --images other ones to score all {len(scored)}."
    )
    return pictures, Scorer(rest)
