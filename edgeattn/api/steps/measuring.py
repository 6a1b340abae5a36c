"""Measuring the files that `deploy` wrote against each other."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from edgeattn.api.calls import Precision
from edgeattn.api.steps.export import Traced
from edgeattn.api.steps.inputs import Scorer, as_computed
from edgeattn.calibration.agreement import Agreement
from edgeattn.calibration.pictures import Pictures
from edgeattn.core.detections import Detections
from edgeattn.core.progress import report
from edgeattn.deployment.differences import Picture, detect_faintly, most_different
from edgeattn.deployment.figures import Check, Figures, Labels
from edgeattn.deployment.measure import Variant, time_frames
from edgeattn.deployment.verdict import decide
from edgeattn.evaluation.evaluate import Scored
from edgeattn.evaluation.intervals import Resampled, rankings
from edgeattn.evaluation.labels import Sample
from edgeattn.graph.network import Network
from edgeattn.graph.photos import BUNDLED
from edgeattn.media.sources.images import list_images

_SHOWN, _SEARCHED = 4, 24


@dataclass(frozen=True)
class Written:
    """One precision's files. Its engine is run if its GPU is here, and otherwise its ONNX file, on the CPU."""

    network: Network
    onnx: Path
    engine: Path | None
    gpu: str | None

    @property
    def to_run(self) -> tuple[Path, str]:
        return (self.engine, self.gpu) if self.engine and self.gpu else (self.onnx, "cpu")

    @property
    def on_engine(self) -> bool:
        return self.to_run[0] == self.engine

    def scored(self, scorer: Scorer) -> Scored:
        return scorer.of_file(*self.to_run) if self.on_engine else scorer.of_network(self.network)

    def detect(self, frames: Iterable[np.ndarray]) -> list[Detections]:
        path, device = self.to_run
        with nullcontext(path) if self.on_engine else as_computed(self.network) as path:
            return detect_faintly(path, device, frames)

    def timed(self, frames: Sequence[np.ndarray], agreement: Agreement | None) -> Variant:
        names, size = (self.onnx.name, self.engine.name if self.engine else None), self.to_run[0].stat().st_size
        times = time_frames(*self.to_run, frames)
        return Variant(self.network.info.precision, *names, self.on_engine, size, *times, agreement)


def measure(
    files: Sequence[Written],
    agreements: Mapping[Precision, Agreement],
    traced: Traced,
    pictures: Pictures | None,
    scorer: Scorer | None,
    data_name: str,
    max_drop: float | None,
) -> tuple[Figures, list[np.ndarray]]:
    """FP32 comes first in `files`. Also gives the frames of the pictures that were chosen."""
    info, data = traced.network.info, None
    scored = {each.network.info.precision: each.scored(scorer) for each in files} if scorer else {}
    report("Choosing pictures for the report, and timing each precision.")
    if scored:
        dataset = scored["fp32"].dataset
        data = Labels(data_name, dataset.split, len(dataset.samples), int(dataset.box_counts().sum()))
        # Scoring kept only boxes, which for a detector are all there is to compare.
        samples = _likeliest(scored, _SHOWN if info.head.task == "detect" else _SEARCHED)
        candidates = Pictures(tuple((sample.path, 0) for sample in samples))
        candidates = replace(candidates, levels=samples[0].levels or candidates.levels)
        shown, frames = _choose(files, candidates, samples)
    else:
        candidates = (pictures or Pictures.of(list_images(BUNDLED))).some(_SEARCHED if files[1:] else _SHOWN)
        shown, frames = _choose(files, candidates)
    variants = [each.timed(frames, agreements.get(each.network.info.precision)) for each in files]
    if scored:
        variants = _with_scores(variants, list(scored.values()))
    against = "onnx" if traced.from_onnx else info.provenance["compared_with"]
    check = Check(against, len(traced.canvases), traced.box_error, traced.score_error)
    verdict, now = decide(info, variants, traced.train_ap, max_drop), datetime.now(timezone.utc)
    searched = data.images if data else len(candidates)
    return Figures(now, verdict, info, check, traced.train_ap, data, variants, searched, shown), frames


def _with_scores(variants: Sequence[Variant], scored: Sequence[Scored]) -> list[Variant]:
    done = [replace(variant, scores=each.scores) for variant, each in zip(variants, scored, strict=True)]
    if done[1:]:
        exact, *others = (Resampled(list(rankings(each.dataset, each.found, each.likeness))) for each in scored)
        for at, other in enumerate(others, 1):
            change, class_changes = other.change_from(exact)
            done[at] = replace(done[at], change=change, class_changes=class_changes)
    return done


def _likeliest(scored: Mapping[Precision, Scored], count: int) -> list[Sample]:
    """The samples whose boxes differ most."""
    samples = scored["fp32"].dataset.samples
    every = [Picture.of("", {name: each.found[at] for name, each in scored.items()}) for at in range(len(samples))]
    return [samples[at] for at in most_different(every, count)]


def _choose(
    files: Sequence[Written], candidates: Pictures, samples: Sequence[Sample] = ()
) -> tuple[list[Picture], list[np.ndarray]]:
    found = {each.network.info.precision: each.detect(candidates) for each in files}
    every = [
        Picture.of(
            source.name + f", frame {index}" * (index > 0),
            {precision: own[at] for precision, own in found.items()},
            samples[at] if samples else None,
        )
        for at, (source, index) in enumerate(candidates.items)
    ]
    best = most_different(every, _SHOWN)
    frames = [bgr for at in best for bgr in replace(candidates, items=candidates.items[at : at + 1])]
    return [every[at] for at in best], frames
