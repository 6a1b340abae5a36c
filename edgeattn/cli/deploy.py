"""`edgeattn deploy`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from edgeattn import deploy
from edgeattn.api.results import Deployment
from edgeattn.cli import options
from edgeattn.cli.calibrate import print_calibration
from edgeattn.cli.console import console, print_table
from edgeattn.core.wording import counted


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write, ready to copy to a device.")],
    weights: options.Weights = None,
    precision: Annotated[Literal["fp32", "fp16", "int8"], typer.Option(help="int8 needs --images or --data.")] = "fp16",
    images: options.Images = None,
    data: options.Labels = None,
    max_drop: options.MaxDrop = None,
    model: options.Config = None,
    imgsz: options.Size = None,
    batch: options.Batch = 1,
    names: options.Names = None,
    input: options.InputKind = "uint8",
    scale: options.Scale = None,
    layers: options.Layers = None,
    heads: options.Heads = None,
    fork: options.Fork = None,
    python: options.Python = None,
    no_fork: options.NoFork = False,
    max_det: options.MaxDet = 300,
    target: options.TargetName = None,
    device: options.Device = "auto",
    dla: options.Dla = None,
    quick: options.Quick = False,
    triton: Annotated[
        bool, typer.Option("--triton", help="Also write a Triton model repository and a client.")
    ] = False,
    range: options.Range = None,
) -> None:
    """Export, calibrate, build, check and time a checkpoint, and write a report."""
    print_deployment(deploy(**locals()))


def print_deployment(done: Deployment) -> None:
    print_calibration(done.calibration)
    rows = [
        (
            variant.file,
            variant.backend,
            "" if variant.ap is None else f"{100 * variant.ap:.2f}",
            f"{variant.agreement.kept:.1%}" if variant.agreement and not variant.agreement.faint else "",
            *(f"{variant.percentile(rank):.2f}" for rank in (50, 90, 99)),
        )
        for variant in done.variants
    ]
    print_table("Whole frame, in ms", ("file", "back end", "AP", "kept", "p50", "p90", "p99"), rows, labels=2)
    print_verdict(done)


def print_verdict(done: Deployment) -> None:
    report, verdict = done.report, done.verdict
    console.print(f"The export was checked against {report.check.reference}.")
    if data := report.data:
        recorded = "" if report.train_ap is None else f" Training recorded {100 * report.train_ap:.2f}."
        console.print(f"AP is on {counted(data.images, 'image')} of {data.name}, split {data.split}.{recorded}")
    console.print(f"\n{verdict.headline}.", style="bold")
    for line in (*verdict.reasons, *(f"Not shown yet: {doubt}" for doubt in verdict.doubts)):
        console.print(f"- {line}")
    console.print(f"\nWrote {done.path}{'' if done.build else ', without an engine'}. See report.html in it.")
    if chosen := next((each for each in done.variants if each.precision == verdict.precision), None):
        where = "On that GPU" if chosen.engine and not chosen.on_engine else "Here"
        here = shlex.quote(str(done.path / (chosen.engine or chosen.onnx))) + verdict.options * (not chosen.engine)
        console.print(
            f"{where}: edgeattn detect --engine {here} --source photos/\n"
            f"On a Jetson or another GPU, copy the folder and run this in it, which builds the engine on first use: "
            f"edgeattn detect --engine {chosen.onnx}{verdict.options} --source photos/"
        )
