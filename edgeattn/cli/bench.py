"""`edgeattn bench`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from edgeattn.api.bench import SOURCE_FRAMES, bench
from edgeattn.cli.console import console, print_table
from edgeattn.cli.latency_table import print_latency
from edgeattn.cli.options import Device, Range, RunPrecision

SLOWEST_LAYERS = 15


def command(
    engine: Annotated[Path, typer.Option(help="The engine or ONNX file.")],
    source: Annotated[
        str | None, typer.Option(help=f"Images or a video; the first {SOURCE_FRAMES} frames are used in turn.")
    ] = None,
    frame_size: Annotated[str, typer.Option(help="HxW of the noise frames used without --source.")] = "1080x1920",
    seconds: Annotated[float, typer.Option(help="How long each measurement runs.")] = 3.0,
    warmup: Annotated[float, typer.Option(help="Seconds of calls that are not counted.")] = 1.0,
    fps: Annotated[float | None, typer.Option(help="Also measure with frames arriving at a camera's pace.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Also time each layer and attention block.")] = False,
    json: Annotated[Path | None, typer.Option("--json", help="Write every figure to this file.")] = None,
    device: Device = "auto",
    precision: RunPrecision = None,
    range: Range = None,
) -> None:
    """Measure latency, throughput, memory and power."""
    _print(bench(**locals()))


def _print(result: dict[str, Any]) -> None:
    model, paced, memory = result["model"], result["paced"], result["memory"]
    console.print("{file}: {precision}, {size_hw[0]}x{size_hw[1]}, batch {batch}".format(**model), style="bold")
    console.print(f"Back end: {result['backend']}")
    console.print(
        "Machine: " + ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in result["machine"].items())
    )
    console.print(f"Loaded in {result['load_ms']:.0f} ms; the first call took {result['first_call_ms']:.1f} ms.\n")
    title = "One {}x{} frame at a time (ms)".format(*result["frame_hw"])
    print_latency({**result["sequential"]["latency_ms"], **result["gpu_ms"]}, title)
    phases = {"one at a time": result["sequential"]}
    if paced:
        console.print()
        print_latency(paced["latency_ms"], f"At {paced['asked_fps']:g} frames/s, {paced['missed']} missed (ms)")
        phases["camera pace"] = paced
    phases[f"{result['throughput']['threads']} at once"] = result["throughput"]
    console.print()
    headers = ("calls", "frames/s", "W", "mJ/frame") if result["power_source"] else ("calls", "frames/s")
    rows = []
    for name, phase in phases.items():
        power = (f"{phase['watts']:.1f}", f"{1000 * phase['joules_per_frame']:.1f}") if phase["watts"] else ("-", "-")
        rows.append((name, f"{phase['fps']:.1f}", *power)[: len(headers)])
    print_table("Throughput", headers, rows)
    console.print(f"\nPower: {result['power_source'] or 'no sensor can be read (on a Jetson, try as root)'}")
    used = {"at peak in this process": memory["host_peak_bytes"], "on the GPU": memory["gpu_bytes"]}
    console.print(
        "Memory: " + ", ".join(f"{size >> 20} MiB {where}" for where, size in used.items() if size is not None)
    )
    if result["layers"]:
        _print_layers(result["layers"])


def _print_layers(layers: list[dict[str, Any]]) -> None:
    total = sum(layer["ms"] for layer in layers)

    def figures(ms: float) -> tuple[str, str]:
        return f"{ms:.3f}", f"{ms / (total or 1):.1%}"

    blocks = defaultdict(list)
    for layer in layers:
        blocks[" + ".join(layer["attention"])].append(layer["ms"])
    blocks["all other layers"] = blocks.pop("", [])
    if len(blocks) > 1:
        console.print()
        rows = [(name, len(times), *figures(sum(times))) for name, times in blocks.items()]
        print_table("Attention blocks", ("block", "layers", "ms", "share"), rows)
    console.print()
    slowest = sorted(layers, key=lambda layer: -layer["ms"])[:SLOWEST_LAYERS]
    named = [(layer["name"][:90], " + ".join(layer["attention"]), *figures(layer["ms"])) for layer in slowest]
    print_table(f"Slowest of {len(layers)} layers", ("layer", "attention", "ms", "share"), named, labels=2)
