"""Scoring a model in training the way that `edgeattn eval` will score its export."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from edgeattn.core.detections import Detections
from edgeattn.core.letterbox import Placement, letterbox
from edgeattn.evaluation.labels import Dataset, Sample
from edgeattn.evaluation.scores import CONFIDENCE, Scores, score
from edgeattn.models.head import decode_levels
from edgeattn.tasks.selection import decode
from edgeattn.training.batches import ImageCache, read_ahead, to_network


def validate(model: Any, dataset: Dataset, cache: ImageCache, batch: int, threads: int = 0) -> Scores:
    def prepare(samples: Sequence[Sample]) -> tuple[np.ndarray, Sequence[Placement]]:
        resized, placements = zip(*map(cache.read, samples), strict=True)
        return np.stack([letterbox(bgr, cache.size_hw)[0] for bgr in resized]), placements

    fused = model.fuse().eval().to(memory_format=torch.channels_last)
    groups = [dataset.samples[start : start + batch] for start in range(0, len(dataset.samples), batch)]
    prepared = read_ahead(prepare, groups, threads)
    return score(dataset, (found for group in prepared for found in _detect(fused, *group)))


def _detect(model: Any, canvases: np.ndarray, placements: Sequence[Placement]) -> Iterator[Detections]:
    with torch.inference_mode():
        images = to_network(torch.from_numpy(canvases), next(model.parameters()).device)
        xyxy, logits = decode_levels(model(images), model.strides)
        low, high = xyxy.chunk(2, -1)
        outputs = torch.cat([(low + high) / 2, high - low, logits.sigmoid()], -1).transpose(1, 2).cpu().numpy()
    for output, placement in zip(outputs, placements, strict=True):
        rows = decode(output, "anchors", CONFIDENCE)
        yield Detections.from_rows(rows, placement)
