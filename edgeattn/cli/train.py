"""`edgeattn train`: train or fine-tune a model."""

from pathlib import Path
from typing import Annotated

import typer

from edgeattn.api.train import DEFAULTS, train
from edgeattn.cli.console import stderr
from edgeattn.cli.options import Device, Range


def _option(text: str, default: object, *flags: str) -> object:
    """An option that is None unless given, so that --resume can tell what the user typed."""
    return typer.Option(*flags, help=text, show_default=str(default))


def command(
    data: Annotated[str | None, typer.Option(help="Labelled images, as for eval. PATH:SPLIT chooses splits.")] = None,
    model: Annotated[str | None, _option("A YAML file or a named config.", "the weights' own")] = None,
    weights: Annotated[str | None, _option("The checkpoint to start from.", "from scratch")] = None,
    output: Annotated[Path | None, _option("The run's folder.", "a new one in runs/", "-o", "--output")] = None,
    epochs: Annotated[int | None, _option("Passes over the training images.", DEFAULTS["epochs"])] = None,
    imgsz: Annotated[int | None, _option("The side of the square input.", DEFAULTS["imgsz"])] = None,
    batch: Annotated[int | None, _option("Images a step, in each process.", DEFAULTS["batch"])] = None,
    lr: Annotated[float | None, _option("The peak learning rate.", DEFAULTS["lr"])] = None,
    val: Annotated[str | None, _option("Labelled images that choose the best epoch.", "the val split")] = None,
    scale: Annotated[str | None, _option("n, s, m, b, l or x.", "the weights', or n")] = None,
    flip: Annotated[
        bool | None, _option("Mirror images. Turn off if left and right matter.", "flip", "--flip/--no-flip")
    ] = None,
    amp: Annotated[bool | None, _option("Compute in 16 bits where that is quicker.", "amp", "--amp/--no-amp")] = None,
    seed: Annotated[int | None, _option("Seeds the new weights and the augmentation.", DEFAULTS["seed"])] = None,
    layers: Annotated[list[Path] | None, typer.Option(help="A Python file with your own layer classes.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the interrupted run in -o.")] = False,
    device: Device = "auto",
    range: Range = None,
) -> None:
    """Train a model, or fine-tune one after inserting attention modules."""
    try:
        train(**locals())
    except KeyboardInterrupt as interrupt:
        stderr.print(str(interrupt) or "Interrupted.")
        raise typer.Exit(130) from None
