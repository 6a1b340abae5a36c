"""Naming each source's output, so that none replaces another or an input."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.own_files import free_name
from edgeattn.media.sources.live import Camera

Key = tuple[int, str]
"""A result's `part` and `source`."""


def relative_names(parts: list[Any]) -> dict[Key, str]:
    """Each file's path below the deepest folder that holds them all, and a plain name for each camera."""
    names, files = {}, {}
    for number, part in enumerate(parts):
        if isinstance(part, Camera):
            names[number, part.name] = re.sub(r"[^A-Za-z0-9]+", "-", part.name)[:80].strip("-") + ".jpg" * part.is_still
        else:
            files.update({(number, str(path)): os.path.abspath(path) for path in part})  # noqa: PTH100 (keeps links)
    shared = os.path.commonprefix(list(files.values())).rfind(os.sep) + 1  # noqa: RUF071 (cut at a separator)
    below = {key: path[shared:] if shared else path.replace(":", "", 1) for key, path in files.items()}
    return {key: path.replace(os.sep, "/") for key, path in below.items()} | names


def unique_names(names: dict[Key, str], suffix_for: Callable[[str], str | None]) -> dict[Key, str]:
    """Give each name the suffix that its own maps to, if any. Of `a.jpg` and `a.png`, the second is `a.png.txt`."""
    taken, unique = set(), {}
    for key, name in names.items():
        stem, old = os.path.splitext(name)  # noqa: PTH122 (pathlib is slow over many thousand files)
        new = suffix_for(old.lower()) or old
        choice, count = stem + new, 1
        while choice.casefold() in taken:  # Memory cards and most desktops ignore case.
            choice, count = (name + new if count == 1 and new != old else f"{stem}-{count + 1}{new}"), count + 1
        taken.add(choice.casefold())
        unique[key] = choice
    return unique


def page_name(name: str, index: int) -> str:
    """`a#1.tif` for the second page of `a.tif`."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}#{index}.{suffix}" if index else name


def dated(path: Path, suffix: str) -> Path:
    """A new name for a live source's results, since what a camera saw cannot be recorded again."""
    return free_name(path, time.strftime("%Y%m%d-%H%M%S"), suffix)


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = _identities(outputs)
    for identity in existing.keys() & _identities(inputs).keys() if existing else ():
        raise EdgeAttnError(f"{existing[identity]} is also an input and would be overwritten. Choose another output.")


def _identities(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
    found = {}
    for path in paths:
        with suppress(OSError, ValueError):
            status = path.stat()
            found[status.st_dev, status.st_ino] = path
    return found
