"""The hashes of the files that we wrote, kept beside them so that they survive a move or a copy.

The ledger has a JSON line for each file: its name, and the hashes that it may have. A run adds to a journal of its own,
whose first line lists the names that it has reserved. The journal joins the ledger when the run ends, or, if the run
is killed, when the next one starts. A line that is lost or damaged only makes a file count as someone else's.
"""

import json
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, suppress
from io import FileIO
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import write_atomic
from edgeattn.core.system.locks import holder, locked_file

Hashes = dict[str, list[str]]


class Ledger:
    """`hashes` is as the run found it. Another run that reserves one of `names` meanwhile is refused."""

    def __init__(self, path: Path, names: Collection[str]) -> None:
        self._path = path
        with self._alone(), ExitStack() as stack:
            for journal in self._journals():
                with holder(journal) as held:
                    if held is False:
                        self._join(journal)
                        journal.unlink()
                    elif held and (shared := set(json.loads(journal.read_bytes().partition(b"\n")[0])) & set(names)):
                        raise EdgeAttnError(
                            f"Another run of edgeattn is writing {path.parent / min(shared)}. Wait for it to end, or "
                            "choose another output."
                        )
            self.hashes = _read(path)
            self._journal = path.with_name(f"{path.name}.{os.urandom(6).hex()}.run")
            stack.enter_context(locked_file(self._journal))
            self._file = stack.enter_context(FileIO(self._journal, "a"))
            self._append(list(names))
            self._run = stack.pop_all()

    def note(self, name: str, hashes: list[str]) -> None:
        """Call it before the file changes, with its hashes before and after. Any thread may."""
        self._append({name: hashes})

    def close(self) -> None:
        try:
            with self._alone():
                self._join(self._journal)
                self._run.close()
        except (OSError, EdgeAttnError):
            # On a full disk the journal is left as a killed run's is, for the next run to join.
            with suppress(OSError):
                self._journal.rename(self._journal.with_suffix(".left.run"))
            self._run.close()

    def _append(self, entry: object) -> None:
        line = json.dumps(entry).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]

    def _alone(self) -> AbstractContextManager[None]:
        return locked_file(self._path.with_name(f"{self._path.name}.lock"))

    def _journals(self) -> list[Path]:
        folder, start = self._path.parent, f"{self._path.name}."
        names = os.listdir(folder)  # noqa: PTH208 (may be very many)
        return [folder / name for name in names if name.startswith(start) and name.endswith(".run")]

    def _join(self, journal: Path) -> None:
        if changes := _read(journal):
            lines = [json.dumps({name: each}) + "\n" for name, each in (_read(self._path) | changes).items() if each]
            write_atomic(self._path, "".join(lines)) if lines else self._path.unlink(missing_ok=True)


def _read(path: Path) -> Hashes:
    hashes: Hashes = {}
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, AttributeError):
                hashes.update((name, each) for name, each in json.loads(line).items() if isinstance(each, list))
    return hashes
