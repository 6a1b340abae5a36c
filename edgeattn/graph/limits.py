"""How far a run in each kind of arithmetic may be from the reference."""

from typing import Literal, NamedTuple

import numpy as np

from edgeattn.core.description.metadata import Precision

Arithmetic = Literal[Precision, "bf16"]


class Limit(NamedTuple):
    """The error allowed in a box, a score and the extra columns: so many times the noise, kept within bounds."""

    noises: tuple[float, float, float]
    least: tuple[float, float, float]
    most: tuple[float, float, float]

    def at(self, noise: np.ndarray) -> np.ndarray:
        return np.multiply(noise, self.noises).clip(self.least, self.most)


class Limits(NamedTuple):
    leading: Limit
    faint: Limit
    median: Limit
    drift: tuple[float, float]
    """For errors that all rows share, in which noise cancels."""
    strays: float = 0.0
    """The share of faint rows that may pass their limit."""


_EXACT = Limit((0, 0, 0), (0.01, 0.05, 0.01), (0.01, 0.05, 0.01))
# docs/engines.md has the noise that these were set from.
LIMITS: dict[Arithmetic, Limits] = {
    "fp32": Limits(_EXACT, _EXACT, _EXACT, (0.005, 0.01)),
    "fp16": Limits(
        Limit((16, 16, 16), (0.06, 1, 0.06), (0.12, 3, 0.3)),
        Limit((16, 16, 16), (0.15, 1, 0.15), (0.5, 3, 0.6)),
        Limit((8, 8, 8), (0.02, 0.15, 0.02), (0.05, 0.3, 0.08)),
        (0.02, 0.2),
    ),
    "bf16": Limits(
        Limit((16, 16, 16), (0.06, 1, 0.06), (0.2, 3, 0.4)),
        Limit((16, 16, 16), (0.15, 1, 0.15), (0.8, 3, 0.8)),
        Limit((8, 8, 8), (0.02, 0.15, 0.02), (0.1, 0.5, 0.15)),
        (0.02, 0.2),
        0.003,
    ),
    "int8": Limits(
        Limit((4, 8, 5), (0.15, 1.3, 0.15), (0.33, 12, 1)),
        Limit((8, 6, 8), (0.25, 1.5, 0.25), (0.8, 12, 2)),
        Limit((2, 2, 2), (0.03, 0.2, 0.03), (0.2, 2, 0.4)),
        (0.025, 0.35),
        0.003,
    ),
}
