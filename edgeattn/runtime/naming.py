"""Class names that the user gives in place of a model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np

from edgeattn.core.description.layouts import UNNAMED_CLASSES
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError

Names = str | PathLike[str] | Sequence[str] | Mapping[int, str]
_REMEDY = "Give a name for each class, in the order that the model was trained with."


def renamed(info: ModelInfo, names: Sequence[str]) -> ModelInfo:
    """Where the file does not tell how many classes it has, any number of names is taken; see `check_named`."""
    if len(names) != len(info.names) and info.names != tuple(map(str, range(UNNAMED_CLASSES))):
        raise EdgeAttnError(f"This model has {len(info.names)} classes, but --names gives {len(names)}. {_REMEDY}")
    return replace(info, names=tuple(names))


def check_named(rows: np.ndarray, names: Sequence[str]) -> None:
    if (highest := int(rows[:, 5].max(initial=0))) >= len(names):
        raise EdgeAttnError(f"This model found class {highest}, but --names ends at {len(names) - 1}. {_REMEDY}")
