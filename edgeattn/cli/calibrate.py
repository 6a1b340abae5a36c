"""`edgeattn calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from edgeattn import calibrate
from edgeattn.api.calls import Method
from edgeattn.api.results import Calibration
from edgeattn.cli import options
from edgeattn.cli.console import console, print_table
from edgeattn.core.wording import counted

_LAYERS_SHOWN = 12


def command(
    onnx: Annotated[Path, typer.Option(help="An FP32 ONNX file, from edgeattn or Ultralytics.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The INT8 ONNX file to write.")],
    images: options.Images = None,
    method: Annotated[
        Method,
        typer.Option(help="How ranges are chosen. gradient is squared error weighted by its effect on detections."),
    ] = "gradient",
    data: options.Labels = None,
    max_drop: options.MaxDrop = None,
    all_layers: Annotated[bool, typer.Option("--all-layers", help="Print the whole ranking.")] = False,
    range: options.Range = None,
) -> None:
    """Quantize an ONNX file to INT8 from unlabelled images. Needs neither a GPU nor PyTorch."""
    keywords = {name: value for name, value in locals().items() if name != "all_layers"}
    print_calibration(calibrate(**keywords), all_layers)
    console.print(f"Wrote {output}")


def print_calibration(result: Calibration | None, all_layers: bool = False) -> None:
    if result is None:
        return
    shown, found = result.layers if all_layers else result.layers[:_LAYERS_SHOWN], result.agreement
    print_table(
        f"Layers most sensitive to INT8 ({len(shown)} of {len(result.layers)})",
        ("layer", "runs in", "error", "output values"),
        [
            (
                layer.name,
                layer.runs_in,
                "" if layer.harm is None else f"{layer.harm:.1%}",
                f"{layer.outputs:.2%}",
            )
            for layer in shown
        ],
        labels=2,
    )
    console.print(
        f"Calibrated on {counted(result.images, 'image')}{' (ranges from the cache)' * result.from_cache}; "
        f"{result.int8_share:.1%} of multiply-adds are INT8.\n{result.traffic}\n"
        f"On {counted(found.images, 'other image')} it keeps {found.kept:.1%} of FP32's {found.detections} "
        f"detections and adds {found.added}, with mean IoU {found.iou:.3f} and mean score change "
        f"{found.score_change:.3f}."
        + (f" Its {found.aspect}s have a mean likeness of {found.likeness:.3f} to FP32's." if found.aspect else "")
    )
    if result.ap is not None and result.fp32_ap is not None:
        before, after = 100 * result.fp32_ap, 100 * result.ap
        console.print(f"AP: {before:.2f} in FP32, {after:.2f} in INT8 ({after - before:+.2f}).")
