"""What the benchmark scripts share: options, measured processes, test media and Markdown."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from edgeattn import EdgeAttnError, __version__

EDGEATTN = (sys.executable, "-m", "edgeattn")
INPUTS = {
    "weights": ("weights/yolov10n.pt", "YOLOv10n's checkpoint"),
    "segment_weights": ("weights/yolov8n-seg.pt", "a segmentation checkpoint"),
    "images": ("coco-val/images", "a folder of JPEG photos"),
    "video": ("video/car-detection.mp4", "a video in which the model finds objects"),
    "calibration": ("coco-calib", "a folder of images to calibrate on"),
    "labels": ("coco-val/annotations.json", "labels to score on"),
    "bccd": ("bccd", "the BCCD data set"),
    "bccd_weights": ("weights", "the folder of the bccd-*.pt checkpoints"),
}
# Linux charges a process with the memory of the one that started it, so a small one goes between.
_STOPWATCH = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
figures = [time.perf_counter() - start, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime]
open(sys.argv[1], "w").write(str(figures))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Finished(NamedTuple):
    seconds: float
    mebibytes: float
    """The peak resident memory of its largest process."""
    output: str
    cpu_seconds: float


def measure(*command: object, **environment: object) -> Finished:
    """Run a command to its end. If it fails, the error holds the last that it printed."""
    words = [str(word) for word in command]
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _STOPWATCH, figures.name, *words],
            capture_output=True,
            text=True,
            env=os.environ | {name: str(value) for name, value in environment.items()},
        )
        if done.returncode:
            raise EdgeAttnError(f"{' '.join(words)[:300]} failed:\n{(done.stdout + done.stderr)[-3000:]}")
        seconds, mebibytes, cpu_seconds = json.load(figures)
    return Finished(seconds, mebibytes, done.stdout, cpu_seconds)


def make_parser(description: str | None, work: str, *inputs: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("EDGEATTN_TEST_DATA")
    for name in inputs:
        place, meaning = INPUTS[name]
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=Path,
            default=Path(data, place) if data else None,
            help=f"{meaning} (default: $EDGEATTN_TEST_DATA/{place})",
        )
    parser.add_argument("--work", type=Path, default=Path("out", work), help=f"files kept for reuse (out/{work})")
    parser.add_argument("-o", "--output", type=Path, help="also write the Markdown here")
    return parser


def given(args: argparse.Namespace, name: str) -> Path:
    """An input's path. Each is checked only when a row needs it."""
    path = getattr(args, name)
    if path is None or not path.exists():
        raise EdgeAttnError(f"Give --{name.replace('_', '-')} {INPUTS[name][1]}, or set EDGEATTN_TEST_DATA.")
    return path.absolute()


def once(path: Path, make: Callable[[Path], object]) -> Path:
    """`make` must write the file or folder whole or not at all."""
    if not path.exists():
        say(f"Making {path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
    return path


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def machine(peer: Mapping[str, object] | None = None) -> str:
    """The hardware and versions, as a line to print under a table."""
    import cv2
    import onnxruntime

    from edgeattn.backends.cuda.driver import find_gpu
    from edgeattn.backends.tensorrt.library import edition, load_tensorrt
    from edgeattn.core.system.machine import Machine, usable_cores

    card = "no GPU"
    if gpu := find_gpu():
        trt = load_tensorrt()
        card = f"{gpu} with {edition(trt)} {trt.__version__}"
    theirs = ", ".join(f"{name} {version}" for name, version in (peer or {}).items())
    return (
        f"{usable_cores()} cores of {Machine().board}; {card}. edgeattn {__version__}, "
        f"Python {platform.python_version()}, ONNX Runtime {onnxruntime.__version__}, OpenCV {cv2.__version__}."
    ) + f" Peer: {theirs}." * bool(theirs)


def save(text: str, output: Path | None) -> str:
    """Called after each row, so that a run that is cut short keeps what it measured."""
    from edgeattn.core.files import write_atomic

    if output:
        write_atomic(output, text + "\n")
    return text


def run_script(main: Callable[[], int]) -> None:
    try:
        sys.exit(main())
    except EdgeAttnError as error:
        sys.exit(str(error))
