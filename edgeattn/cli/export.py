"""`edgeattn export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from edgeattn import export_onnx
from edgeattn.cli import options
from edgeattn.cli.console import console


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    weights: options.Weights = None,
    model: options.Config = None,
    imgsz: options.Size = None,
    batch: options.Batch = 1,
    precision: Annotated[
        Literal["fp32", "fp16"], typer.Option(help="An FP32 file can still be built as FP16 or calibrated to INT8.")
    ] = "fp32",
    images: options.Images = None,
    names: options.Names = None,
    input: options.InputKind = "uint8",
    scale: options.Scale = None,
    layers: options.Layers = None,
    heads: options.Heads = None,
    fork: options.Fork = None,
    python: options.Python = None,
    no_fork: options.NoFork = False,
    max_det: options.MaxDet = 300,
    data: options.Labels = None,
    range: options.Range = None,
) -> None:
    """Convert a checkpoint to simplified ONNX, checked against PyTorch."""
    export_onnx(**locals())
    console.print(f"Wrote {output} ({precision.upper()}, {output.stat().st_size / 1e6:.1f} MB)")
