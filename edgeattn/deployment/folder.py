"""The output folder, which changes only once every step has passed, and only where `deploy` wrote before."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from edgeattn.core.files import check_output, partial_path, writing
from edgeattn.core.own_files import OwnFolder, free_name

MANIFEST = "deploy.json"
FORMAT = 2
"""Format 1 has only `files`, which is all that is ever read back."""
_NAMES = (
    "model.onnx",
    "model.fp16.onnx",
    "model.fp32.onnx",
    "model.engine",
    "model.fp16.engine",
    "report.html",
    "triton",
    MANIFEST,
)


def _listed(folder: Path) -> set[str]:
    try:
        return {*json.loads((folder / MANIFEST).read_bytes())["files"], MANIFEST}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _files(folder: Path) -> list[str]:
    found = [file for name in _NAMES for file in (folder / name, *(folder / name).rglob("*")) if file.is_file()]
    return sorted(file.relative_to(folder).as_posix() for file in found)


def write_manifest(stage: Path, figures: Mapping[str, Any]) -> None:
    """Once every other file is there."""
    manifest = {"format": FORMAT, "files": _files(stage), **figures}
    (stage / MANIFEST).write_text(json.dumps(manifest, indent=1, allow_nan=False) + "\n")


@contextmanager
def staged(folder: Path, *inputs: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files take the place of the last deployment's in `folder`.

    Files that the manifest lists and the ledger does not, as in a folder from release 0.1, may have been edited. They
    are moved to a subfolder.
    """
    for name in _NAMES:
        if name != "triton":
            check_output(folder / name, *inputs)
    with closing(OwnFolder(folder, _NAMES)) as own, writing(folder), partial_path(folder, ".deploy") as stage:
        present = set(_files(folder))
        recorded = present & own.known.keys()
        unproven = (present & _listed(folder)) - recorded
        own.check(sorted(recorded | (present.intersection(_NAMES) - unproven)))
        stage.mkdir()
        yield stage
        fresh = _files(stage)
        own.check(sorted(recorded.union(fresh) - unproven))
        earlier = free_name(folder / "deploy", "earlier")
        for name in sorted(unproven, key=MANIFEST.__eq__):  # The manifest last, so that a killed run can be repeated.
            own.set_aside(name, stage / name, earlier / name)
            if name in fresh:
                own.take(name, stage / name)
        for name in recorded.difference(fresh):
            own.remove(name)
        for name in sorted(set(fresh) - unproven):
            own.take(name, stage / name)
