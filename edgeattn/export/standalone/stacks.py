"""Reading a layer's name and source line from a call stack that `layers.marked` has marked."""

from __future__ import annotations

import re

_FRAME = re.compile(r"^(.+?)\((\d+)\): ", re.MULTILINE)
_MARK = re.compile(r"<layer (.*) \((.*)\)>")
_LIBRARY = re.compile(r"^<|[/\\](\w+-packages.(torch|torchvision|einops|numpy)|export.standalone)[/\\]")


def frames_of(stack: str) -> list[tuple[str, int]]:
    """The files and lines in one of the tracer's stacks, outermost first."""
    return [(file, int(line)) for file, line in reversed(_FRAME.findall(stack))]


def layers_in(frames: list[tuple[str, int]]) -> list[tuple[str, str]]:
    """Paths and classes, outermost first. A layer that many share, such as an activation, has no path of its own."""
    layers: list[tuple[str, str]] = []
    for match in filter(None, (_MARK.fullmatch(file) for file, _ in frames)):
        parent = f"{layers[-1][0]}." if layers else ""
        path = match[1] if match[1].startswith(parent) else parent + match[1].rpartition(".")[2]
        layers.append((path, match[2]))
    return layers


def place(frames: list[tuple[str, int]]) -> str:
    """The innermost line that a layer's author wrote, after the name of that layer."""
    written = [at for at, (file, _) in enumerate(frames) if not _LIBRARY.search(file)]
    layers = layers_in(frames[: written[-1]] if written else frames) or layers_in(frames)
    name = "Layer {} ({})".format(*layers[-1]) if layers else "The model"
    return "{}, at {}:{},".format(name, *frames[written[-1]]) if written else name
