"""`edgeattn inspect`: show what is in a checkpoint, a config, an ONNX file or an engine."""

from pathlib import Path
from typing import Annotated

import typer

from edgeattn import EdgeAttnError
from edgeattn.api.inspect import Layer, Summary, inspect
from edgeattn.cli import options
from edgeattn.cli.console import console, print_table


def command(
    file: Annotated[
        str | None, typer.Argument(help="A checkpoint, a Hugging Face repository, a config, an ONNX file or an engine.")
    ] = None,
    named: Annotated[str | None, typer.Option("--weights", "--onnx", "--engine", help="The same as FILE.")] = None,
    model: options.Config = None,
    scale: options.Scale = None,
    names: options.Names = None,
    layers: options.Layers = None,
    heads: options.Heads = None,
    fork: options.Fork = None,
    python: options.Python = None,
    no_fork: options.NoFork = False,
    imgsz: options.Size = None,
    image: Annotated[Path | None, typer.Option(help="Draw each attention block's map over this picture.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Where the maps go. Default: IMAGE-attention.jpg, here.")
    ] = None,
    range: options.Range = None,
) -> None:
    """List a model's layers, attention blocks, parameters, FLOPs and metadata, or draw where it attends."""
    keywords = {name: value for name, value in locals().items() if name not in ("file", "named")}
    if (file and named) or not (file or named or model):
        raise EdgeAttnError("Name one model, as in: edgeattn inspect best.pt")
    _print(file or named or model or "", inspect(file or named, **keywords))


def _kind(layer: Layer) -> str:
    plain = layer.kind if layer.kind != layer.attention else ""
    return " ".join(filter(None, (plain, layer.attention and f"*{layer.attention}")))


def _print(title: str, summary: Summary) -> None:
    layers = summary.layers
    words = {
        "Layer": [layer.name for layer in layers],
        "Kind (* attention)": [_kind(layer) for layer in layers],
        "Reads": [layer.reads for layer in layers],
        "Precision": [layer.precision for layer in layers],
    }
    figures = {
        "Output": [layer.output for layer in layers],
        "Parameters": [f"{layer.parameters:,}" if layer.parameters else "" for layer in layers],
        "MFLOPs": [f"{layer.flops / 1e6:,.1f}" if layer.flops else "" for layer in layers],
    }
    columns = {header: cells for header, cells in (words | figures).items() if any(cells)}
    if columns:
        print_table(title, list(columns), zip(*columns.values(), strict=True), len(columns.keys() & words.keys()))
        console.print()
    for name, fact in summary.facts.items():
        if fact:
            console.print(f"{name:<12} {fact}")
    for note in summary.notes:
        console.print(note)
