"""`edgeattn demo`."""

from pathlib import Path
from typing import Annotated

import typer

from edgeattn import deploy
from edgeattn.cli import detect, options
from edgeattn.cli.console import console
from edgeattn.cli.deploy import print_deployment

ASSETS = Path(__file__).parents[1] / "assets" / "demo"


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("out/demo"),
    device: options.Device = "auto",
) -> None:
    """Take a bundled blood-cell detector through export, INT8, engine and detection. Needs no download."""
    done = deploy(ASSETS / "bccd.safetensors", output, precision="int8", images=ASSETS / "calibration", device=device)
    print_deployment(done)
    model = done.build.path if done.build else done.onnx
    console.print(f"\nDetecting with {model}")
    detect.command(model, [str(ASSETS / "images")], save=output / "pictures", device=device)
