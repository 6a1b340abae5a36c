"""Deciding whose code runs a checkpoint: the user's, or our rebuild."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from edgeattn.api.calls import PathLike
from edgeattn.core.errors import EdgeAttnError

_MODEL_FILES = ("ultralytics/nn/tasks.py", "nn/tasks.py", "models/yolo.py")


@dataclass(frozen=True)
class Code:
    """What the caller says of the code that trained a model."""

    fork: PathLike | None = None
    python: PathLike | None = None
    no_fork: bool = False

    def is_used(self, weights: PathLike | None, **for_rebuilding: object) -> bool:
        """Whether the user's code is to run. Refuses options that contradict that, and a choice that was left open."""
        if self.fork is None and self.python is None:
            if not self.no_fork and weights and (folder := _enclosing_fork(Path(weights))):
                raise EdgeAttnError(
                    f"{weights} lies inside the source of a YOLO, whose layers may differ from the stock ones of the "
                    f"same name. Add --fork {shlex.quote(str(folder))} to run that code, or --no-fork if the model is "
                    "to be rebuilt from the checkpoint alone."
                )
            return False
        if self.no_fork:
            raise EdgeAttnError("--no-fork runs none of your code, so it goes with neither --fork nor --python.")
        if given := [f"--{option}" for option, value in for_rebuilding.items() if value]:
            raise EdgeAttnError(f"With --fork, the fork's own code makes the model. Leave out {' and '.join(given)}.")
        return True


def _enclosing_fork(weights: Path) -> Path | None:
    """The nearest folder above a pickled checkpoint, or above a link to it, that holds the source of a YOLO."""
    if not weights.is_file() or weights.suffix.lower() in (".safetensors", ".onnx", ".yaml", ".yml"):
        return None
    folders = (*(weights.parent.resolve() / weights.name).parents, *weights.resolve().parents)
    return next((folder for folder in folders if any((folder / file).is_file() for file in _MODEL_FILES)), None)
