"""Which values each quantized tensor takes over the images, and how much the detections depend on them."""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

import numpy as np

from edgeattn.calibration.placement import Placement
from edgeattn.calibration.sampling import samples
from edgeattn.graph.network import Network

# A bin is the upper 16 bits of a float32, which makes it under 1% wide at any magnitude. So one pass is enough, with no
# range known beforehand, and the histograms of tensors that share a scale simply add up.
# Magnitudes below 2^-14 and above 2^18 share the first and the last bin.
_LEAST, _PER_SIGN = (127 - 14) << 7, 32 << 7
BINS = 2 * _PER_SIGN
_MAGNITUDES = ((_LEAST + np.arange(_PER_SIGN, dtype=np.uint32)) << 16 | 0x8000).view(np.float32)
CENTRES = np.r_[_MAGNITUDES, -_MAGNITUDES].astype(np.float64)
_BIN_OF_BITS = (np.arange(1 << 15) - _LEAST).clip(0, _PER_SIGN - 1)
_BIN_OF_BITS = np.r_[_BIN_OF_BITS, _BIN_OF_BITS + _PER_SIGN]

_VALUES, _LEAST_VALUES = 1 << 19, 1 << 14
"""How many values of a tensor are sampled in all, and at least from each image."""
_MOST_SAY = 3.0
"""No image counts for more than this many typical ones. A few have gradients a hundred times the others'."""
_UNSEEN = 0.05
"""The share of importance spread over all values, for those that will matter in images not seen here."""


class Histogram(NamedTuple):
    counts: np.ndarray
    importance: np.ndarray
    """The squared gradients of the values in each bin, for each unit of score detected."""


class Channels(NamedTuple):
    """The same tensor, channel by channel."""

    low: np.ndarray
    high: np.ndarray
    importance: np.ndarray


def bins_of(values: np.ndarray) -> np.ndarray:
    return _BIN_OF_BITS.take(np.ascontiguousarray(values, "<f4").reshape(-1).view("<u2")[1::2])


def _widened(importance: np.ndarray, counts: np.ndarray, detected: float) -> np.ndarray:
    importance = np.nan_to_num(importance, posinf=0) / max(detected, 1e-30)
    return importance + counts / counts.sum() * (_UNSEEN * importance.sum() + 1e-30)


def collect(
    network: Network, placement: Placement, canvases: Iterable[np.ndarray], images: int
) -> dict[str, tuple[Histogram, Channels]]:
    counts, importance = np.zeros((2, len(placement.inputs), BINS))
    channels = [Channels(*np.zeros((3, 1)))] * len(placement.inputs)
    energies, detected = [], 0.0
    for drawn, score in samples(network, placement.inputs, canvases, max(_VALUES // images, _LEAST_VALUES)):
        squares = [sample.squared_gradients * sample.stands_for for sample in drawn]
        powers = (float((x.values**2 * x.stands_for).mean() / x.stands_for.mean()) for x in drawn)
        energies.append(sum(power * float(square.sum()) for power, square in zip(powers, squares, strict=True)))
        say = min(1.0, _MOST_SAY * median(energies[-255:]) / max(energies[-1], 1e-30))
        detected += score
        for row, (sample, square) in enumerate(zip(drawn, squares, strict=True)):
            index, (low, high, total) = bins_of(sample.values), channels[row]
            counts[row] += np.bincount(index, np.broadcast_to(sample.stands_for, square.shape).ravel(), BINS)
            peak = bins_of(np.array(sample.peak))
            counts[row, peak] = counts[row, peak].clip(1)
            importance[row] += say * np.bincount(index, square.ravel(), BINS)
            low, high = np.minimum(low, sample.values.min(axis=1)), np.maximum(high, sample.values.max(axis=1))
            channels[row] = Channels(low, high, total + say * square.sum(axis=1))
    return {
        name: (
            Histogram(count, _widened(by_bin, count, detected)),
            each._replace(importance=_widened(each.importance, np.ones_like(each.low), detected)),
        )
        for name, count, by_bin, each in zip(placement.inputs, counts, importance, channels, strict=True)
    }
