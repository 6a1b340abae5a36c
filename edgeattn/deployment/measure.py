"""Running one precision of a model as a user would, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import numpy as np

from edgeattn.calibration.agreement import Agreement
from edgeattn.core.description.metadata import Precision
from edgeattn.core.devices import Device
from edgeattn.evaluation.intervals import Change
from edgeattn.evaluation.scores import Scores
from edgeattn.runtime.detector import Detector

_SECONDS, _FEWEST_FRAMES, _MOST_FRAMES = 1.5, 20, 2000


@dataclass(frozen=True)
class Variant:
    precision: Precision
    onnx: str
    engine: str | None
    """The names of its files in the folder."""
    on_engine: bool
    """Whether the engine was run, on a GPU, and not the ONNX file on a CPU."""
    size: int
    backend: str
    milliseconds: np.ndarray
    """Whole-frame times, numpy in and out."""
    agreement: Agreement | None = None
    scores: Scores | None = None
    change: Change | None = None
    """Its AP less FP32's."""
    class_changes: Sequence[Change] = field(default_factory=list)
    """The same for each of `scores.per_class`."""

    @property
    def file(self) -> str:
        """The file that was run."""
        return self.engine if self.engine and self.on_engine else self.onnx

    @property
    def ap(self) -> float | None:
        return self.scores.ap if self.scores else None

    def percentile(self, rank: float) -> float:
        return float(np.percentile(self.milliseconds, rank))


def time_frames(path: Path, device: str, frames: Sequence[np.ndarray]) -> tuple[str, np.ndarray]:
    """The back end, and each call's milliseconds after a warm-up."""
    with Detector(path, device=Device.of(device).for_scoring()) as detector:
        for frame in frames:
            detector(frame)
        times: list[float] = []
        end = perf_counter() + _SECONDS
        while len(times) < _FEWEST_FRAMES or (len(times) < _MOST_FRAMES and perf_counter() < end):
            start = perf_counter()
            detector(frames[len(times) % len(frames)])
            times.append(1000 * (perf_counter() - start))
        return detector.backend, np.array(times)
