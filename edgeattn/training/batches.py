"""Augmented batches, the same for a given seed and epoch however they are computed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from edgeattn.core.letterbox import Placement, letterbox
from edgeattn.evaluation.labels import Sample
from edgeattn.training.assign import Targets
from edgeattn.training.augment import Scene, augment

T = TypeVar("T")
R = TypeVar("R")
CACHE_BYTES = 1 << 30


class ImageCache:
    """Images at the size that the letterbox gives them. They stay in memory until `limit` bytes are used."""

    def __init__(self, size_hw: tuple[int, int], limit: int = CACHE_BYTES) -> None:
        self.size_hw, self._room = size_hw, limit
        self._kept: dict[Sample, tuple[np.ndarray, Placement]] = {}

    def read(self, sample: Sample) -> tuple[np.ndarray, Placement]:
        """The resized image without padding, and where it lies on the canvas."""
        if sample in self._kept:
            return self._kept[sample]
        canvas, placement = letterbox(sample.read(), self.size_hw)
        picture = canvas[placement.window].copy(), placement
        if picture[0].nbytes <= self._room:
            self._room -= picture[0].nbytes
            self._kept[sample] = picture
        return picture

    def scene(self, sample: Sample) -> Scene:
        bgr, placement = self.read(sample)
        xyxy = placement.to_canvas(sample.xyxy[~sample.crowd]) - (placement.left, placement.top) * 2
        return Scene(bgr, xyxy.clip(0, placement.resized_hw[::-1] * 2), sample.class_id[~sample.crowd])


@dataclass(frozen=True)
class Batches:
    """One process's share of each epoch. Every batch is full, so the last may repeat a few images."""

    samples: Sequence[Sample]
    cache: ImageCache
    size: int
    seed: int
    flip: bool
    rank: int = 0
    processes: int = 1
    threads: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / (self.size * self.processes))

    def epoch(self, epoch: int, mosaic: bool) -> Iterator[tuple[Tensor, Targets]]:
        """uint8 NHWC BGR images with their objects."""
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples))
        order = np.resize(shuffled, (len(self), self.processes, self.size))[:, self.rank]

        def make(step: int) -> tuple[Tensor, Targets]:
            rng = np.random.default_rng([self.seed, epoch, step + 1, self.rank])
            scenes = [self._augmented(index, rng, mosaic) for index in order[step]]
            bgr, xyxy, class_id = zip(*scenes, strict=True)
            image = np.repeat(np.arange(self.size), list(map(len, xyxy)))
            targets = Targets(*map(torch.from_numpy, (image, np.concatenate(class_id), np.concatenate(xyxy))))
            return torch.from_numpy(np.stack(bgr)), targets

        return read_ahead(make, range(len(self)), self.threads)

    def _augmented(self, index: int, rng: np.random.Generator, mosaic: bool) -> Scene:
        chosen = rng.permutation([index, *rng.integers(len(self.samples), size=3)]) if mosaic else [index]
        return augment([self.cache.scene(self.samples[each]) for each in chosen], self.cache.size_hw, rng, self.flip)


def read_ahead(make: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, a bounded way ahead on threads. OpenCV releases the interpreter, and threads share the image cache."""
    if not threads:
        yield from map(make, items)
        return
    waiting: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(make, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def to_network(canvases: Tensor, device: torch.device) -> Tensor:
    """uint8 NHWC BGR to float RGB NCHW, left channels-last in memory. Bytes cross the bus, not floats."""
    return canvases.to(device).flip(3).permute(0, 3, 1, 2) / 255
