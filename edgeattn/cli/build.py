"""`edgeattn build`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from edgeattn import build_engine
from edgeattn.cli import options
from edgeattn.cli.calibrate import print_calibration
from edgeattn.cli.console import console


def command(
    onnx: Annotated[Path, typer.Option(help="An ONNX file, from edgeattn or Ultralytics.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None, typer.Option(help="Default: int8 for a quantized file, else fp16.")
    ] = None,
    frame_size: Annotated[
        str | None, typer.Option(help="HxW of the frames, such as 1080x1920, for the smallest input that holds them.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Images an inference. Default: the file's own.")] = None,
    images: options.Images = None,
    target: options.TargetName = None,
    device: options.Device = "auto",
    dla: options.Dla = None,
    quick: options.Quick = False,
    data: options.Labels = None,
    max_drop: options.MaxDrop = None,
    range: options.Range = None,
) -> None:
    """Build a TensorRT engine, and check it against the ONNX model before keeping it."""
    print_calibration(build_engine(**locals()).calibration)
    console.print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
