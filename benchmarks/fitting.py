"""What the fitted input does to AP on 16:9 frames.

    python -m benchmarks.fitting MODEL.onnx [MODEL.onnx ...]

Each labelled photo gives six frames: its top, middle and bottom cut to 16:9, as they are and mirrored. Objects that a
cut leaves less than half of need not be found. The interval comes from resampling the photos, not their frames.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.common import given, machine, make_parser, run_script, save, table
from edgeattn import Detector
from edgeattn.core.description.model_info import read_info
from edgeattn.evaluation.classes import match_classes
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.intervals import Resampled, rankings
from edgeattn.evaluation.labels import Dataset, Sample
from edgeattn.evaluation.scores import CONFIDENCE, score

VIEWS = list(product((0, 0.5, 1), (False, True)))


def frames_of(sample: Sample) -> Iterator[tuple[np.ndarray, Sample]]:
    photo = sample.read()
    width = min(photo.shape[1], photo.shape[0] * 16 // 9) // 16 * 16
    height = width * 9 // 16
    for place, mirrored in VIEWS:
        top, left = round(place * (photo.shape[0] - height)), round(place * (photo.shape[1] - width))
        frame = photo[top : top + height, left : left + width]
        xyxy = (sample.xyxy - [left, top] * 2).clip(0, [width, height] * 2)
        share = np.prod(xyxy[:, 2:] - xyxy[:, :2], axis=1) / np.prod(sample.xyxy[:, 2:] - sample.xyxy[:, :2], axis=1)
        if mirrored:
            frame, xyxy = frame[:, ::-1], np.abs([width, 0] * 2 - xyxy[:, [2, 1, 0, 3]])
        yield np.ascontiguousarray(frame), replace(sample, xyxy=xyxy, difficult=sample.difficult | (share < 0.5))


def measured(model: Path, dataset: Dataset, frame_size: tuple[int, int]) -> tuple[float, Resampled]:
    samples = []

    def frames() -> Iterator[np.ndarray]:
        for frame, sample in (view for photo in dataset.samples for view in frames_of(photo)):
            samples.append(sample)
            yield frame

    with Detector(model, conf=CONFIDENCE, device="onnxruntime", frame_size=frame_size) as detector:
        detector.wanted = detector.wanted._replace(every_class=True)
        found = [result.detections for result in detector.stream(frames())]
    cut = replace(dataset, samples=samples)
    by_photo = [
        each._replace(image=each.image // len(VIEWS), objects=each.objects.reshape(-1, len(VIEWS)).sum(axis=1))
        for each in rankings(cut, found)
    ]
    return score(cut, found).ap, Resampled(by_photo)


def main() -> int:
    parser = make_parser(__doc__, "fitting", "labels")
    parser.add_argument("models", nargs="+", type=Path, help="default exports, which can be resized")
    args, rows = parser.parse_args(), []
    for model in args.models:
        info = read_info(model)
        dataset = match_classes(load_dataset(given(args, "labels")), info.names)[0]
        (square, before), (fitted, after) = (measured(model, dataset, size) for size in (info.size_hw, (1080, 1920)))
        rows.append([model.name, f"{100 * square:.2f}", f"{100 * fitted:.2f}", after.change_from(before)[0]])
    print(save(f"{table(('Model', 'AP, as exported', 'AP, fitted', 'Change'), rows)}\n\n{machine()}", args.output))
    return 0


if __name__ == "__main__":
    run_script(main)
