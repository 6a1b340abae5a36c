"""Finding the files of a data set as Windows and macOS would: whatever their letter case or Unicode normal form."""

import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError

SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


def folded(name: object) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", str(name)).casefold())


def only(spellings: list[Path]) -> Path | None:
    """The one of `spellings`, none of which is the exact name that was looked for."""
    if len(spellings) > 1:
        raise EdgeAttnError(f"Cannot choose between {spellings[0]} and {spellings[1]}. Rename or remove one of them.")
    return spellings[0] if spellings else None


class Finder:
    """Finds many paths while listing each folder once."""

    def __init__(self) -> None:
        self._listed: dict[Path, dict[str, list[Path]]] = {}

    def find(self, path: Path) -> Path | None:
        """`path` if it exists, else as it is spelled on the disk, else None."""
        if os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
            return path
        found = Path(path.anchor)
        for name in path.parts[bool(path.anchor) :]:
            spellings = [found / name] if name == ".." else self._listing(found).get(folded(name), [])
            if (step := found / name if found / name in spellings else only(spellings)) is None:
                return None
            found = step
        return found

    def first(self, paths: Iterable[Path]) -> Path | None:
        return next(filter(None, map(self.find, paths)), None)

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listed:
            listing = self._listed.setdefault(folder, {})
            with suppress(OSError):
                for path in sorted(folder.iterdir()):
                    listing.setdefault(folded(path.name), []).append(path)
        return self._listed[folder]


def find_folder(path: Path) -> Path | None:
    found = Finder().find(path.absolute())
    return found if found and found.is_dir() else None


def split_folders(folder: Path) -> dict[str, Path]:
    return {key: found for key in SPLIT_KEYS if (found := find_folder(folder / key))}


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Those directly in `folder`, sorted, without the hidden companions (`._x.xml`) that macOS leaves in archives."""
    paths = found.glob("*") if (found := find_folder(folder)) else ()
    return sorted(path for path in paths if path.suffix.lower() in suffixes and not path.name.startswith("."))
