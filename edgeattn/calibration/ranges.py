"""Choosing an activation's INT8 range from its histogram."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from edgeattn.calibration.histograms import CENTRES, Histogram
from edgeattn.calibration.placement import Placement

Method = Literal["gradient", "mse", "percentile", "entropy", "minmax"]
STEPS = 127
PERCENTILE = 99.999
_CLIPPING_WEIGHT = 1.5
"""Clipping errs the same way at neighbouring positions, so it adds up where rounding cancels."""


def _minmax(values: np.ndarray, counts: np.ndarray) -> float:
    return np.abs(values).max()


def _percentile(values: np.ndarray, counts: np.ndarray) -> float:
    order = np.argsort(np.abs(values))
    return abs(values[order[np.searchsorted(np.cumsum(counts[order]), counts.sum() * PERCENTILE / 100)]])


def _errors(values: np.ndarray, limits: np.ndarray, clipping_weight: float) -> np.ndarray:
    """The squared error of each bin under each range."""
    step = limits[:, None] / STEPS
    steps = np.abs(values) / step
    # Far from zero a bin is about as wide as a step, and its centre says nothing of its rounding.
    rounding = np.where(steps < 16, (steps - np.rint(steps)) ** 2, 1 / 12)
    return (rounding + clipping_weight * (steps - STEPS).clip(0) ** 2) * step**2


def _squared_error(values: np.ndarray, weights: np.ndarray, clipping_weight: float = 1.0) -> float:
    limits = np.abs(values).max() * np.geomspace(1 / 32, 1, 160)
    return limits[np.argmin(_errors(values, limits, clipping_weight) @ weights)]


def _entropy(values: np.ndarray, counts: np.ndarray) -> float:
    """The range whose 128 levels lose least, by Kullback-Leibler divergence, of a 2,048-bin histogram of magnitudes."""
    order = np.argsort(np.abs(values))
    edges = np.linspace(0, np.abs(values).max(), 2049)
    fine = np.diff(np.interp(edges, np.abs(values[order]), np.cumsum(counts[order]), left=0))
    fine[0] = fine[1]  # A spike at zero is exact at every range.

    def divergence(end: int) -> float:
        level, used = np.arange(end) * (STEPS + 1) // end, fine[:end] > 0
        coarse = (np.bincount(level, fine[:end]) / np.bincount(level, used).clip(1))[level] * used + 1e-9
        clipped = np.r_[fine[: end - 1], fine[end - 1 :].sum()] + 1e-9
        return float(clipped @ np.log(clipped / clipped.sum() * coarse.sum() / coarse) / clipped.sum())

    return edges[min(range(128, 2049, 16), key=divergence)]


_METHODS: dict[Method, Callable[[np.ndarray, np.ndarray], float]] = {
    "gradient": lambda values, weights: _squared_error(values, weights, _CLIPPING_WEIGHT),
    "mse": _squared_error,
    "percentile": _percentile,
    "entropy": _entropy,
    "minmax": _minmax,
}


def as_scale(step: np.ndarray | float) -> np.ndarray:
    """A normal FP16 number held in FP32, so that a strongly typed engine has exactly the scale that was calibrated."""
    return np.asarray(np.clip(step, 2.0**-14, 65504 / 128).astype(np.float16), np.float32)


def choose_range(histogram: Histogram, method: Method) -> float:
    used = np.flatnonzero(histogram.counts)
    weights = histogram.importance if method == "gradient" else histogram.counts
    return float(_METHODS[method](CENTRES[used], weights[used].astype(np.float64)))


def choose_scales(placement: Placement, histograms: Mapping[str, Histogram], method: Method) -> dict[str, float]:
    """A scale for each quantized tensor."""
    scales: dict[str, float] = {}
    for group in placement.groups:
        joint = Histogram(*np.sum([histograms[name] for name in group if name in placement.inputs], axis=0))
        scales.update(dict.fromkeys(group, float(as_scale(choose_range(joint, method) / STEPS))))
    return scales


def expected_harm(histogram: Histogram, scale: float) -> float:
    """To first order, the mean squared change of a detection that quantizing this tensor causes."""
    used = np.flatnonzero(histogram.counts)
    errors = _errors(CENTRES[used], np.array([scale * STEPS]), _CLIPPING_WEIGHT)
    return float(errors[0] @ histogram.importance[used])


def clipping_harm(histogram: Histogram, limit: float) -> float:
    """The part of `expected_harm` that comes from values beyond `limit`."""
    return float(_CLIPPING_WEIGHT * (np.abs(CENTRES) - limit).clip(0) ** 2 @ histogram.importance)
