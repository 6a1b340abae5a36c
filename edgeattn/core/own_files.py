"""Writing outputs, so that a run replaces only what is byte for byte an earlier run's."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO
from itertools import count, takewhile
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import check_output, partial_file, partial_path, tidy, writing
from edgeattn.core.ledger import Ledger
from edgeattn.core.progress import report

LEDGER = ".edgeattn"


class OwnFolder:
    """A run's hold on `names` in a folder, until it is closed. Each file is written at most once.

    Names are relative, with forward slashes. One that is reserved may be a subfolder's, and then stands for its files.
    """

    def __init__(self, folder: Path, names: Iterable[str], ledger: str = LEDGER) -> None:
        self.folder, self._tidied = folder, {folder}
        with writing(folder):
            self._made = list(takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
            tidy(folder)
            self._ledger = Ledger(folder / ledger, list(names))
        self.known = self._ledger.hashes
        """The names that earlier runs wrote, whatever has become of those files since."""

    def is_ours(self, name: str) -> bool:
        return name in self.known and self._hash(name) in self.known[name]

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before any slow work, names that could not be written."""
        if theirs := [name for name in names if self._in_the_way(name, self._hash(name))]:
            raise self._refusal(theirs)

    def write(self, name: str, content: bytes | str, keep: bool = False) -> None:
        """With `keep`, the file stays out of the ledger, so that no later run replaces it."""
        content = content.encode() if isinstance(content, str) else content
        path = self.folder / name
        with writing(path), partial_file(self.prepare(path.parent)) as partial:
            with partial.open("ab") as file:  # Truncating, even an empty file, makes ext4 write it out at once.
                file.write(content)
            self._replace(name, partial, None if keep else hashlib.sha256(content).hexdigest())

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a path to write, which becomes `name` if the block succeeds."""
        path = self.folder / name
        with writing(path), partial_path(self.prepare(path.parent), path.suffix) as partial:
            yield partial
            self.take(name, partial)

    def take(self, name: str, finished: Path, keep: bool = False) -> None:
        """Move a file on the same disk to `name`."""
        with writing(self.folder / name):
            self.prepare((self.folder / name).parent)
            self._replace(name, finished, None if keep else _hash(finished))

    def set_aside(self, name: str, successor: Path, place: Path) -> None:
        """Move a file that is not known to be ours to `place`, unless it is the same as its `successor`."""
        path = self.folder / name
        if not path.is_file() or self.is_ours(name):
            return
        with writing(path):
            if successor.is_file() and (same := _hash(path)) == _hash(successor):
                self.known[name] = [same]
                return
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
        report(f"{path} may hold someone's own work, so it was kept as {place}.")

    def remove(self, name: str) -> None:
        if self._replaceable(name):
            with writing(self.folder / name):
                (self.folder / name).unlink()
                self.note(name)

    def note(self, name: str, *hashes: str | None) -> None:
        """For a file that grows in place: say, before it changes, what it is and what it will be."""
        self._ledger.note(name, [each for each in dict.fromkeys(hashes) if each])

    def prepare(self, folder: Path) -> Path:
        """Make a folder to write in, which then stays even if it is empty."""
        self._made = []
        if folder not in self._tidied:
            with writing(folder):
                tidy(folder)
            self._tidied.add(folder)
        return folder

    def close(self) -> None:
        self._ledger.close()
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    def _replace(self, name: str, finished: Path, new: str | None) -> None:
        if (old := self._replaceable(name)) or new:
            self.note(name, old, new)
        finished.replace(self.folder / name)

    def _replaceable(self, name: str) -> str | None:
        """The hash of the file that is there. It is checked again, since someone may have edited it during the run."""
        if self._in_the_way(name, old := self._hash(name)):
            raise self._refusal([name])
        return old

    def _in_the_way(self, name: str, found: str | None) -> bool:
        return found is not None and found not in self.known.get(name, ())

    def _hash(self, name: str) -> str | None:
        """None where there is nothing, and empty for what cannot be ours and so is not worth reading."""
        if not os.path.lexists(path := f"{self.folder}/{name}"):
            return None
        try:
            return _hash(path) if name in self.known and os.path.isfile(path) else ""  # noqa: PTH113 (pathlib is slow)
        except OSError:
            return ""

    def _refusal(self, names: list[str]) -> EdgeAttnError:
        why = (
            "has changed since edgeattn wrote it"
            if names[0] in self.known
            else "is not known as a result of edgeattn's, or is a camera's"
        )
        more = f" So would {len(names) - 1} more, such as {self.folder / names[-1]}." if names[1:] else ""
        return EdgeAttnError(
            f"{self.folder / names[0]} {why}, and would be overwritten.{more} Choose another output, or move "
            f"{'those files' if more else 'that file'} away."
        )


class OwnFile:
    """A run's hold on one file. Its ledger is its own, since it may lie in a folder that users share, such as /tmp."""

    def __init__(self, path: Path, follow_link: bool = True) -> None:
        if path.exists() and not path.is_file():
            raise EdgeAttnError(f"{path} is not an ordinary file. Give the name of the file to write.")
        self.path = path.resolve() if follow_link and path.is_symlink() else path
        self.name = self.path.name
        self.owner = OwnFolder(self.path.parent, [self.name], f".{self.name[:48]}{LEDGER}")
        if path.exists() and not path.stat().st_size:  # As `mktemp` makes one. There is nothing in it to lose.
            self.owner.known[self.name] = [hashlib.sha256().hexdigest()]

    def write(self, content: bytes | str) -> None:
        self.owner.write(self.name, content)


@contextmanager
def own_file(path: Path | None, *inputs: Path | str | None, suffixes: tuple[str, ...] = ()) -> Iterator[OwnFile | None]:
    """Check and reserve an output file before the slow work that ends in its `write`. No path gives None."""
    if path is None:
        yield None
        return
    check_output(path, *inputs, suffixes=suffixes)
    file = OwnFile(path)
    with closing(file.owner):
        file.owner.check([file.name])
        yield file


@contextmanager
def model_file(path: Path, *inputs: Path | str | None, suffixes: tuple[str, ...] = ()) -> Iterator[Path]:
    """Check and reserve a model's name, and yield a hidden path to write it to, which takes that name on success.

    Models are made again and again under one name, and are copied about without their ledgers. So a file that is not
    known to be ours is renamed, where any other output would be refused.
    """
    check_output(path, *inputs, suffixes=suffixes)
    file = OwnFile(path, follow_link=False)  # A link such as `current.onnx` is replaced, and not the model it names.
    with closing(file.owner), ExitStack() as stack:
        with writing(path):
            partial = stack.enter_context(partial_path(file.path.parent, path.suffix))
        try:
            yield partial
        except EdgeAttnError as error:
            error.args = (error.message.replace(partial.name, file.name),)
            raise
        file.owner.set_aside(file.name, partial, free_name(file.path, "earlier"))
        file.owner.take(file.name, partial)


def _hash(path: Path | str) -> str:
    sha = hashlib.sha256()
    with FileIO(path) as file:
        while block := file.read(1 << 16):
            sha.update(block)
    return sha.hexdigest()


def free_name(path: Path, word: str, suffix: str | None = None) -> Path:
    """`a-WORD.txt` for `a.txt`, with a number if that is taken. An empty `suffix` keeps a folder's name whole."""
    suffix = path.suffix if suffix is None else suffix
    stem = f"{path.name.removesuffix(suffix)}-{word}"
    choices = (path.with_name(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for number in count(1))
    return next(choice for choice in choices if not os.path.lexists(choice))
