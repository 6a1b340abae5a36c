"""Pairing a model's classes with a data set's."""

import re
from collections.abc import Sequence
from dataclasses import replace

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.wording import few
from edgeattn.evaluation.labels import Dataset
from edgeattn.evaluation.pairing import folded


def match_classes(dataset: Dataset, model_names: Sequence[str]) -> tuple[Dataset, tuple[str, ...]]:
    """The data set with the model's class ids, and the labelled classes left out because the model lacks them."""
    names = tuple(model_names)
    if names == dataset.names:
        return dataset, ()
    ours, theirs = [_plain(name) for name in names], [_plain(name) for name in dataset.names]
    counts = dataset.box_counts()
    unknown = tuple(name for name, key, n in zip(dataset.names, theirs, counts, strict=True) if n and key not in ours)
    if not unknown or set(ours) <= set(theirs):
        if repeated := [key for key in theirs if ours.count(key) > 1]:
            raise EdgeAttnError(f"The model has two classes named '{repeated[0]}'. Tell them apart with --names.")
        if not _numbered(names) or len(names) >= len(theirs):
            return dataset.relabel(names, [ours.index(key) if key in ours else -1 for key in theirs]), unknown
    if _numbered(names):
        if not dataset.ordered:
            raise EdgeAttnError(
                "The model's classes are only numbers, and Pascal VOC labels have no class order to pair them by. "
                "Give the model's class names, in its order, with --names."
            )
        if len(names) == len(theirs):
            return dataset, ()
    elif _numbered(dataset.names) and len(theirs) <= len(names):
        return replace(dataset, names=names), ()
    raise EdgeAttnError(
        f"The model's {len(names)} classes ({few(names)}) do not match the {len(theirs)} in the labels: it has no "
        f"{few(unknown)}. Use the model's own data set, or give its classes the labels' names with --names."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name)).strip()


def _numbered(names: Sequence[str]) -> bool:
    """Whether the names only count the classes, as "0", "1", ... or "class0", "class1", ... do."""
    return all(re.fullmatch(rf"(class ?)?{index}", _plain(name)) for index, name in enumerate(names))
