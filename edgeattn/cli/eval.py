"""`edgeattn eval`: COCO AP of one or more models on labelled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from edgeattn.api.evaluate import Comparison, compare
from edgeattn.cli.console import console, print_table
from edgeattn.cli.options import Device, Range

ROWS = {"50-95": "ap", "50": "ap50", "75": "ap75", " small": "ap_small", " medium": "ap_medium", " large": "ap_large"}


def command(
    engine: Annotated[list[Path], typer.Option(help="An engine or ONNX file. Repeat it to compare models.")],
    data: Annotated[str, typer.Option(help="COCO JSON, a YOLO data.yaml, or a Pascal VOC or YOLO folder.")],
    split: Annotated[str | None, typer.Option(help="Such as test or val+test.", show_default="val, else test")] = None,
    names: Annotated[Path | None, typer.Option(help="The models' class names, where theirs do not match.")] = None,
    json: Annotated[Path | None, typer.Option("--json", help="Write the scores here.")] = None,
    device: Device = "auto",
    range: Range = None,
) -> None:
    """Measure COCO average precision, overall and by class."""
    found = compare(engine, data, split=split, names=names, json=json, device=device, range=range)
    titles = [path.name for path in engine]
    _print(titles if len(set(titles)) == len(titles) else list(map(str, engine)), found)


def _print(titles: Sequence[str], found: Comparison) -> None:
    scores, split, measure = found.scores, found.split, found.scores[0].measure
    by_class = [{entry.name: entry for entry in each.per_class} for each in scores]
    boxes = {name: entry.boxes for entries in by_class for name, entry in entries.items()}
    rows = [
        [name, count, *_points([entries[name].ap if name in entries else None for entries in by_class])]
        for name, count in boxes.items()
    ]
    print_table(f"{measure[0].upper()}{measure[1:]}50-95 by class", ["class", "boxes", *titles], rows)
    console.print()
    rows = _overall(measure, scores)
    if upright := [each.box for each in scores if each.box]:
        rows += _overall("box AP", upright)[:2]
    print_table(f"{scores[0].images} images ({split}), {sum(boxes.values())} boxes scored", ["", *titles], rows)
    console.print(f"Read {scores[0].read}.")
    if found.boxes_only:
        console.print("The models' tasks differ, so these are the scores of their boxes.")
    for title, each in zip(titles, scores, strict=True):
        console.print(f"{title} ran on {each.backend}.")
        if each.without_shape:
            console.print(f"Objects that have only a box, and count in {title}'s box AP alone: {each.without_shape}.")
        if each.unscored:
            console.print(f"{title} is scored on its own classes only. It has no {', '.join(each.unscored)}.")


def _overall(measure: str, scores: Sequence[object]) -> list[list[Any]]:
    return [[measure + label, *_points([getattr(each, field) for each in scores])] for label, field in ROWS.items()]


def _points(values: Sequence[float | None]) -> list[str]:
    """Each value x 100, and after the first its difference from the first."""
    cells = ["-" if value is None else f"{100 * value:.2f}" for value in values]
    for index, value in enumerate(values[1:], 1):
        if value is not None and values[0] is not None:
            cells[index] += f" ({100 * (value - values[0]):+.2f})"
    return cells
