"""What a training run was asked to do."""

import math
from dataclasses import dataclass
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError

DEFAULT_SIZE, MAX_SIZE = 640, 4096
FINE_TUNING_RATE, FROM_SCRATCH_RATE = 0.001, 0.004


@dataclass(frozen=True)
class Settings:
    """The options of `edgeattn train` that decide the result, and so are stored with the run."""

    data: str = ""
    val: str | None = None
    model: str | None = None
    weights: str | None = None
    scale: str | None = None
    epochs: int = 100
    imgsz: int | None = None
    batch: int = 16
    lr: float | None = None
    flip: bool = True
    amp: bool = True
    seed: int = 0
    range: str | None = None

    def __post_init__(self) -> None:
        if not self.data:
            raise EdgeAttnError("There is nothing to train on. Give labelled images with --data.")
        for name, least in ("epochs", 1), ("batch", 2), ("seed", 0):
            if getattr(self, name) < least:
                raise EdgeAttnError(f"--{name} is {getattr(self, name)}. Give {least} or more.")
        if self.imgsz is not None and not 0 < self.imgsz <= MAX_SIZE:
            raise EdgeAttnError(f"--imgsz is {self.imgsz}. Give a size up to {MAX_SIZE}, such as {DEFAULT_SIZE}.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise EdgeAttnError(f"--lr is {self.lr}. Give a positive rate, such as {FINE_TUNING_RATE}.")

    @property
    def rate(self) -> float:
        return self.lr or (FINE_TUNING_RATE if self.weights else FROM_SCRATCH_RATE)

    @property
    def mosaic_epochs(self) -> int:
        """The last third, at most 10 epochs, sees whole pictures as the model will in use."""
        return self.epochs - min(self.epochs // 3, 10)


def anchored(name: str, value: object) -> object:
    """An option's value with its path made absolute, so that a run resumes from any folder."""
    if name == "range" and isinstance(value, tuple | list):  # It is stored as JSON, and compared on resuming.
        return ":".join(map(str, value))
    if name not in ("data", "val", "model", "weights"):
        return value
    # A model or weights that are not on disk are a named config or a repository.
    path = Path(str(value))
    return str(path.absolute()) if name in ("data", "val") or path.exists() else str(value)
