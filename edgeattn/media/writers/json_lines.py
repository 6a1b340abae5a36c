"""A line of JSON for each frame."""

import hashlib
import json
import os
import re
import time
from codecs import BOM_UTF8
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TextIO

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import writing
from edgeattn.core.own_files import OwnFile, free_name
from edgeattn.media.records import Result

_FLUSH_SECONDS = 0.1
ROTATE_BYTES = 64 << 20
_MODEL_DIGITS = 12


def check_log(path: Path) -> None:
    """Refuse to add lines to a file of another kind."""
    if not path.is_file():
        return
    with writing(path), path.open("rb") as file:
        start = file.read(64).removeprefix(BOM_UTF8).lstrip()
    if start and not re.match(rb'{\s*"source"\s*:', start):
        raise EdgeAttnError(
            f"{path} is not a log of detections, and would be spoilt by more lines. Choose another output."
        )


class JsonLines:
    """The file holds whole lines only, even when the disk fills. An old file stays until there is a result.

    Lines go to `pipe` if there is one, and otherwise to `path`, which without `output` is a device or a named pipe.
    A file is added to, and not replaced, with `append` or for a live source. No later run replaces a live source's.
    Its lines name the model by the start of `sha256`, and when its file grows large that gets a dated name.
    """

    def __init__(
        self,
        path: Path,
        append: bool = False,
        pipe: TextIO | None = None,
        output: OwnFile | None = None,
        sha256: str | None = None,
    ) -> None:
        self._model = f', "model": "{sha256[:_MODEL_DIGITS]}"' if sha256 else ""
        self._path, self._append, self._pipe, self._output = path, append, pipe, output
        self._sha = hashlib.sha256()
        self._replaceable = output is not None
        self._lines: list[str] = []
        self._flushed = 0.0
        self._file: FileIO | None = None

    def write(self, result: Result) -> None:
        detections = result.detections.to_json()
        now, live = time.time(), ""
        if result.age is not None:
            self._append, self._replaceable = True, False
            live = (
                f', "time": {now - result.age:.3f}, "age": {result.age:.4f}, "dropped": {result.dropped}{self._model}'
            )
            self._rotate()
        source = json.dumps(result.source)
        self._lines.append(f'{{"source": {source}, "frame": {result.index}{live}, "detections": {detections}}}\n')
        if live or abs(now - self._flushed) > _FLUSH_SECONDS:
            self._flushed = now
            self._flush()

    def _rotate(self) -> None:
        """Close a file that is large, or that someone has moved or deleted, so that the next line begins another."""
        if not (self._file and self._output):
            return
        path = self._output.path
        with suppress(OSError):  # A file that is mounted by itself cannot be renamed, and just grows.
            status = os.fstat(self._file.fileno())
            if path.exists() and os.path.samestat(status, path.stat()):
                if status.st_size < ROTATE_BYTES:
                    return
                path.rename(free_name(path, time.strftime("%Y%m%d-%H%M%S")))
            self._file.close()
            self._file = None

    def _flush(self) -> None:
        text, self._lines = "".join(self._lines), []
        if self._pipe:
            with writing(self._path):
                try:
                    self._pipe.write(text)
                    self._pipe.flush()
                except BrokenPipeError:
                    raise EdgeAttnError("Standard output was closed before the last frame.") from None
            return
        content, written = text.encode(), 0
        with writing(self._path):
            self._file = self._file or self._open()
            after = self._note(content)
            try:
                while written < len(content):
                    written += self._file.write(content[written:])
            except OSError:
                whole = content.rfind(b"\n", 0, written) + 1
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - written + whole)
                    self._note(content[:whole])
                raise
            self._sha = after

    def _note(self, addition: bytes) -> "hashlib._Hash":
        """Tell the ledger what the file is about to be, so that it is known as ours whenever the run is killed."""
        after = self._sha.copy()
        if self._output and self._replaceable:
            after.update(addition)
            self._output.owner.note(self._output.name, self._sha.hexdigest(), after.hexdigest())
        return after

    def _open(self) -> FileIO:
        if not self._output:
            return FileIO(self._path, "a")
        owner, name = self._output.owner, self._output.name
        owner.prepare(owner.folder)
        if not self._append:
            owner.check([name])
            return FileIO(self._path, "w")
        self._replaceable &= not self._path.exists() or owner.is_ours(name)
        file = FileIO(self._path, "a+")
        if file.tell():
            file.seek(0 if self._replaceable else -1, os.SEEK_SET if self._replaceable else os.SEEK_END)
            while block := file.read(1 << 18):
                self._sha.update(last := block)
            if not last.endswith(b"\n"):  # As a power cut or an editor leaves it.
                file.write(b"\n")
        return file

    def close(self) -> None:
        try:
            if self._lines:
                self._flush()
        finally:
            if self._file:
                self._file.close()
