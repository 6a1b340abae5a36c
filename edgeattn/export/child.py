"""The process in which a fork's code runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError

File = str | os.PathLike[str]
_SCRIPT = Path(__file__).with_name("standalone") / "__main__.py"
_SETTINGS = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONIOENCODING": "utf-8",
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "Agg",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLOv5_AUTOINSTALL": "false",
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}


@dataclass(frozen=True)
class Child:
    process: "subprocess.Popen[str]"
    scratch: Path
    """Its working folder, through which arrays and graphs pass."""
    python: str

    def ask(self, request: str, **arguments: Any) -> Any:
        """Call a method of `standalone.server.Session`."""
        assert self.process.stdin and self.process.stdout
        with suppress(OSError):  # It has ended, which the missing reply shows.
            print(json.dumps([request, arguments]), file=self.process.stdin, flush=True)
        # A wrapper script may print lines of its own before Python starts.
        replies = (json.loads(line) for line in self.process.stdout if line.startswith(('{"result"', '{"refusal"')))
        if (reply := next(replies, None)) is None:
            last = (self.scratch / "log").read_text("utf-8", "replace").strip().splitlines()[-6:]
            if self.process.wait() == -9:
                raise EdgeAttnError(
                    "The process that ran the fork's code was killed, most likely for lack of memory. Use a smaller "
                    "--imgsz or --batch, or export on a larger computer."
                )
            raise EdgeAttnError(
                f"{self.python} ended with status {self.process.wait()} while running the fork's code:\n"
                + "".join(f"  {line[:300]}\n" for line in last)
                + "Give --python the Python of the environment that trained the model."
            )
        if "refusal" in reply:
            raise EdgeAttnError(reply["refusal"])
        return reply["result"]


def _find_python(python: File) -> str:
    """An environment's folder will do too. Links are not followed, since that would lead out of a virtual one."""
    path = Path(python).expanduser()
    for place in (
        python,
        path.absolute(),
        path / "bin" / "python",
        path / "Scripts" / "python.exe",
        path / "python.exe",
    ):
        if found := shutil.which(os.fspath(place)):
            return str(Path(found).absolute())
    raise EdgeAttnError(f"--python {python} is not a program. Give the path of one, such as ~/envs/yolo/bin/python.")


@contextmanager
def started(python: File | None) -> Iterator[Child]:
    executable = _find_python(python) if python else sys.executable
    # What leads this Python to its packages would mislead another.
    inherited = {
        key: value for key, value in os.environ.items() if not python or key not in ("PYTHONPATH", "PYTHONHOME")
    }
    with tempfile.TemporaryDirectory(prefix="edgeattn-fork-") as folder, Path(folder, "log").open("wb") as log:
        environment = {**inherited, **_SETTINGS, "YOLO_CONFIG_DIR": folder, "YOLOV5_CONFIG_DIR": folder}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        try:
            process = subprocess.Popen([executable, _SCRIPT], cwd=folder, env=environment, encoding="utf-8", **pipes)
        except OSError as error:
            raise EdgeAttnError(f"Cannot start {executable}: {error.strerror}. Check --python.") from error
        try:
            yield Child(process, Path(folder), executable)
        finally:
            with suppress(BrokenPipeError), process:
                process.kill()
