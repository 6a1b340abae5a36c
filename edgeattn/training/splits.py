"""Which images to learn from, and which to choose the best epoch by. Test images are never either."""

from dataclasses import replace

import numpy as np

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.progress import report
from edgeattn.evaluation.datasets import load_dataset, parse_selection, split_names
from edgeattn.evaluation.labels import Dataset, share_names

HELD_OUT = 0.1


def training_sets(data: str, val: str | None, range: str | None = None) -> tuple[Dataset, Dataset]:
    train = load_dataset(data, "train", range)
    # Each worker would hold a copy of every polygon.
    train = replace(train, samples=tuple(replace(sample, marks=()) for sample in train.samples))
    if val or "val" in split_names(data):
        train, check = share_names([train, load_dataset(val or parse_selection(data)[0], range=range)])
        if val or not {sample.path for sample in train.samples} & {sample.path for sample in check.samples}:
            used = {sample.path for part in (train, check) for sample in part.samples if len(sample.xyxy)}
            return replace(train, unlabelled=train.unlabelled - used), replace(
                check, unlabelled=check.unlabelled - used
            )
    labelled = [sample for sample in train.samples if (~(sample.crowd | sample.difficult)).any()]
    if len(labelled) < 2:
        raise EdgeAttnError(f"{data} has one labelled image, and validation needs another. Add images, or give --val.")
    chosen = np.random.default_rng(0).choice(len(labelled), max(round(HELD_OUT * len(labelled)), 1), replace=False)
    held = dict.fromkeys(labelled[index] for index in sorted(chosen))
    report(f"No separate val split: {len(held)} training images are held out for validation. Choose others with --val.")
    kept = tuple(sample for sample in train.samples if sample not in held)
    return replace(train, samples=kept), Dataset(train.names, tuple(held), train.ordered, train.split)
