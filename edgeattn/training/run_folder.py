"""The files of one training run, and what resuming it reads."""

import io
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from filelock import FileLock, Timeout

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import check_output, write_atomic, writing
from edgeattn.core.memory import check_memory
from edgeattn.training.curves import draw_curves
from edgeattn.training.settings import Settings, anchored

FORMAT = 1
Row = dict[str, float]


def fresh_folder(parent: Path = Path("runs")) -> Path:
    """The first of runs/train, runs/train2, ... that does not exist."""
    return next(path for n in count(1) if not (path := parent / f"train{n if n > 1 else ''}").exists())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self.record, self.state = path / "run.json", path / "resume.state"
        self.history, self.curves = path / "history.csv", path / "curves.png"

    def settings(self, options: Mapping[str, Any], resume: bool) -> Settings:
        """The settings for this folder: `options`, or when resuming the stored ones, which `options` may repeat."""
        check_output(self.record)
        given: dict[str, Any] = {name: anchored(name, value) for name, value in options.items() if value is not None}
        if not (resume and self.record.exists()):
            if resume and "data" not in given:
                raise EdgeAttnError(f"{self.path} holds no run to resume. Give -o the folder that has run.json.")
            self._refuse_results()
            return Settings(**given)
        stored, finished = self._read_record()
        if finished:
            raise EdgeAttnError(
                f"The run in {self.path} is finished. To train further, start a new one with --weights {self.last}"
            )
        for name, value in given.items():
            if getattr(stored, name) != value:
                raise EdgeAttnError(
                    f"The run in {self.path} has {name} {getattr(stored, name)}, not {value}. Leave --{name} out to "
                    "resume it, or start a new run in another folder."
                )
        return stored

    def _refuse_results(self) -> None:
        if any(file.exists() for file in (self.best, self.last, self.state, self.history, self.curves)):
            raise EdgeAttnError(
                f"{self.path} holds an earlier run's results. Choose another -o, or continue that run with --resume."
            )

    def _read_record(self) -> tuple[Settings, bool]:
        try:
            record = json.loads(self.record.read_bytes())
            if record["format"] > FORMAT:
                raise EdgeAttnError(f"{self.record} was written by a later edgeattn. Upgrade edgeattn.")
            return Settings(**record["settings"]), record["finished"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise EdgeAttnError(
                f"{self.record} is damaged ({error}). Start a new run with --weights {self.last}"
            ) from error

    @contextmanager
    def open(self, settings: Settings, resume: bool) -> Iterator[None]:
        """Hold the folder against other runs, and mark it finished if the block succeeds."""
        lock = FileLock(self.path / ".lock")
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise EdgeAttnError(f"Another run is training in {self.path}. Choose another -o.") from None
        try:
            if not resume:
                self._refuse_results()
            self._write_record(settings, finished=False)
            yield
            self._write_record(settings, finished=True)
            self.state.unlink()
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"Interrupted. To continue, run: edgeattn train --resume -o {shlex.quote(str(self.path))}"
            ) from None
        finally:
            lock.release()

    def _write_record(self, settings: Settings, finished: bool) -> None:
        write_atomic(
            self.record, json.dumps({"format": FORMAT, "finished": finished, "settings": asdict(settings)}, indent=2)
        )

    def save_progress(self, learner: dict[str, Any], history: list[Row]) -> None:
        """Call after the epoch's checkpoints are written. The state goes last, so a kill only repeats the epoch."""
        lines = [",".join(history[0]), *(",".join(f"{value:.6g}" for value in row.values()) for row in history)]
        write_atomic(self.history, "\n".join(lines) + "\n")
        draw_curves(self.curves, history)
        # Through memory, since torch.save reports a full disk as an opaque RuntimeError.
        torch.save({"learner": learner, "history": history}, content := io.BytesIO())
        write_atomic(self.state, content.getvalue())

    def load_progress(self) -> tuple[dict[str, Any], list[Row]]:
        try:
            stored = torch.load(self.state, "cpu", weights_only=True)
            return stored["learner"], stored["history"]
        except (OSError, RuntimeError, UnpicklingError, EOFError, KeyError) as error:
            check_memory(error, f"reading {self.state}")
            raise EdgeAttnError(
                f"{self.state} is missing or damaged. Start a new one with --weights {self.last}"
            ) from error

    def has_progress(self) -> bool:
        """Whether an epoch was completed. A kill during the first leaves nothing that a fresh start would lose."""
        return self.state.exists() or (self.history.exists() and self.history.read_text().count("\n") > 2)
