"""Writing files whole or not at all, and never over an input."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.reading import read_bytes
from edgeattn.core.system.locks import holder, locked_file

_PARTIAL = re.compile(r"(\.[0-9a-f]{12}\.partial)(\.[^.]*)?")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise EdgeAttnError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose a place you can write to."
        ) from error


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Yield a new hidden file, which is removed afterwards unless it was renamed. Its lock shows that it is in use."""
    partial = folder / f".{os.urandom(6).hex()}.partial"
    with locked_file(partial):
        yield partial


@contextmanager
def partial_path(folder: Path, suffix: str) -> Iterator[Path]:
    """As `partial_file`, but a name that is still free, for another library to make a file or a folder of."""
    with partial_file(folder) as lock:
        partial = lock.with_name(lock.name + (suffix or ".tmp"))
        try:
            yield partial
        finally:
            _remove(partial)


def tidy(folder: Path) -> None:
    """Make `folder` if need be, and remove the partial files that killed processes left in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):  # noqa: PTH208 (may be very many)
            with suppress(OSError), holder(folder / match[1]) as held:
                if held is False:
                    _remove(folder / match[0])


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling with the same suffix, which replaces `path` if the block succeeds."""
    with writing(path):
        tidy(path.parent)
        with partial_path(path.parent, path.suffix) as partial:
            yield partial
            partial.replace(path)


def write_atomic(path: Path, content: bytes | str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output(path: Path, *inputs: Path | str | None, suffixes: tuple[str, ...] = ()) -> None:
    """Refuse, before any slow work, an output file that is a folder, one of the inputs, or unwritable."""
    if path.is_dir():
        raise EdgeAttnError(f"{path} is a folder. Give the name of the file to write.")
    for source in filter(None, inputs):
        if path.exists() and Path(source).exists() and path.samefile(source):
            raise EdgeAttnError(f"{path} is also an input and would be overwritten. Choose another output name.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise EdgeAttnError(
            f"{path} would not be recognised by its name. Give an output name that ends in {suffixes[0]}."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise EdgeAttnError(f"Cannot write {path}: {folder} is not a writable folder. Choose another place.")


def cache_dir(kind: str) -> Path:
    """Where results that can be made again are kept: `$EDGEATTN_CACHE`, or the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgeattn"
    return Path(os.environ.get("EDGEATTN_CACHE") or default) / kind


def digest(path: Path) -> str:
    """SHA-256 of a file, in hex."""
    return hashlib.sha256(read_bytes(path)).hexdigest()
