"""All that calibration learns from the images, cached under a key of everything it depends on."""

import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from zipfile import BadZipFile

import numpy as np

from edgeattn.calibration.equalising import Gains, equalise
from edgeattn.calibration.histograms import Channels, Histogram, collect
from edgeattn.calibration.pictures import Pictures
from edgeattn.calibration.placement import Placement
from edgeattn.calibration.rounding import Rounded
from edgeattn.calibration.unbatch import unbatched
from edgeattn.calibration.weights import round_weights
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import cache_dir, write_atomic
from edgeattn.core.progress import progress
from edgeattn.graph.editing import to_bytes
from edgeattn.graph.network import Network

FORMAT = 2
"""Part of every key, so the files of another format are never opened."""
_FOR_WEIGHTS, _LEAST_FOR_RANGES = 40, 72
"""Images. Those that round the weights are spared the slower backward pass, as far as the others are enough for it."""

Table = Mapping[str, Sequence[np.ndarray]]


class Measurements:
    def __init__(self, network: Network, pictures: Pictures, method: str) -> None:
        self._batched, self._for_weights, self.from_cache = network, pictures.some(_FOR_WEIGHTS), True
        self._for_ranges = pictures.without(self._for_weights.some(max(len(pictures) - _LEAST_FOR_RANGES, 0)))
        # The letterboxed pixels stand for both the images and their preprocessing.
        self._key = hashlib.sha256(repr((FORMAT, method)).encode() + to_bytes(network.trunk))
        for canvas in progress(pictures.canvases(network.info.size_hw), "Reading images", len(pictures)):
            self._key.update(canvas.data)

    @cached_property
    def _network(self) -> Network:
        return unbatched(self._batched)

    def _cached(self, names: Sequence[str], width: int, more: bytes, measure: Callable[[], Table]) -> Table:
        """`width` arrays for each name. `more` is whatever else they depend on."""
        key = self._key.copy()
        key.update(repr((names, width)).encode() + more)
        path = cache_dir("calibration") / f"{key.hexdigest()[:32]}.npz"
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as stored:
            return {name: [stored[f"arr_{row * width + i}"] for i in range(width)] for row, name in enumerate(names)}
        table, self.from_cache = measure(), False
        np.savez(content := io.BytesIO(), *(part for name in names for part in table[name]))
        with suppress(EdgeAttnError):  # A read-only home only makes the next run slower.
            write_atomic(path, content.getvalue())
        return table

    def ranges(self, placement: Placement) -> tuple[dict[str, Histogram], dict[str, Channels]]:
        def measure() -> Table:
            count, size_hw = len(self._for_ranges), self._network.info.size_hw
            canvases = progress(self._for_ranges.canvases(size_hw), "Measuring ranges", count)
            return {name: (*a, *b) for name, (a, b) in collect(self._network, placement, canvases, count).items()}

        table = self._cached(sorted(placement.inputs), 5, repr(sorted(placement.convs)).encode(), measure)
        histograms = {name: Histogram(*parts[:2]) for name, parts in table.items()}
        return histograms, {name: Channels(*parts[2:]) for name, parts in table.items()}

    def weights(self, convs: Sequence[str], gains: Mapping[str, Gains]) -> dict[str, Rounded]:
        """The weights of the network as `gains` equalise it."""

        def measure() -> Table:
            network = replace(self._network, trunk=equalise(self._network.trunk, gains))
            return round_weights(network, convs, self._for_weights)

        more = b"".join(name.encode() + np.stack(gains[name]).tobytes() for name in sorted(gains))
        return {name: Rounded(*parts) for name, parts in self._cached(sorted(convs), 3, more, measure).items()}
