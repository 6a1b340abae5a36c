"""The files that a run of `detect` writes, planned and checked before any slow work."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import check_output, write_atomic
from edgeattn.core.own_files import LEDGER, OwnFile, OwnFolder, own_file
from edgeattn.core.progress import report
from edgeattn.core.wording import counted
from edgeattn.media.sources.images import IMAGE_SUFFIXES, OUTPUT_MARK
from edgeattn.media.sources.live import Camera
from edgeattn.media.sources.resolve import Files, Part
from edgeattn.media.sources.video import VIDEO_SUFFIXES
from edgeattn.media.writers.full_disk import LOG_RESERVE, Pausing, Writer
from edgeattn.media.writers.json_lines import JsonLines, check_log
from edgeattn.media.writers.label_files import CocoResults, YoloLabels, label_files, plan_labels
from edgeattn.media.writers.output_names import refuse_overwriting, relative_names
from edgeattn.media.writers.pictures import AnnotatedCopies, plan_pictures


def _is_device(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _may_be_live(part: object) -> bool:
    return isinstance(part, Camera) and not part.is_still


@dataclass
class Outputs:
    """Entering it reserves the files, so that no other run writes them. Run the `parts` that it then has."""

    parts: list[Any]
    inputs: list[Path]
    """The model and the sources as they were named, which may be folders or list files."""
    save: Path | None = None
    json: Path | None = None
    append: bool = False
    txt: Path | None = None
    coco: Path | None = None
    coco_ids: Path | None = None
    pipe: TextIO | None = None
    """An open stream that takes the JSON lines, in place of `json`."""

    def __post_init__(self) -> None:
        if (self.append and not (self.json or self.pipe)) or (self.coco_ids and not self.coco):
            raise EdgeAttnError("--append goes with --json, and --coco-ids with --coco. Add the one that is missing.")
        if self.save:
            self.parts = [self._without_copies(part, self.save) for part in self.parts]
        self._sources = relative_names(self.parts) if self.save or self.txt or self.coco else {}
        self._pictures = plan_pictures(self._sources) if self.save else {}
        self._labels = plan_labels(self._sources) if self.txt else {}
        single = [path for path in (self.json, self.coco) if path]
        folders = [folder for folder in (self.save, self.txt) if folder]
        for folder in folders:
            if folder.suffix.lower() in {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".txt"} and not folder.is_dir():
                raise EdgeAttnError(
                    f"--save and --txt take a folder, and {folder} looks like a file. Give one such as "
                    f"{folder.with_suffix('')}; the files in it are named after their sources."
                )
        if len({path.resolve() for path in single}) < len(single):
            raise EdgeAttnError(f"--json and --coco both name {self.json}. Give each a file of its own.")
        for path in single + [folder / LEDGER for folder in folders]:
            if not (path == self.json and _is_device(path)):
                check_output(path)
        files = [path for part in self.parts if isinstance(part, list) for path in part]
        inputs = [*files, *self.inputs, *filter(None, [self.coco_ids])]
        planned = (self.save, self._pictures), (self.txt, self._labels)
        inside = [folder / name for folder, names in planned if folder and folder.exists() for name in names.values()]
        refuse_overwriting([*single, *inside], inputs)

    def _without_copies(self, part: Part, save: Path) -> Part:
        """A source that holds the `save` folder, and more, runs without the annotated copies in that folder."""
        if not isinstance(part, Files) or not save.is_dir():
            return part
        inside = {path for path in {path.parent for path in part} if path.resolve().is_relative_to(save.resolve())}
        if not inside or all(path.parent in inside for path in part):
            return part
        with closing(OwnFolder(save, ())) as folder:
            found = {path: path.parent.resolve() / path.name for path in part if path.parent in inside}
            names = {path: real.relative_to(save.resolve()).as_posix() for path, real in found.items()}
            copies = {path for path, name in names.items() if folder.is_ours(name)}.difference(self.inputs)
        if copies:
            report(f"Passing over {counted(len(copies), 'earlier result')} in {save}.")
        return Files(path for path in part if path not in copies)

    def __enter__(self) -> "Outputs":
        with ExitStack() as stack:
            self._json = self._coco = None
            if self.json and not _is_device(self.json):
                self._json = self._reserve_log(stack, self.json)
            if self.coco:
                self._coco = stack.enter_context(own_file(self.coco))
            if self.txt:
                self._txt = stack.enter_context(closing(OwnFolder(self.txt, self._labels.values())))
                # A live source gets a new folder, so an address's is checked only once it proves to be a recording.
                names = [name for (part, _), name in self._labels.items() if not _may_be_live(self.parts[part])]
                self._txt.check(file for name in names for file in label_files(self._txt.folder, name))
            if self.save:
                self._save = stack.enter_context(closing(OwnFolder(self.save, self._pictures.values())))
                self._save.check(self._pictures.values())
            self._stack = stack.pop_all()
        return self

    def _reserve_log(self, stack: ExitStack, path: Path) -> OwnFile:
        file = OwnFile(path)
        stack.callback(file.owner.close)
        # Only its first result shows whether an address is live, and beside other sources that may come too late.
        may_be_live = any(map(_may_be_live, self.parts))
        self.append |= may_be_live and len(self.parts) > 1
        if self.append or may_be_live:
            check_log(path)
        else:
            file.owner.check([file.name])
        return file

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def places(self) -> list[Path]:
        return [path for path in (self.save, self.json, self.txt, self.coco) if path]

    def open(self, names: Sequence[str], sha256: str | None = None) -> list[Writer]:
        """`sha256` is the model's. In a run of cameras alone, the writers of files are also listed in `pausing`."""
        writers: list[Writer] = []
        self.pausing: list[Pausing] = []

        def add(option: str, make: Callable[[], Writer], **policy: Any) -> None:
            place = getattr(self, option)
            if all(map(_may_be_live, self.parts)) and not _is_device(place):
                self.pausing.append(Pausing(option, place, make, **policy))
                writers.append(self.pausing[-1])
            else:
                writers.append(make())

        if self.pipe:
            writers.append(JsonLines(Path("standard output"), pipe=self.pipe, sha256=sha256))
        elif log := self.json:
            add("json", lambda: JsonLines(log, self.append, output=self._json, sha256=sha256), reserve=LOG_RESERVE)
        if coco := self._coco:
            add("coco", lambda: CocoResults(coco, self._sources, names, self.coco_ids), resumes=False)
        if self.txt:
            add("txt", lambda: YoloLabels(self._txt, self._labels))
        if self.save:
            # A folder inside a source that holds nothing else is marked, so that no later run or listing reads it.
            above = self.save.resolve().parents
            if any(path.resolve() in above for path in self.inputs) and not any(self.save.glob("[!.]*")):
                write_atomic(self.save / OUTPUT_MARK, "")
            add("save", lambda: AnnotatedCopies(self._save, self._pictures))
        return writers
